"""Placed tensors as DTensors."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardplan.placement import Mesh, Tensor
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.layout import Layout, MeshDims, chunk
from shardplan.torch._runtime.model_tensor import adopted


def is_expressible(tensor: Tensor, mesh: Mesh) -> bool:
    """Whether a DTensor can hold this: not a partial, nor some uneven cuts out of mesh order."""
    return _is_expressible(Layout.of(tensor, mesh))


@functools.cache
def _is_expressible(layout: Layout) -> bool:
    return not layout.partial and all(
        list(dims) == sorted(dims) or _strides_nest(size, dims, layout.mesh_shape)
        for size, dims in zip(layout.shape, layout.cuts, strict=True)
    )


@functools.cache
def placements(layout: Layout) -> tuple[Placement, ...]:
    result: list[Placement] = [Replicate()] * len(layout.mesh_shape)
    for tensor_dim, dims in enumerate(layout.cuts):
        for dim in dims:
            factor = _split_factor(dim, dims, layout.mesh_shape)
            result[dim] = (
                Shard(tensor_dim) if factor == 1 else _StridedShard(tensor_dim, split_factor=factor)
            )
    return tuple(result)


def as_dtensor(grid: Grid, layout: Layout, shard: torch.Tensor) -> DTensor:
    """Wraps this process's shard, with no communication."""
    whole = torch.empty(layout.shape, device="meta")
    tensor = DTensor.from_local(
        shard.contiguous(),
        grid.device_mesh,
        placements(layout),
        shape=whole.shape,
        stride=whole.stride(),
    )
    return adopted(tensor)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's shard, or a plain tensor itself."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def is_placed(tensor: torch.Tensor, grid: Grid, layout: Layout) -> bool:
    return (
        isinstance(tensor, DTensor)
        and tensor.device_mesh == grid.device_mesh
        and (tensor.shape, tensor.dtype) == (layout.shape, layout.dtype)
        and tensor.placements == placements(layout)
        and _is_expressible(layout)
    )


def _split_factor(dim: int, dims: MeshDims, mesh_shape: Sequence[int]) -> int:
    """DTensor cuts in mesh order. This many pieces should have been made first, but were not."""
    return math.prod(mesh_shape[outer] for outer in dims[: dims.index(dim)] if outer > dim)


@functools.cache
def _strides_nest(size: int, dims: MeshDims, mesh_shape: tuple[int, ...]) -> bool:
    """Whether DTensor's strided cuts give every process the rows that nested cuts do."""
    if size % math.prod(mesh_shape[dim] for dim in dims) == 0:
        return True
    nested = Layout(mesh_shape, (size,), torch.int64, (dims,))
    ranges = (range(count if dim in dims else 1) for dim, count in enumerate(mesh_shape))
    for coordinate in itertools.product(*ranges):
        rows = torch.arange(size, device="cpu")
        for dim in sorted(dims):
            factor = _split_factor(dim, dims, mesh_shape)
            pieces = [rows[chunk(len(rows), factor, index)] for index in range(factor)]
            rows = torch.cat([p[chunk(len(p), mesh_shape[dim], coordinate[dim])] for p in pieces])
        block = nested.block(coordinate)
        if rows.tolist() != list(range(block.offset[0], block.offset[0] + block.shape[0])):
            return False
    return True
