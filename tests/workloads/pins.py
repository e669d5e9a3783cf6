"""The layouts that people write by hand, as pins on a graph's inputs."""

import math
from collections.abc import Sequence
from typing import Any

PINS = {
    "none": "nothing",
    "batch": "the data on mesh dim 0, and nothing else",
    "megatron": "the data on mesh dim 0, the weights on the last",
    "data": "the data on all mesh dims, the weights replicated",
    "fsdp": "the data and the stored weights on all mesh dims",
}


def pinned(
    pins: str, mesh: Sequence[int], shape: Sequence[int], cuts: str, is_parameter: bool
) -> dict[str, Any] | None:
    """An input's dist attr, or None to leave it to the planner.

    `cuts` has a letter per leading dim: d if Megatron cuts it by the data mesh dim, m if by the
    model one, and . if by neither.
    """
    is_batch = "d" in cuts and not is_parameter
    if pins == "megatron" or (pins == "batch" and is_batch):
        # Megatron on a 1-D mesh spends the only dim on the weights.
        data_dim = -1 if pins == "megatron" and len(mesh) == 1 else 0
        mesh_dims = {"d": data_dim, "m": len(mesh) - 1, ".": -1}
        return {"dims_mapping": [mesh_dims[letter] for letter in cuts.ljust(len(shape), ".")]}
    if pins not in ("data", "fsdp"):
        return None
    if is_batch:
        return _cut_over_all(mesh, len(shape), cuts.index("d"))
    if pins == "fsdp" and is_parameter:
        even = (dim for dim, size in enumerate(shape) if size % math.prod(mesh) == 0)
        return _cut_over_all(mesh, len(shape), next(even, shape.index(max(shape))))
    return {"dims_mapping": [-1] * len(shape)}


def _cut_over_all(mesh: Sequence[int], rank: int, cut_dim: int) -> dict[str, Any]:
    cuts = [list(range(len(mesh))) if dim == cut_dim else [] for dim in range(rank)]
    return {"multi_dims_mapping": [{"mesh_dims": mesh_dims} for mesh_dims in cuts]}
