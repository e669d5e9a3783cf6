"""Ops that give the same elements another shape or order, or repeat them."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tests.soundness.simulator.draw import Draw
from tests.soundness.simulator.layout import Shape
from tests.soundness.simulator.op import Drawn, Gradient, Op
from tests.soundness.simulator.process import Process
from tests.soundness.simulator.rules import Attrs
from tests.soundness.simulator.values import ANY_DTYPE


def _reshape(x: Tensor, *, process: Process, shape: list[int]) -> Tensor:
    local = process.local_shape("out")
    if local is not None:
        return x.reshape(local)
    return x.reshape([x.shape[dim] if size == 0 else size for dim, size in enumerate(shape)])


def _regrouped(d: Draw, factors: list[int]) -> Shape:
    sizes: list[int] = []
    for factor in factors:
        if sizes and d.flag(0.45):
            sizes[-1] *= factor
        else:
            sizes.append(factor)
    if d.flag(0.3):
        sizes.insert(d.randint(0, len(sizes)), 1)
    return tuple(sizes)


def _draw_reshape(d: Draw) -> Drawn:
    factors = list(d.shape(0, 5))
    shape = _regrouped(d, factors)
    if d.flag(0.3):
        d.shuffle(factors)
    target = list(_regrouped(d, factors))
    for dim, size in enumerate(target[: len(shape)]):
        if size == shape[dim] and d.flag():
            target[dim] = 0
    if target and d.flag():
        target[d.randrange(len(target))] = -1
    return [shape], {"shape": target}


def _draw_flatten(d: Draw) -> Drawn:
    shape = d.shape(0, 5)
    rank = max(len(shape), 1)
    start, stop = sorted(d.randrange(rank) for _ in range(2))
    return [shape], {"start_axis": d.spelled(start, rank), "stop_axis": d.spelled(stop, rank)}


def _squeeze(x: Tensor, *, process: Process, axis: list[int]) -> Tensor:
    local = process.local_shape("out")
    if local is not None:
        return x.reshape(local)
    return x.squeeze(axis) if axis else x.squeeze()


def _draw_squeeze(d: Draw) -> Drawn:
    shape = d.with_ones(d.shape(0, 5))
    return [shape], {"axis": d.axes(len(shape))}


def _unsqueeze(x: Tensor, *, axis: list[int]) -> Tensor:
    for dim in axis:
        x = x.unsqueeze(dim)
    return x


def _draw_unsqueeze(d: Draw) -> Drawn:
    shape = d.shape(0, 3)
    return [shape], {"axis": [d.axis(len(shape) + 1 + n) for n in range(d.pick(0, 1, 1, 2, 3))]}


def _draw_transpose(d: Draw) -> Drawn:
    shape = d.shape_or_empty()
    return [shape], {"perm": d.axes(len(shape), len(shape))}


def _before_transpose(shapes: Mapping[str, Any], attrs: Attrs) -> dict[str, Shape]:
    shape = list(shapes["out_grad"])
    for size, dim in zip(shapes["out_grad"], attrs["perm"], strict=True):
        shape[dim] = size
    return {"x": tuple(shape)}


def _expand(x: Tensor, *, process: Process, shape: list[int]) -> Tensor:
    local = process.local_shape("out")
    return x.expand(shape if local is None else local)


def _draw_expand(d: Draw) -> Drawn:
    target = list(d.shape())
    shape = d.with_ones(tuple(target[d.pick(0, 0, 1, 2) :]))
    for dim in range(-len(shape), 0):
        if shape[dim] == target[dim] and d.flag():
            target[dim] = -1
    return [shape], {"shape": target}


def _expand_as(x: Tensor, y: Tensor | None, *, process: Process, target_shape: list[int]) -> Tensor:
    # As in Paddle's kernel, the attribute wins over y.
    shape = target_shape if target_shape or y is None else list(y.shape)
    out = _expand(x, process=process, shape=shape)
    if y is not None and y.shape != out.shape:
        raise ValueError(f"y does not have the output's shape {tuple(out.shape)}")
    return out


def _expand_as_grad(
    x: Tensor, out_grad: Tensor, *, process: Process, target_shape: list[int]
) -> Tensor:
    # It is not handed y, so without the attribute only out_grad tells the target.
    _expand_as(x, out_grad, process=process, target_shape=target_shape)
    return out_grad.sum_to_size(x.shape)


def _draw_expand_as(d: Draw) -> Drawn:
    target = d.shape()
    shape = d.with_ones(target[d.pick(0, 0, 1, 2) :])
    y = d.optional("y", target)
    from_y_alone = y is not None and not d.is_gradient and d.flag(0.3)
    return [shape, y], {"target_shape": [] if from_y_alone else list(target)}


def _draw_tile(d: Draw) -> Drawn:
    shape = d.shape(0, 3, elements=60)
    while math.prod(repeats := [d.pick(1, 1, 1, 2, 3) for _ in range(d.randint(0, 4))]) > 6:
        pass
    return [shape], {"repeat_times": repeats}


# These gradients read their target from x, and the forward op's from out_grad.
_RESHAPE_BACK = Gradient(
    kernel=lambda x, out_grad: out_grad.reshape(x.shape),
    forward=lambda x, *, output_shapes: x.reshape(output_shapes[0]),
)

OPS = {
    "expand": Op(_expand, _draw_expand, dtypes=ANY_DTYPE),
    "expand_as": Op(
        _expand_as, _draw_expand_as, dtypes=ANY_DTYPE, gradient=Gradient(_expand_as_grad)
    ),
    "flatten": Op(
        lambda x, *, start_axis, stop_axis: x.flatten(start_axis, stop_axis),
        _draw_flatten,
        dtypes=ANY_DTYPE,
        gradient=_RESHAPE_BACK,
    ),
    "reshape": Op(_reshape, _draw_reshape, dtypes=ANY_DTYPE, gradient=_RESHAPE_BACK),
    "squeeze": Op(_squeeze, _draw_squeeze, dtypes=ANY_DTYPE, gradient=_RESHAPE_BACK),
    "stop_gradient": Op(Tensor.detach, lambda d: ([d.shape_or_empty()], {}), dtypes=ANY_DTYPE),
    "tile": Op(lambda x, *, repeat_times: x.tile(repeat_times), _draw_tile, dtypes=ANY_DTYPE),
    "transpose": Op(
        lambda x, *, perm: x.permute(perm),
        _draw_transpose,
        dtypes=ANY_DTYPE,
        gradient=Gradient(recover=_before_transpose),
    ),
    "unsqueeze": Op(_unsqueeze, _draw_unsqueeze, dtypes=ANY_DTYPE, gradient=_RESHAPE_BACK),
}
