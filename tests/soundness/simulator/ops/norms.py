"""Normalisations."""

import math

import torch
from torch import Tensor

from tests.soundness.simulator.draw import Draw
from tests.soundness.simulator.layout import Shape
from tests.soundness.simulator.op import Drawn, Gradient, Op
from tests.soundness.simulator.process import Process
from tests.soundness.simulator.values import POSITIVE


def _standardize(x: Tensor, dims: list[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The standardized tensor, and the mean and variance without the dims that they span."""
    mean = x.mean(dims, keepdim=True)
    centered = x - mean
    variance = centered.square().mean(dims, keepdim=True)
    return centered * (variance + epsilon).rsqrt(), mean.squeeze(dims), variance.squeeze(dims)


def _affine(x: Tensor, scale: Tensor | None, bias: Tensor | None, shape: Shape) -> Tensor:
    if scale is not None:
        x = x * scale.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _per_channel(x: Tensor) -> Shape:
    """The shape in which a [C] operand broadcasts against [N, C, ...]."""
    return (x.shape[1],) + (1,) * (x.ndim - 2)


def _layer_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, *, epsilon: float, begin_norm_axis: int
) -> tuple[Tensor, ...]:
    dims = list(range(x.ndim))[begin_norm_axis:]
    y, mean, variance = _standardize(x, dims, epsilon)
    return _affine(y, scale, bias, x.shape[begin_norm_axis:]), mean, variance


def _fast_ln(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> tuple[Tensor, ...]:
    y, mean, variance = _layer_norm(x, scale, bias, epsilon=epsilon, begin_norm_axis=-1)
    return y, mean, (variance + epsilon).rsqrt()


def _draw_layer_norm(d: Draw) -> Drawn:
    shape = d.shape(d.pick(1, 2, 2))
    attrs = {"epsilon": d.pick(1e-5, 0.1)}
    begin = len(shape) - 1
    if d.takes("begin_norm_axis"):
        begin = d.pick(begin, d.randrange(len(shape)))
        attrs["begin_norm_axis"] = d.spelled(begin, len(shape))
    weights = (math.prod(shape[begin:]),)
    if not d.takes("begin_norm_axis"):
        return [shape, weights, weights], attrs
    return [shape, d.optional("scale", weights), d.optional("bias", weights)], attrs


def _rms_norm(
    x: Tensor, scale: Tensor | None, *, normalized_shape: list[int], epsilon: float
) -> tuple[Tensor, Tensor]:
    trailing = tuple(normalized_shape) or x.shape[-1:]
    if x.shape[-len(trailing) :] != trailing:
        raise ValueError(f"x does not end in {trailing}")
    dims = list(range(-len(trailing), 0))
    inverse = (x.square().mean(dims, keepdim=True) + epsilon).rsqrt()
    return _affine(x * inverse, scale, None, trailing), inverse.squeeze(dims)


def _draw_rms_norm(d: Draw) -> Drawn:
    shape = d.shape(d.pick(1, 2, 2))
    attrs = {"epsilon": d.pick(1e-5, 0.1)}
    trailing = shape[-1:]
    if d.takes("normalized_shape") and d.flag():
        trailing = shape[-d.randint(1, 2) :]
        attrs["normalized_shape"] = list(trailing)
    return [shape, d.optional("scale", trailing)], attrs


def _group_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *,
    process: Process,
    epsilon: float,
    groups: int,
    data_format: str,
) -> tuple[Tensor, ...]:
    channel = -1 if data_format == "NHWC" else 1
    x = x.movedim(channel, 1)
    groups = process.local_groups(groups, "x", channel)
    grouped = x.unflatten(1, (groups, x.shape[1] // groups))
    y, mean, variance = _standardize(grouped, list(range(2, grouped.ndim)), epsilon)
    y = _affine(y.reshape(x.shape), scale, bias, _per_channel(x))
    return y.movedim(1, channel), mean, variance


def _instance_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, *, epsilon: float
) -> tuple[Tensor, ...]:
    y, mean, variance = _standardize(x, list(range(2, x.ndim)), epsilon)
    return _affine(y, scale, bias, _per_channel(x)), mean.flatten(), variance.flatten()


def _batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *,
    is_test: bool,
    momentum: float,
    epsilon: float,
    data_format: str,
    use_global_stats: bool,
    trainable_statistics: bool,
) -> tuple[Tensor | None, ...]:
    channel = -1 if data_format == "NHWC" else 1
    x = x.movedim(channel, 1)
    shape = _per_channel(x)
    if use_global_stats or (is_test and not trainable_statistics):
        y = (x - mean.reshape(shape)) * (variance.reshape(shape) + epsilon).rsqrt()
        saved_mean, saved_variance = mean, variance
    else:
        y, saved_mean, saved_variance = _standardize(x, [0, *range(2, x.ndim)], epsilon)
        mean = torch.lerp(saved_mean, mean, momentum)
        variance = torch.lerp(saved_variance, variance, momentum)
    y = _affine(y, scale, bias, shape).movedim(1, channel)
    return y, mean, variance, saved_mean, saved_variance, None


def _draw_channel_norm(d: Draw, channels: int, min_spatial: int) -> Drawn:
    batch, image = d.size(6), d.shape(min_spatial, 3, elements=12)
    attrs = {"epsilon": d.pick(1e-5, 0.1)}
    shape = (batch, channels, *image)
    if d.takes("data_format") and d.flag():
        shape, attrs["data_format"] = (batch, *image, channels), "NHWC"
    return [shape, d.optional("scale", (channels,)), d.optional("bias", (channels,))], attrs


def _draw_group_norm(d: Draw) -> Drawn:
    groups = d.size(4)
    shapes, attrs = _draw_channel_norm(d, groups * d.size(3), 0)
    return shapes, attrs | {"groups": groups}


def _draw_batch_norm(d: Draw) -> Drawn:
    channels = d.size(6)
    (shape, *weights), attrs = _draw_channel_norm(d, channels, 0)
    flags = {name: d.flag(0.3) for name in ("is_test", "use_global_stats", "trainable_statistics")}
    return [shape, (channels,), (channels,), *weights], attrs | flags


def _statistics(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "float32")


OPS = {
    "batch_norm": Op(
        _batch_norm,
        _draw_batch_norm,
        {"variance": POSITIVE},
        output_dtypes=_statistics("mean_out", "variance_out", "saved_mean", "saved_variance"),
        gradient=Gradient(like={"mean": "saved_mean", "variance": "saved_variance"}),
    ),
    "fast_ln": Op(
        _fast_ln,
        _draw_layer_norm,
        output_dtypes=_statistics("mean", "invvar"),
        gradient=Gradient(like={"bias": "scale"}),
    ),
    "group_norm": Op(_group_norm, _draw_group_norm, output_dtypes=_statistics("mean", "variance")),
    "instance_norm": Op(
        _instance_norm,
        lambda d: _draw_channel_norm(d, d.size(6), 1),
        output_dtypes=_statistics("saved_mean", "saved_variance"),
    ),
    "layer_norm": Op(_layer_norm, _draw_layer_norm, output_dtypes=_statistics("mean", "variance")),
    "rms_norm": Op(_rms_norm, _draw_rms_norm, output_dtypes=_statistics("invvar")),
}
