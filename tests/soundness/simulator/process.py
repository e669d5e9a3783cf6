"""What a kernel may know beyond its own shards: only what the obligations grant."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from tests.soundness.simulator.answer import Exchange, Placed
from tests.soundness.simulator.layout import (
    Mesh,
    MeshDims,
    Shape,
    WrongAnswerError,
    processes,
    span,
)


class Launch(NamedTuple):
    """One op on one mesh: what all its processes have in common."""

    mesh: Mesh
    # The inputs and then the outputs, with their true shapes.
    tensors: Sequence[Placed | None]
    # Where each operand's name starts in `tensors`.
    positions: Mapping[str, int]
    obligations: Mapping[str, MeshDims]
    # Per input, each process's shard.
    shards: Sequence[list[np.ndarray] | None]
    seed: int
    exchanges: Sequence[Exchange] = ()


@functools.lru_cache(maxsize=16)
def _uniform_noise(seed: int, stream: tuple[int, ...], shape: Shape) -> np.ndarray:
    return np.random.default_rng((seed, len(stream), *stream)).random(shape)


class Process:
    """One process of a launch.

    Each obligation is met along the mesh dims that it names and no others. A kernel that needed
    more behaves as the plain kernel would, and its results are wrong.
    """

    def __init__(self, launch: Launch, rank: int) -> None:
        self._launch = launch
        self._coords = processes(launch.mesh)[rank]

    def _tensor(self, name: str, item: int = 0) -> Placed:
        return self._launch.tensors[self._launch.positions[name] + item]

    def _span(self, size: int, cuts: Iterable[int]) -> slice:
        return span(size, tuple(cuts), self._launch.mesh, self._coords)

    def _length(self, size: int, cuts: Iterable[int]) -> int:
        part = self._span(size, cuts)
        return part.stop - part.start

    def _start(self, name: str, dim: int, known: MeshDims) -> int:
        """Where the shard starts, for a process that knows only some of its coordinates."""
        tensor = self._tensor(name)
        coords = tuple(c if d in known else 0 for d, c in enumerate(self._coords))
        return span(tensor.shape[dim], tensor.placement.cuts[dim], self._launch.mesh, coords).start

    def _indices(self, name: str, dim: int, known: MeshDims) -> np.ndarray:
        """Which of a dim's indices the kernel works on. Balancing swaps the second half."""
        tensor = self._tensor(name)
        size, cuts = tensor.shape[dim], tensor.placement.cuts[dim]
        start, length = self._start(name, dim, known), self._length(size, cuts)
        indices = np.arange(start, start + length)
        if cuts and set(cuts) == set(self._launch.obligations.get("BALANCE_QUERIES", ())):
            indices[length // 2 :] += size - 2 * start - length
        return indices

    def query_positions(self, name: str, dim: int) -> torch.Tensor | None:
        """BALANCE_QUERIES: the global positions of its queries. None: it takes itself for whole."""
        owed = self._launch.obligations.get("BALANCE_QUERIES")
        return None if owed is None else torch.from_numpy(self._indices(name, dim, owed))

    def lookup_offset(self, name: str, dim: int) -> int | None:
        """MASK_LOOKUP: the first index that this process owns. None: indices are not masked."""
        owed = self._launch.obligations.get("MASK_LOOKUP")
        return None if owed is None else self._start(name, dim, owed)

    def count(self, name: str, dims: Iterable[int]) -> int:
        """GLOBAL_COUNT: how many elements some dims span. Without it, the local number."""
        tensor = self._tensor(name)
        owed = self._launch.obligations.get("GLOBAL_COUNT", ())
        return math.prod(
            self._length(
                tensor.shape[dim], (d for d in tensor.placement.cuts[dim] if d not in owed)
            )
            for dim in dims
        )

    def local_shape(self, name: str) -> Shape | None:
        """LOCAL_SHAPE: the shape to use in place of an attribute's. None: keep the attribute."""
        owed = self._launch.obligations.get("LOCAL_SHAPE")
        if owed is None:
            return None
        tensor = self._tensor(name)
        return tuple(
            self._length(size, (d for d in cuts if d in owed))
            for size, cuts in zip(tensor.shape, tensor.placement.cuts, strict=True)
        )

    def local_groups(self, groups: int, name: str, channel_dim: int) -> int:
        """LOCAL_SHAPE: how many of an operand's channel groups this process has."""
        local = self.local_shape(name)
        if local is None:
            return groups
        return max(1, groups * local[channel_dim] // self._tensor(name).shape[channel_dim])

    def group_offset(self, name: str, dim: int) -> int:
        """KERNEL_COMMUNICATES: where this process's shard starts among its group's."""
        return self._start(name, dim, self._launch.obligations.get("KERNEL_COMMUNICATES", ()))

    def all_gather(self, name: str, own: torch.Tensor, dim: int) -> torch.Tensor:
        """KERNEL_COMMUNICATES: the group's shards of an input, joined. Without it, just `own`."""
        owed = self._launch.obligations.get("KERNEL_COMMUNICATES")
        if owed is None:
            return own
        shards = self._launch.shards[self._launch.positions[name]]
        cuts = self._tensor(name).placement.cuts[dim]
        group = [
            ([coords[d] for d in cuts], shard)
            for coords, shard in zip(processes(self._launch.mesh), shards, strict=True)
            if all(d in owed or c == self._coords[d] for d, c in enumerate(coords))
        ]
        group.sort(key=lambda member: member[0])
        return torch.from_numpy(np.concatenate([shard for _, shard in group], axis=dim))

    def uniform(self, axes: Sequence[tuple[str, int]]) -> torch.Tensor:
        """DISTINCT_SEEDS: uniform noise, with one axis per (operand, dim) given.

        A stream is modelled as a block of the unsharded run's noise, so results compare exactly.
        Processes that share a seed get the same block even if they hold different data, and
        copies with different seeds get unrelated noise.
        """
        owed = self._launch.obligations.get("DISTINCT_SEEDS")
        if owed is None:
            raise WrongAnswerError("the kernel draws random numbers, but owes no DISTINCT_SEEDS")
        shape, block, cutting = [], [], set()
        for name, dim in axes:
            tensor = self._tensor(name)
            shape.append(tensor.shape[dim])
            block.append(self._indices(name, dim, owed))
            cutting.update(tensor.placement.cuts[dim])
        stream = tuple(self._coords[d] for d in owed if d not in cutting)
        noise = _uniform_noise(self._launch.seed, stream if any(stream) else (), tuple(shape))
        return torch.from_numpy(noise[(*np.ix_(*block), ...)])

    def stated_block(self, name: str, item: int = 0) -> tuple[slice, ...]:
        """This process's block of an operand. For stand-ins; no real kernel knows it."""
        if self._launch.mesh == (1,):
            return ()
        tensor = self._tensor(name, item)
        return tuple(map(self._span, tensor.shape, tensor.placement.cuts))
