"""Brings an exported graph into the plain form that fusions match."""

import torch

from shardplan.torch._lowering.operators import drop_unread
from shardplan.torch._lowering.registry import FUSIONS

aten = torch.ops.aten

_COPIES = (aten.clone.default, aten.alias.default, aten.lift_fresh_copy.default)


def simplify(graph: torch.fx.Graph) -> None:
    """Drops what changes no value, then runs the fusions."""
    drop_unread(graph)
    for node in graph.nodes:
        if node.target is aten._unsafe_view.default:
            node.target = aten.view.default
        elif _changes_nothing(node):
            node.replace_all_uses_with(node.args[0])
    drop_unread(graph)
    for fuse in FUSIONS:
        fuse(graph)
        drop_unread(graph)


def _changes_nothing(node: torch.fx.Node) -> bool:
    if node.target is aten._to_copy.default:
        return bool(node.all_input_nodes[0].meta["val"].dtype == node.meta["val"].dtype)
    return node.target in _COPIES
