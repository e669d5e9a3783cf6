"""The dtypes in which a model is traced, and in which its step is planned."""

from typing import Any, SupportsFloat

import torch

from shardplan.torch._tracing.lower import ImportOptions
from shardplan.torch._tracing.trace import Trace


def with_precision(
    options: ImportOptions, device_type: str, param_dtype: torch.dtype | None
) -> ImportOptions:
    """Adds how the model computes on this type of device, under the caller's autocast."""
    return options


def step_dtypes(
    traced: Trace,
    reduce_dtype: torch.dtype | None,
    optimizer_bytes_per_element: SupportsFloat | None,
) -> dict[str, Any]:
    """The arguments of `Graph.request` that say how a training step keeps its weights."""
    return {"optimizer_bytes_per_element": optimizer_bytes_per_element}
