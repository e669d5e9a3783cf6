"""The one exchange before each call, which shows that all processes are about to make the same."""

import zlib
from collections.abc import Mapping

import torch
from torch.distributed.tensor import DTensor

from shardplan.errors import InvalidArgumentError
from shardplan.torch._checksum import checksum
from shardplan.torch._runtime.dtensors import local_part
from shardplan.torch._runtime.grid import Grid


def agree(grid: Grid, verdict: str, batch: Mapping[str, torch.Tensor | None]) -> bool:
    """Whether every process gave the same verdict. If so, they must have the same batch.

    A batch per rank, as is usual with DDP, would give a plausible loss of no batch at all.

    Args:
        batch: By the plan's name. None stands for an argument that was refused.
    """
    if grid.everyone.handle is None:
        return True
    numbers = [zlib.crc32(text.encode()) for text in (verdict, *map(_part, batch.values()))]
    numbers += [0 if x is None else checksum(local_part(x)) for x in batch.values()]
    rows = grid.everyone.exchange(numbers)
    if any(row[0] != numbers[0] for row in rows):
        return False
    ranks = torch.distributed.get_process_group_ranks(grid.everyone.handle)
    for slot, name in enumerate(batch, 1):
        first_holders: dict[int, tuple[int, int]] = {}
        for rank, row in zip(ranks, rows, strict=True):
            holder, expected = first_holders.setdefault(row[slot], (rank, row[slot + len(batch)]))
            if row[slot + len(batch)] != expected:
                raise InvalidArgumentError(
                    f"{name}: differs between rank {holder} and rank {rank}; pass the whole batch "
                    "on every rank, or a DTensor made of each rank's part. If batches are drawn, "
                    "draw them from a generator that nothing else uses, seeded alike on all ranks"
                )
    return True


def _part(tensor: torch.Tensor | None) -> str:
    """Equal on the processes that hold the same part of a tensor."""
    if not isinstance(tensor, DTensor):
        return "[]"
    places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
    return str([index for index, placement in places if not placement.is_replicate()])
