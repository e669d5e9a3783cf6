"""Placed tensors as DTensors."""

import functools

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardplan.torch._runtime.absent import wrapped
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.model_tensor import adopted
from shardplan.torch._sharding import Sharding, split_factor


@functools.cache
def placements(sharding: Sharding) -> tuple[Placement, ...]:
    result: list[Placement] = [Replicate()] * len(sharding.mesh_shape)
    for tensor_dim, dims in enumerate(sharding.cuts):
        for dim in dims:
            factor = split_factor(dim, dims, sharding.mesh_shape)
            result[dim] = (
                Shard(tensor_dim) if factor == 1 else _StridedShard(tensor_dim, split_factor=factor)
            )
    return tuple(result)


def as_dtensor(grid: Grid, sharding: Sharding, shard: torch.Tensor) -> DTensor:
    """Wraps this process's shard, with no communication. On other stages it holds nothing."""
    whole, mesh = torch.empty(sharding.shape, device="meta"), grid.mesh_of(sharding.stages)
    return adopted(wrapped(shard.contiguous(), whole, mesh, placements(sharding)))


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's shard, which is empty on other stages, or a plain tensor itself."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def is_placed(tensor: torch.Tensor, grid: Grid, sharding: Sharding) -> bool:
    return (
        isinstance(tensor, DTensor)
        and tensor.device_mesh == grid.mesh_of(sharding.stages)
        and (tensor.shape, tensor.dtype) == (sharding.shape, sharding.dtype)
        # On other stages DTensor does not keep track of them.
        and (tensor.placements == placements(sharding) or not sharding.is_held(grid.coordinate))
        and sharding.fits_dtensor
    )
