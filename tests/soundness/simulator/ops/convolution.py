"""Ops over images: convolutions and region pooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tests.soundness.simulator.draw import Draw
from tests.soundness.simulator.layout import Shape
from tests.soundness.simulator.op import Arithmetic, Drawn, Op
from tests.soundness.simulator.process import Process
from tests.soundness.simulator.rules import Attrs
from tests.soundness.simulator.values import Context, Values


def _padding(
    image: Sequence[int],
    window: Sequence[int],
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    algorithm: str,
) -> tuple[list[tuple[int, int]], list[int]]:
    """The (before, after) pair of each spatial dim, and the dilations, which SAME resets."""
    if algorithm == "VALID":
        return [(0, 0)] * len(image), dilations
    if algorithm == "SAME":
        totals = [
            max((math.ceil(size / stride) - 1) * stride + width - size, 0)
            for size, width, stride in zip(image, window, strides, strict=True)
        ]
        return [(total // 2, total - total // 2) for total in totals], [1] * len(image)
    if len(paddings) == len(image):
        return [(n, n) for n in paddings], dilations
    return list(zip(paddings[::2], paddings[1::2], strict=True)), dilations


def _pad(x: Tensor, pairs: list[tuple[int, int]]) -> Tensor:
    return functional.pad(x, [n for pair in reversed(pairs) for n in pair])


def _channel_dim(data_format: str) -> int:
    return -1 if data_format.endswith("C") else 1


def _conv(
    x: Tensor,
    weight: Tensor,
    *,
    process: Process,
    strides: list[int],
    paddings: list[int],
    padding_algorithm: str,
    dilations: list[int],
    groups: int,
    data_format: str,
) -> Tensor:
    channel = _channel_dim(data_format)
    x = x.movedim(channel, 1)
    pairs, dilations = _padding(
        x.shape[2:], weight.shape[2:], strides, paddings, dilations, padding_algorithm
    )
    convolve = functional.conv2d if x.ndim == 4 else functional.conv3d
    groups = process.local_groups(groups, "input", channel)
    out = convolve(_pad(x, pairs), weight, None, strides, 0, dilations, groups)
    return out.movedim(1, channel)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    *,
    process: Process,
    strides: list[int],
    paddings: list[int],
    output_padding: list[int],
    output_size: list[int],
    padding_algorithm: str,
    dilations: list[int],
    groups: int,
    data_format: str,
) -> Tensor:
    channel = _channel_dim(data_format)
    x = x.movedim(channel, 1)
    pairs, dilations = _padding(
        x.shape[2:], weight.shape[2:], strides, paddings, dilations, padding_algorithm
    )
    groups = process.local_groups(groups, "x", channel)
    spread = functional.conv_transpose2d if x.ndim == 4 else functional.conv_transpose3d
    full = spread(x, weight, None, strides, 0, 0, groups, dilations)
    crops = []
    for dim, (before, after) in enumerate(pairs):
        natural = full.shape[2 + dim] - before - after
        size = output_size[dim] if output_size else natural + (output_padding or [0, 0, 0])[dim]
        crops.append((-before, size - natural - after))
    return _pad(full, crops).movedim(1, channel)


def _draw_geometry(d: Draw, rank: int) -> tuple[Shape, Shape, Attrs]:
    """An image and a window, such that a convolution either way has some output."""
    window = tuple(d.randint(1, 3 if rank == 2 else 2) for _ in range(rank))
    dilations = [d.pick(1, 1, 2) for _ in range(rank)]
    image = tuple(
        max(3, (width - 1) * dilation + 1) + d.randint(0, 1)
        for width, dilation in zip(window, dilations, strict=True)
    )
    formats = ("NCHW", "NHWC") if rank == 2 else ("NCDHW", "NDHWC")
    attrs = {
        "strides": [d.pick(1, 1, 2) for _ in range(rank)],
        "paddings": [d.pick(0, 0, 1) for _ in range(rank * d.pick(1, 2))],
        "padding_algorithm": d.pick("EXPLICIT", "EXPLICIT", "SAME", "VALID"),
        "dilations": dilations,
        "data_format": d.choice(formats),
    }
    return image, window, attrs


def _batch_of(d: Draw, channels: int, image: Shape, attrs: Attrs) -> Shape:
    batch = d.size(4)
    is_last = _channel_dim(attrs["data_format"]) == -1
    return (batch, *image, channels) if is_last else (batch, channels, *image)


def _draw_channels(d: Draw) -> tuple[int, int, int]:
    """Groups, and the input and output channels of each."""
    groups = d.pick(1, 1, 1, 2, 3, 4)
    largest = 6 if groups == 1 else 2
    return groups, d.size(largest), d.size(largest)


def _draw_conv(d: Draw, rank: int, is_depthwise: bool = False) -> Drawn:
    image, window, attrs = _draw_geometry(d, rank)
    groups, inputs, outputs = (d.size(6), 1, d.size(2)) if is_depthwise else _draw_channels(d)
    x = _batch_of(d, groups * inputs, image, attrs)
    return [x, (groups * outputs, inputs, *window)], attrs | {"groups": groups}


def _draw_conv_transpose(d: Draw, rank: int) -> Drawn:
    image, window, attrs = _draw_geometry(d, rank)
    groups, inputs, outputs = _draw_channels(d)
    strides = attrs["strides"]
    extra = [d.randrange(stride) for stride in strides]
    if d.flag(0.3):
        attrs["output_padding"] = extra
    elif d.flag(0.4):
        pairs, dilations = _padding(
            image,
            window,
            strides,
            attrs["paddings"],
            attrs["dilations"],
            attrs["padding_algorithm"],
        )
        attrs["output_size"] = [
            (image[i] - 1) * strides[i] + (window[i] - 1) * dilations[i] + 1 - sum(pairs[i]) + more
            for i, more in enumerate(extra)
        ]
    x = _batch_of(d, groups * inputs, image, attrs)
    return [x, (groups * inputs, outputs, *window)], attrs | {"groups": groups}


def _bin_weights(low: float, high: float, bins: int, size: int, sampling_ratio: int) -> np.ndarray:
    """[bins, size]: each pixel's share of each bin, by linear interpolation of its samples."""
    samples = sampling_ratio if sampling_ratio > 0 else max(1, math.ceil((high - low) / bins))
    points = low + (np.arange(bins * samples) + 0.5) * (high - low) / (bins * samples)
    distances = np.abs(points.clip(0, size - 1)[:, None] - np.arange(size))
    return np.maximum(1 - distances, 0).reshape(bins, samples, size).mean(axis=1)


