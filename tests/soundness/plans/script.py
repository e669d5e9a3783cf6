"""The order in which a runtime runs, issues and awaits a microbatch's actions, and frees memory."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tests.soundness.plans.timeline import Action, Buffer, Timeline

# On the compute stream, on the communication stream, and from the one for the other.
RUN, ISSUE, AWAIT = range(3)


class Instruction(NamedTuple):
    verb: int
    action: Action
    # Before it, and after it.
    allocates: list[Buffer]
    frees: list[Buffer]


class Script:
    """Its passes go by their chunk, and by whether they are backward."""

    def __init__(self, timeline: Timeline, skipped: Iterable[Action]) -> None:
        self._started = set(skipped)
        self._in_flight: list[Action] = []
        self._deferred: list[Action] = []
        self.passes: dict[tuple[int, bool], list[Instruction]] = {}
        for key, phases in timeline.passes.items():
            self._written = self.passes[key] = []
            self._write_pass(list(phases.values()))
        # The caller's inputs, which the microbatch holds from its first pass to its last.
        self.data = [
            buffer
            for name, buffer in timeline.inputs.items()
            if not buffer.lasting and name not in timeline.plan.stage.received
        ]
        # By pass, the outputs and the data that are freed after its sends.
        self.released: dict[tuple[int, bool], list[Buffer]] = collections.defaultdict(list)
        self._write_frees(timeline)

    def _write_pass(self, phases: Sequence[list[Action]]) -> None:
        for phase, following in itertools.pairwise([*phases, []]):
            due = [action for action in self._in_flight if action.kind == "gradients"]
            for action in [action for action in self._in_flight if action.kind == "weights"]:
                self._await(action)
            for action in following:
                if action.overlapped and action.kind == "weights":
                    self._start(action)
            self._offer(phase, reduces=False)
            self._finish(due)
        while self._in_flight:
            self._finish(list(self._in_flight))

    def _offer(self, actions: Iterable[Action], reduces: bool = True) -> None:
        """What needs a gradient that is yet to be reduced is put off, and holds nothing up."""
        for action in actions:
            makers = [buffer.maker for buffer in action.uses]
            is_early = any(m in self._in_flight and m.kind == "gradients" for m in makers)
            waits = not reduces and action.kind == "gradients" if action.overlapped else is_early
            if waits or any(m in self._deferred for m in makers):
                self._deferred.append(action)
            else:
                self._start(action)

    def _finish(self, actions: Iterable[Action]) -> None:
        for action in actions:
            self._await(action)
        deferred, self._deferred = self._deferred, []
        self._offer(deferred)

    def _await(self, action: Action) -> None:
        if action in self._in_flight:
            self._in_flight.remove(action)
            self._written.append(Instruction(AWAIT, action, [], []))

    def _start(self, action: Action) -> None:
        """To send a computed weight early, it has to be computed early."""
        if action in self._started:
            return
        self._started.add(action)
        for maker in filter(None, (buffer.maker for buffer in action.uses)):
            self._start(maker)
            # The communication stream keeps its own order.
            if not action.overlapped:
                self._await(maker)
        if action.overlapped:
            self._in_flight.append(action)
        made = [b for b in (*action.makes, action.workspace) if b.bytes and not b.lasting]
        self._written.append(Instruction(ISSUE if action.overlapped else RUN, action, made, []))

    def _write_frees(self, timeline: Timeline) -> None:
        plan, order, trained = timeline.plan, list(self.passes), timeline.plan.trained()
        # By output or data, the last pass that needs it. Past the end, the optimizer does.
        ends = dict.fromkeys(self.data, len(order) - 1)
        for index, (action, buffer) in timeline.outputs.items():
            if plan.response.outputs[index].gradient_of in trained:
                end = len(order)
            else:
                is_backward = action.phase.backward or index not in plan.stage.sent
                end = order.index((action.phase.chunk, is_backward))
            ends[buffer] = max(end, ends.get(buffer, 0))
        seen = set()
        for number, key in reversed(list(enumerate(order))):
            for verb, action, _, frees in reversed(self.passes[key]):
                if verb == ISSUE:
                    continue
                for buffer in (*action.uses, *action.makes, action.workspace):
                    if buffer not in seen and ends.get(buffer, -1) < number and buffer.bytes:
                        frees.append(buffer)
                        ends.pop(buffer, None)
                    seen.add(buffer)
        for buffer, end in ends.items():
            if end < len(order):
                self.released[order[end]].append(buffer)
