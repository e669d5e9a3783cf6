"""The arguments of one call of a model."""

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shardplan.errors import InvalidArgumentError
from shardplan.torch._lowering.values import is_inexact
from shardplan.torch._sharding import Sharding
from shardplan.torch._tracing.conditions import Condition
from shardplan.torch._tracing.results import PLAIN_TYPES

Shape = tuple[int, ...]


class Arguments:
    """It does not matter whether one is given by position, by name or by default.

    Attributes:
        leaves: By field, such as "input_ids" or "batch['x']".
        tensors: Those that are.
    """

    def __init__(
        self, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.signature, self.args, self.kwargs = signature, tuple(args), dict(kwargs)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidArgumentError(
                f"args and kwargs: do not fit the model's forward: {error}"
            ) from None
        bound.apply_defaults()
        named = dict(bound.arguments)
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                named.update(named.pop(name))
        self.leaves = {
            name + pytree.keystr(path): leaf
            for name, value in named.items()
            for path, leaf in pytree.tree_flatten_with_path(value)[0]
        }
        self.tensors = {field: x for field, x in self.leaves.items() if torch.is_tensor(x)}

    @functools.cached_property
    def described(self) -> dict[str, str]:
        """In words."""
        return {
            field: describe(leaf) if field in self.tensors else repr(leaf)
            for field, leaf in self.leaves.items()
        }

    @property
    def key(self) -> Hashable:
        """Equal for calls that trace alike. Modules that print alike may still differ."""
        code = {field: leaf for field, leaf in self.leaves.items() if callable(leaf)}
        return frozenset((self.described | code).items())

    @property
    def plain(self) -> dict[str, str]:
        """What is described of the values that are neither tensors nor code."""
        return {
            field: text
            for field, text in self.described.items()
            if not (field in self.tensors or callable(self.leaves[field]))
        }

    @property
    def fields(self) -> list[str]:
        """Of the tensors in `(args, kwargs)`, in that order. They must be distinct objects."""
        fields = {id(leaf): field for field, leaf in self.tensors.items()}
        return [fields[id(leaf)] for leaf in tensors_among(self.args, self.kwargs)]

    @property
    def integers(self) -> list[str]:
        """The fields of the tensors whose values a trace may read."""
        return [field for field, x in self.tensors.items() if not is_inexact(x.dtype)]

    def outline(self, shapes: Mapping[str, Shape] | None = None) -> "Arguments":
        """With a new tensor for each, even for one given twice. Some may get other shapes.

        Only whole tensors of integers keep their values, and the others are on the meta device.
        """
        for leaf in pytree.tree_leaves((self.args, self.kwargs)):
            _check_traceable(leaf)
        call = self._mapped(lambda x: x.detach() if _is_readable(x) else _blank(x, x.shape))
        return call.replacing({x: _blank(call.tensors[x], to) for x, to in (shapes or {}).items()})

    def replacing(self, tensors: Mapping[str, torch.Tensor]) -> "Arguments":
        """For an outline, with other tensors in some fields."""
        new = {id(self.tensors[field]): tensor for field, tensor in tensors.items()}
        return self._mapped(lambda x: new.get(id(x), x)) if new else self

    def keeping_values(self, fields: Collection[str]) -> "Arguments":
        """For an outline, with copies of the values in these fields, and with no others."""
        return self.replacing(
            {
                field: x.to("cpu", copy=True)
                if field in fields and not x.is_meta
                else _blank(x, x.shape)
                for field, x in self.tensors.items()
            }
        )

    def meets(self, conditions: Sequence[Condition], fields: Sequence[str]) -> bool:
        """`fields` are those of the call that was traced."""
        return all(x.holds([self.tensors[field] for field in fields]) for x in conditions)

    def difference(self, other: "Arguments") -> tuple[str, str, str] | None:
        return first_difference(self.described, other.described)

    def _mapped(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "Arguments":
        args, kwargs = pytree.tree_map_only(torch.Tensor, convert, (self.args, self.kwargs))
        return Arguments(self.signature, args, kwargs)


def first_difference(
    ours: Mapping[str, str], theirs: Mapping[str, str]
) -> tuple[str, str, str] | None:
    """A field, and what each of two described calls has there."""
    for field in {**theirs, **ours}:
        own, other = (x.get(field, "no such argument") for x in (ours, theirs))
        if own != other:
            return field, own, other
    return None


def tensors_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves((tuple(args), dict(kwargs))) if torch.is_tensor(x)]


def describe(tensor: torch.Tensor | Sharding) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def _is_readable(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return is_plain and not is_inexact(tensor.dtype)


def _blank(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return torch.empty(shape, dtype=like.dtype, device="meta")


def _check_traceable(leaf: object) -> None:
    """Another object's data would be taken for constants, and every later batch be ignored."""
    is_value = isinstance(leaf, (torch.Tensor, torch.device, *PLAIN_TYPES))
    if not (is_value or isinstance(leaf, torch.nn.Module) or inspect.isroutine(leaf)):
        raise InvalidArgumentError(
            f"args and kwargs: got a {type(leaf).__name__}, expected tensors and plain values, "
            "in tuples, lists, dicts, or types registered as by torch.export.register_dataclass"
        )
