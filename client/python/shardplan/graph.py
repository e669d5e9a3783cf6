"""A whole model, stated op by op."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import SupportsFloat, SupportsIndex

from shardplan import _checks, _encode
from shardplan._attrs import encode_attrs
from shardplan.cost import ClusterLike
from shardplan.errors import InvalidArgumentError
from shardplan.inference import CustomRule, Policy
from shardplan.pipeline import Pipeline
from shardplan.placement import Cuts, Mesh, MeshDim, Partials, Tensor, checked_mesh_dim
from shardplan.v1.graph_pb2 import Graph as GraphMessage
from shardplan.v1.graph_pb2 import PlanGraphRequest
from shardplan.v1.placement_pb2 import TensorDistAttr, TensorSpec


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """What a trainer always does, where the policy "propagate" would choose by the budget.

    Args:
        zero: For parameters that are stored cut and read whole. 0 or 1: a step gathers each once,
            and reduces its gradient once. 2: each microbatch reduces the gradient. 3: each forward
            and backward pass also gathers the parameter.
        flat_buffers: Whether weights and gradients lie in buffers that last the whole step.
        regather_activations: Whether the backward pass reshards activations again, in place of
            keeping the forward pass's copies.
        overlap_activations: Whether activations are gathered and scattered while kernels run.
    """

    zero: int = 0
    flat_buffers: bool = False
    regather_activations: bool = False
    overlap_activations: bool = False

    def __post_init__(self) -> None:
        vars(self)["zero"] = _checks.integer("zero", self.zero, 32)
        for name in "flat_buffers", "regather_activations", "overlap_activations":
            _checks.instance(name, getattr(self, name), bool)


class Graph:
    """Collects inputs, nodes in execution order, and outputs. Tensors go by their names.

    `cuts` and `partial` are written as for a Tensor. To give either pins the tensor, so
    `[None, None]` keeps a matrix whole. A graph can be planned for several meshes. Its `name`
    is what people call the model, and plans repeat it.
    """

    def __init__(self, name: str = "") -> None:
        self._message = GraphMessage(name=_checks.text("name", name))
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
        needs_gradient: bool = False,
    ) -> str:
        """Adds data, or a parameter, and returns its name.

        A frozen parameter gets no gradient. Data gets one only if it `needs_gradient`.
        """
        tensor = Tensor(shape, cuts, partial, dtype)
        self._message.inputs.add(
            name=_checks.text("name", name),
            tensor=TensorSpec(shape=tensor.shape, dtype=tensor.dtype),
            parameter=_checks.instance("parameter", parameter, bool),
            frozen=_checks.instance("frozen", frozen, bool),
            needs_gradient=_checks.instance("needs_gradient", needs_gradient, bool),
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
        recompute: bool | None = None,
    ) -> str:
        """Adds a node with one result, and returns its name: by default, as in "matmul#3"."""
        if name is None:
            name = f"{op}#{len(self._message.nodes)}"
        self.node(op, inputs, [_checks.text("name", name)], attrs, scope=scope, recompute=recompute)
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
        recompute: bool | None = None,
    ) -> None:
        """Adds a node with any number of results.

        Args:
            op: The operator, by its PaddlePaddle name.
            inputs: In the rule's order, with list operands flat and None for absent ones.
            outputs: Names for the results, with None for those that nothing reads.
            attrs: The operator's attributes by name.
            output_specs: The results' shapes and dtypes, for rules that cannot infer them.
            scope: The path of the node's module, as in "layers.3.mlp". Scopes mark the layers.
            recompute: Pins whether training runs the node again, in place of keeping its results.
        """
        self._message.nodes.add(
            op=_checks.text("op", op),
            inputs=_checks.each("inputs", inputs, _optional_name),
            outputs=_checks.each("outputs", outputs, _optional_name),
            attrs=encode_attrs({} if attrs is None else attrs),
            output_specs=_checks.each("output_specs", output_specs, _output_spec),
            scope=_checks.text("scope", scope),
            recompute=_recompute_pin(recompute),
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
        output_gradients: Sequence[str] = (),
        master_dtype: str | None = None,
        compute_dtype: str | None = None,
        reduce_dtype: str | None = None,
        microbatches: SupportsIndex = 1,
        recompute: bool = False,
        overlap: bool = False,
        pipeline: Pipeline | None = None,
        conventions: Conventions | None = None,
        fused: bool = False,
        context_parallel: bool = False,
        expert_parallel: bool = False,
        autograd_compatible: bool = False,
    ) -> PlanGraphRequest:
        """What `Client.plan_graph` takes. Later changes to the graph do not reach it.

        Args:
            mesh: The mesh that every tensor lives on.
            cluster: Prices the plan, and holds its memory budget.
            loss: A scalar's name, to plan a whole training step.
            optimizer_bytes_per_element: State per trained element, beside any master weights that
                the dtypes call for; by default 12, or 8 with a master or compute dtype.
            policy: "cheapest" searches; "propagate" follows the pins through the nodes in order.
            relative_gap: How near to its lower bound the search may stop; by default 0.01.
            custom_rules: Rules for ops that are not built in.
            dtensor_compatible: Whether to place inputs and outputs only as a DTensor can hold them.
            output_gradients: Outputs whose gradients the caller hands back. They make the plan a
                training step, with a loss or without.
            master_dtype: In which the optimizer keeps parameters; by default each one's own.
            compute_dtype: In which parameters are gathered and read; by default each one's own.
            reduce_dtype: In which their gradients are summed; by default the master weights'.
            microbatches: How many times a step runs the graph.
            recompute: Whether the planner may recompute nodes to meet the budget.
            overlap: Whether weights and their gradients are resharded while kernels run.
            pipeline: Divides the model among stages.
            conventions: A trainer's fixed choices, with policy="propagate" and without `recompute`.
            fused: Whether chains of pointwise ops run as one kernel, as under a compiler.
            context_parallel: Whether causal attention may be cut along the sequence.
            expert_parallel: Whether tokens may reach cut experts by all-to-all.
            autograd_compatible: Whether to plan only what a framework's ordinary kernels and its
                autograd can run on equal shards.
        """
        request = PlanGraphRequest(
            process_mesh=_encode.process_mesh(mesh),
            graph=self._message,
            cluster=_encode.cluster(cluster),
            policy=_encode.policy(policy),
            custom_rules=_checks.each("custom_rules", custom_rules, _encode.custom_rule),
            dtensor_compatible=_checks.instance("dtensor_compatible", dtensor_compatible, bool),
            fused=_checks.instance("fused", fused, bool),
            context_parallel=_checks.instance("context_parallel", context_parallel, bool),
            expert_parallel=_checks.instance("expert_parallel", expert_parallel, bool),
            autograd_compatible=_checks.instance("autograd_compatible", autograd_compatible, bool),
        )
        self._write_pins(mesh, request.graph)
        if relative_gap is not None:
            request.relative_gap = _checks.real("relative_gap", relative_gap)
        count = _checks.count("microbatches", microbatches)
        training = PlanGraphRequest.Training(
            loss=_optional_name("loss", loss),
            output_gradients=_checks.each("output_gradients", output_gradients, _checks.text),
            master_dtype=_optional_name("master_dtype", master_dtype),
            compute_dtype=_optional_name("compute_dtype", compute_dtype),
            reduce_dtype=_optional_name("reduce_dtype", reduce_dtype),
            microbatches=count if count > 1 else None,  # An older server refuses the field.
            recompute=_checks.instance("recompute", recompute, bool),
            overlap=_checks.instance("overlap", overlap, bool),
            pipeline=None if pipeline is None else _pipeline(pipeline, mesh),
            conventions=_encode.message(
                "conventions", conventions, Conventions, PlanGraphRequest.Conventions
            ),
        )
        if optimizer_bytes_per_element is not None:
            training.optimizer_bytes_per_element = _checks.real(
                "optimizer_bytes_per_element", optimizer_bytes_per_element
            )
        if loss is not None or training.output_gradients:
            request.training.CopyFrom(training)
        elif given := training.ListFields():
            raise InvalidArgumentError(f"{given[0][0].name}: needs a loss, or output_gradients")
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


def _pipeline(value: object, mesh: Mesh) -> PlanGraphRequest.Pipeline:
    pipeline = _checks.instance("pipeline", value, Pipeline)
    return PlanGraphRequest.Pipeline(
        mesh_dim=mesh.dim_index(pipeline.mesh_dim, "pipeline.mesh_dim"),
        virtual_stages=pipeline.virtual_stages,
        chunk_segments=pipeline.chunk_segments,
    )


def _recompute_pin(value: object) -> str | None:
    if value is None:
        return None
    return "ALWAYS" if _checks.instance("recompute", value, bool) else "NEVER"


def _optional_name(field: str, name: object) -> str:
    return "" if name is None else _checks.text(field, name)


def _output_spec(field: str, value: object) -> TensorSpec:
    if value is None:
        return TensorSpec(absent=True)
    tensor = _checks.instance(field, value, Tensor)
    if any(tensor.cuts) or tensor.partial:
        raise InvalidArgumentError(f"{field}: got a placement, which only Graph.pin can give")
    return TensorSpec(shape=tensor.shape, dtype=tensor.dtype)
