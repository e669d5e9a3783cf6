"""Plays a training step event by event, as a runtime would. It knows none of the formulas.

Each stage has a compute stream for its kernels and blocking collectives, and a communication stream
for the overlapped ones. A segment's weights are asked for one segment ahead, and awaited at its
start. Its gradients' reductions start at its end, and are awaited one segment later. Every
microbatch allocates its own buffers, and frees each after its last use.
"""

import collections
import itertools
import operator
from collections.abc import Iterable
from typing import NamedTuple

from tests.soundness.plans.plan import Plan, expect
from tests.soundness.plans.precision import total_state_bytes
from tests.soundness.plans.roles import check_roles
from tests.soundness.plans.schedule import Pass, in_running_order
from tests.soundness.plans.script import ISSUE, RUN, Script
from tests.soundness.plans.timeline import Action, Buffer, Timeline
from tests.soundness.plans.timing import CONTENTION


class Outcome(NamedTuple):
    seconds: float
    # By stage.
    peak_bytes: list[int]


class _Stage:
    def __init__(self, plan: Plan) -> None:
        self.plan, self._timeline = plan, Timeline(plan, check_roles(plan))
        # When the compute stream, and the communication stream, will have nothing left to do.
        self.now = self._quiet = 0.0
        self._done: dict[Action, float] = {}
        self._held: set[tuple[Buffer, int]] = set()
        actions, inputs = self._timeline.actions, self._timeline.inputs.values()
        lasting = [b for b in (*inputs, *(b for a in actions for b in a.makes)) if b.lasting]
        # Each change of the bytes that are held, with its time.
        self._changes = [(0.0, sum(b.bytes for b in lasting) + total_state_bytes(plan))]
        self._gathers = [action for action in actions if action.once and action.kind == "weights"]
        self._reductions = [a for a in actions if a.once and a.kind != "weights"]
        self._scripts: dict[tuple[bool, bool], Script] = {}
        # A later stage waits at the start and at the end of a step, and does its `once` work then.
        self._is_later = plan.stage.index > 0

    def allocate(self, buffer: Buffer, microbatch: int, time: float) -> None:
        if buffer.bytes and (buffer, microbatch) not in self._held:
            self._held.add((buffer, microbatch))
            self._changes.append((time, buffer.bytes))

    def _free(self, buffer: Buffer, microbatch: int) -> None:
        if (buffer, microbatch) in self._held:
            self._held.remove((buffer, microbatch))
            self._changes.append((self.now, -buffer.bytes))

    def buffer_named(self, name: str) -> Buffer:
        made = (buffer for action in self._timeline.actions for buffer in action.makes)
        return self._timeline.inputs.get(name) or next(b for b in made if b.name == name)

    def compute(self, seconds: float) -> None:
        """It gets on more slowly for as long as the other stream is busy."""
        shared = min(max(self._quiet - self.now, 0), seconds / (1 - CONTENTION))
        self.now += shared + (seconds - shared * (1 - CONTENTION))

    def _run_alone(self, actions: Iterable[Action]) -> None:
        for action in actions:
            for buffer in action.workspace, *(b for b in action.makes if not b.lasting):
                self.allocate(buffer, -1, self.now)
            self.compute(action.seconds)
            self._free(action.workspace, -1)

    def open(self) -> None:
        if self._is_later:
            self._run_alone(self._gathers)

    def close(self) -> None:
        if self._is_later:
            self._run_alone(self._reductions)

    def _script(self, microbatch: int) -> Script:
        gathers = microbatch == 0 and not self._is_later
        reduces = microbatch == self.plan.microbatches - 1 and not self._is_later
        if (gathers, reduces) not in self._scripts:
            skipped = ([] if gathers else self._gathers) + ([] if reduces else self._reductions)
            self._scripts[gathers, reduces] = Script(self._timeline, skipped)
        return self._scripts[gathers, reduces]

    def run(self, run: Pass) -> None:
        microbatch = run.microbatch
        if not run.backward and run.chunk == min(self.plan.stage.chunks):
            for buffer in self._script(microbatch).data:
                self.allocate(buffer, microbatch, self.now)
        for verb, action, allocates, frees in self._script(microbatch).passes[run[:2]]:
            for buffer in allocates:
                self.allocate(buffer, microbatch, self.now)
            if verb == RUN:
                self.compute(action.seconds)
            elif verb == ISSUE:
                self._quiet = self._done[action] = max(self._quiet, self.now) + action.seconds
            else:
                self.now = max(self.now, self._done[action])
            for buffer in frees:
                self._free(buffer, microbatch)

    def release(self, run: Pass) -> None:
        for buffer in self._script(run.microbatch).released[run[:2]]:
            self._free(buffer, run.microbatch)

    def peak_bytes(self) -> int:
        leaked = sorted({buffer.name for buffer, _ in self._held if buffer.kind != "gradients"})
        expect(not leaked, f"{leaked} are never freed")
        changes = sorted(self._changes, key=operator.itemgetter(0))
        return max(itertools.accumulate(change for _, change in changes))


def simulate(plan: Plan) -> Outcome:
    """Takes from the plan the time of each kernel, reshard, send and optimizer step alone."""
    stages, pipeline = [_Stage(part) for part in plan.parts()], plan.response.pipeline
    outgoing = collections.defaultdict(list)
    for transfer in pipeline.transfers:
        receiver = stages[pipeline.chunks[transfer.to_chunk].stage]
        key = transfer.from_chunk, transfer.to_chunk < transfer.from_chunk
        outgoing[key].append((transfer, receiver, receiver.buffer_named(transfer.name)))
    for stage in stages:
        stage.open()
    # By pass, when the last of what it receives is there.
    arrivals: dict[Pass, float] = collections.defaultdict(float)
    for part, run in in_running_order(plan):
        stage = stages[part.stage.index]
        stage.now = max(stage.now, arrivals[run])
        stage.run(run)
        for transfer, receiver, buffer in outgoing[run[:2]]:
            receiver.allocate(buffer, run.microbatch, stage.now)
            stage.compute(part.response.outputs[transfer.output].send.seconds)
            reader = run._replace(chunk=transfer.to_chunk)
            arrivals[reader] = max(arrivals[reader], stage.now)
        stage.release(run)
    for stage in stages:
        stage.close()

    for tied in pipeline.tied_parameters:
        group = {stages[pipeline.chunks[chunk].stage] for chunk in tied.chunks}
        start = max(stage.now for stage in group)
        for stage in group:
            name_of, outputs = stage.plan.stage.in_graph, stage.plan.response.outputs
            stage.now = start + sum(
                o.send.seconds for o in outputs if name_of(o.gradient_of) == tied.name
            )
    for stage in stages:
        stage.compute(sum(output.optimizer_seconds for output in stage.plan.response.outputs))
    return Outcome(max(stage.now for stage in stages), [stage.peak_bytes() for stage in stages])
