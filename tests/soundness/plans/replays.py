"""Replays: each repeats its node, where the request allows it, and pins on them hold."""

import collections

from shardplan.v1 import graph_pb2
from tests.soundness.plans.plan import Plan, Response, blaming, expect
from tests.soundness.plans.timeline import Timeline
from tests.soundness.simulator.kernel_costs import VIEWS

_NEVER, _ALWAYS = graph_pb2.Graph.Node.NEVER, graph_pb2.Graph.Node.ALWAYS


def _leaving_nodes(plan: Plan) -> set[int]:
    """The forward nodes with a result that is an output, or that another segment reads."""
    segments = collections.defaultdict(set)
    for node in plan.nodes:
        for read in node.reads:
            if read and not read.shape_only:
                segments[read.name].add(node.segment)
    for read in plan.outputs:
        segments[read.name].add(None)
    return {
        position
        for position, node in enumerate(plan.nodes[: len(plan.stage.positions)])
        if any(segments[name] - {node.segment} for name in node.names)
    }


def _check_place(plan: Plan, position: int) -> None:
    before, node = plan.nodes[position - 1], plan.nodes[position]
    if before.role == Response.FORWARD or before.segment != node.segment:
        return
    if before.role == Response.REPLAY:
        expect(before.backward_of < node.backward_of, "the replays are not in forward order")
    else:
        expect(before.role != Response.GRADIENT, "it does not start its segment's backward pass")


def check_replays(timeline: Timeline) -> None:
    plan = timeline.plan
    pins = [plan.request.graph.nodes[position].recompute for position in plan.stage.positions]
    leaving, is_free = _leaving_nodes(plan), plan.request.training.recompute
    for position, node in enumerate(plan.nodes):
        if node.role != Response.REPLAY:
            continue
        with blaming(f"nodes[{position}], {node.op}"):
            forward, pin = plan.nodes[node.backward_of], pins[node.backward_of]
            own, other = (
                (n.op, n.attrs, n.names, n.answer, [r and r.name for r in n.reads])
                for n in (node, forward)
            )
            expect(own == other, "it does not repeat its forward node")
            follows_pin = pin == _ALWAYS or (node.target.name in VIEWS and _ALWAYS in pins)
            expect(pin != _NEVER and (is_free or follows_pin), "the request allows no such replay")
            expect(node.backward_of not in leaving, "a result leaves its segment")
            _check_place(plan, position)

    # A view's buffer is its base's, so a view that has to be kept keeps that too.
    for position in reversed(range(len(pins))):
        node = plan.nodes[position]
        if node.target.name in VIEWS and (position in leaving or pins[position] == _NEVER):
            viewed = node.reads[0].name
            leaving.update(p for p in range(position) if viewed in plan.nodes[p].names)
    dropped = {
        name
        for position, pin in enumerate(pins)
        if pin == _ALWAYS and position not in leaving
        for name in plan.nodes[position].names
    }
    for action in timeline.actions:
        for buffer in action.uses if action.phase.backward else ():
            is_kept = buffer.name in dropped and not buffer.maker.phase.backward
            expect(not is_kept, f"{buffer.name!r} is kept, but its node is pinned ALWAYS")
