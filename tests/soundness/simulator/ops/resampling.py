"""Pooling and interpolation."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from tests.soundness.simulator.draw import Draw
from tests.soundness.simulator.op import Drawn, Op

_LINEAR_MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}


def _by_plane(x: Tensor, resample: Callable[[Tensor], Tensor]) -> Tensor:
    """PyTorch takes an empty batch, but not an image without channels."""
    out = resample(x.flatten(0, 1)[:, None])
    return out.reshape(x.shape[:2] + out.shape[2:])


def _pool_named(kind: str, x: Tensor) -> Any:
    return getattr(functional, f"{kind}_pool{x.ndim - 2}d")


def _padded(
    x: Tensor, window: list[int], strides: list[int], ends: list[int], ceil_mode: bool
) -> Tensor:
    """`ends` has a pair for each spatial dim. Unlike PyTorch, Paddle rounds up past the image."""
    widths = []
    for size, width, stride, before, after in zip(
        x.shape[2:], window, strides, ends[::2], ends[1::2], strict=True
    ):
        spare = (width - size - before - after) % stride if ceil_mode else 0
        widths = [before, after + spare, *widths]
    return functional.pad(x, widths)


def _max_pool_with_index(
    x: Tensor,
    *,
    kernel_size: list[int],
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    ceil_mode: bool,
    adaptive: bool,
    global_pooling: bool,
) -> tuple[Tensor, ...]:
    """Zeros stand in for whatever a real kernel pads with, here and in `_pool`."""
    pool = _pool_named("adaptive_max" if adaptive else "max", x)
    if global_pooling:
        kernel_size, dilations = list(x.shape[2:]), [1] * len(dilations)
    elif not adaptive:
        window = [step * (size - 1) + 1 for size, step in zip(kernel_size, dilations, strict=True)]
        x = _padded(x, window, strides, [end for end in paddings for _ in range(2)], ceil_mode)
    geometry = () if adaptive else (strides, 0, dilations, False)
    return tuple(
        _by_plane(x, lambda planes, i=i: pool(planes, kernel_size, *geometry, True)[i])
        for i in range(2)
    )


def _pool(
    x: Tensor,
    *,
    kernel_size: list[int],
    strides: list[int],
    paddings: list[int],
    ceil_mode: bool,
    adaptive: bool,
    pooling_type: str,
    data_format: str,
    global_pooling: bool,
    padding_algorithm: str,
) -> Tensor:
    channels = -1 if data_format.endswith("C") else 1
    x = x.movedim(channels, 1)
    ends = [end for end in paddings for _ in range(2 * len(strides) // len(paddings))]
    if padding_algorithm != "EXPLICIT":
        ends = []
        for size, width, stride in zip(x.shape[2:], kernel_size, strides, strict=True):
            ends += [0, max(width - 1 - (size - 1) % stride, 0) * (padding_algorithm == "SAME")]
    if global_pooling:
        kernel_size = list(x.shape[2:])
    elif not adaptive:
        x = _padded(x, kernel_size, strides, ends, ceil_mode)
    pool = _pool_named("adaptive_" * adaptive + pooling_type, x)
    geometry = () if adaptive else (strides,)
    return _by_plane(x, lambda planes: pool(planes, kernel_size, *geometry)).movedim(1, channels)


def _draw_pool(d: Draw, rank: int) -> Drawn:
    window = [d.randint(1, 3 if rank == 2 else 2) for _ in range(rank)]
    dilations = [d.pick(1, 1, 2) for _ in range(rank)]
    image = [width * step + d.randint(0, 2) for width, step in zip(window, dilations, strict=True)]
    is_plain = d.takes("data_format")
    channels_last, ends = is_plain and d.flag(), 2 if is_plain and d.flag(0.3) else 1
    spatial = "DHW"[-rank:]
    return [(d.size(4), *image, d.size(4)) if channels_last else (d.size(4), d.size(4), *image)], {
        "kernel_size": window,
        "strides": [d.pick(1, 2, 3) for _ in range(rank)],
        "paddings": [d.randint(0, width // 2) for width in window for _ in range(ends)],
        "dilations": dilations,
        "ceil_mode": d.flag(),
        "adaptive": d.flag(0.25),
        "pooling_type": d.pick("max", "avg"),
        "exclusive": d.flag(),
        "data_format": f"N{spatial}C" if channels_last else f"NC{spatial}",
        "global_pooling": d.flag(0.15),
        "padding_algorithm": d.pick("EXPLICIT", "EXPLICIT", "SAME", "VALID"),
    }


def _interpolate(x: Tensor, *, size: list[int]) -> Tensor:
    mode = _LINEAR_MODES[x.ndim]
    return _by_plane(x, lambda planes: functional.interpolate(planes, size, mode=mode))


def _draw_interpolate(d: Draw) -> Drawn:
    image = d.shape(1, 3, elements=16)
    return [(d.size(4), d.size(4), *image)], {"size": [d.size(4) for _ in image]}


_MASK = {"mask": "int64"}

OPS = {
    "interpolate": Op(_interpolate, _draw_interpolate),
    "max_pool2d_with_index": Op(
        _max_pool_with_index, lambda d: _draw_pool(d, 2), output_dtypes=_MASK
    ),
    "max_pool3d_with_index": Op(
        _max_pool_with_index, lambda d: _draw_pool(d, 3), output_dtypes=_MASK
    ),
    "pool2d": Op(_pool, lambda d: _draw_pool(d, 2)),
    "pool3d": Op(_pool, lambda d: _draw_pool(d, 3)),
}
