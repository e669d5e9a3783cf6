"""Stops a model that would be traced again in every step."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from shardplan.errors import FailedPreconditionError
from shardplan.torch._runtime.optimizers import steps_taken

_MOST_VALUES_IN_A_ROW = 5


@dataclass
class _Streak:
    """The values that one thing has taken, each at most a step after the last."""

    values: set[str] = field(default_factory=set)
    step: int = 0
    call: int = 0


class Restlessness:
    """A value that comes back, as when an adapter is switched off and on, is not counted again."""

    def __init__(self) -> None:
        self._streaks: dict[str, _Streak] = collections.defaultdict(_Streak)
        self._steps = self._calls = 0
        self._optimizer_steps = steps_taken()

    def note_call(self) -> None:
        self._note_step()
        self._calls += 1

    def note_miss(self, changes: Sequence[str], arguments: Mapping[str, str]) -> None:
        self._note_step()
        values = {x.partition(" was ")[0]: x.rpartition(", and is ")[2] for x in changes}
        for path, value in (values | dict(arguments)).items():
            streak = self._streaks[path]
            if value in streak.values:
                continue
            # Without an optimizer, each call is a step.
            if (self._steps - streak.step or self._calls - streak.call) > 1:
                streak.values.clear()
            elif len(streak.values) >= _MOST_VALUES_IN_A_ROW:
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
