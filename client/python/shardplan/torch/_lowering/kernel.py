"""A node's local computation, and what it knows of the process that runs it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch

WIDE = torch.float32
"""The dtype of statistics, and the least in which sums over many elements are taken."""

_ORIGIN = "_shardplan_origin"


@dataclass(frozen=True)
class Block:
    """The part of a tensor that one process holds. It may be empty."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]
    global_shape: tuple[int, ...]


class Peers(Protocol):
    """The processes along the mesh dims of BALANCE_QUERIES or ROUTE_TOKENS, this one included.

    All of them must make the same calls. Autograd sees none. Lists follow one order of the peers,
    which need not be that of their blocks.

    Attributes:
        index: This process's position among them.
        mirror: That of the one whose coordinates along those dims are counted from the other end.
    """

    index: int
    mirror: int

    def blocks(self, slot: int) -> list[Block]:
        """What each one holds of an operand."""
        ...

    def swap(self, tensor: torch.Tensor) -> torch.Tensor:
        """The mirror's tensor, which has the same shape."""
        ...

    def all_gather(self, vector: torch.Tensor) -> torch.Tensor:
        """A row for each one."""
        ...

    def all_to_all(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """Sends each one so many of some contiguous rows. Returns what they send, end to end."""
        ...


class Local(Protocol):
    """What a kernel knows of the process that runs it, and needs to meet its obligations.

    Blocks go by slot. An absent operand or result has none.

    Attributes:
        microbatch: Which one the kernel runs on.
        peers: None unless the kernel trades queries or tokens with other processes.
    """

    device: torch.device
    microbatch: int
    inputs: Mapping[int, Block]
    outputs: Mapping[int, Block]
    peers: Peers | None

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


def random_state(device: torch.device) -> torch.Tensor:
    """That of the device's default generator."""
    state: torch.Tensor = _generators(device).get_rng_state()
    return state


@contextlib.contextmanager
def drawing_from(device: torch.device, state: torch.Tensor) -> Iterator[None]:
    """Lends the device's default generator, and leaves its own stream as it was."""
    before = random_state(device)
    _generators(device).set_rng_state(state)
    try:
        yield
    finally:
        _generators(device).set_rng_state(before)


def _generators(device: torch.device) -> Any:
    return torch if device.type == "cpu" else torch.get_device_module(device)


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
