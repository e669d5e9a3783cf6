"""A node's local computation, and what it knows of the process that runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch

WIDE = torch.float32
"""The dtype of statistics, and the least in which sums over many elements are taken."""

RUNNABLE_KERNELS: Mapping[str, Any] = {}
"""The arguments of `Graph.request` that say what these kernels can do."""

_ORIGIN = "_shardplan_origin"


@dataclass(frozen=True)
class Block:
    """The part of a tensor that one process holds. It may be empty."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]
    global_shape: tuple[int, ...]


class Local(Protocol):
    """What a kernel knows of the process that runs it, and needs to meet its obligations.

    Blocks go by slot. An absent operand or result has none.

    Attributes:
        microbatch: Which one the kernel runs on.
    """

    device: torch.device
    microbatch: int
    inputs: Mapping[int, Block]
    outputs: Mapping[int, Block]

    def all_reduce(self, tensor: torch.Tensor, reduce: Literal["sum", "max"]) -> torch.Tensor:
        """Over the mesh dims of KERNEL_COMMUNICATES, if any. Autograd does not see it."""
        ...


Kernel = Callable[..., torch.Tensor | Sequence[torch.Tensor | None]]
"""Takes a `Local` and one shard per operand of the node, None if absent, and gives its results.

It leaves its operands unchanged, and draws random numbers from the device's default generator.
Its autograd formula, applied to shards, is the kernel of the node's gradient op.
"""


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, WIDE)


def placeholder(local: Local, slot: int, dtype: torch.dtype) -> torch.Tensor:
    """Zeros in the shape of a result's shard, which take no memory."""
    return torch.zeros((), dtype=dtype, device=local.device).expand(local.outputs[slot].shape)


Remake = Callable[[torch.Tensor], torch.Tensor]


def transient(make: Remake, operand: torch.Tensor) -> torch.Tensor:
    """`make(operand)`, which the gradient's kernel makes again. Plans count it as scratch."""
    made = make(operand)
    vars(made)[_ORIGIN] = operand.detach(), make
    return made


def origin_of(tensor: torch.Tensor) -> tuple[torch.Tensor, Remake | None]:
    """What to save in place of `tensor`, and how to get it back from that."""
    origin: tuple[torch.Tensor, Remake | None] = getattr(tensor, _ORIGIN, (tensor.detach(), None))
    return origin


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
