"""Moves the casts that autocast leaves within a layer to its edges, where fusions do not mind."""

import torch
from torch.fx import Graph, Node

from shardplan.torch._lowering.patterns import arguments_of, example_of

aten = torch.ops.aten

_CAST = aten._to_copy.default
_ATTENTION = aten.scaled_dot_product_attention.default
_VIEWS = (
    *(aten.unsqueeze.default, aten.expand.default, aten.view.default),
    aten.repeat_interleave.self_int,
)
_SWAPS = (aten.slice.Tensor, aten.neg.default, aten.cat.default)


def move_casts(graph: Graph) -> None:
    """No value changes."""
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        for operand in dict.fromkeys(arguments_of(node, _ATTENTION)[1:3]):
            _cast_before_views(operand)
    for node in graph.find_nodes(op="call_function", target=aten.addmm.default):
        _cast_before_views(arguments_of(node, aten.addmm.default)[1])
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        _widen_before_rotating(node)


def _cast_before_views(cast: Node) -> None:
    """An op casts its key heads only after they were repeated, and its rows after a flatten."""
    if cast.target is not _CAST:
        return
    source, views = cast.all_input_nodes[0], []
    while source.target in _VIEWS and len(source.users) == 1:
        views.append(source)
        source = source.all_input_nodes[0]
    if views:
        cast.replace_all_uses_with(views[0])
        _cast_for(source, example_of(cast).dtype, views)


def _widen_before_rotating(swapped: Node) -> None:
    """A 16-bit query meets float32 tables, and so is widened by each of two products."""
    match arguments_of(swapped, aten.cat.default), list(swapped.users):
        case [[negated, first], _], [turned] if turned.target is aten.mul.Tensor:
            parts = [*arguments_of(negated, aten.neg.default), first, negated, swapped]
            x, dtype = first.all_input_nodes[:1], example_of(turned).dtype
            if (
                len(parts) == 4
                and all(part.target in _SWAPS and len(part.users) == 1 for part in parts)
                and all(y.target is aten.slice.Tensor and y.all_input_nodes == x for y in parts[:2])
                and example_of(x[0]).is_floating_point()
                and dtype.is_floating_point
                and example_of(x[0]).itemsize < dtype.itemsize
            ):
                products = [y for y in x[0].users if y.target is aten.mul.Tensor]
                _cast_for(
                    x[0], dtype, parts + [y for y in products if example_of(y).dtype == dtype]
                )


def _cast_for(source: Node, dtype: torch.dtype, nodes: list[Node]) -> None:
    """Has `nodes` read a cast of `source`, and give its dtype."""
    first = min(nodes)
    with source.graph.inserting_before(first):
        cast = source.graph.call_function(_CAST, (source,), {"dtype": dtype})
    cast.meta = first.meta | {"val": example_of(source).to(dtype)}
    for node in nodes:
        node.replace_input_with(source, cast)
        node.meta["val"] = example_of(node).to(dtype)
