"""A kernel and a generator of calls for every op. Aliases and gradients use their op's row."""

from tests.soundness.simulator.op import Op
from tests.soundness.simulator.ops import (
    attention,
    convolution,
    fallback,
    indexing,
    losses,
    matmul,
    moe,
    norms,
    optimizers,
    pointwise,
    reductions,
    resampling,
    sampling,
    scans,
    slicing,
    views,
)

_FAMILIES = (
    attention,
    convolution,
    fallback,
    indexing,
    losses,
    matmul,
    moe,
    norms,
    optimizers,
    pointwise,
    reductions,
    resampling,
    sampling,
    scans,
    slicing,
    views,
)

OPS: dict[str, Op] = {name: op for family in _FAMILIES for name, op in family.OPS.items()}
