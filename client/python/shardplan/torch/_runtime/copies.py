"""Keeps equal the copies that processes compute, each for itself, of one tensor.

Many CUDA kernels add in an order that differs from run to run. Nothing would ever bring copies of
a parameter together again, once their gradients had differed.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.tape import Shards
from shardplan.torch._sharding import MeshDims, Sharding, own_copy
from shardplan.torch._tracing.checksum import checksum

_REFUSAL = "does not have a deterministic implementation"


def copying_dims(sharding: Sharding | None) -> MeshDims:
    """The mesh dims along which processes hold the same values."""
    if sharding is None:
        return ()
    used = {*sharding.cutting_dims, *(dim for dim, _ in sharding.partial)}
    return tuple(
        dim for dim, size in enumerate(sharding.mesh_shape) if size > 1 and dim not in used
    )


def with_equal_copies(
    grid: Grid, run: Callable[..., Shards], results: Sequence[Sharding | None], is_foreign: bool
) -> Callable[..., Shards]:
    """Runs a kernel deterministically. Where PyTorch cannot promise that, the first copy counts.

    Args:
        is_foreign: Whether the kernel is not PyTorch's, and so may not heed its setting.
    """
    groups = [[grid.group([dim]) for dim in copying_dims(sharding)] for sharding in results]

    def repeated(*operands: object) -> Shards:
        try:
            shards = list(_deterministically(run, operands))
            if not is_foreign:
                return shards
        except RuntimeError as error:
            if _REFUSAL not in str(error):
                raise
            shards = list(run(*operands))
        for slot, (shard, holders) in enumerate(zip(shards, groups, strict=False)):
            for group in holders if shard is not None else ():
                assert shard is not None and group.handle is not None
                first, *others = group.exchange([checksum(shard)])
                if any(other != first for other in others):
                    shards[slot] = shard = own_copy(shard)
                    group.broadcast(shard, dist.get_global_rank(group.handle, 0))
        return shards

    return repeated


def _deterministically(run: Callable[..., Shards], operands: Sequence[object]) -> Shards:
    settings = torch._C  # The public setters also configure the compiler, which is slow.
    is_asked = settings._get_deterministic_algorithms()
    warn_only = settings._get_deterministic_algorithms_warn_only()
    fills = settings._get_deterministic_fill_uninitialized_memory()
    benchmarks = settings._get_cudnn_benchmark()
    settings._set_deterministic_algorithms(True, warn_only=False)
    settings._set_deterministic_fill_uninitialized_memory(False)  # No kernel reads such memory.
    settings._set_cudnn_benchmark(False)  # Processes could time their way to different kernels.
    try:
        return run(*operands)
    finally:
        settings._set_deterministic_algorithms(is_asked, warn_only=warn_only)
        settings._set_deterministic_fill_uninitialized_memory(fills)
        settings._set_cudnn_benchmark(benchmarks)
