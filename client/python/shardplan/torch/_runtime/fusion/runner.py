"""Runs a schedule as graphs that a backend has compiled, with the other actions between them."""

import collections
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch._inductor import config as inductor_config
from torch.utils._python_dispatch import _disable_current_modes

from shardplan.torch._runtime.fusion.draws import Layout
from shardplan.torch._runtime.fusion.recorder import Recorder, Recording, Result, Source
from shardplan.torch._runtime.schedule import Registers, Schedule, named
from shardplan.torch._runtime.tape import Tape

Function = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
Backend = Callable[[torch.fx.GraphModule, list[Any]], Function]


@dataclass(frozen=True)
class _Piece:
    """Does the work of some actions in a row, if the registers that it reads are as `expected`."""

    count: int
    expected: Mapping[int, Hashable]
    function: Function
    sources: Sequence[Source]
    results: Mapping[int, Result]
    dead: Sequence[int]

    def fits(self, registers: Registers) -> bool:
        return all(_kind(registers[x]) == kind for x, kind in self.expected.items())

    def run(self, registers: Registers) -> None:
        inputs = [_fetch(source, registers) for source in self.sources]
        for register, result in self.results.items():
            registers[register] = _fetch(result, registers) if isinstance(result, Source) else None
        for register in self.dead:
            del registers[register]
        outputs = self.function(inputs)
        for register, result in self.results.items():
            if isinstance(result, int):
                registers[register] = outputs[result]
            elif result is not None and not isinstance(result, Source):
                tape, kept = result
                registers[register] = tape.keeping([outputs[at] for at in kept])


class FusingRunner:
    """A `Runner`. A graph is recorded when it is first due, for the strides that it then meets."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._functions: dict[Hashable, Function] = {}
        # By the first action. None has that action run by itself.
        self._pieces: weakref.WeakKeyDictionary[Schedule, dict[int, list[_Piece | None]]]
        self._pieces = weakref.WeakKeyDictionary()

    def __call__(self, schedule: Schedule, registers: Registers) -> None:
        pieces = self._pieces.setdefault(schedule, collections.defaultdict(list))
        at = 0
        while at < len(schedule.actions):
            for piece in pieces[at]:
                if piece is None or piece.fits(registers):
                    break
            else:
                with _disable_current_modes():
                    piece = self._make_piece(schedule, at, registers)
                pieces[at].append(piece)
            if piece is None:
                schedule.run(registers, at, at + 1)
            else:
                piece.run(registers)
            at += piece.count if piece else 1

    def _make_piece(self, schedule: Schedule, start: int, registers: Registers) -> _Piece | None:
        actions, end = schedule.actions, start
        if not actions[start].is_pure:
            return None
        recorder = Recorder(registers)
        while end < len(actions) and actions[end].phase == actions[start].phase:
            if not (actions[end].is_pure and recorder.add(actions[end])):
                break
            end += 1
        if end == start:
            return None
        dead = set[int]().union(*schedule.dead[start:end])
        written = [x for action in actions[start:end] for x in action.writes if x is not None]
        recording = recorder.finish([register for register in written if register not in dead])
        return _Piece(
            end - start,
            {register: _kind(registers[register]) for register in recorder.read},
            self._compile(recorder, recording),
            recording.sources,
            recording.results,
            list(dead - named(written)),
        )

    def _compile(self, recorder: Recorder, recording: Recording) -> Function:
        graph, examples = recording.graph, recording.examples
        if not recording.computes:
            return graph.forward
        key = graph.code, tuple(map(Layout.of, examples)), recorder.is_repeated
        if key not in self._functions:
            # Processes that hold copies could time their ways to kernels that round differently.
            settings = {"deterministic": True} if recorder.is_repeated else {}
            with tracing(TracingContext(recorder.fake_mode)), inductor_config.patch(settings):
                self._functions[key] = self.backend(graph, [examples])
        return self._functions[key]


def _fetch(source: Source, registers: Registers) -> Any:
    held = registers[source.register]
    return source.pick(held) if source.pick else held


def _kind(held: object) -> Hashable:
    """All that a graph takes for granted of a register's value."""
    if isinstance(held, torch.Tensor):
        return held.shape, held.stride(), held.dtype
    if isinstance(held, Tape):
        return held.formula, *map(_kind, held.kept)
    return held is None
