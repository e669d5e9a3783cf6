"""Ops on each element of their operands, which broadcast."""

import math
from typing import Any

import torch

from shardplan.torch._lowering.builder import STOP_GRADIENT, Builder
from shardplan.torch._lowering.registry import ANY_POINTWISE_OP, Target, lowers
from shardplan.torch._lowering.values import Value, dtype_name

aten = torch.ops.aten

Number = bool | int | float | complex

# Ops that the server knows by name. It then also knows what their gradients keep in memory.
_NAMED: dict[Target, str] = {
    **{
        getattr(aten, name).default: name
        for name in (
            *("abs", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "ceil", "cos"),
            *("cosh", "erf", "erfinv", "exp", "expm1", "floor", "hardswish", "log", "log10"),
            *("log1p", "log2", "maximum", "minimum", "reciprocal", "relu", "relu6", "round"),
            *("rsqrt", "sigmoid", "sign", "silu", "sin", "sinh", "sqrt", "square", "tan", "tanh"),
        )
    },
    aten.pow.Tensor_Tensor: "elementwise_pow",
}


@lowers(ANY_POINTWISE_OP)
def elementwise(b: Builder) -> Value:
    """Any pointwise op. Its kernel promotes dtypes on shards just as on whole tensors."""
    operands = b.arguments.operands
    if b.target in _NAMED and all(x.dtype == b.result.dtype for x in operands):
        return b.emit(_NAMED[b.target], operands, b.kernel)
    return b.emit_elementwise(operands, b.kernel)


def _as_named(b: Builder, op: str, **attrs: object) -> Value:
    """A node of `op`, whose rule takes its result's dtype from the first operand."""
    operands = b.arguments.operands
    if operands[0].dtype != b.result.dtype:
        return elementwise(b)
    return b.emit(op, operands, b.kernel, attrs)


@lowers(aten.gelu.default)
def _gelu(b: Builder, x: Value, *, approximate: str) -> Value:
    return _as_named(b, "gelu", approximate=approximate != "none")


@lowers(aten.pow.Tensor_Scalar)
def _power(b: Builder, x: Value, exponent: Number) -> Value:
    return _as_named(b, "pow", y=float(exponent.real)) if _is_plain(exponent) else elementwise(b)


@lowers(aten.masked_fill.Scalar)
def _masked_fill(b: Builder, x: Value, mask: Value, value: Number) -> Value:
    if isinstance(value, complex) or math.isnan(value):
        return elementwise(b)
    return _as_named(b, "masked_fill", value=float(value))


@lowers(aten.where.self)
def _where(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    operands = [condition, b.cast(x, b.result.dtype), b.cast(y, b.result.dtype)]
    return b.emit("where", operands, b.kernel)


def _is_plain(number: object) -> bool:
    return isinstance(number, int | float) and math.isfinite(number)


def _arithmetic(b: Builder, op: str, attrs: dict[str, float] | None = None) -> Value:
    """A node whose rule may be linear, and so needs operands of the result's dtype."""
    dtype, operands = b.result.dtype, b.arguments.operands
    # A tensor without dims does not widen the result, yet it counts at its own precision.
    narrows = any(torch.promote_types(x.dtype, dtype) != dtype for x in operands)
    if narrows or dtype == torch.bool:
        return elementwise(b)
    return b.emit(op, [b.cast(x, dtype) for x in operands], b.kernel, attrs)


def _affine(b: Builder, x: Value, scale: Any, bias: Any) -> Value:
    """`scale * x + bias`, which the server takes as linear only without a bias."""
    if not (_is_plain(scale) and _is_plain(bias)):
        return elementwise(b)
    if (scale, bias) == (1, 0):
        return b.cast(x, b.result.dtype)
    return _arithmetic(b, "scale", {"scale": float(scale), "bias": float(bias)})


@lowers(aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar)
def _add(b: Builder, x: Value | Number, y: Value | Number, alpha: Number = 1) -> Value:
    adds = b.target in (aten.add.Tensor, aten.add.Scalar)
    if not isinstance(x, Value) or not _is_plain(alpha):
        return elementwise(b)
    if isinstance(y, Value):
        return _arithmetic(b, "add" if adds else "subtract")
    return _affine(b, x, 1, y * alpha if adds else -y * alpha)


@lowers(aten.rsub.Tensor, aten.rsub.Scalar)
def _subtract_from(b: Builder, x: Value, y: Value | Number, alpha: Number = 1) -> Any:
    if isinstance(y, Value):
        return b.call(aten.sub.Tensor, y, x, alpha=alpha)
    return _affine(b, x, -alpha, y)


@lowers(aten.neg.default)
def _negate(b: Builder, x: Value) -> Value:
    return _affine(b, x, -1, 0)


@lowers(aten.mul.Tensor, aten.mul.Scalar)
def _multiply(b: Builder, x: Value | Number, y: Value | Number) -> Value:
    if not isinstance(x, Value):
        return elementwise(b)
    return _arithmetic(b, "multiply") if isinstance(y, Value) else _affine(b, x, y, 0)


@lowers(aten.div.Tensor, aten.div.Scalar, aten.true_divide.Tensor)
def _divide(b: Builder, x: Value | Number, y: Value | Number) -> Value:
    if not isinstance(x, Value) or y == 0:
        return elementwise(b)
    return _arithmetic(b, "divide") if isinstance(y, Value) else _affine(b, x, 1 / y, 0)


@lowers(aten._to_copy.default)
def _cast(b: Builder, x: Value, **_: Any) -> Value:
    dtype = b.result.dtype
    if x.dtype == dtype:
        return x
    return b.emit("cast", [x], lambda _, x: x.to(dtype), {"dtype": dtype_name(dtype)})


@lowers(torch.ops.prims.convert_element_type.default)
def _convert(b: Builder, x: Value, dtype: torch.dtype) -> Value:
    """Decompositions cast with this, but it has no autograd formula."""
    return b.emit_elementwise([x], lambda _, x: x.to(dtype))


@lowers(aten.clone.default, aten.alias.default, aten.lift_fresh_copy.default, aten.positive.default)
def _identity(b: Builder, x: Value) -> Value:
    return x


@lowers(aten.copy.default)
def _copy(b: Builder, _overwritten: Value, x: Value, _non_blocking: bool) -> Value:
    rank = len(b.result.shape)
    x = b.reshape(x, x.shape[max(x.ndim - rank, 0) :])
    return b.expand(b.cast(x, b.result.dtype), b.result.shape)


@lowers(aten.detach.default)
def _detach(b: Builder, x: Value) -> Value:
    return b.emit(STOP_GRADIENT, [x], lambda _, x: x.detach()) if x.trained else x
