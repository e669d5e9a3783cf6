"""The order in which a pipeline's stages run their passes: Megatron-LM's 1F1B."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from shardplan.pipeline import Transfer
from shardplan.plan import Plan
from shardplan.torch._stages import stages_of


class Pass(NamedTuple):
    """The forward or the backward pass of one chunk."""

    chunk: int
    backward: bool


Slot = tuple[Pass, int]
"""A pass of one microbatch."""


def ends_of(transfer: Transfer) -> tuple[Pass, Pass]:
    """The pass that sends it, and the one that needs it."""
    backward = transfer.to_chunk < transfer.from_chunk
    return Pass(transfer.from_chunk, backward), Pass(transfer.to_chunk, backward)


def finishing_order(plan: Plan, transfers: Sequence[Transfer], trains: bool) -> list[Slot]:
    """Every stage's passes, in the order in which the plan expects them to end.

    All processes send and receive in this one order, so none can wait for another in a circle.
    """
    stages = len(stages_of(plan))
    awaited: dict[Pass, set[tuple[Pass, int]]] = collections.defaultdict(set)  # With their lags.
    for sender, receiver in map(ends_of, transfers):
        awaited[receiver].add((sender, 0))
        if not trains:  # No backward pass holds the sender back, and what it sent would pile up.
            awaited[sender].add((receiver, stages))

    def earlier(during: Pass, microbatch: int) -> list[Slot]:
        return [(other, microbatch - lag) for other, lag in awaited[during] if lag <= microbatch]

    queues = [collections.deque(_slots(plan, x, trains)) for x in range(stages)]
    clocks = [0.0] * len(queues)
    ends: dict[Slot, float] = {}
    while any(queues):
        count = len(ends)
        for stage, queue in enumerate(queues):
            while queue and all(slot in ends for slot in earlier(*queue[0])):
                slot = queue.popleft()
                start = max([clocks[stage], *(ends[other] for other in earlier(*slot))])
                ends[slot] = clocks[stage] = start + _seconds(plan, slot[0])
        assert len(ends) > count
    return sorted(ends, key=ends.__getitem__)


def _slots(plan: Plan, stage: int, trains: bool) -> list[Slot]:
    """Microbatches go through a stage's chunks in groups, of as many as there are stages."""
    stages, microbatches = stages_of(plan), range(plan.microbatches)
    chunks = range(stage, len(plan.response.pipeline.chunks) or 1, len(stages))
    forward, backward = (
        [
            (Pass(chunk, is_backward), microbatch)
            for first in microbatches[:: len(stages)]
            for chunk in sorted(chunks, reverse=is_backward)
            for microbatch in microbatches[first : first + len(stages)]
        ]
        for is_backward in (False, True)
    )
    if not trains:
        return forward
    ahead = stages[stage].warmup
    steady = [slot for pair in zip(forward[ahead:], backward, strict=False) for slot in pair]
    return forward[:ahead] + steady + backward[len(backward) - ahead :]


def _seconds(plan: Plan, during: Pass) -> float:
    if not plan.pipeline:
        return 0
    chunk = plan.pipeline.chunks[during.chunk]
    return chunk.backward_seconds if during.backward else chunk.forward_seconds
