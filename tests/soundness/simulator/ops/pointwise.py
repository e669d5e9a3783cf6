"""Ops that treat each element alone, after broadcasting."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tests.soundness.simulator.draw import Draw
from tests.soundness.simulator.op import Drawn, Kernel, Op
from tests.soundness.simulator.partials import is_floating
from tests.soundness.simulator.process import Process
from tests.soundness.simulator.values import (
    ANY_DTYPE,
    COARSE,
    FLAGS,
    FLOATS,
    INTEGERS,
    NEAR_UNIT,
    NUMBERS,
    POSITIVE,
    PROBABILITIES,
    REALS,
    Values,
    between,
)

_WITHIN_ONE = between(-0.9, 0.9)
_BITS = (*INTEGERS, "bool")
_TARGET_DTYPES = ("float32", "float16", "float64", "int32", "int64", "bool")


def cast(x: Tensor, *, dtype: str = "undefined") -> Tensor:
    """Floating dtypes are all exact here: rounding is no part of soundness."""
    if dtype == "undefined":
        return x
    if dtype == "bool":
        return x != 0
    return x.double() if is_floating(dtype) else x.long()


def _unary(
    kernel: Kernel,
    values: Values = REALS,
    dtypes: tuple[str, ...] = FLOATS,
    attrs: Mapping[str, tuple[Any, ...]] | None = None,
    **more: Any,
) -> Op:
    """`attrs` lists the values to try for each attribute."""

    def draw(d: Draw) -> Drawn:
        return [d.shape_or_empty()], {name: d.choice(v) for name, v in (attrs or {}).items()}

    return Op(kernel, draw, values, dtypes, **more)


def _draw_binary(d: Draw) -> Drawn:
    shape = d.shape_or_empty()
    if not (d.takes("axis") and d.flag(0.4)):
        return [d.broadcastable(shape), d.broadcastable(shape)], {}
    axis = d.randint(0, max(len(shape) - 1, 0))
    shorter = d.with_ones(shape[axis : d.randint(min(axis + 1, len(shape)), len(shape))])
    return [shape, shorter] if d.flag() else [shorter, shape], {"axis": axis}


def _binary(kernel: Kernel, values: Any = REALS, dtypes: tuple[str, ...] = FLOATS) -> Op:
    return Op(kernel, _draw_binary, values, dtypes)


def _predicate(kernel: Kernel, dtypes: tuple[str, ...] = NUMBERS) -> Op:
    return Op(_aligned(kernel), _draw_binary, COARSE, dtypes, {"out": "bool"})


def _aligned(function: Callable[[Tensor, Tensor], Tensor]) -> Kernel:
    """Paddle's elementwise `axis` says at which dim the operand of lower rank starts."""

    def kernel(x: Tensor, y: Tensor, *, axis: int = -1) -> Tensor:
        if axis != -1 and x.ndim != y.ndim:
            rank = max(x.ndim, y.ndim)
            x, y = (
                t if t.ndim == rank else t.reshape(t.shape + (1,) * (rank - axis - t.ndim))
                for t in (x, y)
            )
        return function(x, y)

    return kernel


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


def _scale(x: Tensor, *, scale: float, bias: float, bias_after_scale: bool) -> Tensor:
    # On integers Paddle converts the attributes to the tensor's type first.
    if not x.is_floating_point():
        scale, bias = int(scale), int(bias)
    return x * scale + bias if bias_after_scale else (x + bias) * scale


def _draw_cast(d: Draw) -> Drawn:
    return [d.shape_or_empty()], {"dtype": d.choice(_TARGET_DTYPES[: 3 if d.is_gradient else None])}


