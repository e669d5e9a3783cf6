"""A node's local computation, and what it knows of the process that runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch


@dataclass(frozen=True)
class Block:
    """The part of a tensor that one process holds. It may be empty."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]
    global_shape: tuple[int, ...]


class Local(Protocol):
    """What a kernel knows of the process that runs it, and needs to meet its obligations."""

    @property
    def device(self) -> torch.device: ...

    @property
    def inputs(self) -> Sequence[Block | None]: ...

    @property
    def outputs(self) -> Sequence[Block | None]: ...

    def all_reduce(self, tensor: torch.Tensor, reduce: Literal["sum", "max"]) -> torch.Tensor:
        """Over the mesh dims of KERNEL_COMMUNICATES, if any. Autograd does not see it."""
        ...


Kernel = Callable[..., torch.Tensor | Sequence[torch.Tensor | None]]
"""Takes a `Local` and one shard per operand of the node, None if absent, and gives its results.

It leaves its operands unchanged, and draws random numbers from the device's default generator.
Its autograd formula, applied to shards, is the kernel of the node's gradient op.
"""
