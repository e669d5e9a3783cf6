"""Which block of a tensor each process holds."""

from dataclasses import dataclass

import torch

from shardplan.placement import Mesh, Reduce, Tensor
from shardplan.torch._program import Block

Coordinate = tuple[int, ...]
MeshDims = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """A placed tensor in PyTorch's terms: with its dtype, and with mesh dims by index."""

    mesh_shape: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    cuts: tuple[MeshDims, ...]
    partial: tuple[tuple[int, Reduce], ...] = ()

    @classmethod
    def of(cls, tensor: Tensor, mesh: Mesh) -> "Layout":
        return cls(
            mesh.shape,
            tensor.shape,
            getattr(torch, tensor.dtype),
            tuple(tuple(map(mesh.dim_index, dims)) for dims in tensor.cuts),
            tuple((mesh.dim_index(dim), reduce) for dim, reduce in tensor.partial),
        )

    @property
    def cutting_dims(self) -> MeshDims:
        return tuple(sorted(dim for dims in self.cuts for dim in dims))

    def whole(self) -> "Layout":
        """The same tensor, with a copy on every process."""
        return Layout(self.mesh_shape, self.shape, self.dtype, ((),) * len(self.shape))

    def block(self, coordinate: Coordinate) -> Block:
        offset, shape = [], []
        for size, dims in zip(self.shape, self.cuts, strict=True):
            span = range(size)
            for dim in dims:
                span = span[chunk(len(span), self.mesh_shape[dim], coordinate[dim])]
            offset.append(span.start)
            shape.append(len(span))
        return Block(tuple(offset), tuple(shape), self.shape)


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
