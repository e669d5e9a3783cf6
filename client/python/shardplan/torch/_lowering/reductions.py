"""Ops that combine the elements along some axes."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from shardplan.torch._lowering.builder import Builder, Unsupported
from shardplan.torch._lowering.kernel import Local, widened
from shardplan.torch._lowering.registry import lowers
from shardplan.torch._lowering.values import Spec, Value, dtype_name

aten = torch.ops.aten

Dims = int | Sequence[int] | None


def _axes(x: Value, dims: Dims) -> list[int]:
    """No dims means all of them."""
    listed = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.ndim for dim in listed) if listed and x.ndim else list(range(x.ndim))


def _count(x: Value, dims: Dims) -> int:
    return math.prod(x.shape[axis] for axis in _axes(x, dims))


@lowers(aten.sum.default, aten.sum.dim_IntList)
def _sum(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    axes, dtype = _axes(x, dims), b.result.dtype
    if dtype == torch.bool:
        raise Unsupported("with dtype=torch.bool")
    if not axes or torch.promote_types(x.dtype, dtype) != dtype:
        x = b.cast(x, dtype)  # Rounding does not commute with a pending sum.
    if not axes:
        return x
    attrs = {"axis": axes, "keepdim": keepdim, "dtype": dtype_name(dtype)}
    return b.emit("sum", [x], lambda _, x: x.sum(axes, keepdim, dtype=dtype), attrs)


@lowers(aten.mean.default, aten.mean.dim)
def _mean(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    """As a sum, which may be cut unevenly, and whose gradient needs no global count."""
    total = b.call(aten.sum.dim_IntList, x, _axes(x, dims), keepdim, dtype=widened(b.result.dtype))
    return b.cast(b.call(aten.div.Tensor, total, _count(x, dims)), b.result.dtype)


@lowers(aten.prod.default, aten.prod.dim_int)
def _product(b: Builder, x: Value, dim: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    attrs = {"axis": _axes(x, dim), "keepdim": keepdim, "reduce_all": False}
    return b.emit("prod", [b.cast(x, b.result.dtype)], b.kernel, attrs)


@lowers(
    *(aten.any.default, aten.any.dim, aten.any.dims),
    *(aten.all.default, aten.all.dim, aten.all.dims),
)
def _truth(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    op = "any" if b.target in (aten.any.default, aten.any.dim, aten.any.dims) else "all"
    truth = b.cast(x, torch.bool)
    if x.ndim and dims != []:  # To these ops alone, an empty list means no dims.
        attrs = {"axis": _axes(x, dims), "keepdim": keepdim}
        result = Spec(b.result.shape, torch.bool)
        truth = b.emit(op, [truth], b.kernel, attrs, result=result)
    return b.cast(truth, b.result.dtype)


@lowers(aten.amax.default, aten.max.default, aten.amin.default, aten.min.default)
def _extreme(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False) -> Any:
    largest = b.target in (aten.amax.default, aten.max.default)
    axes, dtype = _axes(x, dims), x.dtype
    if not axes:
        return x
    if dtype == torch.bool:
        return b.call(aten.any.dims if largest else aten.all.dims, x, axes, keepdim)
    if dtype.is_floating_point:
        neutral = -math.inf if largest else math.inf
    else:
        neutral = torch.iinfo(dtype).min if largest else torch.iinfo(dtype).max

    def kernel(local: Local, x: torch.Tensor) -> torch.Tensor:
        if any(x.shape[axis] == 0 for axis in axes):
            return x.new_full(local.outputs[0].shape, neutral)
        return x.amax(axes, keepdim) if largest else x.amin(axes, keepdim)

    # Unlike max_grad, amax_grad keeps the axes whole, as the local formula needs them.
    return b.emit("amax" if largest else "amin", [x], kernel, {"axis": axes, "keepdim": keepdim})


@lowers(aten.max.dim, aten.min.dim)
def _extreme_and_index(b: Builder, x: Value, dim: int, keepdim: bool) -> Sequence[Value]:
    """The gradient goes to one of several equal extremes, as that of topk does."""
    x, target = b.reshape(x, x.shape or (1,)), b.target
    shape = tuple(1 if axis == dim % x.ndim else size for axis, size in enumerate(x.shape))
    results = b.emit_many(
        "topk",
        [x],
        lambda _, x: target(x, dim, True),
        {"axis": dim, "largest": target is aten.max.dim},
        [Spec(shape, x.dtype), Spec(shape, torch.int64)],
    )
    return [b.reshape(result, b.result.shape) for result in results if result is not None]


@lowers(aten.argmax.default, aten.argmin.default)
def _index_of_extreme(b: Builder, x: Value, dim: int | None, keepdim: bool) -> Value:
    op = "argmax" if b.target is aten.argmax.default else "argmin"
    attrs = {"axis": dim or 0, "keepdims": keepdim, "flatten": dim is None}
    return b.emit(op, [x], b.kernel, attrs)


@lowers(aten.logsumexp.default)
def _logsumexp(b: Builder, x: Value, dims: Dims, keepdim: bool) -> Value:
    attrs = {"axis": _axes(x, dims), "keepdim": keepdim}
    return b.emit("logsumexp", [b.cast(x, b.result.dtype)], b.kernel, attrs)


@lowers(aten.linalg_vector_norm.default)
def _norm(b: Builder, x: Value, order: float, dims: Dims, keepdim: bool, **_: Any) -> Value:
    if x.dtype.is_complex:
        x = b.call(aten.abs.default, x)
    # A norm of any order has this rule: its axes are whole.
    attrs = {"axis": _axes(x, dims), "keepdim": keepdim, "reduce_all": False}
    return b.emit(
        "frobenius_norm",
        [b.cast(x, b.result.dtype)],
        lambda _, x: torch.linalg.vector_norm(x, order, dims, keepdim),
        attrs,
    )


@lowers(aten.norm.Scalar, aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dim_dtype)
def _old_norm(
    b: Builder, x: Value, order: float | None, dims: Dims = None, keepdim: bool = False, **_: Any
) -> Any:
    order = 2 if order is None else order
    dtype = torch.promote_types(b.result.dtype, x.dtype) if x.dtype.is_complex else b.result.dtype
    return b.call(aten.linalg_vector_norm.default, x, order, dims or None, keepdim, dtype=dtype)


@lowers(
    aten.var.correction, aten.var_mean.correction, aten.std.correction, aten.std_mean.correction
)
def _spread(b: Builder, x: Value, dims: Dims, *, correction: float | None, keepdim: bool) -> Any:
    if x.dtype.is_complex:
        raise Unsupported("of complex numbers")
    axes, wide = _axes(x, dims), b.cast(x, widened(x.dtype))
    freedom = max(_count(x, dims) - (1 if correction is None else correction), 0)
    mean = b.call(aten.mean.dim, wide, axes, True)
    deviation = b.call(aten.sub.Tensor, wide, mean)
    if b.target in (aten.var.correction, aten.var_mean.correction):
        squares = b.call(
            aten.sum.dim_IntList, b.call(aten.square.default, deviation), axes, keepdim
        )
        spread = b.call(aten.div.Tensor, squares, freedom)
    else:
        # A root of the variance would have no gradient at 0, where a norm has one.
        norm = b.call(aten.linalg_vector_norm.default, deviation, 2, axes, keepdim)
        spread = b.call(aten.div.Tensor, norm, math.sqrt(freedom))
    spread = b.cast(spread, x.dtype)
    if len(b.results) == 1:
        return spread
    return spread, b.cast(b.reshape(mean, spread.shape), x.dtype)
