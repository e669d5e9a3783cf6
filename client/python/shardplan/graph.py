"""A whole model, stated op by op."""

from collections.abc import Iterable, Mapping, Sequence
from typing import SupportsFloat, SupportsIndex

from shardplan import _checks, _encode
from shardplan._attrs import encode_attrs
from shardplan.cost import ClusterLike
from shardplan.errors import InvalidArgumentError
from shardplan.inference import CustomRule, Policy
from shardplan.placement import Cuts, Mesh, MeshDim, Partials, Tensor, checked_mesh_dim
from shardplan.v1.graph_pb2 import Graph as GraphMessage
from shardplan.v1.graph_pb2 import PlanGraphRequest
from shardplan.v1.placement_pb2 import TensorDistAttr, TensorSpec


class Graph:
    """Collects inputs, nodes in execution order, and outputs. Tensors go by their names.

    `cuts` and `partial` are written as for a Tensor. To give either pins the tensor, so
    `[None, None]` keeps a matrix whole. A graph can be planned for several meshes.
    """

    def __init__(self) -> None:
        self._message = GraphMessage()
        # Mesh dims are looked up once there is a mesh. Until then a Tensor holds each placement,
        # by the position in the message that it is meant for.
        self._pinned_inputs: dict[int, Tensor] = {}
        self._pinned_outputs: dict[int, Tensor] = {}
        self._pins: list[tuple[str, Tensor, tuple[MeshDim, ...]]] = []

    def input(
        self,
        name: str,
        shape: Iterable[SupportsIndex],
        cuts: Cuts | None = None,
        partial: Partials = (),
        dtype: str = "float32",
        *,
        parameter: bool = False,
        frozen: bool = False,
    ) -> str:
        """Adds data, or a parameter, and returns its name. A frozen parameter gets no gradient."""
        tensor = Tensor(shape, cuts, partial, dtype)
        self._message.inputs.add(
            name=_checks.text("name", name),
            tensor=TensorSpec(shape=tensor.shape, dtype=tensor.dtype),
            parameter=_checks.instance("parameter", parameter, bool),
            frozen=_checks.instance("frozen", frozen, bool),
        )
        if cuts is not None or tensor.partial:
            self._pinned_inputs[len(self._message.inputs) - 1] = tensor
        return name

    def op(
        self,
        op: str,
        inputs: Sequence[str | None],
        attrs: Mapping[str, object] | None = None,
        *,
        name: str | None = None,
        scope: str = "",
    ) -> str:
        """Adds a node with one result, and returns its name: by default, as in "matmul#3"."""
        if name is None:
            name = f"{op}#{len(self._message.nodes)}"
        self.node(op, inputs, [_checks.text("name", name)], attrs, scope=scope)
        return name

    def node(
        self,
        op: str,
        inputs: Sequence[str | None],
        outputs: Sequence[str | None],
        attrs: Mapping[str, object] | None = None,
        *,
        output_specs: Sequence[Tensor | None] = (),
        scope: str = "",
    ) -> None:
        """Adds a node with any number of results.

        Args:
            op: The operator, by its PaddlePaddle name.
            inputs: In the rule's order, with list operands flat and None for absent ones.
            outputs: Names for the results, with None for those that nothing reads.
            attrs: The operator's attributes by name.
            output_specs: The results' shapes and dtypes, for rules that cannot infer them.
            scope: The path of the node's module, as in "layers.3.mlp", for the plan's summary.
        """
        self._message.nodes.add(
            op=_checks.text("op", op),
            inputs=_checks.each("inputs", inputs, _optional_name),
            outputs=_checks.each("outputs", outputs, _optional_name),
            attrs=encode_attrs({} if attrs is None else attrs),
            output_specs=_checks.each("output_specs", output_specs, _output_spec),
            scope=_checks.text("scope", scope),
        )

    def output(self, name: str, cuts: Cuts | None = None, partial: Partials = ()) -> None:
        """Keeps a tensor to the end. If pinned, it is resharded after it is produced."""
        placement = _placement(cuts, partial)
        self._message.outputs.add(name=_checks.text("name", name))
        if cuts is not None or placement.partial:
            self._pinned_outputs[len(self._message.outputs) - 1] = placement

    def pin(
        self,
        name: str,
        cuts: Cuts | None = None,
        partial: Partials = (),
        *,
        open_mesh_dims: Iterable[MeshDim] = (),
    ) -> None:
        """Has a tensor produced in this placement, along every mesh dim that is not open."""
        open_dims = _checks.each("open_mesh_dims", open_mesh_dims, checked_mesh_dim)
        self._pins.append((_checks.text("name", name), _placement(cuts, partial), open_dims))

    def request(
        self,
        mesh: Mesh,
        *,
        cluster: ClusterLike | None = None,
        loss: str | None = None,
        optimizer_bytes_per_element: SupportsFloat | None = None,
        policy: Policy = "cheapest",
        relative_gap: SupportsFloat | None = None,
        custom_rules: Sequence[CustomRule] = (),
        dtensor_compatible: bool = False,
    ) -> PlanGraphRequest:
        """What `Client.plan_graph` takes. Later changes to the graph do not reach it.

        Args:
            mesh: The mesh that every tensor lives on.
            cluster: Prices the plan, and holds its memory budget.
            loss: A scalar's name, to plan a whole training step.
            optimizer_bytes_per_element: State per trained element; by default 12, as for Adam.
            policy: "cheapest" searches; "propagate" follows the pins through the nodes in order.
            relative_gap: How near to its lower bound the search may stop; by default 0.01.
            custom_rules: Rules for ops that are not built in.
            dtensor_compatible: Whether to place inputs and outputs only as a DTensor can hold them.
        """
        request = PlanGraphRequest(
            process_mesh=_encode.process_mesh(mesh),
            graph=self._message,
            cluster=_encode.cluster(cluster),
            policy=_encode.policy(policy),
            custom_rules=_checks.each("custom_rules", custom_rules, _encode.custom_rule),
            dtensor_compatible=_checks.instance("dtensor_compatible", dtensor_compatible, bool),
        )
        self._write_pins(mesh, request.graph)
        if relative_gap is not None:
            request.relative_gap = _checks.real("relative_gap", relative_gap)
        if loss is not None:
            request.training.loss = _checks.text("loss", loss)
        if optimizer_bytes_per_element is not None:
            if loss is None:
                raise InvalidArgumentError("optimizer_bytes_per_element: needs a loss")
            request.training.optimizer_bytes_per_element = _checks.real(
                "optimizer_bytes_per_element", optimizer_bytes_per_element
            )
        return request

    def _write_pins(self, mesh: Mesh, graph: GraphMessage) -> None:
        def write(field: str, placement: Tensor, dist_attr: TensorDistAttr) -> None:
            dist_attr.SetInParent()  # Even an empty one pins.
            dist_attr.MergeFrom(_encode.dist_attr(field, placement, mesh))

        for index, placement in self._pinned_inputs.items():
            entry = graph.inputs[index]
            write(f"inputs[{entry.name!r}]", placement, entry.tensor.dist_attr)
        for index, placement in self._pinned_outputs.items():
            output = graph.outputs[index]
            write(f"outputs[{output.name!r}]", placement, output.dist_attr)
        for name, placement, open_dims in self._pins:
            field = f"pins[{name!r}]"
            indices = [mesh.dim_index(dim, f"{field}.open_mesh_dims") for dim in open_dims]
            write(field, placement, graph.pins.add(tensor=name, open_mesh_dims=indices).dist_attr)


def _placement(cuts: Cuts | None, partial: Partials) -> Tensor:
    """A Tensor of unknown sizes. Without cuts it has no dims, which is sent as "all whole"."""
    dim_cuts = () if cuts is None else _checks.each("cuts", cuts, lambda _, dims: dims)
    return Tensor([None] * len(dim_cuts), dim_cuts, partial)


def _optional_name(field: str, name: object) -> str:
    return "" if name is None else _checks.text(field, name)


def _output_spec(field: str, value: object) -> TensorSpec:
    if value is None:
        return TensorSpec(absent=True)
    tensor = _checks.instance(field, value, Tensor)
    if any(tensor.cuts) or tensor.partial:
        raise InvalidArgumentError(f"{field}: got a placement, which only Graph.pin can give")
    return TensorSpec(shape=tensor.shape, dtype=tensor.dtype)
