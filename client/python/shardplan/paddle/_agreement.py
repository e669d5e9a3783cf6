"""Makes all processes raise if one of them differs from the others, or cannot go on."""

import zlib
from collections.abc import Iterable

import paddle

from shardplan.errors import FailedPreconditionError
from shardplan.paddle._shards import Shards


def refuse(shards: Shards) -> None:
    """Takes the place of `agree` on a process that cannot go on, so that all of them raise."""
    shards.of_all(-1)


def agree(shards: Shards, what: str, text: str, tensors: Iterable[paddle.Tensor] = ()) -> None:
    """A collective. Ranks that went on with other values would train a wrong model."""
    of_text, of_values = zlib.crc32(text.encode()) >> 1, 0
    for tensor in tensors:
        of_values = zlib.crc32(tensor.numpy().tobytes(), of_values)
    checksum = of_text << 32 | of_values
    checksums = dict(zip(shards.process_ids, shards.of_all(checksum), strict=True))
    if failed := [rank for rank, x in checksums.items() if x < 0]:
        raise FailedPreconditionError(f"{what}: was refused on the ranks {failed}")
    if others := [rank for rank, x in checksums.items() if x != checksum]:
        if what == "call" and all(x >> 32 == of_text for x in checksums.values()):
            raise FailedPreconditionError(
                f"call: differs from that of the ranks {others} in the values of its arguments "
                "or buffers, expected the same whole batch on every rank. Use no "
                "DistributedBatchSampler, and give numpy and Paddle the same seed on every "
                "rank before a DataLoader shuffles"
            )
        raise FailedPreconditionError(
            f"{what}: differs from that of the ranks {others}, expected every rank to have the "
            "same layer in the same mode, the same whole batch and the same loss"
        )
