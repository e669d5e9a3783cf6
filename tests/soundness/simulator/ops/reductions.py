"""Ops that reduce axes."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tests.soundness.simulator.draw import Draw
from tests.soundness.simulator.layout import Shape
from tests.soundness.simulator.op import Drawn, Gradient, Kernel, Op
from tests.soundness.simulator.ops.pointwise import cast
from tests.soundness.simulator.partials import is_floating
from tests.soundness.simulator.process import Process
from tests.soundness.simulator.rules import Attrs
from tests.soundness.simulator.values import ANY_DTYPE, NEAR_UNIT, NUMBERS, SPARSE, Context, Values

# Takes a tensor, the dims to reduce (none only for a scalar) and whether to keep them.
_Reducer = Callable[[Tensor, tuple[int, ...], bool], Tensor]


def _dims(x: Tensor, axis: Sequence[int], reduce_all: bool) -> tuple[int, ...]:
    if reduce_all or not axis or x.ndim == 0:
        return tuple(range(x.ndim))
    return tuple(sorted(dim % x.ndim for dim in axis))


def _spread(reduced: Tensor, x: Tensor, dims: tuple[int, ...]) -> Tensor:
    """A result or its gradient, with size 1 at each reduced dim."""
    return reduced.reshape([1 if dim in dims else size for dim, size in enumerate(x.shape)])


def _over_axes(reducer: _Reducer) -> Kernel:
    def kernel(x: Tensor, *, axis: list[int], keepdim: bool, reduce_all: bool = False) -> Tensor:
        return reducer(x, _dims(x, axis, reduce_all), keepdim)

    return kernel


def _product(x: Tensor, dims: tuple[int, ...], keepdim: bool) -> Tensor:
    for dim in reversed(dims):
        x = x.prod(dim, keepdim)
    return x


def _sum(
    x: Tensor, *, axis: list[int], keepdim: bool, reduce_all: bool = False, dtype: str = "undefined"
) -> Tensor:
    return cast(x, dtype=dtype).sum(_dims(x, axis, reduce_all), keepdim)


def _nansum(
    x: Tensor, *, axis: list[int], keepdim: bool, reduce_all: bool = False, dtype: str
) -> Tensor:
    """Values over 1 stand in for NaN, which would make every comparison pass."""
    return _sum(x * (x <= 1), axis=axis, keepdim=keepdim, reduce_all=reduce_all, dtype=dtype)


def _mean(
    x: Tensor,
    *,
    process: Process,
    axis: Sequence[int] = (),
    keepdim: bool = False,
    reduce_all: bool = False,
) -> Tensor:
    dims = _dims(x, axis, reduce_all)
    rounding = None if x.is_floating_point() else "trunc"
    return torch.div(x.sum(dims, keepdim), process.count("x", dims), rounding_mode=rounding)


_SUM, _AVG, _ANY = 0, 4, 5
_REDUCE_TYPES = {
    0: torch.sum,
    1: torch.amax,
    2: torch.amin,
    3: _product,
    5: torch.any,
    6: torch.all,
}


def _reduce_base(
    x: Tensor, *, process: Process, axis: list[int], keepdim: bool, reduce_type: int
) -> Tensor:
    if reduce_type == _AVG:
        return _mean(x, process=process, axis=axis, keepdim=keepdim)
    return _REDUCE_TYPES[reduce_type](x, _dims(x, axis, False), keepdim)


def _reduce_base_values(rng: np.random.Generator, shape: Shape, context: Context) -> np.ndarray:
    values = SPARSE if context.attrs["reduce_type"] >= _ANY else NEAR_UNIT
    return values.make(rng, shape, context)


def _sum_dtype(dtype: str, attrs: Attrs) -> str:
    """A sum of bools or integers widens."""
    return "int64" if not is_floating(dtype) and attrs.get("reduce_type", _SUM) == _SUM else dtype


def _extremum_grad(
    x: Tensor, out: Tensor, out_grad: Tensor, *, axis: list[int], reduce_all: bool = False
) -> Tensor:
    dims = _dims(x, axis, reduce_all)
    return (x == _spread(out, x, dims)) * _spread(out_grad, x, dims)


def _logsumexp_grad(
    x: Tensor, out: Tensor, out_grad: Tensor, *, axis: list[int], reduce_all: bool
) -> Tensor:
    dims = _dims(x, axis, reduce_all)
    return (x - _spread(out, x, dims)).exp() * _spread(out_grad, x, dims)


def _p_norm(x: Tensor, *, porder: float, axis: int, keepdim: bool, asvector: bool) -> Tensor:
    return torch.linalg.vector_norm(x, porder, _dims(x, [axis], asvector) or None, keepdim)


def _p_norm_grad(
    x: Tensor, out: Tensor, out_grad: Tensor, *, porder: float, axis: int, asvector: bool
) -> Tensor:
    if porder == 0:
        return torch.zeros_like(x)
    dims = _dims(x, [axis], asvector)
    ratio = x.abs() / _spread(out, x, dims)
    weight = ratio == 1 if math.isinf(porder) else ratio ** (porder - 1)
    return x.sign() * weight * _spread(out_grad, x, dims)


def _arg_extremum(search: Callable[..., Tensor]) -> Op:
    def kernel(x: Tensor, *, axis: int, keepdims: bool, flatten: bool) -> Tensor:
        return search(x, None if flatten else axis, keepdims)

    def draw(d: Draw) -> Drawn:
        shape = d.shape()
        attrs = {"axis": d.axis(len(shape)), "keepdims": d.flag(), "flatten": d.flag(0.15)}
        return [shape], attrs | {"dtype": d.pick("int64", "int32")}

    return Op(kernel, draw, dtypes=NUMBERS)


def _draw_axes(d: Draw) -> Drawn:
    shape = d.shape()
    attrs = {"axis": d.axes(len(shape), min(len(shape), d.flag(0.7))), "keepdim": d.flag()}
    if not shape and d.flag():
        attrs["axis"] = [d.axis(0)]
    if d.takes("reduce_all"):
        attrs["reduce_all"] = d.flag(0.15)
    return [shape], attrs


def _draw_sum(d: Draw) -> Drawn:
    shapes, attrs = _draw_axes(d)
    if not d.is_gradient and d.flag(0.3):
        attrs["dtype"] = d.pick("float32", "float64", "int64")
    return shapes, attrs


def _draw_reduce_base(d: Draw) -> Drawn:
    shapes, attrs = _draw_axes(d)
    reduce_type = d.randrange(_ANY if d.is_gradient else 7)
    if reduce_type >= _ANY or (reduce_type == _SUM and not d.is_gradient and d.flag(0.2)):
        d.dtype = "bool"
    return shapes, attrs | {"reduce_type": reduce_type}


def _draw_p_norm(d: Draw) -> Drawn:
    shape = d.shape()
    return [shape], {
        "porder": d.pick(2.0, 2.0, 1.0, 3.0, 0.0, "inf", "-inf"),
        "axis": d.axis(len(shape)),
        "keepdim": d.flag(),
        "asvector": d.flag(0.15),
    }


def _draw_tensor(d: Draw) -> Drawn:
    return [d.shape()], {}


_BOOL = {"out": "bool"}
_GIVEN_EXTREMUM = Gradient(_extremum_grad)

OPS = {
    "all": Op(_over_axes(torch.all), _draw_axes, SPARSE, ("bool", "bool", "", "int32"), _BOOL),
    "amax": Op(_over_axes(torch.amax), _draw_axes, dtypes=NUMBERS),
    "amin": Op(_over_axes(torch.amin), _draw_axes, dtypes=NUMBERS),
    "any": Op(_over_axes(torch.any), _draw_axes, SPARSE, ("bool", "bool", "", "int32"), _BOOL),
    "argmax": _arg_extremum(torch.argmax),
    "argmin": _arg_extremum(torch.argmin),
    "frobenius_norm": Op(
        _over_axes(lambda x, dims, keepdim: x.square().sum(dims, keepdim).sqrt()), _draw_axes
    ),
    "logsumexp": Op(
        _over_axes(lambda x, dims, keepdim: x.logsumexp(dims or 0, keepdim)),
        _draw_axes,
        gradient=Gradient(_logsumexp_grad),
    ),
    "max": Op(_over_axes(torch.amax), _draw_axes, dtypes=NUMBERS, gradient=_GIVEN_EXTREMUM),
    "mean": Op(_mean, _draw_axes, dtypes=NUMBERS),
    "mean_all": Op(_mean, _draw_tensor),
    "min": Op(_over_axes(torch.amin), _draw_axes, dtypes=NUMBERS, gradient=_GIVEN_EXTREMUM),
    "nansum": Op(_nansum, _draw_sum, dtypes=NUMBERS, output_dtypes={"out": _sum_dtype}),
    "numel": Op(
        lambda x: torch.tensor(x.numel()),
        _draw_tensor,
        dtypes=ANY_DTYPE,
        output_dtypes={"size": "int64"},
    ),
    "p_norm": Op(_p_norm, _draw_p_norm, gradient=Gradient(_p_norm_grad)),
    "prod": Op(_over_axes(_product), _draw_axes, NEAR_UNIT),
    "reduce_base": Op(
        _reduce_base, _draw_reduce_base, Values(_reduce_base_values), NUMBERS, {"out": _sum_dtype}
    ),
    "squared_l2_norm": Op(lambda x: x.square().sum().reshape(1), _draw_tensor),
    "sum": Op(_sum, _draw_sum, dtypes=ANY_DTYPE, output_dtypes={"out": _sum_dtype}),
}
