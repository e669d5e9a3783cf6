"""A flat list of actions on numbered registers, each of which is freed after its last read."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

Registers = dict[int, Any]


@dataclass(frozen=True, eq=False)
class Action:
    """Calls `run` with the registers that it reads. None is an absent operand or unread result.

    Attributes:
        is_pure: Whether it only computes, and alike in each turn. It sends nothing, and
            draws only from the streams of the `Turn` that it reads.
        phase: It changes where the segment or the pass does.
        is_repeated: Whether other processes run it too, and must get the very same results.
    """

    run: Callable[..., Sequence[Any]]
    reads: Sequence[int | None]
    writes: Sequence[int | None]
    is_pure: bool = False
    phase: int = 0
    is_repeated: bool = False


class Schedule:
    """Each register is written once.

    Attributes:
        dead: By action, the registers that are freed after it.
        needs: The registers that must hold a value at the start.
    """

    def __init__(self, actions: Sequence[Action], kept: Iterable[int]) -> None:
        live = set(kept)
        self.actions = tuple(actions)
        self.dead: list[set[int]] = []
        for action in reversed(actions):
            reads, writes = named(action.reads), named(action.writes)
            self.dead.append((reads | writes) - live)
            live.difference_update(writes)
            live.update(reads)
        self.dead.reverse()
        self.needs = frozenset(live)

    def run(self, registers: Registers, start: int = 0, end: int | None = None) -> None:
        for action, dead in zip(self.actions[start:end], self.dead[start:end], strict=True):
            _perform(action, registers)
            for register in dead:
                del registers[register]


Runner = Callable[[Schedule, Registers], None]
"""`Schedule.run`, or something that has the same effect."""


def _perform(action: Action, registers: Registers) -> None:
    """A function of its own, so that no local variable outlives the action."""
    results = action.run(*[None if read is None else registers[read] for read in action.reads])
    for register, result in zip(action.writes, results, strict=False):
        if register is not None:
            registers[register] = result


def named(registers: Iterable[int | None]) -> set[int]:
    return {register for register in registers if register is not None}
