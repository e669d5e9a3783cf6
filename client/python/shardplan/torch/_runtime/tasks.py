"""What a plan asks of one process, before it is decided when its collectives travel."""

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardplan.torch._one_f_one_b import Pass
from shardplan.torch._runtime.reshards import Collective
from shardplan.torch._runtime.schedule import Action, named


class Leeway(enum.Enum):
    """A weight depends on no data, and nothing but the optimizer waits for its gradient."""

    EARLY = enum.auto()
    LATE = enum.auto()


class Once(enum.Enum):
    """Work of a whole step: a parameter's copy, or the last reshard of its gradient."""

    OPENING = enum.auto()
    CLOSING = enum.auto()


class Travel(NamedTuple):
    """A collective that need not run where the plan has it.

    Attributes:
        overlapped: Whether the plan has it in flight beside another phase's kernels.
    """

    collective: Collective
    leeway: Leeway
    overlapped: bool


@dataclass(frozen=True, eq=False)
class Task:
    """An action, and when it may run.

    Attributes:
        during: The pass that the plan has it in.
        room: By how many bytes the plan is below its peak there.
        plain: What runs instead if no backward pass follows.
        travel: What the action runs, if that is such a collective.
    """

    action: Action
    during: Pass
    room: int
    plain: Action | None = None
    once: Once | None = None
    travel: Travel | None = None

    def without_backward(self) -> "Task":
        return dataclasses.replace(self, action=self.plain) if self.plain else self


def needed(tasks: Sequence[Task], registers: Iterable[int]) -> list[Task]:
    """Those that the registers depend on."""
    live, found = set(registers), []
    for task in reversed(tasks):
        if not live.isdisjoint(task.action.writes):
            found.append(task)
            live |= named(task.action.reads)
    return found[::-1]
