"""The gradients of backward passes under `no_sync()`, which each process keeps to itself."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Protocol

import torch

from shardplan.torch._runtime.schedule import Runner


class Reducer(Protocol):
    def reduce(self, unreduced: list[torch.Tensor], runner: Runner) -> dict[str, torch.Tensor]: ...


class Unreduced:
    """No `.grad` can hold these, so one parameter's stands for them: to clear it clears them.

    Attributes:
        is_asked: Whether a call that starts now is under `no_sync()`.
    """

    def __init__(self) -> None:
        self.is_asked = False
        self._shards: list[torch.Tensor] = []
        self._plan: Reducer | None = None
        self._stand_in: torch.Tensor | None = None
        _all.add(self)

    def __deepcopy__(self, memo: object) -> "Unreduced":
        return Unreduced()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """The gradients of calls in this block reach `.grad` with the next call's outside it."""
        before, self.is_asked = self.is_asked, True
        try:
            yield
        finally:
            self.is_asked = before

    @property
    def parameter(self) -> torch.Tensor | None:
        """The one that stands for the gradients, if there are any."""
        if self._stand_in is not None:
            gradient = self._stand_in.grad
            if gradient is None or _memory_of(gradient) not in _standing:
                self._shards, self._stand_in = [], None
        return self._stand_in

    def describe(self) -> list[str]:
        """What all processes must agree on."""
        states = {"under no_sync()": self.is_asked, "after no_sync()": self.parameter is not None}
        return [words for words, holds in states.items() if holds]

    def reduce_unless_of(self, plan: Reducer, runner: Runner) -> dict[str, torch.Tensor]:
        """Another plan's cannot be added to, so they are made the parameters' gradients now."""
        if self.parameter is None or self._plan is None or self._plan is plan:
            return {}
        shards, self._shards, self._stand_in = self._shards, [], None
        return self._plan.reduce(shards, runner)

    def add_to(self, shards: list[torch.Tensor]) -> None:
        """It then holds none."""
        if self.parameter is not None and shards:
            torch._foreach_add_(shards, self._shards)
        self._shards, self._stand_in = [], None

    def hold(
        self, plan: Reducer, shards: list[torch.Tensor], trained: Iterable[torch.Tensor]
    ) -> None:
        self._plan = plan
        parameter = min(trained, key=torch.numel)
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        self._shards, self._stand_in = shards, parameter
        _standing.add(_memory_of(parameter.grad))


_all: weakref.WeakSet[Unreduced] = weakref.WeakSet()
_standing: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def note_zeroed(tensors: Iterable[torch.Tensor]) -> None:
    """Other writes, as by clipping or by a penalty's gradient, discard nothing."""
    for tensor in tensors if _standing else ():
        _standing.discard(_memory_of(tensor))


def _memory_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    """The same for a gradient and for its `.data`."""
    shard: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard.untyped_storage()


def standing_parameters() -> list[torch.Tensor]:
    """One of each model that has unreduced gradients."""
    return [parameter for held in _all if (parameter := held.parameter) is not None]
