"""Contractions."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tests.soundness.simulator.draw import Draw
from tests.soundness.simulator.layout import Shape
from tests.soundness.simulator.op import Arithmetic, Drawn, Gradient, Op
from tests.soundness.simulator.rules import Attrs

_ACTIVATIONS = {"relu": torch.relu, "gelu": functional.gelu}


def _transposed(x: Tensor, transpose: bool) -> Tensor:
    """As in Paddle, a vector ignores the flag."""
    return x.mT if transpose and x.ndim > 1 else x


def _matrix(rows: int, columns: int, transpose: bool) -> Shape:
    return (columns, rows) if transpose else (rows, columns)


def _matmul(x: Tensor, y: Tensor, *, transpose_x: bool, transpose_y: bool) -> Tensor:
    return _transposed(x, transpose_x) @ _transposed(y, transpose_y)


def _draw_matmul(d: Draw) -> Drawn:
    batch, m, k, n = d.shape(0, 2, elements=16), d.size(6), d.size(8), d.size(6)
    transpose_x, transpose_y = d.flag(), d.flag()
    x = (k,) if d.flag(0.15) else d.broadcastable(batch) + _matrix(m, k, transpose_x)
    y = (k,) if d.flag(0.15) else d.broadcastable(batch) + _matrix(k, n, transpose_y)
    return [x, y], {"transpose_x": transpose_x, "transpose_y": transpose_y}


def _draw_bmm(d: Draw) -> Drawn:
    b, m, k, n = (d.size(6) for _ in range(4))
    return [(b, m, k), (b, k, n)], {}


def _draw_einsum(d: Draw) -> Drawn:
    sizes = {letter: d.size(6) for letter in "bijK"}
    terms = [d.sample(list(sizes), d.pick(0, 1, 2, 2, 3, 3)) for _ in range(d.pick(1, 2, 2))]
    shapes = []
    for term in terms:
        own = {c: 1 if len(terms) == 2 and d.flag(0.1) else sizes[c] for c in term}
        if term and d.flag(0.1):
            # A repeated letter takes the diagonal.
            term.insert(d.randint(0, len(term)), d.choice(term))
        shapes.append(tuple(own[letter] for letter in term))
    used = sorted({letter for term in terms for letter in term})
    result = d.sample(used, d.randint(0, len(used)))
    return [shapes], {"equation": ",".join(map("".join, terms)) + "->" + "".join(result)}


def _add_exactly(total: Tensor, addend: Tensor | None, shape: torch.Size) -> Tensor:
    """Fused kernels do not broadcast a size of 1."""
    if addend is None:
        return total
    if addend.shape != shape:
        raise ValueError(f"an addend has shape {tuple(addend.shape)}, expected {tuple(shape)}")
    return total + addend


def _linear(x: Tensor, weight: Tensor, bias: Tensor, *, transpose_weight: bool) -> Tensor:
    product = x @ _transposed(weight, transpose_weight)
    return _add_exactly(product, bias, product.shape[-1:])


def _draw_linear(d: Draw) -> Drawn:
    k, n, transpose = d.size(8), d.size(8), d.flag()
    x = (*d.shape(0, 3, elements=24), k)
    return [x, _matrix(k, n, transpose), (n,)], {"transpose_weight": transpose}


def _gemm_epilogue(
    x: Tensor, y: Tensor, bias: Tensor, *, trans_x: bool, trans_y: bool, activation: str
) -> tuple[Tensor, Tensor | None]:
    linear = _linear(_transposed(x, trans_x), y, bias, transpose_weight=trans_y)
    return (linear, None) if activation == "none" else (_ACTIVATIONS[activation](linear), linear)


def _draw_gemm_epilogue(d: Draw) -> Drawn:
    (x, y, bias), attrs = _draw_linear(d)
    trans_x = len(x) == 2 and d.flag()
    return [x[::-1] if trans_x else x, y, bias], {
        "trans_x": trans_x,
        "trans_y": attrs["transpose_weight"],
        "activation": d.pick("none", "none", *_ACTIVATIONS),
    }


def _param_grad_add(
    x: Tensor, dout: Tensor, dweight: Tensor | None, dbias: Tensor | None, *, has_bias: bool
) -> tuple[Tensor, Tensor | None]:
    x, dout = x.flatten(0, -2), dout.flatten(0, -2)
    weight_term, bias_term = x.T @ dout, dout.sum(0)
    return (
        _add_exactly(weight_term, dweight, weight_term.shape),
        _add_exactly(bias_term, dbias, bias_term.shape) if has_bias else None,
    )


def _draw_param_grad_add(d: Draw) -> Drawn:
    rows, k, n, has_bias = d.shape(1, 3, elements=24), d.size(6), d.size(6), d.flag(0.7)
    accumulators = [d.optional("dweight", (k, n)), d.optional("dbias", (n,)) if has_bias else None]
    attrs = {"multi_precision": d.flag(), "has_bias": has_bias}
    return [(*rows, k), (*rows, n), *accumulators], attrs


def _accumulator_dtype(dtype: str, attrs: Attrs) -> str:
    is_half = dtype in ("float16", "bfloat16")
    return "float32" if is_half and attrs["multi_precision"] else dtype


def _product(x: str, y: str, transposes_x: str = "") -> Arithmetic:
    def points(shapes: Mapping[str, Any], attrs: Attrs) -> int:
        is_transposed = attrs.get(transposes_x) and len(shapes[x]) > 1
        return math.prod(shapes["out"]) * shapes[x][-2 if is_transposed else -1]

    return Arithmetic(points, (x, y))


def _einsum_points(shapes: Mapping[str, Any], attrs: Attrs) -> int:
    terms = attrs["equation"].split("->")[0].split(",")
    letters = zip("".join(terms), sum(shapes["x"], ()), strict=True)
    return math.prod({letter: size for letter, size in letters if size != 1}.values())


OPS = {
    "bmm": Op(torch.bmm, _draw_bmm, arithmetic=_product("x", "y")),
    "einsum": Op(
        lambda x, *, equation: torch.einsum(equation, *x),
        _draw_einsum,
        arithmetic=Arithmetic(_einsum_points, ("x",)),
    ),
    "fused_gemm_epilogue": Op(
        _gemm_epilogue,
        _draw_gemm_epilogue,
        gradient=Gradient(recover=lambda shapes, _: {"bias": shapes["out_grad"][-1:]}),
        arithmetic=_product("x", "y", "trans_x"),
    ),
    "fused_linear_param_grad_add": Op(
        _param_grad_add,
        _draw_param_grad_add,
        output_dtypes=dict.fromkeys(("dweight_out", "dbias_out"), _accumulator_dtype),
        arithmetic=Arithmetic(lambda s, _: math.prod(s["x"]) * s["dout"][-1], ("x", "dout")),
    ),
    "linear_v2": Op(_linear, _draw_linear, arithmetic=_product("input", "weight")),
    "matmul": Op(_matmul, _draw_matmul, arithmetic=_product("x", "y", "transpose_x")),
}
