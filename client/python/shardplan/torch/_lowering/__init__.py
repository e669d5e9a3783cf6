"""States PyTorch's operators in the server's vocabulary. Each family registers its own."""

from shardplan.torch._lowering import (  # noqa: F401
    attention,
    decomposed,
    expert_capacity,
    expert_counts,
    experts,
    factories,
    images,
    indexing,
    losses,
    matmul,
    norms,
    pointwise,
    reductions,
    rms_norm,
    rotary,
    sampling,
    scans,
    slicing,
    triangular,
    views,
)
