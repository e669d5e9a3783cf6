"""The steps of a reshard, worked out once for this process."""

import abc
import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardplan.placement import Mesh
from shardplan.reshard import Step, StepKind
from shardplan.torch._runtime.collectives import Group, Parcels, computable
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._sharding import Sharding, overlap, own_copy

Move = Callable[[torch.Tensor], torch.Tensor]
"""Takes this process's shard, leaves it unchanged, and gives a contiguous new one."""

Arrival = Callable[[], list[torch.Tensor]]
"""Waits for some moves that have been started, and gives their results."""


def moves(grid: Grid, mesh: Mesh, source: Sharding, steps: Sequence[Step]) -> list[Move]:
    """One for each step."""
    result = []
    for step in steps:
        target = Sharding.of(step.result, mesh)
        group = grid.group(() if step.kind in _LOCAL else map(mesh.dim_index, step.mesh_dims))
        alone = group.handle is None and step.kind not in _LOCAL
        result.append(own_copy if alone else _BUILDERS[step.kind](group, source, target))
        source = target
    return result


def gathered(
    grid: Grid, sharding: Sharding, shard: torch.Tensor, along: int | None = None
) -> torch.Tensor:
    """The whole of a tensor that has no partials, or all of one of its dims."""
    cuts = tuple(() if along in (None, dim) else dims for dim, dims in enumerate(sharding.cuts))
    target = dataclasses.replace(sharding, cuts=cuts)
    group = grid.group(set(sharding.cutting_dims) - set(target.cutting_dims))
    return own_copy(shard) if group.handle is None else _AllGather(group, sharding, target)(shard)


