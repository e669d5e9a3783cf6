"""Proves that an attention mask is just causal, or hides nothing, by computing it.

A mask can be gigabytes, so it is computed in bands of rows, and without the dims along which its
ingredients only repeat themselves.
"""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg

from shardplan.torch._lowering import operators
from shardplan.torch._lowering.patterns import example_of

aten = torch.ops.aten

_BAND_ELEMENTS = 1 << 22
# A plan fills these with zeros.
UNINITIALIZED = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)


class MaskKind(enum.Enum):
    CAUSAL = enum.auto()
    OPEN = enum.auto()
    OTHER = enum.auto()


# The proof takes a minute for a very long sequence, and a model is traced several times.
_KINDS: dict[tuple[str, int, int], MaskKind] = {}


def kind_of_mask(mask: Node, queries: int, keys: int) -> MaskKind:
    """OTHER unless the mask is the same in every call."""
    recipe = _recipe(mask)
    if recipe is None:
        return MaskKind.OTHER
    if (recipe, queries, keys) not in _KINDS:
        _KINDS[recipe, queries, keys] = _computed_kind(mask, queries, keys)
    return _KINDS[recipe, queries, keys]


def _computed_kind(mask: Node, queries: int, keys: int) -> MaskKind:
    evaluation = _Evaluation()
    is_open, is_causal = True, queries == keys
    height = max(_BAND_ELEMENTS // max(keys, 1), 1)
    for first in range(0, queries, height):
        rows = slice(first, min(first + height, queries))
        seen = band = evaluation.band(mask, rows, {})
        if band.dtype != torch.bool:
            seen = band == 0
            if not (seen | (band <= torch.finfo(band.dtype).min)).all():
                return MaskKind.OTHER
        is_open = is_open and bool(seen.all())
        past = torch.arange(rows.start, rows.stop, device="cpu")[:, None]
        is_causal = is_causal and bool((seen == (torch.arange(keys, device="cpu") <= past)).all())
        if not (is_open or is_causal):
            return MaskKind.OTHER
    return MaskKind.OPEN if is_open else MaskKind.CAUSAL


def _recipe(mask: Node) -> str | None:
    """The calls that make it, unless it depends on an input of the graph, or on chance."""
    numbers, nodes, calls = {mask: 0}, [mask], []
    for node in nodes:
        if not callable(node.target) or not operators.is_repeatable(node.target):
            return None
        if getattr(node.target, "overloadpacket", None) in UNINITIALIZED:
            return None
        for operand in node.all_input_nodes:
            if numbers.setdefault(operand, len(nodes)) == len(nodes):
                nodes.append(operand)
        arguments = map_arg((node.args, node.kwargs), lambda x: f"%{numbers[x]}")
        calls.append((node.target, arguments, getattr(node.meta.get("val"), "dtype", None)))
    return repr(calls)


class _Evaluation:
    def __init__(self) -> None:
        self._whole: dict[Node, Any] = {}
        self._compact: dict[Node, torch.Tensor] = {}

    def band(self, node: Node, rows: slice, known: dict[Node, torch.Tensor]) -> torch.Tensor:
        """A tensor that broadcasts to those rows of the node's result."""
        if node in known:
            return known[node]
        assert callable(node.target)
        if node.target is aten.expand.default:
            source = self.band(node.all_input_nodes[0], rows, known)
            known[node] = source[(None,) * (example_of(node).ndim - source.ndim)]
        elif node.target is aten._to_copy.default or operators.is_pointwise(node.target):
            known[node] = _run(node, lambda operand: self.band(operand, rows, known))
        else:
            if node not in self._compact:
                self._compact[node] = _without_repeats(self._evaluate(node))
            compact = self._compact[node]
            has_rows = compact.ndim > 1 and compact.shape[-2] > 1
            known[node] = compact[..., rows, :] if has_rows else compact
        return known[node]

    def _evaluate(self, node: Node) -> Any:
        if node not in self._whole:
            self._whole[node] = _run(node, self._evaluate)
        return self._whole[node]


def _run(node: Node, value_of: Callable[[Node], Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    assert callable(node.target)
    return node.target(*args, **{k: "cpu" if k == "device" else v for k, v in kwargs.items()})


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    for dim, size in enumerate(tensor.shape):
        first = tensor.narrow(dim, 0, min(size, 1))
        if tensor.stride(dim) == 0 or torch.equal(first.expand_as(tensor), tensor):
            tensor = first
    return tensor
