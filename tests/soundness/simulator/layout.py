"""Which block of a tensor each process of a mesh holds."""

import functools
import itertools
from typing import NamedTuple

Mesh = tuple[int, ...]
Shape = tuple[int, ...]
Coords = tuple[int, ...]
MeshDims = tuple[int, ...]

UNKNOWN_SIZE = -1


class WrongAnswerError(Exception):
    """An answer breaks the contract, or gives wrong results when executed."""


class Placement(NamedTuple):
    """The mesh dims that cut each tensor dim, and the pending reductions."""

    cuts: tuple[MeshDims, ...]
    partial: tuple[tuple[int, str], ...] = ()

    @classmethod
    def replicated(cls, rank: int) -> "Placement":
        return cls(((),) * rank)

    def cutting_dims(self) -> list[int]:
        return [mesh_dim for cuts in self.cuts for mesh_dim in cuts]

    def used_dims(self) -> list[int]:
        return self.cutting_dims() + [mesh_dim for mesh_dim, _ in self.partial]

    def without_unit_dims(self, mesh: Mesh) -> "Placement":
        """The same data on every process, without naming mesh dims of size 1."""
        return Placement(
            tuple(tuple(d for d in cuts if mesh[d] > 1) for cuts in self.cuts),
            tuple((d, kind) for d, kind in self.partial if mesh[d] > 1),
        )


@functools.cache
def processes(mesh: Mesh) -> tuple[Coords, ...]:
    """Every process's coordinates, row-major. Lists of shards follow this order."""
    return tuple(itertools.product(*map(range, mesh)))


def span(size: int, cuts: MeshDims, mesh: Mesh, coords: Coords) -> slice:
    """One process's part of a dim: each cut makes ceil chunks of the one before."""
    start, stop = 0, size
    for mesh_dim in cuts:
        chunk = -((start - stop) // mesh[mesh_dim])
        start = min(start + chunk * coords[mesh_dim], stop)
        stop = min(start + chunk, stop)
    return slice(start, stop)


@functools.cache
def spans(size: int, cuts: MeshDims, mesh: Mesh) -> tuple[slice, ...]:
    """Every process's part of a dim."""
    return tuple(span(size, cuts, mesh, coords) for coords in processes(mesh))


def blocks(shape: Shape, placement: Placement, mesh: Mesh) -> list[tuple[slice, ...]]:
    """Every process's block of a tensor."""
    if not shape:
        return [()] * len(processes(mesh))
    per_dim = [spans(size, cuts, mesh) for size, cuts in zip(shape, placement.cuts, strict=True)]
    return list(zip(*per_dim, strict=True))
