"""Readings of Python state that can be taken again quickly, since every call of a model does so."""

import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class _Batch:
    """Those of one function, by argument, so that `map` takes them with no Python in between."""

    arguments: list[list[object]]
    paths: list[str] = field(default_factory=list)
    results: list[object] = field(default_factory=list)


class Probes:
    """Each is a call of a function, and what that first gave."""

    def __init__(self, by_identity: bool) -> None:
        """A later result must be the same object, or else only equal."""
        self._is_same = operator.is_ if by_identity else operator.eq
        self._batches: dict[Callable[..., object], _Batch] = {}

    def add(self, path: str, function: Callable[..., object], *arguments: object) -> Any:
        if function not in self._batches:
            self._batches[function] = _Batch([[] for _ in arguments])
        batch = self._batches[function]
        for column, argument in zip(batch.arguments, arguments, strict=True):
            column.append(argument)
        batch.paths.append(path)
        batch.results.append(function(*arguments))
        return batch.results[-1]

    def hold(self) -> bool:
        with torch._C.DisableTorchFunctionSubclass():
            return all(
                all(map(self._is_same, map(function, *batch.arguments), batch.results))
                for function, batch in self._batches.items()
            )

    def differences(self) -> Iterator[tuple[str, object, object, object]]:
        """The path, the function, the first result and the present one."""
        for function, batch in self._batches.items():
            present = itertools.starmap(function, zip(*batch.arguments, strict=True))
            for path, then, now in zip(batch.paths, batch.results, present, strict=True):
                if not self._is_same(then, now):
                    yield path, function, then, now
