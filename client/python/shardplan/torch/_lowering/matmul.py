"""Contractions."""

import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from shardplan.torch._lowering.builder import Builder, Unsupported
from shardplan.torch._lowering.registry import lowers
from shardplan.torch._lowering.values import Spec, Value

aten = torch.ops.aten


def _untransposed(x: Value) -> tuple[Value, bool]:
    """A matmul transposes its operands' last two dims itself, which saves a node."""
    earlier = x.made_by("transpose")
    if earlier and earlier[1]["perm"] == [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]:
        return earlier[0], True
    return x, False


def _unflattened(x: Value) -> Value:
    """Undoes a merge of leading dims into rows, after which only the first could be cut."""
    earlier = x.made_by("reshape")
    if earlier and x.ndim == 2 and earlier[0].ndim > 2 and earlier[0].shape[-1] == x.shape[-1]:
        return earlier[0]
    return x


def _product(b: Builder, x: Value, y: Value, bias: Value | None, transpose_y: bool) -> Value:
    """`x @ y + bias`, in the shape of the op that is being lowered."""
    shape = b.result.shape
    if y.ndim == 2:
        x = _unflattened(x)
        shape = (*x.shape[:-1], shape[-1])
    result = Spec(shape, b.result.dtype)
    if bias is None:
        x, transpose_x = _untransposed(x)
        product = b.emit(
            "matmul",
            [x, y],
            lambda _, x, y: (x.mT if transpose_x else x) @ (y.mT if transpose_y else y),
            {"transpose_x": transpose_x, "transpose_y": transpose_y},
            result=result,
        )
    else:
        product = b.emit(
            "linear_v2",
            [x, y, bias],
            lambda _, x, y, bias: torch.nn.functional.linear(x, y if transpose_y else y.mT, bias),
            {"transpose_weight": transpose_y},
            result=result,
        )
    return b.reshape(product, b.result.shape)


@lowers(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def _matmul(b: Builder, x: Value, y: Value) -> Value:
    y, transpose_y = _untransposed(y)
    return _product(b, x, y, None, transpose_y)


@lowers(aten.linear.default)
def _linear(b: Builder, x: Value, weight: Value, bias: Value | None) -> Any:
    if bias is not None and (weight.ndim != 2 or bias.shape != weight.shape[:1]):
        return b.call(aten.add.Tensor, b.call(aten.linear.default, x, weight), bias)
    weight, transposed = _untransposed(weight)
    return _product(b, x, weight, bias, transpose_y=weight.ndim == 2 and not transposed)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def _add_product(b: Builder, bias: Value, x: Value, y: Value, *, beta: float, alpha: float) -> Any:
    if (beta, alpha) == (1, 1) and y.ndim == 2 and bias.shape == y.shape[1:]:
        y, transpose_y = _untransposed(y)
        return _product(b, x, y, bias, transpose_y)
    product = b.call(aten.mul.Tensor, b.call(aten.matmul.default, x, y), alpha)
    return b.call(aten.add.Tensor, product, bias, alpha=beta) if beta else product


def _spelled_out(equation: str, operands: Sequence[Value]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with new ones in place of an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        uses = Counter(filter(str.isalpha, left))
        result = "..." + "".join(sorted(letter for letter in uses if uses[letter] == 1))
    hidden = [
        x.ndim - len(term.replace("...", "")) for x, term in zip(operands, terms, strict=True)
    ]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    if max(hidden) > len(spare):
        raise Unsupported("with more than 52 dims")
    spare = spare[: max(hidden)]
    terms = [
        term.replace("...", spare[len(spare) - count :])
        for term, count in zip(terms, hidden, strict=True)
    ]
    return terms, result.replace("...", spare)


@lowers(aten.einsum.default)
def _einsum(b: Builder, equation: str, operands: Sequence[Value], **_: Any) -> Any:
    terms, result = _spelled_out(equation, operands)
    if len(terms) > 2:  # The server's takes two operands, so go from left to right.
        needed = "".join(terms[2:]) + result
        kept = "".join(letter for letter in dict.fromkeys(terms[0] + terms[1]) if letter in needed)
        head = b.call(aten.einsum.default, f"{terms[0]},{terms[1]}->{kept}", operands[:2])
        rest = f"{','.join([kept, *terms[2:]])}->{result}"
        return b.call(aten.einsum.default, rest, [head, *operands[2:]])
    spelled = f"{','.join(terms)}->{result}"
    return b.emit(
        "einsum",
        [b.cast(x, b.result.dtype) for x in operands],
        lambda _, *shards: torch.einsum(spelled, *shards),
        {"equation": spelled},
    )
