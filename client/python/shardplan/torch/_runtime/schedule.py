"""A flat list of actions on numbered registers, each of which is freed after its last read."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

Registers = dict[int, Any]


@dataclass(frozen=True)
class Action:
    """Calls `run` with the registers that it reads. None is an absent operand or unread result."""

    run: Callable[..., Sequence[Any]]
    reads: Sequence[int | None]
    writes: Sequence[int | None]


class Schedule:
    """Each register is written once.

    Attributes:
        needs: The registers that must hold a value at the start.
    """

    def __init__(self, actions: Sequence[Action], kept: Iterable[int]) -> None:
        live = set(kept)
        self._actions: list[tuple[Action, set[int]]] = []
        for action in reversed(actions):
            reads, writes = _named(action.reads), _named(action.writes)
            self._actions.append((action, (reads | writes) - live))
            live.difference_update(writes)
            live.update(reads)
        self._actions.reverse()
        self.needs = frozenset(live)

    def run(self, registers: Registers) -> None:
        for action, dead in self._actions:
            _perform(action, registers)
            for register in dead:
                del registers[register]


def _perform(action: Action, registers: Registers) -> None:
    """A function of its own, so that no local variable outlives the action."""
    results = action.run(*[None if read is None else registers[read] for read in action.reads])
    for register, result in zip(action.writes, results, strict=False):
        if register is not None:
            registers[register] = result


def _named(registers: Iterable[int | None]) -> set[int]:
    return {register for register in registers if register is not None}
