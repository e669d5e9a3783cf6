"""Root mean square norms: PyTorch's op, and the five to eight ops in which models spell it out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from shardplan.torch._lowering.builder import Builder
from shardplan.torch._lowering.kernel import WIDE, recomputed, widened
from shardplan.torch._lowering.patterns import (
    arguments_of,
    either_order,
    example_of,
    is_last_dim,
    replace,
)
from shardplan.torch._lowering.registry import fusion, lowers
from shardplan.torch._lowering.values import Spec, Value

aten = torch.ops.aten

_CASTS = (aten._to_copy.default, aten.type_as.default)


def spelled_rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    wide: torch.dtype,
    rounded: torch.dtype,
) -> torch.Tensor:
    """Normalises in `wide`, and rounds to `rounded` before the weight, as the model did."""
    y: torch.Tensor = _RmsNorm.apply(x, weight, eps, wide, rounded)
    return y


class _RmsNorm(torch.autograd.Function):
    """With r = 1 / rms(x) and y = w x r, the gradient of x is g w r - x r^2 mean(g y).

    Autograd's own takes twice the passes over memory, and saves or remakes two more tensors like x.
    """

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: Any, eps: float, wide: torch.dtype, rounded: torch.dtype
    ) -> torch.Tensor:
        ctx.eps, ctx.dtype = eps, widened(wide)
        ctx.save_for_backward(x, weight)  # Without r, one tape serves every call.
        y = x.to(wide)
        y = (y * y.pow(2).mean(-1, keepdim=True).add_(eps).rsqrt_()).to(rounded)
        if weight is not None:
            y = y.mul_(weight) if weight.dtype == rounded else weight * y
        return y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=ctx.dtype)
        inverse = norm.square_().div_(x.shape[-1]).add_(ctx.eps).rsqrt_()  # Its products are wide.
        x_gradient = weight_gradient = None
        terms = (x * inverse).mul_(gradients[0])
        if ctx.needs_input_grad[1]:
            weight_gradient = terms.reshape(-1, x.shape[-1]).sum(0)
        if ctx.needs_input_grad[0]:
            mean = (terms if weight is None else terms.mul_(weight)).mean(-1, keepdim=True)
            del terms  # Its memory serves for the result.
            x_gradient = gradients[0] * inverse
            if weight is not None:
                x_gradient.mul_(weight)
            x_gradient.addcmul_(x, mean.mul_(inverse).mul_(inverse), value=-1)
        return x_gradient, weight_gradient, None, None, None


@fusion
def _fuse_rms_norm(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        for scaled, inverse in either_order(arguments_of(node, aten.mul.Tensor)):
            squared, eps = _under_root(inverse)
            if squared is None or example_of(squared).dtype != example_of(node).dtype:
                continue
            if example_of(node).is_complex():  # The kernel's gradient takes no conjugates.
                continue
            if (x := _before_widening(squared)) is _before_widening(scaled):
                _fuse_from(node, x, eps)
                break


def _under_root(node: Node) -> tuple[Node | None, float]:
    """x and eps, if `node` is `rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)`."""
    for shifted in arguments_of(node, aten.rsqrt.default):
        match arguments_of(shifted, aten.add.Tensor):
            case [mean, float(eps), 1]:
                match arguments_of(mean, aten.mean.dim):
                    case [squares, [dim], True, None] if is_last_dim(dim, squares):
                        match arguments_of(squares, aten.pow.Tensor_Scalar, aten.square.default):
                            case [x] | [x, 2] if example_of(x).ndim:
                                return x, eps
    return None, 0


def _before_widening(node: Node) -> Node:
    match arguments_of(node, *_CASTS):
        case [Node() as source, *_] if example_of(source).is_floating_point():
            dtype = example_of(node).dtype
            if torch.promote_types(example_of(source).dtype, dtype) == dtype:
                return source
    return node


def _fuse_from(normalized: Node, x: Node, eps: float) -> None:
    """Takes in as much of a cast, a weight and another cast as ends in the dtype of x."""
    wide, dtype = example_of(normalized).dtype, example_of(x).dtype
    rounded = _cast_of(normalized) or normalized
    ends: list[tuple[Node | None, Node | None]] = [(rounded, None)]
    if weighted := _sole_reader(rounded, aten.mul.Tensor):
        for y, weight in either_order(weighted.args):
            is_row = example_of(weight).shape == example_of(x).shape[-1:]
            is_real = not example_of(weight).is_complex()
            if y is rounded and weight is not rounded and is_row and is_real:
                cast = _cast_of(weighted)
                ends = [(weighted, weight), (cast, weight), *ends]
    for end, scale in ends:
        if end is not None and example_of(end).dtype == dtype:
            replace(end, spelled_rms_norm, x, scale, eps, wide, example_of(rounded).dtype)
            return


def _sole_reader(node: Node, *targets: object) -> Node | None:
    readers = list(node.users)
    return readers[0] if len(readers) == 1 and readers[0].target in targets else None


def _cast_of(node: Node) -> Node | None:
    cast = _sole_reader(node, *_CASTS)
    return cast if cast is not None and cast.args[0] is node else None


@lowers(spelled_rms_norm)
def _spelled(
    b: Builder, x: Value, weight: Value | None, eps: float, wide: torch.dtype, rounded: torch.dtype
) -> Value:
    saved = [Spec(x.shape[:-1], WIDE)]
    return b.emit("rms_norm", [x, weight], b.kernel, {"epsilon": eps}, saved=saved)


@lowers(aten.rms_norm.default)
def _rms_norm(
    b: Builder, x: Value, shape: Sequence[int], weight: Value | None, eps: float | None
) -> Value:
    kernel = recomputed(lambda x, weight: torch.rms_norm(x, shape, weight, eps).to(x.dtype))
    attrs = {"normalized_shape": list(shape)} | ({} if eps is None else {"epsilon": eps})
    saved = [Spec(x.shape[: -len(shape)], WIDE)]
    y = b.emit("rms_norm", [x, weight], kernel, attrs, result=x.spec, saved=saved)
    return b.cast(y, b.result.dtype)
