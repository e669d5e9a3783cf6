"""Ops that pick, pad, join or split by position. Their rules keep those axes whole."""

from collections.abc import Sequence
from typing import Any

import torch

from shardplan.torch._lowering.builder import Builder, Unsupported
from shardplan.torch._lowering.registry import lowers
from shardplan.torch._lowering.values import Spec, Value

aten = torch.ops.aten


def narrow(b: Builder, x: Value, axis: int, start: int, end: int) -> Value:
    """`x[start:end]` along `axis`."""
    result: Value = b.call(aten.slice.Tensor, x, axis, start, end)
    return result


@lowers(aten.slice.Tensor)
def _slice(b: Builder, x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    if x.shape == b.result.shape:
        return x
    first, last, _ = slice(start, end, step).indices(x.shape[dim])
    attrs = {"axes": [dim], "starts": [first], "ends": [last]}
    if step == 1:
        return b.emit("slice", [x], b.kernel, attrs)
    return b.emit("strided_slice", [x], b.kernel, attrs | {"strides": [min(step, x.shape[dim])]})


@lowers(aten.select.int)
def _select(b: Builder, x: Value, dim: int, index: int) -> Value:
    if x.shape[dim] == 1:
        return b.reshape(x, b.result.shape)
    index %= x.shape[dim]
    attrs = {"axes": [dim], "starts": [index], "ends": [index + 1], "decrease_axis": [dim]}
    return b.emit("slice", [x], b.kernel, attrs)


@lowers(aten.slice_scatter.default)
def _replace_slice(
    b: Builder, x: Value, piece: Value, dim: int, start: int | None, end: int | None, step: int
) -> Any:
    if 0 in piece.shape:
        return x
    first, last, _ = slice(start, end, step).indices(x.shape[dim])
    piece = b.cast(piece, x.dtype)
    if step != 1:
        indices = [None] * (dim % x.ndim) + [b.call(aten.arange.start_step, first, last, step)]
        return b.call(aten.index_put.default, x, indices, piece)
    before, after = narrow(b, x, dim, 0, first), narrow(b, x, dim, max(first, last), x.shape[dim])
    return b.call(aten.cat.default, [before, piece, after], dim)


@lowers(aten.select_scatter.default)
def _replace_selected(b: Builder, x: Value, piece: Value, dim: int, index: int) -> Any:
    index %= x.shape[dim]
    piece = b.call(aten.unsqueeze.default, piece, dim)
    return b.call(aten.slice_scatter.default, x, piece, dim, index, index + 1)


@lowers(aten.cat.default, aten.concat.default, aten.concatenate.default)
def _concat(b: Builder, tensors: Sequence[Value], dim: int) -> Value:
    pieces = [b.cast(x, b.result.dtype) for x in tensors if 0 not in x.shape]
    if len(pieces) == 1:
        return pieces[0]
    return b.emit("concat", pieces, lambda _, *pieces: torch.cat(pieces, dim), {"axis": dim})


@lowers(aten.stack.default)
def _stack(b: Builder, tensors: Sequence[Value], dim: int) -> Value:
    pieces = [b.cast(x, b.result.dtype) for x in tensors]
    if len(pieces) == 1:
        return b.reshape(pieces[0], b.result.shape)
    return b.emit("stack", pieces, lambda _, *pieces: torch.stack(pieces, dim), {"axis": dim})


@lowers(
    *(aten.split.Tensor, aten.split_with_sizes.default),
    *(aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default),
)
def _split(b: Builder, x: Value, _sizes: object, dim: int) -> Sequence[Value | None]:
    sizes = [piece.shape[dim] for piece in b.results if piece is not None]
    if len(sizes) == 1:
        return [x]
    attrs = {"sections": sizes, "axis": dim}
    return b.emit_many("split", [x], lambda _, x: x.split(sizes, dim), attrs, b.results)


@lowers(aten.unbind.int)
def _unbind(b: Builder, x: Value, dim: int) -> Sequence[Value | None]:
    if x.shape[dim] == 1:
        return [b.reshape(x, b.result.shape)]
    return b.emit_many("unbind", [x], b.kernel, {"axis": dim}, b.results)


def _widths(x: Value, pad: Sequence[int]) -> list[tuple[int, int]]:
    """Per axis. PyTorch lists them from the last axis backwards."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


@lowers(aten.constant_pad_nd.default)
def _pad_with_value(b: Builder, x: Value, pad: Sequence[int], value: float | complex) -> Value:
    if not any(pad):
        return x
    widths = [(max(before, 0), max(after, 0)) for before, after in _widths(x, pad)]
    if max(pad) > 0:
        added = [max(width, 0) for width in pad]
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
        # The rule asks only whether it is zero.
        stated = abs(value) if isinstance(value, complex) else float(value)
        x = b.emit(
            "pad",
            [x],
            lambda _, x: aten.constant_pad_nd.default(x, added, value),
            {"paddings": [width for pair in widths for width in pair], "pad_value": stated},
            result=Spec(shape, x.dtype),
        )
    for axis, (before, after) in enumerate(_widths(x, pad)):
        if before < 0 or after < 0:
            x = narrow(b, x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
    return x


@lowers(aten.pad.default)
def _pad(b: Builder, x: Value, pad: Sequence[int], mode: str, value: float | None) -> Any:
    if mode == "constant":
        return b.call(aten.constant_pad_nd.default, x, pad, value or 0)
    for axis, (before, after) in enumerate(_widths(x, pad)):
        if before or after:
            last = x.shape[axis] - 1
            positions = torch.arange(-before, last + 1 + after)
            # Unlike the other modes, this one pads what is left after negative widths have cropped.
            first, kept = max(-before, 0), last + 1 + min(before, 0) + min(after, 0)
            sources = {
                "circular": first + (positions - first) % max(kept, 1),
                "reflect": last - (last - positions.abs()).abs(),
                "replicate": positions.clamp(0, last),
            }
            x = b.call(aten.index_select.default, x, axis, b.constant(sources[mode]))
    return x


@lowers(aten.roll.default)
def _roll(b: Builder, x: Value, shifts: Sequence[int], dims: Sequence[int]) -> Value:
    return b.emit("roll", [x], b.kernel, {"shifts": shifts, "axis": dims})


@lowers(aten.flip.default)
def _flip(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    axes = [dim for dim in dims if x.ndim and x.shape[dim] > 1]
    if not axes:
        return x
    ends = [-x.shape[axis] - 1 for axis in axes]
    attrs = {"axes": axes, "starts": [-1] * len(axes), "ends": ends, "strides": [-1] * len(axes)}
    return b.emit("strided_slice", [x], lambda _, x: x.flip(axes), attrs)


@lowers(aten.tril.default, aten.triu.default)
def _triangle(b: Builder, x: Value, diagonal: int) -> Value:
    attrs = {"diagonal": diagonal, "lower": b.target is aten.tril.default}
    return b.emit("tril_triu", [x], b.kernel, attrs)


@lowers(aten.diagonal.default)
def _diagonal(b: Builder, x: Value, offset: int, first: int, second: int) -> Any:
    first, second, length = first % x.ndim, second % x.ndim, b.result.shape[-1]
    others = [axis for axis in range(x.ndim) if axis not in (first, second)]
    starts = (max(-offset, 0), max(offset, 0))
    indices = [b.call(aten.arange.start, start, start + length) for start in starts]
    x = b.permute(x, [*others, first, second])
    return b.call(aten.index.Tensor, x, [None] * len(others) + indices)


@lowers(aten.unfold.default)
def _windows(b: Builder, x: Value, dim: int, size: int, step: int) -> Value:
    if x.ndim == 0:
        raise Unsupported("of a tensor without dims")
    axis = dim % x.ndim
    positions = b.constant(torch.arange(x.shape[axis]).unfold(0, size, step).contiguous())
    windows = b.call(aten.index.Tensor, x, [None] * axis + [positions])
    return b.permute(windows, [*range(axis + 1), *range(axis + 2, windows.ndim), axis + 1])
