"""Watches a traced call, to learn which Python state it reads."""

import io
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from shardplan.errors import InvalidArgumentError
from shardplan.torch._tracing.assignments import Assignment
from shardplan.torch._tracing.snapshot import (
    ALL_ATTRIBUTES,
    PLAIN,
    Reads,
    Snapshot,
    can_spy_on,
    item_of,
)
from shardplan.torch._tracing.writes import Writes, holds_activation

_OURS = ("torch", "shardplan")


class Recording(Snapshot):
    """A snapshot that grows while the call runs, each fact being taken before the call reads it.

    Attributes:
        seen: The attributes that the call has read.
    """

    def __init__(self, model: torch.nn.Module, arguments: Iterable[object]) -> None:
        self.seen: Reads = {}
        self.writes = Writes()
        self._spies = ExitStack()
        self._spied: set[type] = set()
        self._listener: int | None = None
        with outside_the_trace():
            super().__init__({}, model, arguments)

    @contextmanager
    def spying(self) -> Iterator[None]:
        """Goes around the call, and must follow the making of a recording."""
        with self._spies:
            self._listener = threading.get_ident()
            yield

    def changed(self) -> dict[str, bool]:
        """What the call read and then left otherwise: by path, whether as an `Assignment`."""
        with outside_the_trace():
            differences = (*self._measures.differences(), *self._references.differences())
        return {
            path: probe in (dict.get, item_of) and holds_activation(now)
            for path, probe, then, now in differences
            if not _is_alike(then, now)
        }

    def assignments(self) -> list[Assignment]:
        return list(self.writes.assignments(lambda x, name: (id(x), name) in self._followed))

    def _follow(self, path: str, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self.writes.watch(f"the globals of {path}", value.__globals__)
        self.writes.watch(path, value)
        super()._follow(path, value)

    def _follow_tensor(self, path: str, tensor: torch.Tensor) -> None:
        with nullcontext() if isinstance(tensor, FakeTensor) else outside_the_trace():
            super()._follow_tensor(path, tensor)

    def _follow_object(self, path: str, value: object) -> None:
        self.writes.watch(path, getattr(value, "__dict__", None), owner=value)
        if can_spy_on(kind := type(value)) and kind not in self._spied:
            self._spied.add(kind)
            spy = self._spy(kind, kind.__getattribute__)
            self._spies.enter_context(mock.patch.object(kind, "__getattribute__", spy))
        super()._follow_object(path, value)

    def _spy(self, kind: type, get: Callable[..., Any]) -> Callable[[object, str], Any]:
        def spy(owner: object, name: str) -> Any:
            if (id(owner), name) in self._followed or type(owner) is not kind:
                return get(owner, name)
            if self._listener != threading.get_ident() or id(owner) not in self._met:
                return get(owner, name)
            reader = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
            if name.startswith("__") and (name != ALL_ATTRIBUTES or reader in _OURS):
                return get(owner, name)
            self._note(owner, name)
            value = get(owner, name)
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                raise InvalidArgumentError(
                    f"model: reads the iterator {self._met[id(owner)][0]}.{name}, which a planned "
                    "model would never advance; pass its next value as an argument"
                )
            # A class may have other names for its attributes, as Hugging Face's configs do.
            attributes = getattr(owner, "__dict__", {})
            if name not in attributes and not hasattr(kind, name):
                for other in [other for other, held in attributes.items() if held is value]:
                    self._note(owner, other)
            return value

        return spy

    def _note(self, owner: object, name: str) -> None:
        listener, self._listener = self._listener, None
        try:
            if not self.writes.is_assigned(getattr(owner, "__dict__", {}), name):
                self.seen.setdefault(type(owner), set()).add(name)
                with torch._C.DisableTorchFunction():
                    self._follow_attribute(self._met[id(owner)][0], owner, name)
                    self._finish()
        finally:
            self._listener = listener


@contextmanager
def outside_the_trace() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def _is_alike(value: object, other: object) -> bool:
    """A submodule may be made anew in each call, as a loss often is."""
    return type(value) is type(other) and (
        isinstance(value, torch.nn.Module) or (isinstance(value, PLAIN) and value == other)
    )
