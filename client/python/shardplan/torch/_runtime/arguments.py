"""Checks a call against the one that was planned, and takes this process's part of it."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardplan.errors import InvalidArgumentError
from shardplan.torch._runtime.rank_order import check_order
from shardplan.torch._sharding import Sharding


class PlannedCall:
    """It does not matter whether an argument is given by position, by name or by default."""

    def __init__(
        self, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._signature = signature
        self._expected = self._by_field(args, kwargs)
        leaves = pytree.tree_leaves((tuple(args), dict(kwargs)))
        fields = {id(leaf): field for field, leaf in self._expected.items()}
        self._fields = [fields[id(leaf)] for leaf in leaves if torch.is_tensor(leaf)]

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        """In the order of the planned call's."""
        given = self._by_field(args, kwargs)
        for field in {**self._expected, **given}:
            got, expected = (_describe(leaves, field) for leaves in (given, self._expected))
            if got != expected:
                raise InvalidArgumentError(
                    f"{field}: got {got}, but the plan is for {expected}; "
                    "a plan holds for one shape of call, so give plan() the arguments that you use"
                )
        tensors = {field: given[field] for field in self._fields}
        for field, tensor in tensors.items():
            if tensor.is_meta:
                raise InvalidArgumentError(f"{field}: got a meta tensor, which has no values")
            if isinstance(tensor, DTensor):
                check_order(field, tensor)
            if tensor.requires_grad and torch.is_grad_enabled():
                raise InvalidArgumentError(
                    f"{field}: requires a gradient, but a plan gives only parameters one; detach it"
                )
        return list(tensors.values())

    def _by_field(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidArgumentError(f"the model's forward: {error}") from None
        bound.apply_defaults()
        named = dict(bound.arguments)
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                named.update(named.pop(name))
        return {
            name + pytree.keystr(path): leaf
            for name, value in named.items()
            for path, leaf in pytree.tree_flatten_with_path(value)[0]
        }


def _describe(leaves: Mapping[str, Any], field: str) -> str:
    if field not in leaves:
        return "no such argument"
    leaf = leaves[field]
    return describe(leaf) if isinstance(leaf, torch.Tensor) else repr(leaf)


def describe(tensor: torch.Tensor | Sharding) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