class Collective(abc.ABC):
    """A move that communicates.

    Attributes:
        key: Moves with equal keys can travel as one collective.
        nbytes: The larger of the first process's shards, before and after.
    """

    def __init__(self, group: Group, source: Sharding, target: Sharding) -> None:
        self._group, self._own = group, group.index
        self._had = [source.block(member) for member in group.members]
        self._wanted = [target.block(member) for member in group.members]
        self._reduce = source.partial[0][1] if source.partial else "sum"
        self._average = _averaging(source, target)
        self.key = type(self), group, source.dtype, self._reduce
        first = (0,) * len(source.mesh_shape)
        largest = max(math.prod(x.block(first).shape) for x in (source, target))
        self.nbytes = largest * source.dtype.itemsize

    def __call__(self, shard: torch.Tensor) -> torch.Tensor:
        return self.start([self], [shard])()[0]

    @abc.abstractmethod
    def start(self, bucket: Sequence[Any], shards: list[torch.Tensor]) -> Arrival:
        """Starts the moves of a bucket, which all have this one's key. It may empty `shards`."""

    @property
    def _shape(self) -> tuple[int, ...]:
        return self._wanted[self._own].shape

    def _assembled(
        self, places: Sequence[tuple[slice, ...]], pieces: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        result = pieces[0].new_empty(self._shape)
        for place, piece in zip(places, pieces, strict=True):
            result[place] = piece[: _size(place)].view(_extent(place))
        return result

    @staticmethod
    def _reduced(bucket: Sequence["Collective"], flat: torch.Tensor) -> list[torch.Tensor]:
        parts = flat.split_with_sizes([math.prod(move._shape) for move in bucket])
        # A view would keep the whole bucket alive.
        return [
            move._average((own_copy(part) if len(bucket) > 1 else part).view(move._shape))
            for move, part in zip(bucket, parts, strict=True)
        ]


class _AllGather(Collective):
    def __init__(self, group: Group, source: Sharding, target: Sharding) -> None:
        super().__init__(group, source, target)
        self._places = [overlap(self._wanted[self._own], block) for block in self._had]
        self._longest = max(map(_size, self._places))
        rows = self._shape[0] // len(self._places) if self._shape else 0
        self._is_stacked = rows > 0 and all(
            _size(place) == self._longest and place[0] == slice(i * rows, (i + 1) * rows)
            for i, place in enumerate(self._places)
        )

    def start(self, bucket: Sequence["_AllGather"], shards: list[torch.Tensor]) -> Arrival:
        longest = [move._longest for move in bucket]
        rows = self._group.start_all_gather(shards, longest)
        return lambda: list(map(_AllGather._joined, bucket, rows().split_with_sizes(longest, 1)))

    def _joined(self, rows: torch.Tensor) -> torch.Tensor:
        if self._is_stacked:  # Only the rows of a bucket are copied, since they have gaps.
            return rows.contiguous().view(self._shape)
        return self._assembled(self._places, rows.unbind())


class _AllToAll(Collective):
    """By member, it sends the part of the shard in `_sent`, and fills that in `_places`."""

    def __init__(self, group: Group, source: Sharding, target: Sharding) -> None:
        super().__init__(group, source, target)
        self._sent = [overlap(self._had[self._own], block) for block in self._wanted]
        self._places = [overlap(self._wanted[self._own], block) for block in self._had]

    def start(self, bucket: Sequence["_AllToAll"], shards: list[torch.Tensor]) -> Arrival:
        sizes = list(zip(*(map(_size, move._places) for move in bucket), strict=True))
        received = self._group.start_all_to_all(_parcels(bucket, shards), list(map(sum, sizes)))

        def arrive() -> list[torch.Tensor]:
            pieces = received().split_with_sizes([size for row in sizes for size in row])
            return [x._assembled(x._places, pieces[i :: len(bucket)]) for i, x in enumerate(bucket)]

        return arrive


class _Permute(_AllToAll):
    def __init__(self, group: Group, source: Sharding, target: Sharding) -> None:
        super().__init__(group, source, target)
        spare = collections.defaultdict(list)
        for member, block in enumerate(self._had):
            if block != self._wanted[member]:
                spare[block].append(member)
        # By receiver. A process that has its block keeps it, and an empty block needs no sender.
        senders = {
            member: member if block == self._had[member] else spare[block].pop()
            for member, block in enumerate(self._wanted)
            if math.prod(block.shape)
        }
        nothing = (slice(0, 0),) * len(self._shape)
        for member in range(len(self._had)):
            if senders.get(member) != self._own:
                self._sent[member] = nothing
            if senders.get(self._own) != member:
                self._places[member] = nothing


class _ReduceScatter(_AllToAll):
    def start(self, bucket: Sequence[_AllToAll], shards: list[torch.Tensor]) -> Arrival:
        flat = self._group.start_reduce_scatter(_parcels(bucket, shards), self._reduce)
        return lambda: self._reduced(bucket, flat())


class _AllReduce(Collective):
    def start(self, bucket: Sequence[Collective], shards: list[torch.Tensor]) -> Arrival:
        flat = self._group.start_all_reduce(shards, self._reduce)
        return lambda: self._reduced(bucket, flat())


def _parcels(bucket: Sequence[_AllToAll], shards: list[torch.Tensor]) -> Parcels:
    pairs = list(zip(bucket, shards, strict=True))
    shards.clear()
    return list(zip(*([shard[part] for part in move._sent] for move, shard in pairs), strict=True))


def _extent(index: Sequence[slice]) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in index)


def _size(index: Sequence[slice]) -> int:
    return math.prod(_extent(index))


def _averaging(source: Sharding, target: Sharding) -> Move:
    """Turns a sum into what the step owes. Only sums and averages mix in one tensor."""
    reduced = set(source.partial) - set(target.partial)
    count = math.prod(source.mesh_shape[dim] for dim, reduce in reduced if reduce == "avg")
    return lambda total: total if count == 1 else (computable(total) / count).to(total.dtype)


def _slice(group: Group, source: Sharding, target: Sharding) -> Move:
    (own,) = group.members
    index = overlap(source.block(own), target.block(own))
    return lambda shard: own_copy(shard[index])


def _make_partial(group: Group, source: Sharding, target: Sharding) -> Move:
    (own,) = group.members
    for dim, reduce in set(target.partial) - set(source.partial):
        if own[dim] and reduce in ("sum", "prod"):
            identity = int(reduce == "prod")
            return lambda shard: shard.new_full(shard.shape, identity)
    return own_copy


_LOCAL = ("slice", "make_partial")
_BUILDERS: dict[StepKind, Callable[[Group, Sharding, Sharding], Move]] = {
    "all_gather": _AllGather,
    "all_reduce": _AllReduce,
    "all_to_all": _AllToAll,
    "make_partial": _make_partial,
    "permute": _Permute,
    "reduce_scatter": _ReduceScatter,
    "slice": _slice,
}
