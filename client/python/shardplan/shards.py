"""Which block of a tensor each process holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    """The block that one process holds. Its size is -1 where the tensor's is unknown."""

    process_id: int
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that takes this block out of the whole tensor: `weights[shard.slices]`."""
        return tuple(
            slice(start, None if size == -1 else start + size)
            for start, size in zip(self.offset, self.shape, strict=True)
        )


@dataclass(frozen=True)
class ShardLayout:
    """The shards of the processes asked about, and the groups that they communicate in.

    `groups[d]` lists the groups along mesh dim d, each as its process ids.
    """

    shards: tuple[Shard, ...]
    groups: tuple[tuple[tuple[int, ...], ...], ...]
