"""Layer, group, instance and batch norms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from shardplan.errors import InvalidArgumentError
from shardplan.torch._lowering.builder import Builder
from shardplan.torch._lowering.kernel import WIDE, Kernel, Local, recomputed, widened
from shardplan.torch._lowering.registry import Patches, export_patches, lowers
from shardplan.torch._lowering.values import Spec, Value

aten = torch.ops.aten

Weights = Value | None


def _in_one_dtype(norm: Callable[..., torch.Tensor]) -> Kernel:
    """Only the CPU's kernels take 16-bit input with float32 weights, as autocast leaves them."""

    def in_wide(x: torch.Tensor, *weights: torch.Tensor | None) -> torch.Tensor:
        return norm(x.to(WIDE), *weights).to(x.dtype)

    def kernel(local: Local, x: torch.Tensor, *weights: torch.Tensor | None) -> Any:
        if all(weight is None or weight.dtype == x.dtype for weight in weights):
            return norm(x, *weights)
        return recomputed(in_wide)(local, x, *weights)  # The plan counts no wide copy of x.

    return kernel


@lowers(aten.layer_norm.default)
def _layer_norm(
    b: Builder, x: Value, shape: Sequence[int], weight: Weights, bias: Weights, eps: float, *_: Any
) -> Value:
    axis = x.ndim - len(shape)
    return b.emit(
        "layer_norm",
        [x, weight, bias],
        _in_one_dtype(lambda x, weight, bias: functional.layer_norm(x, shape, weight, bias, eps)),
        {"epsilon": eps, "begin_norm_axis": axis},
        saved=[Spec(x.shape[:axis], WIDE)] * 2,
    )


@lowers(aten.group_norm.default)
def _group_norm(
    b: Builder, x: Value, groups: int, weight: Weights, bias: Weights, eps: float, *_: Any
) -> Value:
    width = x.shape[1] // groups

    @_in_one_dtype
    def compute(x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
        return torch.group_norm(x.contiguous(), x.shape[1] // width, weight, bias, eps)

    attrs = {"epsilon": eps, "groups": groups}
    saved = [Spec((x.shape[0], groups), WIDE)] * 2
    return b.emit("group_norm", [x, weight, bias], compute, attrs, saved=saved)


@lowers(aten.instance_norm.default)
def _instance_norm(
    b: Builder,
    x: Value,
    weight: Weights,
    bias: Weights,
    running_mean: Weights,
    running_variance: Weights,
    own_statistics: bool,
    _momentum: float,
    eps: float,
    *_: Any,
) -> Value:
    if running_mean is None or running_variance is None:
        return _group_norm(b, x, x.shape[1], weight, bias, eps)
    if own_statistics:
        # Neither a custom rule nor running it replicated would help.
        raise InvalidArgumentError(
            "model: trains an instance norm with track_running_stats=True, "
            "but a trace does not record how that updates its buffers"
        )
    return _normalize(b, x, running_mean, running_variance, weight, bias, eps)


@export_patches
def _without_own_collectives(model: torch.nn.Module) -> Patches:
    """A planned batch norm sees the whole batch, which is all that SyncBatchNorm adds."""
    for module in model.modules():
        if type(module) is torch.nn.SyncBatchNorm:
            forward = functools.partial(_BatchNorm.forward, module)
            yield mock.patch.object(module, "forward", forward)


@lowers(aten._native_batch_norm_legit_no_training.default)
def _batch_norm_in_evaluation(
    b: Builder,
    x: Value,
    weight: Weights,
    bias: Weights,
    mean: Value,
    variance: Value,
    _momentum: float,
    eps: float,
) -> Sequence[Value | None]:
    return _normalize(b, x, mean, variance, weight, bias, eps), None, None


@lowers(aten._native_batch_norm_legit.no_stats)
def _batch_norm_without_buffers(
    b: Builder, x: Value, weight: Weights, bias: Weights, _: bool, _momentum: float, eps: float
) -> Sequence[Value | None]:
    return _normalize(b, x, *_batch_statistics(b, x), weight, bias, eps), None, None


@lowers(aten._native_batch_norm_legit_functional.default)
def _batch_norm(
    b: Builder,
    x: Value,
    weight: Weights,
    bias: Weights,
    running_mean: Value,
    running_variance: Value,
    training: bool,
    momentum: float,
    eps: float,
) -> Sequence[Value | None]:
    if not training:
        y = _normalize(b, x, running_mean, running_variance, weight, bias, eps)
        return y, None, None, running_mean, running_variance

    def updated(running: Value, statistic: Value, correction: float) -> Value:
        def update(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
            return (old * (1 - momentum) + new * (momentum * correction)).to(old.dtype)

        operands = [running, b.call(aten.detach.default, statistic)]
        return b.emit_elementwise(
            operands, recomputed(update), running.spec, name="running_average"
        )

    mean, variance = _batch_statistics(b, x)
    count = math.prod(x.shape) // x.shape[1]
    unbiased = count / max(count - 1, 1)
    y = _normalize(b, x, mean, variance, weight, bias, eps)
    return (
        y,
        None,
        None,
        updated(running_mean, mean, 1),
        updated(running_variance, variance, unbiased),
    )


def _batch_statistics(b: Builder, x: Value) -> tuple[Value, Value]:
    """Each channel's mean and variance over the whole batch.

    The server's batch_norm keeps the batch whole. These are sums, so it may be cut, and the plan
    says where they are reduced.
    """
    axes, dtype = [0, *range(2, x.ndim)], widened(x.dtype)
    mean = b.call(aten.mean.dim, x, axes, dtype=dtype)
    operands, kernel = [x, b.per_channel(mean, x)], recomputed(_squared_difference)
    squares = b.emit_elementwise(operands, kernel, Spec(x.shape, dtype), name="squared_difference")
    return mean, b.call(aten.mean.dim, squares, axes)


def _squared_difference(x: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
    return (x - mean).square()


def _normalize(
    b: Builder, x: Value, mean: Value, variance: Value, weight: Weights, bias: Weights, eps: float
) -> Value:
    dtype = widened(x.dtype)
    scale = b.call(aten.rsqrt.default, b.call(aten.add.Tensor, b.cast(variance, dtype), eps))
    if weight is not None:
        scale = b.call(aten.mul.Tensor, scale, weight)
    columns = [b.cast(mean, dtype), scale, *([] if bias is None else [bias])]
    operands = [x, *(b.per_channel(column, x) for column in columns)]
    return b.emit_elementwise(operands, recomputed(_shift_and_scale), x.spec, name="normalize")


def _shift_and_scale(
    x: torch.Tensor, mean: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    centered = x - mean
    return (centered * scale if bias is None else bias.addcmul(centered, scale)).to(x.dtype)
