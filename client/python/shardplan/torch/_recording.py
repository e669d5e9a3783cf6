"""Watches a traced call: which Python state it reads, and which it changes."""

import copy
import functools
import io
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from shardplan.errors import InvalidArgumentError
from shardplan.torch._assignments import Assignment, NotKept
from shardplan.torch._results import PLAIN_TYPES
from shardplan.torch._snapshot import ALL_ATTRIBUTES, UNSET, Reads, Snapshot, can_spy_on

_OURS = ("torch", "shardplan")


class Recording(Snapshot):
    """A snapshot that grows while the call runs, each fact being taken before the call reads it."""

    def __init__(self, model: torch.nn.Module, arguments: Iterable[object]) -> None:
        self._spies = ExitStack()
        self._spied: set[type] = set()
        self._attributes: dict[int, tuple[str, object, dict[str, object]]] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._caches: list[tuple[Any, int]] = []
        self._listener: int | None = None
        self.seen: Reads = {}
        with _outside_the_trace():
            super().__init__({}, model, arguments)

    @contextmanager
    def spying(self) -> Iterator[None]:
        """Goes around the call, and must follow the making of a recording."""
        with self._spies:
            self._listener = threading.get_ident()
            yield

    def changed(self) -> list[str]:
        """The paths of what the call read, and then left otherwise."""
        with _outside_the_trace():
            differences = (*self._measures.differences(), *self._references.differences())
        return [path for path, then, now in differences if not _is_same(then, now)]

    def assignments(self) -> list[Assignment]:
        """To attributes that the call had not read."""
        return [
            Assignment(owner, name, value if _is_plain(value) else NotKept(f"{path}.{name}"))
            for path, owner, before in self._attributes.values()
            for name, value in vars(owner).items()
            if not _is_same(value, before.get(name, UNSET))
            and (id(owner), name) not in self._followed
        ]

    def take_back(self) -> None:
        """Empties the caches that the call filled with tensors that have no values."""
        for container, before in self._containers:
            old = dict(_items(before))
            new = {k: x for k, x in _items(container) if old.get(k, UNSET) is not x}
            if not any(isinstance(leaf, FakeTensor) for leaf in pytree.tree_leaves(new)):
                continue
            if isinstance(container, list):
                container[:] = before
                continue
            for key in new:
                del container[key]
            container.update({key: old[key] for key in new if key in old})
        for cache, misses in self._caches:
            if cache.cache_info().misses != misses:
                cache.cache_clear()

    def _follow(self, path: str, value: Any) -> None:
        if isinstance(value, functools._lru_cache_wrapper):
            self._caches.append((value, value.cache_info().misses))
        elif isinstance(value, types.FunctionType):
            self._remember(value.__globals__)
        elif isinstance(value, dict | list):
            self._remember(value)
        super()._follow(path, value)

    def _remember(self, container: Any) -> None:
        if self._is_new(container, Recording):
            contents = dict(_items(container)) if isinstance(container, dict) else [*container]
            self._containers.append((container, contents))

    def _follow_object(self, path: str, value: object) -> None:
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._attributes[id(value)] = path, value, copy.copy(attributes)
            self._remember(attributes)
        if can_spy_on(kind := type(value)) and kind not in self._spied:
            self._spied.add(kind)
            spy = self._spy(kind, kind.__getattribute__)
            self._spies.enter_context(mock.patch.object(kind, "__getattribute__", spy))
        super()._follow_object(path, value)

    def _spy(self, kind: type, get: Callable[..., Any]) -> Callable[[object, str], Any]:
        def spy(owner: object, name: str) -> Any:
            is_heard = type(owner) is kind and self._listener == threading.get_ident()
            if not is_heard or id(owner) not in self._met or (id(owner), name) in self._followed:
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
            attributes = self._attributes.get(id(owner), ("", owner, {}))[2]
            if name not in attributes and not hasattr(kind, name):
                for other in [other for other, held in attributes.items() if held is value]:
                    self._note(owner, other)
            return value

        return spy

    def _note(self, owner: object, name: str) -> None:
        listener, self._listener = self._listener, None
        try:
            if id(owner) in self._attributes:
                before = self._attributes[id(owner)][2]
                if vars(owner).get(name, UNSET) is not before.get(name, UNSET):
                    return  # The call itself has assigned it.
            self.seen.setdefault(type(owner), set()).add(name)
            with _outside_the_trace():
                self._follow_attribute(self._met[id(owner)][0], owner, name)
                self._finish()
        finally:
            self._listener = listener


@contextmanager
def _outside_the_trace() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():  # type: ignore[no-untyped-call]
        yield


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    return dict.items(container) if isinstance(container, dict) else enumerate(container)


def _is_plain(value: object) -> bool:
    return all(isinstance(leaf, PLAIN_TYPES) for leaf in pytree.tree_leaves(value))


def _is_same(value: object, other: object) -> bool:
    is_plain = type(value) is type(other) and isinstance(value, int | float | str | torch.Size)
    return value is other or (is_plain and value == other)
