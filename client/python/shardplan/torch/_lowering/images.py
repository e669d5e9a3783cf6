"""Convolution, pooling and interpolation. PyTorch's other spellings decompose into these."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardplan.torch._lowering.builder import Builder
from shardplan.torch._lowering.kernel import Local
from shardplan.torch._lowering.registry import Target, lowers
from shardplan.torch._lowering.values import Spec, Value

aten = torch.ops.aten

Sizes = Sequence[int]

# How many spatial dims each has.
_MAX_POOLS: dict[Target, int] = {
    aten.max_pool2d_with_indices.default: 2,
    aten.max_pool3d_with_indices.default: 3,
}
_AVERAGE_POOLS: dict[Target, int] = {aten.avg_pool2d.default: 2, aten.avg_pool3d.default: 3}
_ADAPTIVE_MAX_POOLS = (aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
_ADAPTIVE_AVERAGE_POOLS = (aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)

_INTERPOLATIONS: list[Target] = [
    overload
    for name in (
        *(
            f"{kind}{dims}d"
            for kind in ("upsample_nearest", "_upsample_nearest_exact")
            for dims in "123"
        ),
        *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
        *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    )
    for overload in (getattr(aten, name).default, getattr(aten, name).vec)
]


def _per_dim(sizes: int | Sizes, dims: int) -> list[int]:
    """ATen lets one size stand for every spatial dim's."""
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * dims if len(listed) == 1 else listed


@lowers(aten.convolution.default)
def _convolution(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Any:
    dims = x.ndim - 2
    if dims == 1:
        x, weight = (b.reshape(row, (*row.shape[:2], 1, row.shape[2])) for row in (x, weight))
        geometry = [1, *stride], [0, *padding], [1, *dilation], transposed, [0, *output_padding]
        y = b.call(aten.convolution.default, x, weight, bias, *geometry, groups)
        return b.reshape(y, b.result.shape)

    rows_per_group = weight.shape[0] // groups

    def kernel(_: Local, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        own_groups = 1 if groups == 1 else weight.shape[0] // rows_per_group
        return torch.convolution(
            x, weight, None, stride, padding, dilation, transposed, output_padding, own_groups
        )

    sizes = {"strides": stride, "paddings": padding, "dilations": dilation}
    if transposed:
        sizes["output_padding"] = output_padding
    attrs = {"groups": groups, **{name: _per_dim(given, dims) for name, given in sizes.items()}}
    op = f"conv{dims}d_transpose" if transposed else f"conv{dims}d"
    y = b.emit(op, [x, weight], kernel, attrs)
    return y if bias is None else b.call(aten.add.Tensor, y, b.per_channel(bias, y))


def _windows(
    dims: int, size: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool
) -> dict[str, object]:
    return {
        "kernel_size": _per_dim(size, dims),
        "strides": _per_dim(stride or size, dims),
        "paddings": _per_dim(padding, dims),
        "ceil_mode": ceil_mode,
    }


@lowers(*_MAX_POOLS)
def _max_pool(
    b: Builder, x: Value, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool
) -> Sequence[Value]:
    dims = _MAX_POOLS[b.target]
    attrs = _windows(dims, size, stride, padding, ceil) | {"dilations": _per_dim(dilation, dims)}
    return _resample(b, f"max_pool{dims}d_with_index", x, dims, attrs)


@lowers(*_AVERAGE_POOLS)
def _average_pool(
    b: Builder, x: Value, size: Sizes, stride: Sizes, padding: Sizes, ceil: bool, *more: Any
) -> Value:
    dims, (counts_padding, _) = _AVERAGE_POOLS[b.target], more
    attrs = _windows(dims, size, stride, padding, ceil)
    attrs |= {"pooling_type": "avg", "exclusive": not counts_padding}
    return _resample(b, f"pool{dims}d", x, dims, attrs)[0]


@lowers(*_ADAPTIVE_MAX_POOLS)
def _adaptive_max_pool(b: Builder, x: Value, size: Sizes) -> Sequence[Value]:
    attrs = {"kernel_size": list(size), "adaptive": True}
    return _resample(b, f"max_pool{len(size)}d_with_index", x, len(size), attrs)


@lowers(*_ADAPTIVE_AVERAGE_POOLS)
def _adaptive_average_pool(b: Builder, x: Value, size: Sizes) -> Value:
    attrs = {"kernel_size": list(size), "adaptive": True, "pooling_type": "avg"}
    return _resample(b, f"pool{len(size)}d", x, len(size), attrs)[0]


@lowers(*_INTERPOLATIONS)
def _interpolate(b: Builder, x: Value, *_: Any) -> Value:
    return _resample(b, "interpolate", x, x.ndim - 2, {"size": list(b.result.shape[2:])})[0]


def rounded_as_in_paddle(attrs: Mapping[str, Any], image: Sizes, result: Sizes) -> dict[str, Any]:
    """A pool's attributes, restated where the server would count other windows than PyTorch.

    With `ceil_mode`, Paddle counts a last window even if it starts past the image.
    """
    if attrs.get("ceil_mode"):
        dims = len(attrs["kernel_size"])
        windows = attrs["kernel_size"], attrs["strides"], attrs["paddings"]
        for length, count, width, step, pad, gap in zip(
            image[-dims:], result[-dims:], *windows, attrs.get("dilations", [1] * dims), strict=True
        ):
            if (count - 1) * step + gap * (width - 1) + 1 < length + 2 * pad:
                adaptive = {"kernel_size": list(result[-dims:]), "adaptive": True}
                return {**attrs, **adaptive, "ceil_mode": False}
    return dict(attrs)


def _resample(b: Builder, op: str, x: Value, dims: int, attrs: Mapping[str, object]) -> list[Value]:
    """A node that makes the call being lowered, on images that need not have come in a batch."""
    batch = (1,) * (dims + 2 - x.ndim)
    specs = [Spec(batch + spec.shape, spec.dtype) for spec in b.results if spec is not None]
    attrs = rounded_as_in_paddle(attrs, x.shape, b.result.shape)
    results = b.emit_many(op, [b.reshape(x, batch + x.shape)], b.kernel, attrs, specs)
    return [b.reshape(result, b.result.shape) for result in results if result is not None]
