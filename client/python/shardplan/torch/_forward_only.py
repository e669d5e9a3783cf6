"""Plans a forward pass with microbatches or stages, which the server has only for training.

So it is asked for a step in which all parameters are frozen, and whose loss is a number that
nothing else reads. That step saves no activation. The number is then taken out of the plan.
"""

import bisect
import itertools
from collections.abc import Collection

from shardplan.plan import Plan
from shardplan.torch._stages import given_inputs, stages_of
from shardplan.v1.graph_pb2 import Graph, PlanGraphResponse

_ADDED = _NUMBER, _IDLE = "#number", "#idle"
LOSS = "#loss"
_FORWARD = PlanGraphResponse.FORWARD


def divide_like(graph: Graph, step: Plan, stored: Collection[str]) -> list[int]:
    """Gives the nodes scopes that suit `step`'s chunks, and returns each one's count of segments.

    The graph's own segments may be others, as when a numbered module is only a dropout. A node
    goes where its namesake is, unless that stage lacks what it reads. A chunk that is left
    empty gets an idle node.
    """
    chunks = step.response.pipeline.chunks
    owners = [index for index, chunk in enumerate(chunks) for _ in range(chunk.segment_count)]
    planned = (x for stage in stages_of(step) for x in stage.plan.response.nodes)
    segments = {tuple(x.node.outputs[:1]): x.segment for x in planned if x.role == _FORWARD}
    held = _held(step, stored)

    def first_to_hold(node: Graph.Node, among: range) -> int:
        needed = [name for name in node.inputs if name in stored]
        able = (i for i in among if all((chunks[i].stage, name) in held for name in needed))
        return next(able, among[0])

    latest = [len(chunks) - 1]
    for node in reversed(graph.nodes):
        latest.append(first_to_hold(node, range(latest[-1], -1, -1)))
    members: list[list[tuple[int, Graph.Node]]] = [[] for _ in chunks]
    chunk = segment = 0
    for node in graph.nodes:
        segment = segments.get(tuple(node.outputs[:1]), segment)
        wanted = min(owners[segment], latest.pop())
        chunk = first_to_hold(node, range(max(wanted, chunk), len(chunks)))
        members[chunk].append((segment, node))

    divided, counts = Graph(), [0] * len(chunks)
    for chunk, nodes in enumerate(members):
        idle = Graph.Node(op="scale", inputs=[_IDLE], outputs=[f"{_IDLE}{chunk}"])
        for _, run in itertools.groupby(nodes or [(0, idle)], lambda entry: entry[0]):
            counts[chunk] += 1
            for _, node in run:
                node.scope = f"{sum(counts)}.{node.scope}".removesuffix(".")
                divided.nodes.append(node)
    graph.ClearField("nodes")
    graph.MergeFrom(divided)
    if not all(members):
        graph.inputs.add(name=_IDLE).tensor.dtype = "float32"
    return counts


def add_loss(graph: Graph) -> None:
    for given in graph.inputs:
        given.frozen = given.parameter
    graph.inputs.add(name=_NUMBER, needs_gradient=True).tensor.dtype = "float32"
    scope = graph.nodes[-1].scope if graph.nodes else ""  # So that it makes no segment.
    graph.nodes.add(op="scale", inputs=[_NUMBER], outputs=[LOSS], scope=scope)


def remove_additions(plan: Plan) -> None:
    """The loss's gradient is the last output of its stage, so no other's index changes."""
    for stage in stages_of(plan):
        response = stage.plan.response
        gone = [i for i, x in enumerate(response.nodes) if x.role != _FORWARD or _is_added(x.node)]
        if not gone:
            continue
        for index in reversed(gone):
            del response.nodes[index]
        if response.outputs and response.outputs[-1].gradient_of == _NUMBER:
            response.outputs.pop()
        for output in response.outputs:
            if output.HasField("after_node"):
                output.after_node -= bisect.bisect(gone, output.after_node)
        _set_inputs(response, [x for x in response.inputs if not x.name.startswith(_ADDED)])


def _is_added(node: Graph.Node) -> bool:
    return node.inputs[0].startswith(_ADDED)


def hold_like(plan: Plan, step: Plan, stored: Collection[str]) -> str | None:
    """Has each stage hold what it does in `step`, or names a tensor that one reads and lacks."""
    held = _held(step, stored)
    entries = {x.name: x for stage in stages_of(plan) for x in stage.plan.response.inputs}
    wanted = []
    for index, stage in enumerate(stages_of(plan)):
        response = stage.plan.response
        read = {name for x in response.nodes for name in x.node.inputs}
        read.update(x.name for x in response.outputs)
        names = {x.name: stage.aliases.get(x.name, x.name) for x in response.inputs}
        foreign = [x for x, name in names.items() if name in stored and (index, name) not in held]
        if lacking := next((names[x] for x in foreign if x in read), None):
            return lacking
        unread = sorted(name for at, name in held if at == index and name not in names.values())
        if foreign or unread:  # The server gives the first stage whatever nothing reads.
            own = [x for x in response.inputs if x.name not in foreign]
            wanted.append((response, [*own, *(entries[name] for name in unread)]))
    for response, inputs in wanted:
        _set_inputs(response, inputs)
    return None


def _held(step: Plan, stored: Collection[str]) -> set[tuple[int, str]]:
    return {(stage, x.name) for stage, x in given_inputs(step) if x.name in stored}


def _set_inputs(response: PlanGraphResponse, inputs: list[Graph.Input]) -> None:
    copies = PlanGraphResponse(inputs=inputs).inputs
    del response.inputs[:]
    response.inputs.extend(copies)
    # These go by the inputs' and the nodes' indices.
    del response.summary.input_groups[:], response.summary.section_groups[:]
