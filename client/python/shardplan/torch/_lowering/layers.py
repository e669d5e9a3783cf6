"""What the lowerings of a network's layers share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardplan.torch._lowering.builder import Builder
from shardplan.torch._lowering.kernel import Kernel, Local
from shardplan.torch._lowering.values import Spec, Value

WIDE = torch.float32
"""The dtype of statistics, and the least in which sums over many elements are taken."""


def placeholder(local: Local, slot: int, dtype: torch.dtype) -> torch.Tensor:
    """Zeros in the shape of a result's shard, which take no memory."""
    block = local.outputs[slot]
    assert block is not None
    return torch.zeros((), dtype=dtype, device=local.device).expand(block.shape)


def emit_layer(
    b: Builder,
    op: str,
    inputs: Sequence[Value | None],
    compute: Kernel,
    attrs: Mapping[str, object],
    *,
    result: Spec | None = None,
    saved: Sequence[Spec] = (),
) -> Value:
    """Adds a node, and returns its first result.

    Args:
        compute: Gives the first result.
        saved: The rule's other results, which only its gradient reads. They make the plan count
            what autograd keeps, so placeholders stand in for them.
    """

    def kernel(local: Local, *shards: torch.Tensor | None) -> Sequence[Any]:
        others = (placeholder(local, slot, spec.dtype) for slot, spec in enumerate(saved, 1))
        return [compute(local, *shards), *others]

    value = b.emit_many(op, inputs, kernel, attrs, [result or b.result, *saved])[0]
    assert value is not None
    return value


def recomputed(function: Callable[..., torch.Tensor]) -> Kernel:
    """The kernel for several cheap ops in one node. Like its rule, it saves only the operands."""
    return lambda _, *shards: _Recomputed.apply(function, *shards)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., torch.Tensor], *operands: Any) -> torch.Tensor:
        ctx.function = function
        ctx.save_for_backward(*operands)
        return function(*operands)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        operands = [
            x.detach().requires_grad_() if needed else x
            for x, needed in zip(ctx.saved_tensors, needs, strict=True)
        ]
        with torch.enable_grad():
            result = ctx.function(*operands)
        leaves = [x for x, needed in zip(operands, needs, strict=True) if needed]
        found = iter(torch.autograd.grad(result, leaves, gradients))
        return None, *(next(found) if needed else None for needed in needs)


def per_channel(b: Builder, weights: Value, x: Value) -> Value:
    """One weight per channel, shaped to broadcast against `x`, which is [batch, channels, ...]."""
    return b.reshape(weights, weights.shape + (1,) * (x.ndim - 2))
