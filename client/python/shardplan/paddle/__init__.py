"""Speaks to shardplan in PaddlePaddle's own objects, and plans and runs its models."""

from shardplan._unsupported import UnsupportedOpsError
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
from shardplan.paddle._parallelize import parallelize
from shardplan.paddle._planning import LayerPlan, plan
from shardplan.paddle._rules import SpmdRule, get_spmd_rule

__all__ = [
    "LayerPlan",
    "SpmdRule",
    "UnsupportedOpsError",
    "from_dist_attr",
    "from_dtype",
    "from_placements",
    "from_process_mesh",
    "from_spec",
    "get_spmd_rule",
    "parallelize",
    "plan",
    "to_dist_attr",
    "to_dtype",
    "to_placements",
    "to_process_mesh",
    "to_spec",
]
