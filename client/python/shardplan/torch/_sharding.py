"""Which block of a tensor each process holds."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shardplan.placement import Mesh, Reduce, Tensor
from shardplan.torch._lowering.kernel import Block

Coordinate = tuple[int, ...]
MeshDims = tuple[int, ...]


@dataclass(frozen=True)
class Stages:
    """Some of a pipeline's stages, in ascending order."""

    mesh_dim: int
    indices: tuple[int, ...]

    def include(self, coordinate: Coordinate) -> bool:
        return coordinate[self.mesh_dim] in self.indices


@dataclass(frozen=True)
class Sharding:
    """A placed tensor in PyTorch's terms: with its dtype, and with mesh dims by index.

    Attributes:
        stages: Those that hold it, unless all do.
    """

    mesh_shape: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    cuts: tuple[MeshDims, ...]
    partial: tuple[tuple[int, Reduce], ...] = ()
    stages: Stages | None = None

    @staticmethod
    def of(tensor: Tensor, mesh: Mesh) -> "Sharding":
        return _sharding_of(tensor, mesh.shape, mesh.dim_names)

    @property
    def cutting_dims(self) -> MeshDims:
        return tuple(sorted(dim for dims in self.cuts for dim in dims))

    @functools.cached_property
    def fits_dtensor(self) -> bool:
        """A DTensor holds no partial of ours, nor some uneven cuts that are out of mesh order."""
        return not self.partial and all(
            list(dims) == sorted(dims) or _strides_nest(size, dims, self.mesh_shape)
            for size, dims in zip(self.shape, self.cuts, strict=True)
        )

    def is_held(self, coordinate: Coordinate) -> bool:
        return self.stages is None or self.stages.include(coordinate)

    def whole(self) -> "Sharding":
        """The same tensor, with a copy on every process."""
        return Sharding(self.mesh_shape, self.shape, self.dtype, ((),) * len(self.shape))

    def block(self, coordinate: Coordinate) -> Block:
        offset, shape = [], []
        for size, dims in zip(self.shape, self.cuts, strict=True):
            span = range(size)
            for dim in dims:
                span = span[chunk(len(span), self.mesh_shape[dim], coordinate[dim])]
            offset.append(span.start)
            shape.append(len(span))
        return Block(tuple(offset), tuple(shape), self.shape)


@functools.lru_cache(maxsize=1024)
def _sharding_of(tensor: Tensor, shape: tuple[int, ...], names: tuple[str, ...]) -> Sharding:
    """A plan has thousands of tensors, and few that differ."""
    mesh = Mesh(shape, names)
    return Sharding(
        shape,
        tensor.shape,
        getattr(torch, tensor.dtype),
        tuple(tuple(map(mesh.dim_index, dims)) for dims in tensor.cuts),
        tuple((mesh.dim_index(dim), reduce) for dim, reduce in tensor.partial),
    )


def chunk(size: int, count: int, index: int) -> slice:
    """One piece of a cut. The last ones may be short or empty."""
    length = -(-size // count)
    return slice(index * length, (index + 1) * length)


def overlap(block: Block, other: Block) -> tuple[slice, ...]:
    """The index, into a shard that holds `block`, of the elements that `other` has too."""
    spans = zip(block.offset, block.shape, other.offset, other.shape, strict=True)
    return tuple(
        slice(min(max(at - start, 0), size), min(max(at + length - start, 0), size))
        for start, size, at, length in spans
    )


def shard_of(whole: torch.Tensor, block: Block) -> torch.Tensor:
    """A view of one block of a whole tensor."""
    spans = zip(block.offset, block.shape, strict=True)
    return whole[tuple(slice(start, start + size) for start, size in spans)]


def own_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, and keeping no other tensor's memory alive."""
    return tensor.clone(memory_format=torch.contiguous_format)


def split_factor(dim: int, dims: MeshDims, mesh_shape: Sequence[int]) -> int:
    """DTensor cuts in mesh order. This many pieces should have been made first, but were not."""
    return math.prod(mesh_shape[outer] for outer in dims[: dims.index(dim)] if outer > dim)


@functools.cache
def _strides_nest(size: int, dims: MeshDims, mesh_shape: tuple[int, ...]) -> bool:
    """Whether DTensor's strided cuts give every process the rows that nested cuts do."""
    if size % math.prod(mesh_shape[dim] for dim in dims) == 0:
        return True
    nested = Sharding(mesh_shape, (size,), torch.int64, (dims,))
    ranges = (range(count if dim in dims else 1) for dim, count in enumerate(mesh_shape))
    for coordinate in itertools.product(*ranges):
        rows = torch.arange(size, device="cpu")
        for dim in sorted(dims):
            factor = split_factor(dim, dims, mesh_shape)
            pieces = [rows[chunk(len(rows), factor, index)] for index in range(factor)]
            rows = torch.cat([p[chunk(len(p), mesh_shape[dim], coordinate[dim])] for p in pieces])
        block = nested.block(coordinate)
        if rows.tolist() != list(range(block.offset[0], block.offset[0] + block.shape[0])):
            return False
    return True
