"""The values of a graph's inputs, and this process's part of each."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.distributed.tensor import DTensor

from shardplan.torch._runtime.grid import Grid
from shardplan.torch._sharding import Sharding, shard_of
from shardplan.torch._tracing.trace import Microbatches


@dataclass(frozen=True)
class Inputs:
    """All go by name.

    Attributes:
        state: The shards of the parameters and buffers, as they are stored.
        data: The whole call's other inputs: whole, or else DTensors that are placed as planned.
        constants: By those of them that never change, the shards that any call has taken.
    """

    grid: Grid
    microbatches: Microbatches
    state: Mapping[str, torch.Tensor]
    data: dict[str, torch.Tensor]
    constants: Mapping[str, dict[tuple[Sharding, int], torch.Tensor]]

    def shard(self, name: str, sharding: Sharding, microbatch: int) -> torch.Tensor:
        """Of one microbatch's data."""
        tensor, dim = self.data[name], self.microbatches.cuts.get(name)
        if isinstance(tensor, DTensor):
            return tensor.to_local()
        start = 0 if dim is None else microbatch * sharding.shape[dim]
        taken = self.constants.get(name, {})
        if (sharding, start) not in taken:
            part = tensor if dim is None else tensor.narrow(dim, start, sharding.shape[dim])
            shard = shard_of(part, sharding.block(self.grid.coordinate))
            taken[sharding, start] = shard.to(self.grid.device).contiguous()
        return taken[sharding, start]
