"""Takes apart what a model returns."""

import dataclasses
import enum
import types
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

import torch
from torch.utils import _pytree as pytree

from shardplan.errors import InvalidArgumentError
from shardplan.torch._lowering.operators import has_known_shape

PLAIN_TYPES = (
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    enum.Enum,
    torch.dtype,
    torch.Size,
    type(None),
)


@dataclasses.dataclass(frozen=True)
class Fixed:
    """A result that is not a tensor."""

    value: object


@dataclasses.dataclass
class _Record:
    """An object that PyTorch cannot flatten. It unflattens as the object's own type."""

    kind: type
    attributes: dict[str, Any]


def _rebuild(values: Iterable[Any], context: tuple[type, tuple[str, ...]]) -> object:
    kind, names = context
    record: object = kind.__new__(kind)  # type: ignore[call-overload]
    for name, value in zip(names, values, strict=True):
        object.__setattr__(record, name, value)
    return record


pytree.register_pytree_node(
    _Record,
    lambda record: (list(record.attributes.values()), (record.kind, tuple(record.attributes))),
    _rebuild,
)


def _attributes(leaf: Any) -> dict[str, Any] | None:
    if isinstance(leaf, (torch.Tensor, *PLAIN_TYPES)):
        return None
    if dataclasses.is_dataclass(leaf):
        return {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}
    if isinstance(leaf, types.SimpleNamespace) or hasattr(leaf, "loss"):
        return dict(vars(leaf))
    advice = ": pass use_cache=False, or wrap the model in a module that drops the cache"
    hint = advice if "Cache" in type(leaf).__name__ else ""
    raise InvalidArgumentError(
        f"model: returned a {type(leaf).__name__}, expected tensors and plain values, "
        f"in tuples, lists, dicts or dataclasses{hint}"
    )


def flatten(returned: Any) -> tuple[list[Any], pytree.TreeSpec]:
    """The tensors and plain values, and how they nest."""
    leaves, tree = pytree.tree_flatten(returned)
    parts: list[Any] = []
    subtrees = []
    for leaf in leaves:
        attributes = _attributes(leaf)
        if attributes is None:
            inner, subtree = [leaf], pytree.tree_structure(0)
        else:
            inner, subtree = flatten(_Record(type(leaf), attributes))
        parts += inner
        subtrees.append(subtree)
    return parts, _graft(tree, iter(subtrees))


def _graft(tree: pytree.TreeSpec, subtrees: Any) -> pytree.TreeSpec:
    """Puts the next of `subtrees` in place of each leaf."""
    if tree.is_leaf():
        subtree: pytree.TreeSpec = next(subtrees)
        return subtree
    return pytree.TreeSpec(tree.type, tree.context, [_graft(x, subtrees) for x in tree.children()])


def find_loss(returned: Any) -> torch.Tensor | None:
    """A scalar: the result itself, its `.loss` or "loss", or a tuple's first with a gradient."""
    loss = getattr(returned, "loss", returned)
    if isinstance(loss, tuple | list):
        return next((x for x in loss if _is_scalar(x) and x.requires_grad), None)
    if isinstance(loss, Mapping):
        loss = loss.get("loss")
    return loss if _is_scalar(loss) else None


def _is_scalar(x: object) -> TypeGuard[torch.Tensor]:
    if not (isinstance(x, torch.Tensor) and has_known_shape(x)):
        return False
    return x.numel() == 1 and x.is_floating_point()
