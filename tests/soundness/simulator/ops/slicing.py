"""Ops that join, split, trim, pad or shift along axes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tests.soundness.simulator.draw import Draw, resized
from tests.soundness.simulator.layout import Shape
from tests.soundness.simulator.op import Drawn, Gradient, Op
from tests.soundness.simulator.rules import Attrs
from tests.soundness.simulator.values import ANY_DTYPE, NUMBERS

# What frameworks pass for "to the end".
_FAR_END = 2**63 - 1


def _shape_and_axis(d: Draw) -> tuple[Shape, int]:
    shape = d.shape(d.pick(1, 2), elements=120)
    return shape, d.axis(len(shape))


def _draw_concat(d: Draw) -> Drawn:
    shape, axis = _shape_and_axis(d)
    sizes = [0 if d.flag(0.04) else d.size(6) for _ in range(d.randint(1, 3))]
    return [[resized(shape, axis, size) for size in sizes]], {"axis": axis}


def _draw_stack(d: Draw) -> Drawn:
    shape = d.shape(0, 3, elements=120)
    return [[shape] * d.randint(1, 4)], {"axis": d.axis(len(shape) + 1)}


def _before_stack(shapes: Mapping[str, Any], attrs: Attrs) -> dict[str, list[Shape]]:
    shape = list(shapes["out_grad"])
    count = shape.pop(attrs["axis"])
    return {"x": [tuple(shape)] * count}


def _split(x: Tensor, *, sections: list[int], axis: int, num: int) -> list[Tensor]:
    if num:
        return list(x.tensor_split(num, axis))
    rest = x.shape[axis] - sum(size for size in sections if size != -1)
    return list(x.split([rest if size == -1 else size for size in sections], axis))


def _draw_split(d: Draw) -> Drawn:
    if d.flag(0.2):
        shapes, attrs = _draw_split_with_num(d)
        return shapes, attrs | {"sections": []}
    shape, axis = _shape_and_axis(d)
    sections = [d.size(4) for _ in range(d.randint(1, 3))]
    shape = resized(shape, axis, sum(sections))
    if d.flag():
        sections[d.randrange(len(sections))] = -1
    return [shape], {"sections": sections, "axis": axis}


def _draw_split_with_num(d: Draw) -> Drawn:
    shape, axis = _shape_and_axis(d)
    num = d.randint(1, 3)
    return [resized(shape, axis, num * d.size(4))], {"num": num, "axis": axis}


def _draw_unbind(d: Draw) -> Drawn:
    shape, axis = _shape_and_axis(d)
    return [resized(shape, axis, d.size(4))], {"axis": axis}


def _strided_slice(
    x: Tensor, *, axes: list[int], starts: list[int], ends: list[int], strides: list[int]
) -> Tensor:
    for axis, *bounds in zip(axes, starts, ends, strides, strict=True):
        picked = list(range(x.shape[axis])[slice(*bounds)])
        x = x.index_select(axis, torch.tensor(picked, dtype=torch.int64))
    return x


def _slice(
    x: Tensor, *, axes: list[int], starts: list[int], ends: list[int], decrease_axis: list[int]
) -> Tensor:
    out = _strided_slice(x, axes=axes, starts=starts, ends=ends, strides=[1] * len(axes))
    if any(out.shape[axis] != 1 for axis in decrease_axis):
        raise ValueError("a dim to drop does not have size 1")
    return out.squeeze(decrease_axis) if decrease_axis else out


def _bounds(d: Draw, size: int) -> tuple[int, int]:
    """A range that is rarely empty, spelled from either end and at times past it."""
    start = d.randrange(size) if d.flag(0.6) else 0
    end = start if d.flag(0.04) else d.randint(start + 1, size)
    if end == size:
        return d.spelled(start, size), d.pick(size, size + 3, _FAR_END)
    return d.spelled(start, size), d.spelled(end, size)


def _draw_slice(d: Draw) -> Drawn:
    shape = d.shape(d.pick(1, 2))
    axes = d.axes(len(shape), 1)
    starts, ends = zip(*(_bounds(d, shape[axis]) for axis in axes), strict=True)
    dropped = [
        axis % len(shape)
        for axis, start, end in zip(axes, starts, ends, strict=True)
        if len(range(shape[axis])[start:end]) == 1 and d.flag()
    ]
    return [shape], {
        "axes": axes,
        "starts": list(starts),
        "ends": list(ends),
        "infer_flags": [1] * len(axes) if d.flag() else [],
        "decrease_axis": dropped,
    }


def _draw_strided_slice(d: Draw) -> Drawn:
    shape = d.shape(d.pick(1, 2))
    attrs: Attrs = {"axes": d.axes(len(shape), 1), "starts": [], "ends": [], "strides": []}
    for axis in attrs["axes"]:
        size, stride = shape[axis], d.pick(1, 1, 2, 3, -1, -2)
        if stride > 0:
            start, end = _bounds(d, size)
        else:
            first = d.pick(size - 1, d.randrange(size))
            start, end = d.spelled(first, size), d.pick(-size - 1, *range(first))
        for name, value in (("starts", start), ("ends", end), ("strides", stride)):
            attrs[name].append(value)
    return [shape], attrs


def _draw_view_slice(d: Draw) -> Drawn:
    shape = d.shape(d.pick(1, 2))
    begin = d.randrange(shape[0])
    return [shape], {"begin_idx": begin, "end_idx": d.randint(begin + 1, shape[0])}


def _pad(x: Tensor, *, paddings: list[int], pad_value: float) -> Tensor:
    last_dim_first = [n for dim in reversed(range(x.ndim)) for n in paddings[2 * dim : 2 * dim + 2]]
    return functional.pad(x, last_dim_first, value=pad_value)


def _draw_pad(d: Draw) -> Drawn:
    shape = d.shape(1, elements=120)
    pairs = [(d.randint(0, 2), d.randint(0, 2)) if d.flag(0.4) else (0, 0) for _ in shape]
    paddings = [n for pair in pairs for n in pair]
    return [shape], {"paddings": paddings, "pad_value": d.pick(0.0, 2.0)}


def _draw_roll(d: Draw) -> Drawn:
    shape = d.shape(d.pick(1, 2))
    axis = [] if d.flag(0.15) else d.axes(len(shape), 1)
    return [shape], {"shifts": [d.randint(-3, 4) for _ in axis or [0]], "axis": axis}


def _triangle(x: Tensor, *, diagonal: int, lower: bool = False) -> Tensor:
    return x.tril(diagonal) if lower else x.triu(diagonal)


def _draw_triangle(d: Draw) -> Drawn:
    attrs = {"diagonal": d.randint(-2, 2)} | ({"lower": d.flag()} if d.takes("lower") else {})
    return [d.shape(d.pick(2, 3))], attrs


OPS = {
    "concat": Op(lambda x, *, axis: torch.cat(x, axis), _draw_concat, dtypes=ANY_DTYPE),
    "pad": Op(_pad, _draw_pad, dtypes=NUMBERS),
    "roll": Op(lambda x, *, shifts, axis: x.roll(shifts, axis), _draw_roll, dtypes=ANY_DTYPE),
    "slice": Op(_slice, _draw_slice, dtypes=ANY_DTYPE),
    "split": Op(_split, _draw_split, dtypes=ANY_DTYPE),
    "split_with_num": Op(
        lambda x, *, num, axis: list(x.split([x.shape[axis] // num] * num, axis)),
        _draw_split_with_num,
        dtypes=ANY_DTYPE,
    ),
    "stack": Op(
        lambda x, *, axis: torch.stack(x, axis),
        _draw_stack,
        dtypes=ANY_DTYPE,
        gradient=Gradient(recover=_before_stack),
        must_know=lambda attrs: {"out_grad": attrs["axis"]},
    ),
    "strided_slice": Op(_strided_slice, _draw_strided_slice, dtypes=ANY_DTYPE),
    "tril_triu": Op(_triangle, _draw_triangle, dtypes=ANY_DTYPE),
    "tril": Op(lambda x, *, diagonal: x.tril(diagonal), _draw_triangle, dtypes=ANY_DTYPE),
    "triu": Op(_triangle, _draw_triangle, dtypes=ANY_DTYPE),
    "unbind": Op(
        lambda x, *, axis: list(x.unbind(axis)),
        _draw_unbind,
        dtypes=ANY_DTYPE,
        must_know=lambda attrs: {"input": attrs["axis"]},
    ),
    "view_slice": Op(
        lambda x, *, begin_idx, end_idx: x.narrow(0, begin_idx, end_idx - begin_idx),
        _draw_view_slice,
        dtypes=ANY_DTYPE,
    ),
}
