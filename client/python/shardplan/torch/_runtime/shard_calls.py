"""Runs an optimizer's arithmetic straight on the shards.

On the CPU, optimizers make about ten calls for each parameter, and DTensor takes longer to place
each of them than a small parameter takes to compute.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

_IN_PLACE = {"add_", "addcdiv_", "addcmul_", "div_", "lerp_", "mul_", "sub_"}
_NEW = {"__truediv__", "add", "div", "sqrt"}


def is_elementwise(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether each shard of the result is placed and typed like the same shard of all operands."""
    if not (name in _IN_PLACE or name in _NEW) or torch.is_grad_enabled() or not args:
        return False
    first = args[0]
    if not isinstance(first, DTensor) or type(first._local_tensor) is not torch.Tensor:
        return False
    spec = first._spec
    return (
        first.ndim > 0  # A new scalar goes to all stages.
        and first.is_floating_point()
        and first.is_contiguous()
        and not any(placement.is_partial() for placement in spec.placements)
        and all(_is_number(x) or (isinstance(x, DTensor) and x._spec == spec) for x in args[1:])
        and all(map(_is_number, kwargs.values()))
    )


def on_shards(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> DTensor:
    """Makes a call that `is_elementwise`."""
    first: DTensor = args[0]
    shard = func(*[x if _is_number(x) else x._local_tensor for x in args], **kwargs)
    if shard is not first._local_tensor:
        return DTensor(shard, first._spec, requires_grad=False)
    torch.autograd.graph.increment_version(first)
    return first


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
