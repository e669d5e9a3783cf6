"""Ops that need a whole axis, or the whole tensor, without reducing it."""

from typing import Any

import torch
from torch import Tensor

from tests.soundness.simulator.draw import Draw
from tests.soundness.simulator.op import Drawn, Gradient, Kernel, Op
from tests.soundness.simulator.values import ANY_DTYPE, COARSE, NUMBERS


def _along_axis(**attrs: tuple[Any, ...]) -> Any:
    """Draws a tensor, an axis of it, and one of the values listed for each other attribute."""

    def draw(d: Draw) -> Drawn:
        shape = d.shape(d.pick(0, 2))
        return [shape], {"axis": d.axis(len(shape))} | {k: d.choice(v) for k, v in attrs.items()}

    return draw


def _cumsum(x: Tensor, *, axis: int, flatten: bool, exclusive: bool, reverse: bool) -> Tensor:
    if flatten:
        x, axis = x.flatten(), 0
    total = x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)
    return total - x if exclusive else total


def _draw_cumsum(d: Draw) -> Drawn:
    shapes, attrs = _along_axis(exclusive=_BOTH, reverse=_BOTH)(d)
    # The axis then refers to the flattened tensor.
    return shapes, attrs | ({"flatten": True, "axis": -1} if d.flag(0.15) else {})


def _draw_topk(d: Draw) -> Drawn:
    (shape,), attrs = _along_axis(largest=_BOTH, sorted=_BOTH)(d)
    return [shape], attrs | {"k": d.randint(1, shape[attrs["axis"]] if shape else 1)}


def _unique(
    x: Tensor, *, return_index: bool, return_inverse: bool, return_counts: bool, axis: list[int]
) -> tuple[Tensor | None, ...]:
    x, dim = (x, axis[0]) if axis else (x.flatten(), 0)
    out, inverse, counts = torch.unique(x, return_inverse=True, return_counts=True, dim=dim)
    first = torch.zeros_like(counts).scatter_reduce(
        0, inverse, torch.arange(len(inverse)), "amin", include_self=False
    )
    return (
        out,
        first if return_index else None,
        inverse if return_inverse else None,
        counts if return_counts else None,
    )


def _draw_unique(d: Draw) -> Drawn:
    shape = d.shape(elements=60)
    flags = ("return_index", "return_inverse", "return_counts", "is_sorted")
    return [shape], {name: d.flag() for name in flags} | {
        "axis": [d.axis(len(shape))] if shape and d.flag() else [],
        "dtype": d.pick("int64", "int32"),
    }


def _put_back(x: Tensor, indices: Tensor, out_grad: Tensor, *, axis: int) -> Tensor:
    if indices.shape != out_grad.shape:
        raise ValueError("the indices do not match out_grad")
    return torch.zeros_like(x).scatter_add(axis, indices, out_grad)


def _running_extremum(scan: Kernel) -> Op:
    return Op(
        lambda x, *, axis: scan(x, axis),
        _along_axis(dtype=("int64", "int32")),
        output_dtypes=_OUT_LIKE_X,
        gradient=Gradient(_put_back),
    )


_BOTH = (False, True)
_INT64_INDICES = {"indices": "int64"}
# The dtype attribute is that of the indices.
_OUT_LIKE_X = {"out": "x"}

OPS = {
    "argsort": Op(
        lambda x, *, axis, descending: x.sort(dim=axis, descending=descending, stable=True),
        _along_axis(descending=_BOTH, stable=_BOTH),
        dtypes=NUMBERS,
        output_dtypes=_INT64_INDICES,
        gradient=Gradient(lambda order, x, grad, *, axis: _put_back(x, order, grad, axis=axis)),
    ),
    "cummax": _running_extremum(torch.cummax),
    "cummin": _running_extremum(torch.cummin),
    "cumsum": Op(_cumsum, _draw_cumsum, dtypes=NUMBERS),
    "log_softmax": Op(lambda x, *, axis: x.log_softmax(axis), _along_axis()),
    "nonzero": Op(
        torch.nonzero,
        lambda d: ([d.shape()], {}),
        COARSE,
        ANY_DTYPE,
        {"out": "int64"},
        can_be_cut=False,
    ),
    "softmax": Op(lambda x, *, axis: x.softmax(axis), _along_axis()),
    "topk": Op(
        lambda x, *, k, axis, largest: x.topk(k, axis, largest),
        _draw_topk,
        output_dtypes=_INT64_INDICES,
        gradient=Gradient(_put_back),
    ),
    "unique": Op(_unique, _draw_unique, COARSE, NUMBERS, _OUT_LIKE_X, can_be_cut=False),
}
