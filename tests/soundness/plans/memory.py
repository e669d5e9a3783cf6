"""A plan's peak memory on the busiest process, by the rules of docs/guides/planning.md."""

import collections
import itertools
from typing import NamedTuple

from tests.soundness.plans.precision import total_state_bytes
from tests.soundness.plans.schedule import passes
from tests.soundness.plans.timeline import Buffer, Timeline

# Before and after all moments.
_START, _END = -1, 10**9


class Peak(NamedTuple):
    # By the kinds of PlanSummary.Memory.
    bytes: collections.Counter[str]
    node: int | None


def _lifetimes(timeline: Timeline) -> dict[Buffer, tuple[int, int]]:
    """In one microbatch, each buffer's first moment and its last."""
    stage, beside = timeline.plan.stage, timeline.beside()
    # By phase and by pass.
    starts, ends = {}, {}
    for now, moment in enumerate(timeline.moments):
        for key in moment.phase, moment.phase[:2]:
            starts.setdefault(key, now)
            ends[key] = now
    lifetimes: dict[Buffer, tuple[int, int]] = {}

    def hold(buffer: Buffer, first: int, last: int) -> None:
        """It is first held by whatever makes it. A reader that comes earlier has to wait."""
        so_far = (_START, _END) if buffer.lasting else lifetimes.get(buffer, (first, last))
        lifetimes[buffer] = so_far[0], max(last, so_far[1])

    for name, buffer in timeline.inputs.items():
        if name in stage.received:
            start = starts[stage.received[name].to_chunk, False]
            hold(buffer, start, start)
        else:
            hold(buffer, _START, _END)
    for action in timeline.actions:
        first = last = action.moment
        if action.overlapped:
            first, last = starts[beside[action]], ends[beside[action]]
        for buffer in action.uses:
            hold(buffer, action.moment, max(action.moment, last))
        for buffer in *action.makes, action.workspace:
            hold(buffer, first, last)
    for index, (action, buffer) in timeline.outputs.items():
        hold(buffer, action.moment, ends[action.phase[:2]] if index in stage.sent else _END)
    return lifetimes


def _of_other_microbatches(
    timeline: Timeline, lifetimes: dict[Buffer, tuple[int, int]]
) -> dict[int, collections.Counter[str]]:
    """By chunk, the most that the other microbatches in flight hold during any of its passes."""
    plan, moments = timeline.plan, timeline.moments
    turn = sum(not moment.phase.backward for moment in moments)
    saved = {chunk: collections.Counter() for chunk in plan.stage.chunks}
    for buffer, (first, last) in lifetimes.items():
        if _START < first < turn <= min(last, len(moments) - 1):
            saved[moments[first].phase.chunk][buffer.kind] += buffer.bytes
    in_flight, states = collections.Counter(), collections.defaultdict(set)
    for chunk, backward, _ in passes(plan.stage, plan.microbatches):
        in_flight[chunk] += not backward
        states[chunk].add(tuple(in_flight[other] - (other <= chunk) for other in saved))
        in_flight[chunk] -= backward

    def load(counts: tuple[int, ...]) -> collections.Counter[str]:
        held = collections.Counter()
        for count, kinds in zip(counts, saved.values(), strict=True):
            held.update({kind: count * size for kind, size in kinds.items()})
        return held

    def rank(counts: tuple[int, ...]) -> tuple[int, int, list[int]]:
        """Among equal loads, the summary has the most microbatches, spread most evenly."""
        return load(counts).total(), sum(counts), [-count for count in counts]

    return {chunk: load(max(some, key=rank)) for chunk, some in states.items()}


def memory_at_peak(timeline: Timeline) -> Peak:
    moments, lifetimes = timeline.moments, _lifetimes(timeline)
    held = collections.Counter(optimizer_state=total_state_bytes(timeline.plan))
    others = _of_other_microbatches(timeline, lifetimes)
    changes = [0] * (len(moments) + 1)
    for buffer, (first, last) in lifetimes.items():
        changes[max(first, 0)] += buffer.bytes
        changes[min(last + 1, len(moments))] -= buffer.bytes
    totals = [
        own + others[moment.phase.chunk].total()
        for own, moment in zip(itertools.accumulate(changes), moments, strict=False)
    ]
    peak = totals.index(max(totals)) if moments else 0
    for buffer, (first, last) in lifetimes.items():
        if first <= peak <= last:
            held[buffer.kind] += buffer.bytes
    if moments:
        held.update(others[moments[peak].phase.chunk])
    begun = sum(moment.node is not None for moment in moments[: peak + 1])
    return Peak(held, begun - 1 if begun else None)
