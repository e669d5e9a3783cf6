"""Finding and replacing patterns of calls in an exported graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from shardplan.torch._lowering import operators
from shardplan.torch._lowering.registry import FUSIONS, Fusion, Target

aten = torch.ops.aten

_COPIES = (aten.clone.default, aten.alias.default, aten.lift_fresh_copy.default)


def simplify(graph: torch.fx.Graph, first: Sequence[Fusion]) -> None:
    """Drops what changes no value, since fusions match only that plain form, then runs them."""
    operators.drop_unread(graph)
    for node in graph.nodes:
        if node.target is aten._unsafe_view.default:
            node.target = aten.view.default
        elif _changes_nothing(node):
            node.replace_all_uses_with(node.args[0])
    operators.drop_unread(graph)
    for fuse in (*first, *FUSIONS):
        fuse(graph)
        operators.drop_unread(graph)


def _changes_nothing(node: Node) -> bool:
    if node.target is aten._to_copy.default:
        return bool(node.all_input_nodes[0].meta["val"].dtype == node.meta["val"].dtype)
    return node.target in _COPIES


def arguments_of(node: object, *targets: Target) -> Sequence[Any]:
    """All arguments in the schema's order, if `node` calls one of `targets`, and else none."""
    if not isinstance(node, Node) or not callable(node.target) or node.target not in targets:
        return ()
    args, kwargs = operators.normalized(node.target, node.args, node.kwargs)
    return [*args, *kwargs.values()]


def either_order(pair: Sequence[Any]) -> list[tuple[Node, Node]]:
    """The operands of a commutative op both ways round, if both are tensors."""
    if len(pair) < 2 or not all(isinstance(operand, Node) for operand in pair[:2]):
        return []
    return [(pair[0], pair[1]), (pair[1], pair[0])]


def example_of(node: Node) -> torch.Tensor:
    """The node's result, without values."""
    example: torch.Tensor = node.meta["val"]
    return example


def is_last_dim(dim: int, node: Node) -> bool:
    return dim in (-1, example_of(node).ndim - 1)


def replace(node: Node, target: Target, *args: Any) -> None:
    """Makes `node` a call of `target`, which must give the same result."""
    node.target, node.args, node.kwargs = target, args, {}
