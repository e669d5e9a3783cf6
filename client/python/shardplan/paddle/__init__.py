"""Speaks to shardplan in PaddlePaddle's own objects, and plans and runs its models."""

from shardplan.paddle._convert import (
    from_dist_attr,
    from_dtype,
    from_placements,
    from_process_mesh,
    from_spec,
    to_dist_attr,
    to_dtype,
    to_placements,
    to_process_mesh,
    to_spec,
)

__all__ = [
    "from_dist_attr",
    "from_dtype",
    "from_placements",
    "from_process_mesh",
    "from_spec",
    "to_dist_attr",
    "to_dtype",
    "to_placements",
    "to_process_mesh",
    "to_spec",
]
