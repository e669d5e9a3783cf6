"""Checks a call against the one that was planned, and takes this process's part of it."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardplan.errors import InvalidArgumentError
from shardplan.torch._runtime.dtensors import is_placed
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.layout import Layout, own_copy, shard_of


class PlannedCall:
    """It does not matter whether an argument is given by position, by name or by default."""

    def __init__(
        self, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._signature = signature
        self._expected = self._by_field(args, kwargs)
        leaves = pytree.tree_leaves((tuple(args), dict(kwargs)))
        fields = {id(leaf): field for field, leaf in self._expected.items()}
        self._fields = [fields[id(leaf)] if torch.is_tensor(leaf) else None for leaf in leaves]

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor | None]:
        """One for each leaf of the planned call, and None where that is no tensor."""
        given = self._by_field(args, kwargs)
        for field in {**self._expected, **given}:
            got, expected = (_describe(leaves, field) for leaves in (given, self._expected))
            if got != expected:
                raise InvalidArgumentError(
                    f"{field}: got {got}, but the plan is for {expected}; "
                    "a plan holds for one shape of call"
                )
        tensors = {field: given[field] for field in self._fields if field is not None}
        for field, tensor in tensors.items():
            if tensor.is_meta:
                raise InvalidArgumentError(f"{field}: got a meta tensor, which has no values")
            if tensor.requires_grad and torch.is_grad_enabled():
                raise InvalidArgumentError(
                    f"{field}: requires a gradient, but a plan gives only parameters one; detach it"
                )
        return [None if field is None else tensors[field] for field in self._fields]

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


def describe(tensor: torch.Tensor | Layout) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def own_shard(grid: Grid, layout: Layout, tensor: torch.Tensor) -> torch.Tensor:
    """Of a whole tensor, or of a DTensor in any placement."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        if is_placed(tensor, grid, layout):
            return tensor.to_local()
        tensor = tensor.full_tensor()
    return shard_of(tensor, layout.block(grid.coordinate)).to(grid.device).contiguous()


def check_same_batch(grid: Grid, tensors: Mapping[str, torch.Tensor]) -> None:
    """A batch per rank, as is usual with DDP, would give a plausible loss of no batch at all."""
    if grid.everyone.handle is None or not tensors:
        return
    own = {name: _checksum(t) for name, t in tensors.items() if not isinstance(t, DTensor)}
    total = torch.tensor([sum(own.values()) % (2**31 - 1)], dtype=torch.int32, device=grid.device)
    if grid.everyone.all_gather(total, 1).eq(total).all():
        return
    (first, expected), *others = grid.collect(own).items()
    for rank, other in others:
        for name in tensors:
            if other.get(name) != expected.get(name):
                raise InvalidArgumentError(
                    f"{name}: differs between rank {first} and rank {rank}; pass the whole batch "
                    "on every rank, or a DTensor made of each rank's part"
                )


def _checksum(tensor: torch.Tensor) -> int:
    """Of its bytes, weighted by position. It stays on the tensor's device."""
    data = own_copy(tensor.detach()).view(-1).view(torch.uint8)
    words = torch.nn.functional.pad(data, (0, -len(data) % 4)).view(torch.int32)
    return int((words * torch.arange(1, len(words) + 1, device=words.device)).sum())
