"""Rotary position embeddings, which models spell out in seven ops."""

from typing import Any

import torch
from torch.fx import Graph, Node

from shardplan.torch._lowering.builder import Builder
from shardplan.torch._lowering.patterns import (
    arguments_of,
    either_order,
    example_of,
    is_last_dim,
    replace,
)
from shardplan.torch._lowering.registry import fusion, lowers
from shardplan.torch._lowering.values import Value

aten = torch.ops.aten


def rotary_embedding(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


class _Rotation(torch.autograd.Function):
    """The same, half by half. It rounds alike, but never builds x with its halves swapped."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        y = x * cos
        (y1, y2), (x1, x2), (sin1, sin2) = (t.chunk(2, -1) for t in (y, x, sin))
        y1.sub_(x2 * sin1)
        y2.add_(x1 * sin2)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        cos, sin = (table.conj() for table in ctx.saved_tensors)
        x_gradient = gradients[0] * cos
        (x1, x2), (y1, y2), (sin1, sin2) = (t.chunk(2, -1) for t in (x_gradient, *gradients, sin))
        x1.addcmul_(y2, sin2)
        x2.addcmul_(y1, sin1, value=-1)
        return x_gradient, None, None


@fusion
def _fuse_rotary(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        *terms, alpha = arguments_of(node, aten.add.Tensor)
        for straight, turned in either_order(terms) if alpha == 1 else ():
            for x, cos in either_order(arguments_of(straight, aten.mul.Tensor)):
                for swapped, sin in either_order(arguments_of(turned, aten.mul.Tensor)):
                    if _swaps_halves(swapped, x) and _are_tables_for(x, node, cos, sin):
                        replace(node, rotary_embedding, x, cos, sin)


def _swaps_halves(node: Node, x: Node) -> bool:
    """Whether `node` is `cat((-second, first), dim=-1)` of the halves of x."""
    match arguments_of(node, aten.cat.default):
        case [[negated, first], dim] if is_last_dim(dim, node) and example_of(x).ndim:
            half, odd = divmod(example_of(x).shape[-1], 2)
            seconds = [_columns_of(part, x) for part in arguments_of(negated, aten.neg.default)]
            halves = [range(half), range(half, 2 * half)]
            return not odd and [_columns_of(first, x), *seconds] == halves
    return False


def _columns_of(node: Node, x: Node) -> range | None:
    """Which part of x's last dim `node` is."""
    match arguments_of(node, aten.slice.Tensor):
        case [source, dim, start, end, step] if source is x and is_last_dim(dim, x):
            return range(example_of(x).shape[-1])[start:end:step]
    return None


def _are_tables_for(x: Node, result: Node, *tables: Node) -> bool:
    """Whether they have a value for each column, and change neither x's shape nor its dtype."""
    given, made = example_of(x), example_of(result)
    return (given.shape, given.dtype) == (made.shape, made.dtype) and all(
        example_of(table).shape[-1:] == given.shape[-1:] for table in tables
    )


@lowers(rotary_embedding)
def _rotary(b: Builder, x: Value, cos: Value, sin: Value) -> Any:
    # The rule's gradient is only that of x, which then need not be saved.
    if cos.trained or sin.trained:
        return b.inline(rotary_embedding, x, cos, sin)
    return b.emit("rotary_embedding", [x, cos, sin], lambda _, *shards: _Rotation.apply(*shards))
