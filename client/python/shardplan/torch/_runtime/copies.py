"""Keeps equal the copies that processes compute, each for itself, of one tensor.

Many CUDA kernels add in an order that differs from run to run. Nothing would ever bring copies of
a parameter together again, once their gradients had differed.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch._ops import OpOverload

from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.tape import Shards
from shardplan.torch._sharding import MeshDims, Sharding, own_copy
from shardplan.torch._tracing.checksum import checksum

_REFUSAL = "does not have a deterministic implementation"

# Beside views and pointwise ops. Neither PyTorch nor Inductor adds atomically for any of these.
_ALWAYS_REPEAT = frozenset(
    """
    _assert_async _log_softmax _log_softmax_backward_data _safe_softmax _softmax
    _softmax_backward_data _scaled_dot_product_cudnn_attention _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward _to_copy _unsafe_view _fused_rms_norm
    _fused_rms_norm_backward addmm all amax amin any arange argmax baddbmm bmm cat clone
    constant_pad_nd copy embedding empty empty_like empty_strided fill flip full full_like gather
    gelu gelu_backward index index_select masked_fill max mean min mm mv native_dropout_backward
    native_layer_norm native_layer_norm_backward new_empty new_empty_strided new_full new_ones
    new_zeros nll_loss_forward ones ones_like repeat scalar_tensor select_backward silu_backward
    slice_backward squeeze stack sum topk tril triu where zero zeros zeros_like
    """.split()  # noqa: SIM905
)


def copying_dims(sharding: Sharding | None) -> MeshDims:
    """The mesh dims along which processes hold the same values."""
    if sharding is None:
        return ()
    used = {*sharding.cutting_dims, *(dim for dim, _ in sharding.partial)}
    return tuple(
        dim for dim, size in enumerate(sharding.mesh_shape) if size > 1 and dim not in used
    )


def uneven_dims(sharding: Sharding) -> MeshDims:
    """The mesh dims along which shards may differ in shape."""
    cuts = zip(sharding.shape, sharding.cuts, strict=True)
    return tuple(
        dim
        for size, dims in cuts
        if size % math.prod(sharding.mesh_shape[dim] for dim in dims)
        for dim in dims
    )


def always_repeats(op: OpOverload) -> bool:
    """Whether an op is known to give equal results on equal operands, even if nobody asks it to."""
    name = op.overloadpacket.__name__.removesuffix("_")
    return op.is_view or torch.Tag.pointwise in op.tags or name in _ALWAYS_REPEAT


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
                    group.broadcast(shard, group.rank(0))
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
