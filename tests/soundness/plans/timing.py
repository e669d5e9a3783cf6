"""A step's time, by the formulas of docs/guides/planning.md."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardplan.v1 import cost_pb2
from tests.soundness.plans.plan import Plan, Stage, expect, stated_cost, times
from tests.soundness.plans.precision import state_bytes
from tests.soundness.plans.schedule import Pass, in_running_order
from tests.soundness.plans.timeline import Timeline
from tests.soundness.simulator.costs import (
    RELATIVE_TOLERANCE,
    Cost,
    at_most,
    busiest_bytes,
    total,
)

# The time that kernels lose for each second of a collective beside them.
CONTENTION = 0.19


class StageTime(NamedTuple):
    # Of one microbatch, by chunk and whether the pass is backward.
    passes: dict[tuple[int, bool], float]
    # What a step pays once: in forward passes, and otherwise.
    opening: float
    closing: float
    # Of the whole step, with nothing hidden.
    cost: Cost

    def seconds(self, microbatches: float) -> float:
        return microbatches * sum(self.passes.values()) + self.opening + self.closing


def expect_seconds(what: str, stated: float, expected: float, among: float = 0) -> None:
    """A difference of large times is only as exact as those are."""
    slack = RELATIVE_TOLERANCE * among
    is_close = math.isclose(stated, expected, rel_tol=RELATIVE_TOLERANCE, abs_tol=slack)
    expect(is_close, f"{what} is {stated}, expected {expected}")


def sends(plan: Plan) -> list[Cost]:
    """By output, in the whole step."""
    return [
        times(plan.microbatches if index in plan.stage.sent else 1, stated_cost(output.send))
        for index, output in enumerate(plan.response.outputs)
    ]


def costs_by_kind(plan: Plan, kinds: dict[str, str]) -> Iterator[tuple[str, Cost]]:
    """All that a step pays for, under the names of PlanSummary.Time."""
    roles = {plan.response.FORWARD: "forward", plan.response.REPLAY: "recomputation"}
    for node in plan.nodes:
        yield roles.get(node.role, "backward"), times(plan.microbatches, node.kernel_cost)
    for read in plan.reads():
        yield kinds[read.name], times(plan.repeats(read), read.cost)
    for output, send in zip(plan.response.outputs, sends(plan), strict=True):
        yield "optimizer", Cost(compute_seconds=output.optimizer_seconds)
        yield "sends", send


def _check_optimizer(plan: Plan) -> None:
    state, rate = state_bytes(plan), plan.request.cluster.memory_bytes_per_second
    for output, read in zip(plan.response.outputs, plan.outputs, strict=True):
        name, touched = output.gradient_of, 0
        if name in state:
            stored = busiest_bytes(plan.tensors[name], plan.mesh) + state[name]
            touched = 2 * stored + busiest_bytes(read.needed, plan.mesh)
        if touched and not rate:
            # A preset's rate is not known here, but it is the same for every parameter.
            rate = touched / output.optimizer_seconds
        what = f"optimizer_seconds of {output.name!r}"
        expect_seconds(what, output.optimizer_seconds, touched and touched / rate)


def _stage_time(timeline: Timeline) -> StageTime:
    plan, beside = timeline.plan, timeline.beside()
    # By phase, and whether they are paid once.
    exposed, hidden = collections.defaultdict(float), collections.defaultdict(float)
    for action in timeline.actions:
        if action.overlapped:
            hidden[beside[action], action.once] += action.seconds
        else:
            exposed[action.phase, action.once] += action.seconds
    passes, once = dict.fromkeys(timeline.passes, 0.0), [0.0, 0.0]
    for key, phases in timeline.passes.items():
        for phase in phases:
            usual, first = (
                max(exposed[phase, False] + CONTENTION * traffic, traffic)
                for traffic in (hidden[phase, False], hidden[phase, False] + hidden[phase, True])
            )
            passes[key] += usual
            once[phase.backward] += first - usual + exposed[phase, True]
    for index, output in enumerate(plan.response.outputs):
        once[True] += output.optimizer_seconds
        if transfer := plan.stage.sent.get(index):
            is_gradient = transfer.to_chunk < transfer.from_chunk
            passes[transfer.from_chunk, is_gradient] += output.send.seconds
        else:
            once[True] += output.send.seconds
    return StageTime(passes, *once, total(c for _, c in costs_by_kind(plan, timeline.kinds)))


def _check_cost(stated: cost_pb2.Cost, cost: Cost, busy: float, step: float) -> None:
    expected = cost._asdict() | {
        "seconds": step,
        "hidden_seconds": cost.seconds - busy,
        "idle_seconds": step - busy,
    }
    for field, value in expected.items():
        among = step * (field in ("hidden_seconds", "idle_seconds"))
        expect_seconds(f"the plan's cost.{field}", getattr(stated, field), value, among)


def check_time(timeline: Timeline) -> StageTime:
    """Of a plan without a pipeline, or of one stage."""
    plan, beside = timeline.plan, timeline.beside()
    for action in timeline.actions:
        if action.kind:
            wanted = plan.request.training.overlap and action in beside
            name = action.makes[0].name
            expect(action.overlapped == wanted, f"{name!r} should have overlapped {wanted}")
    idle = [read.name for read in plan.reads() if read.overlapped and not read.steps]
    expect(not idle, f"{idle} are overlapped, but have no steps")
    _check_optimizer(plan)
    time = _stage_time(timeline)
    seconds = time.seconds(plan.microbatches)
    _check_cost(plan.response.cost, time.cost, seconds, seconds)
    return time


def _scheduled_seconds(plan: Plan, stages: Sequence[StageTime]) -> float:
    last = len(plan.response.pipeline.chunks) - 1

    def neighbour(_: Stage, of: Pass) -> list[Pass]:
        chunk = of.chunk + (1 if of.backward else -1)
        return [of._replace(chunk=chunk)] if 0 <= chunk <= last else []

    clocks, ends = [stage.opening for stage in stages], {}
    for part, run in in_running_order(plan, neighbour):
        index = part.stage.index
        start = max([clocks[index], *(ends[other] for other in neighbour(part.stage, run))])
        clocks[index] = ends[run] = start + stages[index].passes[run[:2]]
    return max(clock + stage.closing for clock, stage in zip(clocks, stages, strict=True))


def check_pipeline_time(plan: Plan, stages: Sequence[StageTime]) -> None:
    response, count = plan.response, plan.microbatches
    for number, chunk in enumerate(response.pipeline.chunks):
        for backward, field in enumerate(("forward_seconds", "backward_seconds")):
            seconds = stages[chunk.stage].passes[number, bool(backward)]
            expect_seconds(f"chunks[{number}].{field}", getattr(chunk, field), seconds)
    virtual = len(response.pipeline.chunks) // len(stages)
    slots = count + (len(stages) - 1) / virtual
    shares = [stage.seconds(slots) / slots for stage in stages]
    closed_form = (count - 1 / virtual) * max(shares) + sum(shares) / virtual
    expect(at_most(response.lower_bound_seconds, closed_form), "it beats its bound")
    step = max(closed_form, _scheduled_seconds(plan, stages))

    # Of stages that are equally busy, any may be taken.
    busy = max(stage.seconds(count) for stage in stages)
    busiest = min(
        (stage for stage in stages if at_most(busy, stage.seconds(count))),
        key=lambda stage: abs(stage.cost.compute_seconds - response.cost.compute_seconds),
    )
    _check_cost(response.cost, busiest.cost, busy, step)
    expect_seconds("the bubble", response.pipeline.bubble, 1 - busy / step, among=1)
