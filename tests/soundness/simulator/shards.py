"""Scatters a tensor over a mesh, and puts shards back together."""

import numpy as np

from tests.soundness.simulator import partials
from tests.soundness.simulator.layout import (
    Mesh,
    Placement,
    Shape,
    WrongAnswerError,
    blocks,
    processes,
)

# Every floating dtype runs as float64, so only the order of sums may differ.
_TOLERANCE = 1e-8


def same_values(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Whether two arrays that broadcast are equal up to rounding."""
    if (actual == expected).all():
        return True
    if actual.dtype.kind != "f" and expected.dtype.kind != "f":
        return False
    if np.isfinite(expected).all():
        return bool((np.abs(actual - expected) <= _TOLERANCE * (1 + np.abs(expected))).all())
    return np.allclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True)


def scatter(
    value: np.ndarray, placement: Placement, mesh: Mesh, rng: np.random.Generator
) -> list[np.ndarray]:
    """Each process's shard. Shards may share memory, so kernels must not write to them."""
    terms = value
    for mesh_dim, kind in reversed(placement.partial):
        terms = partials.split(terms, kind, mesh[mesh_dim], rng)
    return [
        terms[(*[coords[mesh_dim] for mesh_dim, _ in placement.partial], *block, ...)]
        for coords, block in zip(processes(mesh), blocks(value.shape, placement, mesh), strict=True)
    ]


def gather(shards: list[np.ndarray], shape: Shape, placement: Placement, mesh: Mesh) -> np.ndarray:
    """The tensor that the shards stand for.

    Raises WrongAnswerError if a shard has the wrong shape or copies differ.
    """
    used = placement.used_dims()
    copy_dims = [d for d, size in enumerate(mesh) if size > 1 and d not in used]
    stacked_dims = copy_dims + [mesh_dim for mesh_dim, _ in placement.partial]
    stack = np.empty((*[mesh[d] for d in stacked_dims], *shape), shards[0].dtype)
    for coords, block, shard in zip(
        processes(mesh), blocks(shape, placement, mesh), shards, strict=True
    ):
        target = stack[(*[coords[d] for d in stacked_dims], *block, ...)]
        if shard.shape != target.shape:
            raise WrongAnswerError(
                f"process {coords} has local shape {shard.shape}, expected {target.shape}"
            )
        target[...] = shard
    for mesh_dim in copy_dims:
        if not same_values(stack[1:], stack[:1]):
            raise WrongAnswerError(f"copies along mesh dim {mesh_dim} differ")
        stack = stack[0, ...]
    for _, kind in placement.partial:
        stack = partials.combine(stack, kind)
    return stack
