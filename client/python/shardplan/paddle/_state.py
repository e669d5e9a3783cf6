"""Sees and undoes what Python code does to lists, dicts and attributes."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

Entries = list[tuple[Any, Any]]


def entries(holder: Any) -> Entries:
    """What it holds directly, by key, index or field. A leaf holds nothing."""
    if isinstance(holder, dict):
        return list(holder.items())
    if isinstance(holder, tuple | list | set | collections.deque):
        return list(enumerate(holder))
    if not dataclasses.is_dataclass(holder) or isinstance(holder, type):
        return []
    fields = [field.name for field in dataclasses.fields(holder)]
    names = dict.fromkeys([*fields, *getattr(holder, "__dict__", ())])
    return [(name, getattr(holder, name)) for name in names if hasattr(holder, name)]


def refill(holder: Any, wanted: Entries) -> None:
    """The inverse of `entries`."""
    if isinstance(holder, dict | list | set | collections.deque):
        holder.clear()
        for key, item in wanted:
            if isinstance(holder, dict):
                holder[key] = item
            else:
                holder.add(item) if isinstance(holder, set) else holder.append(item)
        return
    for name, _ in entries(holder):
        object.__delattr__(holder, name)
    for name, item in wanted:
        object.__setattr__(holder, name, item)


def walk(tree: Any, path: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The tree and all that it holds, with paths such as "batch.ids"."""
    yield path, tree
    for key, item in () if id(tree) in above else entries(tree):
        yield from walk(item, f"{path}.{key}", (*above, id(tree)))


class Snapshot:
    """What each of some holders holds directly."""

    def __init__(self, holders: Iterable[Any]) -> None:
        self._before = [(holder, entries(holder)) for holder in holders]

    def changed(self) -> list[tuple[Any, Entries]]:
        """The holders that have changed since, each with what it held."""
        return [(x, held) for x, held in self._before if _ids(held) != _ids(entries(x))]

    def restore(self) -> None:
        for holder, held in self.changed():
            refill(holder, held)


def _ids(held: Entries) -> Entries:
    return [(key, id(item)) for key, item in held]
