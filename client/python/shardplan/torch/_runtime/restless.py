"""Stops a model that would be traced again in every step."""

import collections
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.nn import Module

from shardplan.errors import FailedPreconditionError
from shardplan.torch._runtime.optimizers import steps_taken
from shardplan.torch._tracing.snapshot import Change

_MOST_VALUES = 5


@dataclass
class _Streak:
    """The values that one thing has taken, each at most a step after the last."""

    values: set[str] = field(default_factory=set)
    step: int = 0
    call: int = 0


class Restlessness:
    """A value that comes back, as when an adapter is switched off and on, is not counted again."""

    def __init__(self, most_choices: int) -> None:
        """A name or an integer argument may choose among tasks, so it may take that many."""
        self._most_choices = most_choices
        self._streaks: dict[str, _Streak] = collections.defaultdict(_Streak)
        self._steps = self._calls = 0
        self._optimizer_steps = steps_taken()

    def note_call(self) -> None:
        self._note_step()
        self._calls += 1

    def note_miss(self, changes: Sequence[Change], arguments: Mapping[str, object]) -> None:
        self._note_step()
        values = {x.path: repr(x.now) for x in changes}
        choices = {path for path, value in values.items() if value.startswith(("'", '"'))}
        for name, leaf in arguments.items():
            if not torch.is_tensor(leaf):
                values[name] = (
                    f"{leaf!r} at {id(leaf):#x}" if isinstance(leaf, Module) else repr(leaf)
                )
                choices |= {name} if isinstance(leaf, int | str | enum.Enum) else set()
        for path, value in values.items():
            streak = self._streaks[path]
            if value in streak.values:
                continue
            # Without an optimizer, each call is a step.
            if (self._steps - streak.step or self._calls - streak.call) > 1:
                streak.values.clear()
            elif len(streak.values) >= (self._most_choices if path in choices else _MOST_VALUES):
                raise FailedPreconditionError(
                    f"model: would be traced again in every step, because {path} keeps changing, "
                    f"and is now {value}. Pass that as a tensor argument or keep it in a buffer, "
                    "or else keep it where the model does not read"
                )
            streak.values.add(value)
            streak.step, streak.call = self._steps, self._calls

    def _note_step(self) -> None:
        """Several optimizers may take one step between two calls."""
        self._steps += self._optimizer_steps != steps_taken()
        self._optimizer_steps = steps_taken()
