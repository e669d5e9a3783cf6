"""A batch of which each rank passes its own rows, and gets their results."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardplan.torch._lowering.kernel import Block
from shardplan.torch._rewriting.results import NotKept
from shardplan.torch._rows import Joined
from shardplan.torch._runtime.batch import Batch
from shardplan.torch._runtime.dtensors import as_dtensor
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._sharding import Sharding, overlap, shard_of


class OwnRows(Batch):
    """As with DDP, the gradients are those of the mean of what the ranks call `backward` on.

    Attributes:
        results: By leaf, the block that each rank gets, in the mesh's order, or else why none does.
    """

    def __init__(self, grid: Grid, joined: Joined) -> None:
        super().__init__(grid, joined.whole)
        self.joined, self.tensors = joined, joined.own.tensors
        self.shared = {field: self.tensors[field] for field in joined.shared}
        self.results: Mapping[int, Sequence[Block] | NotKept] = {}
        self._members = sorted(grid.everyone.members)
        self._own = self._members.index(grid.coordinate)

    def data(self, field: str, usable: Sharding | None) -> torch.Tensor:
        if field in self.shared:
            return super().data(field, usable)
        tensor, blocks = self.tensors[field].detach(), self.joined.blocks[field]
        shape = blocks[0].global_shape
        sharding = usable or Sharding(self._grid.shape, shape, tensor.dtype, ((),) * len(shape))
        tensor, fill = tensor.to(self._grid.device), self.joined.padding.get(field, 0)
        shard = self._to_shard(tensor, blocks, 0, sharding, fill)
        return as_dtensor(self._grid, sharding, shard) if usable else shard

    def overwrite(self, field: str, whole: torch.Tensor) -> None:
        blocks = self.joined.blocks.get(field)
        self.tensors[field].copy_(shard_of(whole, blocks[self._own]) if blocks else whole)

    def result(self, index: int, sharding: Sharding, shard: torch.Tensor) -> Any:
        wanted = self.results[index]
        if isinstance(wanted, NotKept):
            return wanted
        held, members = [sharding.block(member) for member in self._members], self._members
        if sharding.stages is None and all(map(_contains, held, wanted)):
            # Autograd must not take it for a view, or the caller could not write to it.
            return shard[overlap(held[self._own], wanted[self._own])].contiguous().detach()
        stages = sharding.stages
        alike = set(range(len(members[0]))) - set(sharding.cutting_dims)
        alike -= {stages.mesh_dim} if stages else set()

        def sends(sender: int, receiver: int) -> bool:
            """Of the copies of a block, the nearest."""
            is_nearest = all(members[sender][dim] == members[receiver][dim] for dim in alike)
            return is_nearest and sharding.is_held(members[sender])

        own = shard.new_empty(wanted[self._own].shape)
        for place, piece in self._trade(shard, held, wanted, sends):
            own[place] = piece
        return own

    def gradient(self, index: int, sharding: Sharding, gradient: torch.Tensor) -> torch.Tensor:
        blocks = self.results[index]
        assert not isinstance(blocks, NotKept)
        if all(block == blocks[0] for block in blocks):  # Every rank has all of this result.
            mean = self.scalar_gradient(gradient)
            return shard_of(mean, sharding.block(self._grid.coordinate)).contiguous()
        rows = next(dim for dim, at in enumerate(blocks[-1].offset) if at)
        return self._to_shard(gradient / len(blocks), blocks, rows, sharding, fill=0)

    def scalar_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        total = self._grid.everyone.all_reduce(super().scalar_gradient(gradient), "sum")
        return total / len(self._members)

    def _to_shard(
        self,
        tensor: torch.Tensor,
        held: Sequence[Block],
        rows: int,
        sharding: Sharding,
        fill: float,
    ) -> torch.Tensor:
        """`rows` is the dim along which the held blocks lie end to end."""
        wanted = [sharding.block(member) for member in self._members]
        own, target = held[self._own], wanted[self._own]
        # Along a dim that is only padded, no other rank has anything to add.
        if all(map(_contains, (_padded(block, rows) for block in held), wanted)):
            if own == target:
                return tensor.contiguous()
            pieces = [(overlap(target, own), tensor[overlap(own, target)])]
        else:
            pieces = self._trade(tensor, held, wanted, lambda *_: True)
        shard = tensor.new_full(target.shape, fill)
        for place, piece in pieces:
            shard[place] = piece
        return shard

    def _trade(
        self,
        tensor: torch.Tensor,
        held: Sequence[Block],
        wanted: Sequence[Block],
        sends: Callable[[int, int], bool],
    ) -> list[tuple[tuple[slice, ...], torch.Tensor]]:
        """The pieces of this rank's wanted block, each with its place there."""
        group, own = self._grid.everyone, self._own
        indices = {member: index for index, member in enumerate(self._members)}
        others, nothing = [indices[member] for member in group.members], tensor.new_empty(0)
        pieces = [
            tensor[overlap(held[own], wanted[x])] if sends(own, x) else nothing for x in others
        ]
        places = {x: overlap(wanted[own], held[x]) for x in others if sends(x, own)}
        shapes = {x: [max(s.stop - s.start, 0) for s in place] for x, place in places.items()}
        lengths = [math.prod(shapes[x]) if x in shapes else 0 for x in others]
        arrived = zip(others, torch.split(group.all_to_all(pieces, lengths), lengths), strict=True)
        return [(places[x], piece.view(shapes[x])) for x, piece in arrived if x in places]


def _contains(block: Block, other: Block) -> bool:
    spans = zip(block.offset, block.shape, other.offset, other.shape, strict=True)
    return all(start <= at and at + length <= start + size for start, size, at, length in spans)


def _padded(block: Block, but: int) -> Block:
    sizes = enumerate(zip(block.shape, block.global_shape, strict=True))
    return dataclasses.replace(block, shape=tuple(x if dim == but else y for dim, (x, y) in sizes))
