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


def _max_pool_with_index(
    x: Tensor,
    *,
    kernel_size: list[int],
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    ceil_mode: bool,
    adaptive: bool,
) -> tuple[Tensor, ...]:
    pool = _pool_named("adaptive_max" if adaptive else "max", x)
    geometry = () if adaptive else (strides, paddings, dilations, ceil_mode)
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
    exclusive: bool,
) -> Tensor:
    pool = _pool_named("adaptive_" * adaptive + pooling_type, x)
    more = (1, ceil_mode) if pooling_type == "max" else (ceil_mode, not exclusive)
    geometry = () if adaptive else (strides, paddings, *more)
    return _by_plane(x, lambda planes: pool(planes, kernel_size, *geometry))


def _draw_pool(d: Draw, rank: int) -> Drawn:
    window = [d.randint(1, 3 if rank == 2 else 2) for _ in range(rank)]
    dilations = [d.pick(1, 1, 2) for _ in range(rank)]
    image = [width * step + d.randint(0, 2) for width, step in zip(window, dilations, strict=True)]
    return [(d.size(4), d.size(4), *image)], {
        "kernel_size": window,
        "strides": [d.pick(1, 2, 3) for _ in range(rank)],
        "paddings": [d.randint(0, width // 2) for width in window],
        "dilations": dilations,
        "ceil_mode": d.flag(),
        "adaptive": d.flag(0.25),
        "pooling_type": d.pick("max", "avg"),
        "exclusive": d.flag(),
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
