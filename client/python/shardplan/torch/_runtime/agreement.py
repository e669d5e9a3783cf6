"""The exchange before each call, which shows that all processes are about to make the same."""

import contextlib
import weakref
import zlib
from collections.abc import Iterator, Mapping

import torch
from torch.distributed.tensor import DTensor

from shardplan.errors import FailedPreconditionError, InvalidArgumentError
from shardplan.torch._runtime.deadlock import watch_of
from shardplan.torch._runtime.dtensors import local_part
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._tracing.checksum import checksum

_failures: weakref.WeakKeyDictionary[Grid, str] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def in_step(grid: Grid) -> Iterator[None]:
    """Goes around work that communicates. A process that fails in it leaves the others waiting."""
    try:
        yield
    except BaseException as error:
        if len(grid.everyone.members) > 1:
            _failures[grid] = f"{type(error).__name__}: {error}"
        raise


@contextlib.contextmanager
def _meeting(grid: Grid) -> Iterator[None]:
    """Goes around an exchange that waits for every process to make its next call."""
    # After a failure, the next call's collectives would be taken for those of the last.
    if grid in _failures:
        raise FailedPreconditionError(
            f"model: an earlier call failed midway, with {_failures[grid]}. The ranks are out of "
            "step, so start the job again"
        )
    handle = grid.meeting.handle
    if handle is None:
        yield
        return
    watch, cause = watch_of(handle), None
    try:
        with watch.waiting(handle):
            yield
    except RuntimeError as error:
        cause = str(error)
    if cause := watch.cause or cause:
        with in_step(grid):
            raise FailedPreconditionError(
                f"model: another rank did not make this call: {cause}. Every rank must call the "
                "model and its methods alike. If one has run out of data, give all as many batches"
            )


def agree(grid: Grid, verdict: str, batch: Mapping[str, torch.Tensor]) -> bool:
    """Whether every process gave the same verdict. If so, they must have the same batch.

    A batch per rank, as is usual with DDP, would give a plausible loss of no batch at all.
    """
    if grid.everyone.handle is None:
        return True
    sums = [checksum(local_part(tensor)) for tensor in batch.values()]
    with _meeting(grid):
        verdicts, totals = zip(*grid.meeting.exchange([_hash(verdict), _hash(sums)]), strict=True)
    if len(set(verdicts)) > 1:
        return False
    if len(set(totals)) > 1:  # That is as it should be if some are DTensors.
        _compare_parts(grid, batch, sums)
    return True


def agree_on(grid: Grid, step: str) -> None:
    """Raises unless all processes are about to take this step."""
    if not agree(grid, step, {}):
        check_same_step(grid, step)


def check_same_step(grid: Grid, step: str) -> None:
    """What every process does first after a disagreement, whichever step it is at."""
    with grid.together():  # Raises if another process has refused its call.
        pass
    grid.check_agreement("next step", step)


def _compare_parts(grid: Grid, batch: Mapping[str, torch.Tensor], sums: list[int]) -> None:
    rows = grid.everyone.exchange([*(_hash(_part(x)) for x in batch.values()), *sums])
    assert grid.everyone.handle is not None
    ranks = torch.distributed.get_process_group_ranks(grid.everyone.handle)
    for slot, name in enumerate(batch):
        first_holders: dict[int, tuple[int, int]] = {}
        for rank, row in zip(ranks, rows, strict=True):
            holder, expected = first_holders.setdefault(row[slot], (rank, row[slot + len(batch)]))
            if row[slot + len(batch)] != expected:
                raise InvalidArgumentError(
                    f"{name}: differs between rank {holder} and rank {rank}; pass the whole batch "
                    'on every rank, or plan with batch="per_rank". Even then, one without rows, '
                    "such as a count of all labels, must be the same. If batches are drawn, "
                    "draw them from a generator that nothing else uses, seeded alike on all ranks"
                )


def _hash(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def _part(tensor: torch.Tensor) -> list[int]:
    """Equal on the processes that hold the same part of a tensor."""
    if not isinstance(tensor, DTensor):
        return []
    places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
    return [index for index, placement in places if not placement.is_replicate()]
