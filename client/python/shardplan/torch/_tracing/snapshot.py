"""The Python state that a model's call reads, and so what its trace depends on.

It is found by following references from the model: the attributes that a trace saw being read,
the items of containers, and the closures and global variables of functions. A parameter's or
buffer's values are no part of it, since a plan takes them as inputs.
"""

import builtins
import collections
import contextvars
import dis
import functools
import logging
import operator
import os
import pickle
import random
import reprlib
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.tensor import DTensor

from shardplan.torch._tracing.assignments import NotKept
from shardplan.torch._tracing.checksum import checksum
from shardplan.torch._tracing.probes import Probes
from shardplan.torch._tracing.results import PLAIN_TYPES

Reads = dict[type, set[str]]
"""By class, the attributes that a call read of its instances. ALL_ATTRIBUTES may be one."""

ALL_ATTRIBUTES = "__dict__"
UNSET = type("Unset", (), {"__repr__": lambda _: "unset"})()

PLAIN = (*PLAIN_TYPES, torch.device, numpy.generic, range, type(UNSET))
_PICKLED = (numpy.ndarray, numpy.random.RandomState, numpy.random.Generator, random.Random)
_OPAQUE = (
    *(logging.Logger, NotKept, torch._ops.OperatorBase, torch._ops.OpOverloadPacket),
    functools._lru_cache_wrapper,  # It would not notice a change either.
)
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_FOUNDATIONS = frozenset({*sys.stdlib_module_names, "numpy", "shardplan", "torch"})
_CHECKSUM = "the checksum of"
_REGISTRIES = ("_parameters", "_buffers", "_modules")
# Python and PyTorch call these without reading an instance's attribute.
_IMPLICIT_METHODS = ("__call__", "__getattr__", "__getitem__", "__iter__")
# What runs of a class that the call makes an instance of, without being named.
_CONSTRUCTED = frozenset({"__init__", "__call__", "forward"})
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Snapshot:
    """That state at one moment.

    Attributes:
        facts: The state by path. Equal facts give equal traces, whatever objects hold them.
    """

    def __init__(
        self,
        reads: Reads,
        model: torch.nn.Module,
        arguments: Iterable[object],
        overrides: Mapping[str, object] | None = None,
    ) -> None:
        """`overrides` take the place of the model's own attributes."""
        self.reads = reads
        self.facts: list[tuple[str, object]] = []
        self._model, self._overrides = model, dict(overrides or {})
        self._met: dict[int, tuple[str, object]] = {}
        self._followed: set[tuple[int, object]] = set()
        self._pending: collections.deque[Callable[[], None]] = collections.deque()
        # A reference must still give the same object, and a measure an equal one.
        self._references, self._measures = Probes(by_identity=True), Probes(by_identity=False)
        self._measure("the default dtype", _default_dtype, torch)
        self._measure("the hash of os.environ", _hash_of_items, os.environ._data)  # type: ignore[attr-defined]
        self._meet("model", model)
        for position, argument in enumerate(arguments):
            self._meet(f"argument {position}", argument)
        self._finish()

    def is_current(self) -> bool:
        """It is quick, and so says no if an object was replaced by an equal one."""
        return self._measures.hold() and self._references.hold()

    def changes(self, earlier: "Snapshot") -> list["Change"]:
        """In words. What only one of the two reaches follows from a change that is listed."""
        before = dict(earlier.facts)
        return [
            Change(path, before[path], fact)
            for path, fact in dict(self.facts).items()
            if before.get(path, fact) != fact
        ]

    def _finish(self) -> None:
        """Breadth first, so that everything gets its shortest path."""
        while self._pending:
            self._pending.popleft()()

    def _measure(self, path: str, measure: Callable[[Any], object], value: object) -> None:
        self.facts.append((path, self._measures.add(path, measure, value)))

    def _refer(
        self, path: str, get: Callable[..., Any], *arguments: object, names: Collection[str] = ()
    ) -> Any:
        value = self._references.add(path, get, *arguments, UNSET)
        self._meet(path, value, names)
        return value

    def _look_up(
        self, path: str, namespace: Mapping[str, Any], name: str, names: Collection[str] = ()
    ) -> Any:
        get = dict.get if isinstance(namespace, dict) else type(namespace).get
        return self._refer(path, get, namespace, name, names=names)

    def _is_new(self, owner: object, name: object) -> bool:
        is_new = (id(owner), name) not in self._followed
        self._followed.add((id(owner), name))
        return is_new

    def _meet(self, path: str, value: Any, names: Collection[str] = ()) -> None:
        """`names` are those in the code that refers to the value, if any does."""
        if isinstance(value, PLAIN):
            self.facts.append((path, _Text(repr(value))))
        elif isinstance(value, type | types.ModuleType):
            self.facts.append((path, value))
            self._pending.append(functools.partial(self._follow_namespace, value, names))
        elif id(value) in self._met:
            self.facts.append((path, _Text(self._met[id(value)][0])))
        else:
            self._met[id(value)] = path, value
            self.facts.append((path, type(value)))
            self._pending.append(functools.partial(self._follow, path, value))

    def _follow(self, path: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._follow_tensor(path, value)
        elif isinstance(value, _PICKLED):
            self._measure(f"the state of {path}", pickle.dumps, value)
        elif isinstance(value, set | frozenset):
            self._measure(f"the items of {path}", frozenset, value)
        elif isinstance(value, list | tuple | collections.deque):
            self._follow_sequence(path, value)
        elif isinstance(value, dict):
            self._follow_dict(path, value)
            if can_spy_on(type(value)):
                self._follow_object(path, value)
        elif isinstance(value, types.FunctionType):
            self._follow_function(path, value)
        elif isinstance(value, contextvars.ContextVar):
            self._refer(f"{path}.get()", contextvars.ContextVar.get, value)
        elif parts := _parts_of_callable(value):
            for name in parts:
                self._meet(f"{path}.{name}", getattr(value, name))
        elif isinstance(value, _OPAQUE) or not _has_attributes(type(value)):
            self.facts.append((path, _Identity(value)))
        else:
            self._follow_object(path, value)

    def _follow_tensor(self, path: str, tensor: torch.Tensor) -> None:
        self.facts.append(
            (path, _Text(f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"))
        )
        if isinstance(tensor, torch.nn.Parameter):
            self._measure(f"{path}.requires_grad", _REQUIRES_GRAD, tensor)
        # The model's own parameters and buffers are one of the first two.
        if not (isinstance(tensor, DTensor | FakeTensor) or tensor.is_meta or tensor.is_sparse):
            self._measure(f"{_CHECKSUM} {path}", _values_of, tensor)

    def _follow_sequence(self, path: str, items: Any) -> None:
        if isinstance(items, tuple):
            self.facts.append((f"len({path})", len(items)))
            for index, item in enumerate(items):
                self._meet(f"{path}[{index}]", item)
            return
        self._measure(f"len({path})", len, items)
        for index in range(len(items)):
            self._refer(f"{path}[{index}]", item_of, items, index)

    def _follow_dict(self, path: str, items: dict[Any, Any], owner: str | None = None) -> None:
        """The keys of a module's registry are attributes of their `owner`."""
        # A subclass may make or import what it is asked for.
        keys = dict.keys(items) if can_spy_on(type(items)) else items
        self._measure(f"the keys of {path}", tuple, keys)
        for key in keys:
            item = f"{path}[{key!r}]" if owner is None else f"{owner}.{key}"
            self._look_up(item, items, key)

    def _follow_function(self, path: str, function: types.FunctionType) -> None:
        code, variables = function.__code__, function.__globals__
        self.facts.append((path, _Identity(code)))
        if is_foundation(module := variables.get("__name__", "")):
            self._meet(f"{path}.__wrapped__", getattr(function, "__wrapped__", None))
            return
        names = _names_in(code) | _CONSTRUCTED
        for name in _operands(code, "IMPORT_NAME"):
            if name in sys.modules:
                self._meet(name, sys.modules[name], names)
        for name in _operands(code, "_GLOBAL"):
            if (name in variables or name not in vars(builtins)) and self._is_new(variables, name):
                self._look_up(f"{module}.{name}", variables, name, names)
            elif isinstance(variables.get(name), type | types.ModuleType):
                self._meet(f"{module}.{name}", variables[name], names)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._refer(f"{name} in {path}", _contents, cell, names=names)
        self._meet(f"the defaults of {path}", function.__defaults__)

    def _follow_namespace(self, owner: type | types.ModuleType, names: Collection[str]) -> None:
        """A class or a Python module. Nothing sees their attributes being read, so names tell."""
        for part in owner.__mro__ if isinstance(owner, type) else (owner,):
            if not is_foundation(part.__module__ if isinstance(part, type) else part.__name__):
                for name in vars(part):
                    is_data = not (name.startswith("_") or callable(vars(part)[name]))
                    if name in names if names else is_data:
                        self._follow_member(part, name, names)

    def _follow_member(self, owner: Any, name: str, names: Collection[str] = ()) -> None:
        if self._is_new(owner, name):
            value = self._look_up(f"{owner.__name__}.{name}", vars(owner), name, names)
            if isinstance(owner, type) and isinstance(value, types.FunctionType):
                self._follow_namespace(owner, _names_in(value.__code__))  # As `type(self).rate`.

    def _follow_object(self, path: str, value: object) -> None:
        kind = type(value)
        self._references.add(path, type, value)
        self._follow_namespace(kind, _IMPLICIT_METHODS)
        if isinstance(value, torch.nn.Module):
            self.facts.append((path, _Identity(value)))  # An equal one has other weights.
            for name in _REGISTRIES:
                self._is_new(value, name)
                self._follow_dict(f"{path}.{name}", vars(value)[name], owner=path)
        for name in sorted(self.reads.get(kind, ())) if can_spy_on(kind) else [ALL_ATTRIBUTES]:
            self._follow_attribute(path, value, name)

    def _follow_attribute(self, path: str, owner: object, name: str) -> None:
        if not self._is_new(owner, name):
            return
        attributes: Mapping[str, Any] = getattr(owner, "__dict__", {})
        if name == ALL_ATTRIBUTES:
            self._measure(f"the attributes of {path}", tuple, attributes)
            for other in attributes:
                self._follow_attribute(path, owner, other)
            return
        if owner is self._model and name in self._overrides:
            attributes = self._overrides
        classes = [kind for kind in type(owner).__mro__ if name in vars(kind)]
        if classes and isinstance(vars(classes[0])[name], types.MemberDescriptorType):
            self._refer(f"{path}.{name}", getattr, owner, name)
        elif not any(name in attributes.get(registry, ()) for registry in _REGISTRIES):
            self._look_up(f"{path}.{name}", attributes, name)
        for kind in classes:  # All of them, because of `super()`.
            self._follow_member(kind, name)


class Change(str):
    """A fact that has changed, in words.

    Attributes:
        now: What it has become.
    """

    path: str
    now: object

    def __new__(cls, path: str, before: object, now: object) -> "Change":
        change = super().__new__(cls, f"{path} was {_shown(before)}, and is {_shown(now)}")
        change.path, change.now = path, now
        return change

    @property
    def is_of_values(self) -> bool:
        """Whether it is those of a tensor that have changed, which no graph shows."""
        return self.path.startswith(_CHECKSUM)


class _Text(str):
    """A fact that is shown without quotes."""

    __repr__ = str.__str__


class _Identity:
    """A fact about an object that equals only itself."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value

    def __repr__(self) -> str:
        if isinstance(self._value, types.CodeType):
            return f"the function {self._value.co_name}"
        return f"a {type(self._value).__name__}"


def is_foundation(module: str | None) -> bool:
    """Whether a Python module is one whose variables are taken to be no part of any model."""
    return (module or "").partition(".")[0] in _FOUNDATIONS


def can_spy_on(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def _has_attributes(kind: type) -> bool:
    return bool(kind.__dictoffset__) or hasattr(kind, "__slots__") or kind is threading.local


def _parts_of_callable(value: object) -> tuple[str, ...]:
    if isinstance(value, types.MethodType):
        return "__self__", "__func__"
    if isinstance(value, types.BuiltinMethodType) and isinstance(value.__self__, _PICKLED):
        return ("__self__",)
    if isinstance(value, functools.partial):
        return "func", "args", "keywords"
    if isinstance(value, property):
        return ("fget",)
    if isinstance(value, staticmethod | classmethod):
        return ("__wrapped__",)
    return ()


def _nested(code: types.CodeType) -> list[types.CodeType]:
    """With its lambdas, comprehensions and inner functions."""
    return [code, *(y for x in code.co_consts if isinstance(x, types.CodeType) for y in _nested(x))]


@functools.cache
def _names_in(code: types.CodeType) -> frozenset[str]:
    return frozenset(name for part in _nested(code) for name in part.co_names)


@functools.cache
def _operands(code: types.CodeType, instruction: str) -> list[str]:
    """Of the instructions whose names end so."""
    instructions = (x for part in _nested(code) for x in dis.get_instructions(part))
    return sorted({x.argval for x in instructions if x.opname.endswith(instruction)})


def _default_dtype(library: Any) -> object:
    return library.get_default_dtype()


def _values_of(tensor: torch.Tensor) -> object:
    """Its version would not show a write through `.data` or NumPy."""
    return tensor.shape, tensor.dtype, checksum(tensor)


def _hash_of_items(items: Mapping[object, object]) -> int:
    """An error shows facts, and these may be secrets."""
    return hash(frozenset(items.items()))


def item_of(items: list[object], index: int, default: object) -> object:
    return items[index] if index < len(items) else default


def _contents(cell: types.CellType, default: object) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return default


def _shown(fact: object) -> str:
    if isinstance(fact, type):
        return f"a {fact.__name__}"
    return repr(fact) if isinstance(fact, _Text | _Identity) else reprlib.repr(fact)