def _swiglu(x: Tensor, y: Tensor | None) -> Tensor:
    if y is None:
        x, y = x.unflatten(-1, (2, x.shape[-1] // 2)).unbind(-2)
    return functional.silu(x) * y


def _draw_swiglu(d: Draw) -> Drawn:
    shape = d.shape(1)
    return [shape, shape] if d.flag() else [(*shape[:-1], 2 * shape[-1]), None], {}


def _draw_where(d: Draw) -> Drawn:
    shape = d.shape_or_empty()
    return [d.broadcastable(shape) for _ in range(3)], {}


def _draw_masked_fill(d: Draw) -> Drawn:
    value = d.optional("value", ()) if d.reads("value") else None
    return [*_draw_binary(d)[0], value], {"value": d.pick(0.0, -2.0)}


def _elementwise(inputs: list[Tensor], *, process: Process, dtype: str, random: bool) -> Tensor:
    """A stand-in in which every operand matters, and none linearly."""
    out = inputs[0].sin()
    for x in inputs[1:]:
        out = torch.sin(out * x + 2 * out - x)
    if random:
        out = out + process.uniform([("inputs", dim) for dim in range(out.ndim)])
    return cast(3 * out, dtype=dtype)


def _draw_elementwise(d: Draw) -> Drawn:
    (shape,), attrs = _draw_cast(d)
    shapes = [d.broadcastable(shape) for _ in range(d.randint(1, 4))]
    if random := d.flag(0.3):
        # The stand-in's noise is shaped like its first operand.
        shapes[0] = shape
    return [shapes], (attrs if d.flag() else {}) | {"name": d.pick("", "lerp"), "random": random}


_LIKE_ATTRS = {"dtype": ("undefined", "undefined", *_TARGET_DTYPES), "place": ("", "cpu")}

_UNARY = {
    "abs": _unary(torch.abs, dtypes=NUMBERS),
    "acos": _unary(torch.acos, _WITHIN_ONE),
    "acosh": _unary(torch.acosh, between(1.1, 4)),
    "asin": _unary(torch.asin, _WITHIN_ONE),
    "asinh": _unary(torch.asinh),
    "assign": _unary(torch.clone, dtypes=ANY_DTYPE),
    "atan": _unary(torch.atan),
    "atanh": _unary(torch.atanh, _WITHIN_ONE),
    "bitwise_not": _unary(torch.bitwise_not, dtypes=_BITS),
    "cast": Op(cast, _draw_cast, dtypes=ANY_DTYPE),
    "ceil": _unary(torch.ceil),
    "celu": _unary(lambda x, *, alpha: functional.celu(x, alpha), attrs={"alpha": (1.0, 0.5)}),
    "clip": _unary(
        lambda x, *, min_, max_: x.clamp(min_, max_),
        attrs={"min": (-1.0, 0.0, "-inf"), "max": (0.5, 2.0, "inf")},
    ),
    "conj": _unary(torch.conj_physical),
    "cos": _unary(torch.cos),
    "cosh": _unary(torch.cosh),
    "digamma": _unary(torch.digamma, POSITIVE),
    "div_scale": _unary(lambda x, *, scale: x / scale, attrs={"scale": (1.0, 4.0, -2.0)}),
    # A stand-in, like elementwise_binary: neither linear nor monotonic.
    "elementwise_unary": _unary(lambda x: torch.sin(2 * x) + 1),
    "elu": _unary(lambda x, *, alpha: functional.elu(x, alpha), attrs={"alpha": (1.0, 0.5)}),
    "empty_like": _unary(
        lambda x, *, dtype: cast(torch.zeros_like(x), dtype=dtype), REALS, ANY_DTYPE, _LIKE_ATTRS
    ),
    "erf": _unary(torch.erf),
    "erfinv": _unary(torch.erfinv, _WITHIN_ONE),
    "exp": _unary(torch.exp),
    "expm1": _unary(torch.expm1),
    "fill": _unary(lambda x, *, value: torch.full_like(x, value), attrs={"value": (0.0, 2.0)}),
    "floor": _unary(torch.floor),
    "full_like": _unary(
        lambda x, *, value, dtype: cast(torch.full_like(x, value), dtype=dtype),
        dtypes=ANY_DTYPE,
        attrs={"value": (0.0, 1.0, 3.0, True), **_LIKE_ATTRS},
    ),
    "gelu": _unary(
        lambda x, *, approximate: functional.gelu(x, approximate="tanh" if approximate else "none"),
        attrs={"approximate": (False, True)},
    ),
    "hardshrink": _unary(
        lambda x, *, threshold: functional.hardshrink(x, threshold), attrs={"threshold": (0.5, 1.5)}
    ),
    "hardsigmoid": _unary(
        lambda x, *, slope, offset: (x * slope + offset).clamp(0, 1),
        attrs={"slope": (0.2, 0.5), "offset": (0.5, 0.0)},
    ),
    "hardswish": _unary(functional.hardswish),
    "hardtanh": _unary(
        lambda x, *, t_min, t_max: functional.hardtanh(x, t_min, t_max),
        attrs={"t_min": (0.0, -1.0), "t_max": (24.0, 1.0)},
    ),
    "leaky_relu": _unary(
        lambda x, *, negative_slope: functional.leaky_relu(x, negative_slope),
        attrs={"negative_slope": (0.02, -0.5)},
    ),
    "lgamma": _unary(torch.lgamma, POSITIVE),
    "log": _unary(torch.log, POSITIVE),
    "log10": _unary(torch.log10, POSITIVE),
    "log1p": _unary(torch.log1p, POSITIVE),
    "log2": _unary(torch.log2, POSITIVE),
    "logical_not": _unary(torch.logical_not, COARSE, ANY_DTYPE, output_dtypes={"out": "bool"}),
    "logit": _unary(
        lambda x, *, eps: x.clamp(eps, 1 - eps).logit(), PROBABILITIES, attrs={"eps": (1e-6, 0.2)}
    ),
    "logsigmoid": _unary(functional.logsigmoid),
    "mish": _unary(
        lambda x, *, lambda_: x * functional.softplus(x, 1, lambda_).tanh(),
        attrs={"lambda": (20.0, 1.0)},
    ),
    "pow": _unary(lambda x, *, y: x**y, POSITIVE, attrs={"y": (1.0, 2.0, -1.0, 0.5)}),
    "reciprocal": _unary(torch.reciprocal, NEAR_UNIT),
    "relu": _unary(torch.relu),
    "relu6": _unary(functional.relu6, between(-4, 9)),
    "round": _unary(lambda x, *, decimals: x.round(decimals=decimals), attrs={"decimals": (0, 1)}),
    "rsqrt": _unary(torch.rsqrt, POSITIVE),
    "scale": _unary(
        _scale,
        dtypes=NUMBERS,
        attrs={"scale": (1.0, 2.5, -2.0), "bias": (0.0, 3.0), "bias_after_scale": (True, False)},
    ),
    "selu": _unary(
        lambda x, *, scale, alpha: scale * functional.elu(x, alpha),
        attrs={"scale": (1.05, 2.0), "alpha": (1.67, 1.0)},
    ),
    "share_data": _unary(torch.clone, dtypes=ANY_DTYPE),
    "sigmoid": _unary(torch.sigmoid),
    "sign": _unary(torch.sign, dtypes=NUMBERS),
    "silu": _unary(functional.silu),
    "sin": _unary(torch.sin),
    "sinh": _unary(torch.sinh),
    "softplus": _unary(
        lambda x, *, beta, threshold: functional.softplus(x, beta, threshold),
        attrs={"beta": (1.0, 2.0), "threshold": (20.0, 1.0)},
    ),
    "softshrink": _unary(
        lambda x, *, threshold: functional.softshrink(x, threshold), attrs={"threshold": (0.5, 1.5)}
    ),
    "softsign": _unary(functional.softsign),
    "sqrt": _unary(torch.sqrt, POSITIVE),
    "square": _unary(torch.square, dtypes=NUMBERS),
    "stanh": _unary(
        lambda x, *, scale_a, scale_b: scale_b * torch.tanh(scale_a * x),
        attrs={"scale_a": (0.67, 1.0), "scale_b": (1.7159, -1.0)},
    ),
    "swish": _unary(functional.silu),
    "tan": _unary(torch.tan, between(-1.3, 1.3)),
    "tanh": _unary(torch.tanh),
    "tanh_shrink": _unary(functional.tanhshrink),
    "thresholded_relu": _unary(
        lambda x, *, threshold, value: functional.threshold(x, threshold, value),
        attrs={"threshold": (1.0, 0.0), "value": (0.0, 2.0)},
    ),
    "trunc": _unary(torch.trunc),
}

_DIVISION = {"y": NEAR_UNIT}

OPS = _UNARY | {
    "add": _binary(_aligned(torch.add), dtypes=NUMBERS),
    "add_n": Op(
        lambda inputs: torch.stack(inputs).sum(0),
        lambda d: ([[d.shape_or_empty()] * d.randint(1, 4)], {}),
        dtypes=NUMBERS,
    ),
    "atan2": _binary(torch.atan2),
    "bitwise_and": _binary(torch.bitwise_and, dtypes=_BITS),
    "bitwise_or": _binary(torch.bitwise_or, dtypes=_BITS),
    "bitwise_xor": _binary(torch.bitwise_xor, dtypes=_BITS),
    "divide": _binary(_aligned(_divide), _DIVISION, NUMBERS),
    "elementwise": Op(_elementwise, _draw_elementwise),
    "elementwise_binary": _binary(lambda x, y: torch.sin(x * y + 2 * x - y)),
    "elementwise_pow": _binary(_aligned(torch.pow), {"x": POSITIVE}),
    "equal": _predicate(torch.eq, ANY_DTYPE),
    "floor_divide": _binary(torch.floor_divide, _DIVISION, NUMBERS),
    "fmax": _binary(torch.fmax, dtypes=NUMBERS),
    "fmin": _binary(torch.fmin, dtypes=NUMBERS),
    "greater_equal": _predicate(torch.ge),
    "greater_than": _predicate(torch.gt),
    # torch.heaviside has no derivative.
    "heaviside": _binary(lambda x, y: torch.where(x == 0, y, (x > 0).double()), {"x": COARSE}),
    "less_equal": _predicate(torch.le),
    "less_than": _predicate(torch.lt),
    "logical_and": _predicate(torch.logical_and, ANY_DTYPE),
    "logical_or": _predicate(torch.logical_or, ANY_DTYPE),
    "logical_xor": _predicate(torch.logical_xor, ANY_DTYPE),
    "masked_fill": Op(
        lambda x, mask, tensor, *, value: x.masked_fill(mask, value if tensor is None else tensor),
        _draw_masked_fill,
        {"mask": FLAGS},
        NUMBERS,
    ),
    "maximum": _binary(torch.maximum, dtypes=NUMBERS),
    "minimum": _binary(torch.minimum, dtypes=NUMBERS),
    "multiply": _binary(_aligned(torch.mul), dtypes=NUMBERS),
    "not_equal": _predicate(torch.ne, ANY_DTYPE),
    "remainder": _binary(torch.remainder, _DIVISION, NUMBERS),
    "subtract": _binary(_aligned(torch.sub), dtypes=NUMBERS),
    "swiglu": Op(_swiglu, _draw_swiglu),
    "trunc_divide": _binary(lambda x, y: x.div(y, rounding_mode="trunc"), _DIVISION, NUMBERS),
    "where": Op(torch.where, _draw_where, {"condition": FLAGS}, NUMBERS),
}
