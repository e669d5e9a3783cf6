"""The 1F1B schedule, plain and interleaved: in which order each stage runs its passes."""

import collections
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tests.soundness.plans.plan import Plan, Stage, expect


class Pass(NamedTuple):
    chunk: int
    backward: bool
    microbatch: int


def warmup(stage: Stage, microbatches: int) -> int:
    later, chunks = stage.count - stage.index - 1, len(stage.chunks)
    if chunks == 1:
        return min(later, microbatches)
    return min(2 * later + (chunks - 1) * stage.count, microbatches * chunks)


def passes(stage: Stage, microbatches: int) -> list[Pass]:
    """Microbatches go through the chunks in groups, of as many as there are stages."""

    def sweep(backward: bool) -> list[Pass]:
        return [
            Pass(chunk, backward, microbatch)
            for first in range(0, microbatches, stage.count)
            for chunk in sorted(stage.chunks, reverse=backward)
            for microbatch in range(first, min(first + stage.count, microbatches))
        ]

    forward, backward, ahead = sweep(False), sweep(True), warmup(stage, microbatches)
    steady = [each for pair in zip(forward[ahead:], backward, strict=False) for each in pair]
    return forward[:ahead] + steady + backward[len(backward) - ahead :]


def senders(stage: Stage, of: Pass) -> list[Pass]:
    """The passes that send something to this one."""
    return [
        of._replace(chunk=transfer.from_chunk)
        for transfer in stage.received.values()
        if transfer.to_chunk == of.chunk and (transfer.from_chunk > of.chunk) == of.backward
    ]


def in_running_order(
    plan: Plan, awaited: Callable[[Stage, Pass], list[Pass]] = senders
) -> Iterator[tuple[Plan, Pass]]:
    """Every stage's passes, each after those before it in its stage and those that it awaits."""
    queues = [(p, collections.deque(passes(p.stage, plan.microbatches))) for p in plan.parts()]
    done: set[Pass] = set()
    while any(queue for _, queue in queues):
        before = len(done)
        for part, queue in queues:
            while queue and done.issuperset(awaited(part.stage, queue[0])):
                yield part, queue[0]
                done.add(queue.popleft())
        expect(len(done) > before, "the stages wait for each other forever")
