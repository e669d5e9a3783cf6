"""How many tokens chose each expert, which a loss that balances the experts counts.

It uses bincount, whose size depends on its values, or histc, which has no rule. But the indices of
a topk are whole numbers in a known range, and so can be counted by comparing and summing.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from shardplan.torch._lowering import operators
from shardplan.torch._lowering.builder import Builder
from shardplan.torch._lowering.patterns import arguments_of, example_of, replace
from shardplan.torch._lowering.registry import fusion, lowers

aten = torch.ops.aten


def count_choices(choices: torch.Tensor, options: int) -> torch.Tensor:
    return (choices[:, None] == torch.arange(options, device=choices.device)).sum(0)


def count_choices_as(choices: torch.Tensor, options: int, dtype: torch.dtype) -> torch.Tensor:
    return count_choices(choices.flatten(), options).to(dtype)


@fusion
def _count_by_comparing(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.bincount.default):
        choices, weights, length = arguments_of(node, aten.bincount.default)
        options = _options_behind(choices)
        if weights is None and options is not None and options <= length:
            replace(node, count_choices, choices, length)
            _infer_again(node)
    for node in graph.find_nodes(op="call_function", target=aten.histc.default):
        choices, bins, least, most = arguments_of(node, aten.histc.default)
        choices, *_ = arguments_of(choices, aten._to_copy.default) or [choices]
        options = _options_behind(choices)
        if (least, most) == (0, bins) and options is not None and options <= bins:
            replace(node, count_choices_as, choices, bins, example_of(node).dtype)


def _options_behind(choices: Node) -> int | None:
    """How many there were to choose from, if these are the indices of a topk."""
    while reshaped := arguments_of(choices, aten.view.default):
        choices = reshaped[0]
    match arguments_of(choices, operator.getitem):
        case [chosen, 1] if topk := arguments_of(chosen, aten.topk.default):
            scores, _, dim, *_ = topk
            return int(example_of(scores).shape[dim])
    return None


def _infer_again(node: Node) -> None:
    """Replaces the sizes that export left open, here and in the readers."""
    assert callable(node.target)
    args, kwargs = map_arg((node.args, node.kwargs), example_of)
    with example_of(node).fake_mode:  # type: ignore[attr-defined]
        node.meta["val"] = node.target(*args, **kwargs)
    for reader in node.users:
        example = reader.meta.get("val")
        if isinstance(example, torch.Tensor) and not operators.has_known_shape(example):
            _infer_again(reader)


@lowers(count_choices, count_choices_as)
def _count(b: Builder, *arguments: Any) -> Any:
    return b.inline(b.target, *arguments)
