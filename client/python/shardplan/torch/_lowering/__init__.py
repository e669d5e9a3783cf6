"""States PyTorch's operators in the server's vocabulary. Each family registers its own."""

from shardplan.torch._lowering import (  # noqa: F401
    factories,
    indexing,
    matmul,
    pointwise,
    reductions,
    sampling,
    scans,
    slicing,
    views,
)
