"""The steps of a reshard, worked out once for this process."""

import collections
import math
from collections.abc import Callable, Sequence

import torch

from shardplan.placement import Mesh
from shardplan.reshard import Step, StepKind
from shardplan.torch._lowering.kernel import Block
from shardplan.torch._runtime.collectives import Group, computable
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._sharding import Sharding, overlap, own_copy

Move = Callable[[torch.Tensor], torch.Tensor]
"""Takes this process's shard, leaves it unchanged, and gives a contiguous new one."""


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


def gathered(grid: Grid, sharding: Sharding, shard: torch.Tensor) -> torch.Tensor:
    """The whole of a tensor that has no partials."""
    group = grid.group(sharding.cutting_dims)
    if group.handle is None:
        return own_copy(shard)
    return _all_gather(group, sharding, sharding.whole())(shard)


def _blocks(group: Group, sharding: Sharding) -> list[Block]:
    return [sharding.block(member) for member in group.members]


def _shape(index: Sequence[slice]) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in index)


def _all_gather(group: Group, source: Sharding, target: Sharding) -> Move:
    wanted = target.block(group.members[group.index])
    places = [overlap(wanted, block) for block in _blocks(group, source)]
    lengths = [math.prod(_shape(place)) for place in places]
    longest = max(lengths)
    rows_each = wanted.shape[0] // len(places) if wanted.shape else 0
    is_stacked = rows_each > 0 and all(
        length == longest and place[0] == slice(i * rows_each, (i + 1) * rows_each)
        for i, (place, length) in enumerate(zip(places, lengths, strict=True))
    )

    def move(shard: torch.Tensor) -> torch.Tensor:
        rows = group.all_gather(shard.reshape(-1), longest)
        if is_stacked:
            return rows.view(wanted.shape)
        pieces = [row[:length] for row, length in zip(rows, lengths, strict=True)]
        return _assembled(wanted, places, pieces)

    return move


def _all_to_all(group: Group, source: Sharding, target: Sharding) -> Move:
    had, wanted = _blocks(group, source), _blocks(group, target)
    sent = [overlap(had[group.index], block) for block in wanted]
    places = [overlap(wanted[group.index], block) for block in had]
    lengths = [math.prod(_shape(place)) for place in places]

    def move(shard: torch.Tensor) -> torch.Tensor:
        received = group.all_to_all([shard[index] for index in sent], lengths)
        return _assembled(wanted[group.index], places, received.split_with_sizes(lengths))

    return move


def _assembled(
    block: Block, places: Sequence[tuple[slice, ...]], pieces: Sequence[torch.Tensor]
) -> torch.Tensor:
    result = pieces[0].new_empty(block.shape)
    for place, piece in zip(places, pieces, strict=True):
        result[place] = piece.view(_shape(place))
    return result


def _permute(group: Group, source: Sharding, target: Sharding) -> Move:
    had, wanted = _blocks(group, source), _blocks(group, target)
    spare = collections.defaultdict(list)
    for member, block in enumerate(had):
        if block != wanted[member]:
            spare[block].append(member)
    # By receiver. A process that has its block keeps it, and an empty block needs no sender.
    senders = {
        member: member if block == had[member] else spare[block].pop()
        for member, block in enumerate(wanted)
        if math.prod(block.shape)
    }
    own, members = group.index, range(len(had))
    lengths = [math.prod(wanted[own].shape) if senders.get(own) == m else 0 for m in members]

    def move(shard: torch.Tensor) -> torch.Tensor:
        nothing = shard.new_empty(0)
        pieces = [shard if senders.get(member) == own else nothing for member in members]
        return group.all_to_all(pieces, lengths).view(wanted[own].shape)

    return move


def _all_reduce(group: Group, source: Sharding, target: Sharding) -> Move:
    reduce, finish = source.partial[0][1], _averaging(source, target)
    return lambda shard: finish(group.all_reduce(shard, reduce))


def _reduce_scatter(group: Group, source: Sharding, target: Sharding) -> Move:
    reduce, finish = source.partial[0][1], _averaging(source, target)
    had, wanted = source.block(group.members[group.index]), _blocks(group, target)
    sent = [overlap(had, block) for block in wanted]

    def move(shard: torch.Tensor) -> torch.Tensor:
        reduced = group.reduce_scatter([shard[index] for index in sent], reduce)
        return finish(reduced.view(wanted[group.index].shape))

    return move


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
    "all_gather": _all_gather,
    "all_reduce": _all_reduce,
    "all_to_all": _all_to_all,
    "make_partial": _make_partial,
    "permute": _permute,
    "reduce_scatter": _reduce_scatter,
    "slice": _slice,
}
