"""What a traced call writes to the dicts, lists and objects that it can reach."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

from shardplan.torch._tracing.assignments import Assignment, not_kept
from shardplan.torch._tracing.snapshot import PLAIN, UNSET


@dataclass(frozen=True)
class _Watched:
    """`owner` is the object whose attributes the container holds, if any."""

    path: str
    container: Any
    before: dict[Any, object]
    owner: object

    def written(self) -> dict[Any, object]:
        return {k: x for k, x in _items(self.container) if self.before.get(k, UNSET) is not x}


class Writes:
    """Compares containers with how they were when the call first met them."""

    def __init__(self) -> None:
        self._watched: dict[int, _Watched] = {}
        self._caches: list[tuple[Any, int]] = []

    def watch(self, path: str, container: Any, owner: object = None) -> None:
        if isinstance(container, functools._lru_cache_wrapper):
            self._caches.append((container, container.cache_info().misses))
        elif isinstance(container, dict | list) and id(container) not in self._watched:
            self._watched[id(container)] = _Watched(path, container, dict(_items(container)), owner)

    def is_assigned(self, attributes: dict[str, object], name: str) -> bool:
        watched = self._watched.get(id(attributes))
        return bool(watched and watched.before.get(name, UNSET) is not attributes.get(name, UNSET))

    def assignments(self, was_read: Callable[[object, str], bool]) -> Iterator[Assignment]:
        """Of activations to anything, and of plain values to attributes that were not read."""
        for watched in self._watched.values():
            path, container, owner = watched.path, watched.container, watched.owner
            for key, value in watched.written().items():
                if holds_activation(value):
                    gone = not_kept(f"{path}[{key!r}]" if owner is None else f"{path}.{key}")
                    if isinstance(container, list):
                        key, gone = slice(None), [gone] * len(container)
                    yield Assignment(container, key, gone)
                elif owner is not None and not was_read(owner, key) and _is_plain(value):
                    yield Assignment(container, key, value)

    def take_back(self) -> None:
        """Empties the caches that the call filled with tensors that have no values."""
        for watched in self._watched.values():
            container, before, written = watched.container, watched.before, watched.written()
            if not holds_activation(written):
                continue
            if isinstance(container, list):
                container[:] = before.values()
                continue
            for key in written.keys() - before.keys():
                del container[key]
            container.update({key: before[key] for key in written.keys() & before.keys()})
        for cache, misses in self._caches:
            if cache.cache_info().misses != misses:
                cache.cache_clear()


def holds_activation(value: object) -> bool:
    """Itself, in containers, or in an object's attributes, as a distribution has them."""
    leaves = pytree.tree_leaves(value)
    plain_objects = (x for x in leaves if not isinstance(x, torch.Tensor) and not callable(x))
    leaves += pytree.tree_leaves([dict(getattr(x, "__dict__", {})) for x in plain_objects])
    return any(isinstance(x, FakeTensor) and not isinstance(x, torch.nn.Parameter) for x in leaves)


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    return list(dict.items(container) if isinstance(container, dict) else enumerate(container))


def _is_plain(value: object) -> bool:
    return all(isinstance(leaf, PLAIN) for leaf in pytree.tree_leaves(value))