def _roi_align(
    x: Tensor,
    boxes: Tensor,
    boxes_num: Tensor | None,
    *,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    counts = torch.tensor([len(boxes)]) if boxes_num is None else boxes_num
    images = x.repeat_interleave(counts, dim=0)
    if len(images) != len(boxes):
        raise ValueError("boxes_num does not count the boxes")
    rows = np.empty((len(boxes), pooled_height, x.shape[2]))
    columns = np.empty((len(boxes), pooled_width, x.shape[3]))
    for box, (left, top, right, bottom) in enumerate(boxes.numpy() * spatial_scale - 0.5 * aligned):
        rows[box] = _bin_weights(top, bottom, pooled_height, x.shape[2], sampling_ratio)
        columns[box] = _bin_weights(left, right, pooled_width, x.shape[3], sampling_ratio)
    return torch.from_numpy(rows)[:, None] @ images @ torch.from_numpy(columns)[:, None].mT


def _draw_roi_align(d: Draw) -> Drawn:
    batch, boxes = d.size(4), d.size(4)
    boxes_num = None if batch == 1 and d.flag(0.7) else (batch,)
    return [(batch, d.size(6), d.size(4), d.size(4)), (boxes, 4), boxes_num], {
        "pooled_height": d.size(2),
        "pooled_width": d.size(2),
        "spatial_scale": d.pick(1.0, 0.5),
        "sampling_ratio": d.pick(-1, 1, 2),
        "aligned": d.flag(),
    }


def _boxes(rng: np.random.Generator, shape: Shape, _: Context) -> np.ndarray:
    return rng.uniform(0, 1.5, shape) + np.array([0, 0, 2.5, 2.5])


def _boxes_per_image(rng: np.random.Generator, shape: Shape, context: Context) -> Any:
    return rng.multinomial(context.shapes["boxes"][0], np.full(shape, 1 / shape[0]))


# Each element of the output, or of a transposed convolution's input, meets one row of the filter.
_CONV = Arithmetic(lambda s, _: math.prod(s["out"] + s["filter"][1:]), ("input", "filter"))
_TRANSPOSED = Arithmetic(lambda s, _: math.prod(s["x"] + s["filter"][1:]), ("x", "filter"))

OPS = {
    "conv2d": Op(_conv, lambda d: _draw_conv(d, 2), arithmetic=_CONV),
    "conv2d_transpose": Op(
        _conv_transpose, lambda d: _draw_conv_transpose(d, 2), arithmetic=_TRANSPOSED
    ),
    "conv3d": Op(_conv, lambda d: _draw_conv(d, 3), arithmetic=_CONV),
    "conv3d_transpose": Op(
        _conv_transpose, lambda d: _draw_conv_transpose(d, 3), arithmetic=_TRANSPOSED
    ),
    "depthwise_conv2d": Op(_conv, lambda d: _draw_conv(d, 2, is_depthwise=True), arithmetic=_CONV),
    "roi_align": Op(
        _roi_align,
        _draw_roi_align,
        {"boxes": Values(_boxes), "boxes_num": Values(_boxes_per_image, ("int32",))},
    ),
}
