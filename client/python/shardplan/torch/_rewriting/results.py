"""Takes out of a trace the large results that the user has not asked for."""

import dataclasses
import math
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree

from shardplan import _checks
from shardplan.errors import FailedPreconditionError
from shardplan.torch._lowering.values import Spec
from shardplan.torch._rewriting.draft import Draft
from shardplan.torch._tracing.results import PLAIN_TYPES, Fixed
from shardplan.torch._tracing.trace import LOSS, Trace

_LONGEST_SMALL_VECTOR = 1024


class NotKept:
    """Stands where a result would be. It can be passed on and printed, and any use of it raises."""

    def __init__(self, name: str, reason: str | None = None) -> None:
        self._name = name
        self._reason = reason or (
            f"With microbatches or a pipeline, a call gives a large result only if it is planned "
            f"with keep=[{name!r}], or else in eval() mode if there is room for it"
        )

    def __repr__(self) -> str:
        return f"<{self._name}: not kept>"

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # Libraries probe for their protocols.
            raise AttributeError(attribute)
        self._refuse()

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        used: NotKept = next(x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, cls))
        used._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise FailedPreconditionError(f"{self._name}: was not kept. {self._reason}")


for _method in (
    *("array", "bool", "complex", "contains", "float", "index", "int", "iter", "len", "getitem"),
    *("setitem", "abs", "invert", "neg", "pos", "eq", "ne", "lt", "le", "gt", "ge"),
    *(side + op for side in ("", "r") for op in ("add", "sub", "mul", "matmul", "pow", "mod")),
    *(side + op for side in ("", "r") for op in ("truediv", "floordiv", "and", "or", "xor")),
):
    setattr(NotKept, f"__{_method}__", NotKept._refuse)


def check_names(keep: Collection[str], traced: Trace) -> None:
    """Each must name a result, or a field that holds some."""
    paths = _paths(traced).values() if keep else ()
    known = list(dict.fromkeys(name for path in paths for name in _names(path)))
    for index, name in enumerate(keep):
        if name not in known:
            fields = [name for name in known if "." not in name]
            raise _checks.mismatch(f"keep[{index}]", name, f"one of the model's results: {fields}")


def result_name(traced: Trace, seed: int) -> str:
    """As the user knows it."""
    return "loss" if seed == LOSS else ".".join(_paths(traced)[seed])


def keeping(traced: Trace, keep: Collection[str]) -> Trace:
    """Without the other large results, and without the nodes that serve only those."""
    results = list(traced.results)
    for index, path in _paths(traced).items():
        output = results[index]
        assert isinstance(output, str)
        if not _is_small(traced.specs[output]) and set(keep).isdisjoint(_names(path)):
            results[index] = Fixed(NotKept(".".join(path)))
    dropped = [i for i, same in enumerate(map(operator.is_, results, traced.results)) if not same]
    if not dropped:
        return traced
    draft = Draft.of(traced)
    read = {traced.loss, *traced.updated.values(), *(x for x in results if isinstance(x, str))}
    draft.outputs = {name: whole for name, whole in draft.outputs.items() if name in read}
    needed = []
    for node in reversed(draft.nodes):
        if not read.isdisjoint(filter(None, node.outputs)):
            needed.append(node)
            read.update(node.inputs)
    draft.nodes = needed[::-1]
    for name in traced.constants.keys() - read:
        del draft.inputs[name]
    return draft.replacing(traced, f"without {dropped}", results=results)


def _is_small(spec: Spec) -> bool:
    return math.prod(spec.shape) <= (_LONGEST_SMALL_VECTOR if len(spec.shape) == 1 else 1)


def _names(path: tuple[str, ...]) -> list[str]:
    return [".".join(path[: end + 1]) for end in range(len(path))]


def _paths(traced: Trace) -> dict[int, tuple[str, ...]]:
    """By the position of each tensor among the results, the fields and indices that lead to it."""
    leaves = [x.value if isinstance(x, Fixed) else torch.empty(0) for x in traced.results]
    returned = pytree.tree_unflatten(leaves, traced.result_tree)
    found = {id(leaf): path for path, leaf in _tensors(returned, ())}
    return {
        index: found.get(id(leaf)) or (str(index),)
        for index, leaf in enumerate(leaves)
        if torch.is_tensor(leaf)
    }


def _tensors(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], torch.Tensor]]:
    fields: Mapping[Any, Any] = {}
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        fields = value
    elif isinstance(value, tuple | list):
        fields = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif dataclasses.is_dataclass(value):
        fields = {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
    elif not isinstance(value, PLAIN_TYPES):
        fields = getattr(value, "__dict__", {})
    for key, item in fields.items():
        yield from _tensors(item, (*path, str(key)))
