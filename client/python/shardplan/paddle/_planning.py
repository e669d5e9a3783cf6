"""Has the server plan a Paddle layer."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat, SupportsIndex

import paddle
import paddle.distributed as dist

from shardplan import _checks, _encode
from shardplan._mesh_search import MeshSearch, Target, as_mesh, check_choice
from shardplan._pins import cut_as, resolve_pins
from shardplan._rates import cpu_rates, has_rates
from shardplan._unsupported import replicated_rule, unsupported_ops_error
from shardplan.catalog import Rule
from shardplan.client import Client
from shardplan.cost import ClusterLike
from shardplan.errors import InvalidArgumentError, ShardplanError
from shardplan.graph import Graph
from shardplan.inference import CustomRule, Query
from shardplan.paddle._convert import from_placements, from_process_mesh
from shardplan.paddle._descriptions import WHOLE_OPS, described_rule
from shardplan.paddle._kernels import seeded
from shardplan.paddle._program import Node, Program, is_parameter, program_of
from shardplan.paddle._tracing import python_state
from shardplan.placement import Cuts, Mesh, Tensor
from shardplan.plan import Plan
from shardplan.v1.cost_pb2 import Cluster as ClusterMessage


@dataclass(frozen=True)
class Planner:
    """Plans any call of one layer, with the options that `plan` was given."""

    client: Client
    rules: Mapping[str, Rule]
    name: str
    cluster: ClusterMessage
    custom_rules: Sequence[CustomRule]
    replicate_unsupported: bool
    relative_gap: SupportsFloat | None
    training_options: Mapping[str, Any]
    timeout_seconds: float | None

    def solve(self, program: Program, mesh: Mesh, pinned: Mapping[str, Tensor]) -> Plan:
        """Only parameters are stored cut. Every process has all that goes in and comes out."""
        graph = Graph(self.name)
        for name, tensor in program.inputs.items():
            spec, is_trained = program.specs[name], name in program.trained
            if is_parameter(tensor):
                cuts = pinned[name].cuts if name in pinned else None
                kind = {"parameter": True, "frozen": not is_trained}
            else:
                cuts, kind = spec.cuts, {"needs_gradient": is_trained}
            graph.input(name, spec.shape, cuts, (), spec.dtype, **kind)
        rules = self._add_nodes(program, graph)
        for name in program.outputs:
            graph.output(name, program.specs[name].cuts)
        given = [name for name in program.outputs if name in program.trained]
        request = graph.request(
            mesh,
            cluster=self.cluster,
            relative_gap=self.relative_gap,
            custom_rules=rules,
            autograd_compatible=True,
            output_gradients=given,
            **(self.training_options if given else {}),
        )
        return self.client.plan_graph(request, timeout_seconds=self.timeout_seconds)

    def _add_nodes(self, program: Program, graph: Graph) -> list[CustomRule]:
        custom = {rule.op: rule for rule in self.custom_rules}
        made: dict[str, CustomRule] = {}
        unsupported: dict[str, list[str]] = {}
        for node, objection in zip(program.nodes, self._objections(program), strict=True):
            if objection is None:
                graph.node(node.op, node.inputs, node.outputs, node.attrs, scope=node.scope)
                continue
            op, ends = node.op, [list(filter(None, x)) for x in (node.inputs, node.returned)]
            operands, results = ([program.specs[name] for name in names] for names in ends)
            if op not in custom:
                name = f"{op}#{len(made)}"
                rule = results and described_rule(name, op, node.arguments, operands, results[0])
                if rule:
                    del ends[1][1:], results[1:]
                else:
                    is_known = op.removesuffix("_") in WHOLE_OPS
                    scopes = [] if is_known else unsupported.setdefault(op + objection, [])
                    scopes += [node.scope] * (node.scope not in scopes)
                    rule = replicated_rule(f"replicated:{name}", operands, results)
                op = made.setdefault(repr((op, rule.signature, rule.sizes, rule.whole)), rule).op
            graph.node(op, ends[0], ends[1], output_specs=results, scope=node.scope)
        if self.replicate_unsupported:
            unsupported.clear()
        if unsupported or program.unsized:
            raise unsupported_ops_error(unsupported, program.unsized, "paddle")
        return [*custom.values(), *made.values()]

    def _objections(self, program: Program) -> list[str | None]:
        """For each node, why no built-in rule describes it. That is "" if its op has none."""

        def query(node: Node) -> Query:
            inputs = [program.specs[name] if name else None for name in node.inputs]
            return Query(node.op, Mesh([1]), inputs, node.attrs)

        answers = self.client.infer_batch(
            [query(node) for node in program.nodes], timeout_seconds=self.timeout_seconds
        )
        objections: list[str | None] = []
        for node, answer in zip(program.nodes, answers, strict=True):
            if node.op not in self.rules:
                objections.append("")
            elif node.attrs is None:
                objections.append(" (with a tensor for an attribute)")
            elif isinstance(answer, ShardplanError):
                objections.append(f" ({answer.message})")
            else:
                made = zip(node.outputs, answer.outputs, strict=False)
                fits = all(x and x.shape == program.specs[name].shape for name, x in made if name)
                objections.append(None if fits else " (with results of other shapes)")
        return objections


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class LayerPlan(Plan):
    """A plan, with what `parallelize` needs to follow it and to plan other calls."""

    training: bool
    program_text: str
    planner: Planner


def plan(
    client: Client,
    layer: paddle.nn.Layer,
    args: Sequence[Any] | paddle.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mesh: dist.ProcessMesh | Mesh | Mapping[str, SupportsIndex] | Iterable[int] | int | None = None,
    training: bool = False,
    cluster: ClusterLike | None = None,
    pins: Mapping[str, Cuts | Sequence[dist.Placement] | None] | None = None,
    recompute: bool = True,
    custom_rules: Sequence[CustomRule] = (),
    replicate_unsupported: bool = False,
    optimizer_bytes_per_element: SupportsFloat | None = None,
    relative_gap: SupportsFloat | None = None,
    timeout_seconds: float | None = None,
) -> LayerPlan:
    """Places every tensor of `layer(*args, **kwargs)`. It computes no activations.

    It is no collective, and needs no process group. Every rank that calls it gets the same plan.

    Args:
        client: The connection to the server. While it is open, it plans other calls too.
        layer: Its tensors, its attributes and its mode are left as they were.
        args: The call's positional arguments, with the whole batch.
        kwargs: Its keyword arguments.
        mesh: A ProcessMesh, a Mesh, a shape such as `(4, 8)`, or sizes by name. Without one, the
            quickest of a few for the cluster's hardware is chosen.
        training: Whether to plan a whole training step. Otherwise a call in `eval()` mode is.
        cluster: Prices the plan, and holds its memory budget. With a ProcessMesh of CPUs, the rates
            are by default those of CPUs.
        pins: Placements by parameter name or glob, as in `{"*.q_proj.weight": [None, "tp"]}`.
        recompute: Whether a training step may compute activations again to meet the budget.
        custom_rules: For ops without a rule, named as in the static program, such as "kron".
        replicate_unsupported: Whether ops without a rule run whole on every process.
        optimizer_bytes_per_element: State per trained element; by default 8, as for Adam.
        relative_gap: How near to its lower bound the search may stop; by default 0.01.
        timeout_seconds: For each call of the server; by default the client's.

    Raises:
        UnsupportedOpsError: Lists every op that cannot be planned.
        FailedPreconditionError: No plan fits the budget. It says the least memory reached.
    """
    _checks.instance("layer", layer, paddle.nn.Layer)
    if any(x.is_dist() for x in layer.parameters()):
        raise InvalidArgumentError("layer: has distributed parameters, expected plain ones")
    positional = (args,) if isinstance(args, paddle.Tensor) else args
    if not isinstance(positional, tuple | list):
        raise _checks.mismatch("args", args, "a tuple of the layer's positional arguments")
    if not isinstance(kwargs, Mapping | None):
        raise _checks.mismatch("kwargs", kwargs, "a mapping of the layer's keyword arguments")
    state_bytes = optimizer_bytes_per_element
    if not _checks.instance("training", training, bool) and state_bytes is not None:
        raise InvalidArgumentError("optimizer_bytes_per_element: needs training=True")
    machines = _encode.cluster(cluster) or ClusterMessage()
    if mesh is None:
        check_choice(machines, None)
    elif isinstance(mesh, dist.ProcessMesh):
        if paddle.get_device() == "cpu" and not has_rates(machines):
            given, machines = machines, cpu_rates(mesh.ndim)
            machines.MergeFrom(given)
        mesh = from_process_mesh(mesh)
    planner = Planner(
        client,
        client.list_rules(timeout_seconds=timeout_seconds),
        type(layer).__name__,
        machines,
        _checks.each(
            "custom_rules", custom_rules, functools.partial(_checks.instance, expected=CustomRule)
        ),
        _checks.instance("replicate_unsupported", replicate_unsupported, bool),
        relative_gap,
        {
            "recompute": _checks.instance("recompute", recompute, bool),
            "optimizer_bytes_per_element": 8 if state_bytes is None else state_bytes,
        },
        timeout_seconds,
    )
    state = python_state(layer, positional, kwargs or {})
    try:
        # A layer that is being trained may keep some sublayers in `eval()` mode.
        for sublayer in () if training and layer.training else layer.sublayers(include_self=True):
            sublayer.training = training
        with seeded(0), paddle.set_grad_enabled(training):
            program = program_of(
                layer, layer.forward, positional, kwargs or {}, planner.rules, training
            )
    finally:
        state.restore()
    if training and not program.unsized and program.trained.isdisjoint(program.outputs):
        raise InvalidArgumentError(
            "layer: has no result that depends on a trained parameter, as training=True needs"
        )

    def solve(target: Target) -> Plan:
        return planner.solve(program, target.mesh, _pinned(pins or {}, layer, program, target.mesh))

    if mesh is None:
        rows = next((len(x) for x in positional if isinstance(x, paddle.Tensor) and x.ndim), 1)
        _, solved = MeshSearch(solve, machines, None).run(rows, pinned=bool(pins))
    else:
        solved = solve(Target(as_mesh(mesh), machines, None))
    return LayerPlan(
        **{field.name: getattr(solved, field.name) for field in dataclasses.fields(Plan)},
        training=training,
        program_text=program.text,
        planner=planner,
    )


def _pinned(
    pins: object, layer: paddle.nn.Layer, program: Program, mesh: Mesh
) -> dict[str, Tensor]:
    first = {id(x): name for name, x in program.inputs.items()}
    aliases = {k: first[id(x)] for k, x in layer.named_parameters(remove_duplicate=False)}

    def placed(field: str, pin: Any, name: str) -> Tensor:
        shape = program.specs[name].shape
        entries = _checks.each(field, () if pin is None else pin, lambda _, entry: entry)
        if any(isinstance(entry, dist.Placement) for entry in entries):
            try:
                tensor = from_placements(shape, entries, mesh)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{field}.{error.message}") from None
        else:
            tensor = cut_as(field, entries, name, shape, mesh)
        pieces = [[mesh.shape[mesh.dim_index(d)] for d in dims] for dims in tensor.cuts]
        if tensor.partial or any(
            len(x) > 1 or size % math.prod(x) for size, x in zip(shape, pieces, strict=True)
        ):
            expected = (
                f"each dim of {name}, of shape {list(shape)}, whole or cut evenly by one mesh dim"
            )
            raise _checks.mismatch(field, pin, expected)
        return tensor

    return resolve_pins(pins, (), aliases, placed)
