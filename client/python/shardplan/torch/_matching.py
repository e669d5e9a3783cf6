"""Finds a trace's nodes among a plan's, whatever they are named and in whichever order they come.

A kernel is right under every strategy of its node's rule. So a plan holds for any trace that would
have put the same question to the server: the same ops and attributes, wired alike to the same
arguments, parameters and buffers. Shapes and dtypes of results follow from those. Constants are
known only by shape, dtype and where they are read, since their values come from the trace.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from shardplan._attrs import decode_attrs
from shardplan.plan import Plan
from shardplan.torch._stages import forward_nodes, given_inputs, kept_outputs, stages_of
from shardplan.torch._tracing.trace import Trace
from shardplan.v1.graph_pb2 import Graph, PlanGraphResponse
from shardplan.v1.placement_pb2 import TensorSpec


class Mismatch(Exception):
    """A plan is not for a trace. The message names the first difference."""


@dataclass(frozen=True)
class Match:
    """A plan, and a trace that it can run.

    Attributes:
        nodes: By the index of each of the plan's `forward_nodes`, that of the trace's.
        names: By the plan's name for each input, output and operand, the trace's.
    """

    plan: Plan
    traced: Trace
    nodes: dict[int, int]
    names: dict[str, str]


def match(plan: Plan, traced: Trace) -> Match:
    """Raises Mismatch."""
    graph = traced.graph.request(plan.mesh).graph
    named = {x.name: x.name for x in graph.inputs if x.name not in traced.constants}
    forward = [x.node for x in forward_nodes(plan)]
    inputs = [
        Graph.Input(
            name=x.name,
            parameter=x.parameter,
            tensor=TensorSpec(shape=x.tensor.shape, dtype=x.tensor.dtype),
        )
        for _, x in given_inputs(plan)
    ]
    table: dict[Hashable, int] = {}
    theirs = _Numbered(inputs, forward, named, table)
    ours = _Numbered(graph.inputs, graph.nodes, named, table)
    _check_all_planned(ours, theirs)

    outputs = [x for _, _, x in kept_outputs(plan) if x.gradient_of is None]
    outputs.sort(key=lambda x: theirs.tensors[x.name])
    results = sorted(graph.outputs, key=lambda x: ours.tensors[x.name])
    if len(outputs) != len(results):
        raise Mismatch(f"it has {len(results)} outputs, but the plan has {len(outputs)}")
    for output, result in zip(outputs, results, strict=True):
        if result.HasField("dist_attr") and any(output.tensor.cuts):
            raise Mismatch(f"it needs {result.name!r} whole, but the plan cuts {output.name!r}")

    # Equal numbers leave twins open, such as two dropouts of one tensor. Their readers settle it.
    nodes: dict[int, int] = {}
    names: dict[str, str] = {}
    pending = [*named.items(), *((x.name, y.name) for x, y in zip(outputs, results, strict=True))]
    while pending:
        planned, name = pending.pop()
        if names.setdefault(planned, name) != name or theirs.tensors[planned] != ours.tensors[name]:
            raise Mismatch(f"it has {name!r} where the plan has {planned!r}")
        if name in ours.producers:
            at, index = theirs.producers[planned], ours.producers[name]
            if at not in nodes:
                pending += zip(forward[at].inputs, graph.nodes[index].inputs, strict=True)
            if nodes.setdefault(at, index) != index:
                raise Mismatch(f"its {name!r} comes from another node than the plan's {planned!r}")
    # Each kernel and each constant must have one place in the plan, and each place be filled.
    for what, found, *counts in (
        ("ops", nodes.values(), len(graph.nodes), len(forward)),
        ("inputs", map(names.get, theirs.inputs), len(ours.inputs), len(theirs.inputs)),
    ):
        if {len(set(found) - {None}), *counts} != {counts[0]}:
            raise Mismatch(f"its {counts[0]} {what} do not pair off with the plan's {counts[1]}")
    planned_nodes = (x for stage in stages_of(plan) for x in stage.plan.response.nodes)
    for seed in (x.node for x in planned_nodes if x.role == PlanGraphResponse.SEED):
        if names.get(seed.inputs[0]) != traced.loss:
            raise Mismatch(f"its loss is {traced.loss!r}, but the plan's is {seed.inputs[0]!r}")
    return Match(plan, traced, nodes, names)


class _Numbered:
    """Value numbering: what is computed alike gets one number, in all graphs that share a table."""

    def __init__(
        self,
        inputs: Sequence[Graph.Input],
        nodes: Sequence[Graph.Node],
        named: Collection[str],
        table: dict[Hashable, int],
    ) -> None:
        def number(*key: Hashable) -> int:
            return table.setdefault(key, len(table))

        self.inputs = {x.name: x for x in inputs}
        self.nodes: list[tuple[Graph.Node, int]] = []
        self.producers: dict[str, int] = {}
        self.tensors = {"": number("absent")}
        for name, x in self.inputs.items():
            self.tensors[name] = number(name if name in named else None, x.parameter, _of(x.tensor))
        for index, node in enumerate(nodes):
            op = node.op.partition("#")[0]  # Ops that run replicated are counted as they are met.
            operands = tuple(self.tensors[name] for name in node.inputs)
            call = number(op, operands, _attrs(node), *map(_of, node.output_specs))
            self.nodes.append((node, call))
            for slot, name in enumerate(node.outputs):
                if name:
                    self.tensors[name], self.producers[name] = number(call, slot), index


def _check_all_planned(ours: _Numbered, theirs: _Numbered) -> None:
    """In the model's order, so that the first difference is named."""
    planned = {*theirs.tensors.values(), *(call for _, call in theirs.nodes)}
    for name, given in ours.inputs.items():
        if ours.tensors[name] not in planned:
            raise Mismatch(f"it reads {name!r} as {_of(given.tensor)}, which the plan does not")
    traced = {call for _, call in ours.nodes}
    for node, call in ours.nodes:
        if call not in planned:
            other = next((x for x, call in theirs.nodes if call not in traced), None)
            rival = f"differs from the plan's {_describe(other)}" if other else "is not in the plan"
            raise Mismatch(f"its {_describe(node)} {rival}")


def _of(spec: TensorSpec) -> str:
    return "nothing" if spec.absent else f"{spec.dtype} {list(spec.shape)}"


def _attrs(node: Graph.Node) -> str:
    """As text, in which NaN equals itself."""
    return repr(decode_attrs(node.attrs))


def _describe(node: Graph.Node) -> str:
    return f"{node.op} of {list(node.inputs)}" + (f" with {_attrs(node)}" if node.attrs else "")
