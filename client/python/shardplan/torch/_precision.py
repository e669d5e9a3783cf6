"""The dtypes in which a model is traced, and in which its step is planned."""

import dataclasses
import math
import warnings
from typing import Any

import torch

from shardplan import _checks
from shardplan.placement import Mesh
from shardplan.torch._lowering.values import dtype_name
from shardplan.torch._tracing.autocast import autocast_dtype
from shardplan.torch._tracing.options import ImportOptions
from shardplan.torch._tracing.trace import Trace

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_MOMENTS = 2  # Adam's. PyTorch keeps them in the parameter's own dtype.


def with_precision(
    options: ImportOptions, device_type: str, param_dtype: torch.dtype | None
) -> ImportOptions:
    """Adds how the model computes on this type of device, under the caller's autocast."""
    return dataclasses.replace(
        options,
        device_type=device_type,
        autocast_dtype=_callers_autocast(device_type),
        param_dtype=float_name("param_dtype", param_dtype),
    )


def with_master_weights(options: ImportOptions, model: torch.nn.Module) -> ImportOptions:
    """Adds what the optimizer of a training step will keep. A request has one dtype for that."""
    parameters = dict(model.named_parameters())
    dtypes = {x.dtype for x in parameters.values() if x.requires_grad and x.is_floating_point()}
    return dataclasses.replace(
        options,
        master_dtype=dtype_name(*dtypes) if len(dtypes) == 1 else None,
        frozen=[name for name, x in parameters.items() if not x.requires_grad],
    )


def step_dtypes(
    traced: Trace, reduce_dtype: str | None, optimizer_bytes_per_element: float | None
) -> dict[str, Any]:
    """The arguments of `Graph.request` that say how a training step keeps its weights."""
    if optimizer_bytes_per_element is None:
        optimizer_bytes_per_element = _MOMENTS * _bytes_per_trained_element(traced)
    return {
        "optimizer_bytes_per_element": optimizer_bytes_per_element,
        "master_dtype": next(iter(traced.stored_dtypes.values()), None),
        "reduce_dtype": reduce_dtype,
    }


def _callers_autocast(device_type: str) -> str | None:
    if dtype := autocast_dtype(device_type):
        if not torch.is_autocast_enabled(device_type):
            warnings.warn(
                f"This machine has no GPU, so it cannot tell whether the torch.autocast around "
                f"plan was enabled. The plan is for one that is, with {dtype}",
                stacklevel=4,
            )
        return dtype_name(dtype)
    for other in {"cpu", "cuda"} - {device_type}:
        # Without a GPU, only a dtype that is not the default shows that "cuda" was named.
        if torch.is_autocast_enabled(other) or autocast_dtype(other) is torch.bfloat16:
            warnings.warn(
                f"torch.autocast({other!r}) does not apply, because the plan is for {device_type} "
                "devices. Give a DeviceMesh, or hardware, of the type that you mean",
                stacklevel=4,
            )
    return None


def float_name(field: str, dtype: torch.dtype | None) -> str | None:
    if dtype is not None and dtype not in _FLOATS:
        raise _checks.mismatch(field, dtype, f"one of {', '.join(map(str, _FLOATS))}")
    return None if dtype is None else dtype_name(dtype)


def _bytes_per_trained_element(traced: Trace) -> float:
    """In the model's own dtypes. If those differ, it is their mean."""
    elements = size_bytes = 0
    for given in traced.graph.request(Mesh([1])).graph.inputs:
        if given.parameter and not given.frozen:
            dtype = getattr(torch, traced.stored_dtypes.get(given.name, given.tensor.dtype))
            elements += math.prod(given.tensor.shape)
            size_bytes += math.prod(given.tensor.shape) * dtype.itemsize
    return size_bytes / max(elements, 1)
