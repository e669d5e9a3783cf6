"""Gives checkpointed regions the segments that they need in order to save memory.

The server replays a segment's nodes all at once, and keeps whatever leaves a segment. It finds the
segments from scopes: each run of nodes in one numbered module is one, and so is each run between.
"""

import itertools
import math
import re
from collections.abc import Iterable, Sequence

from shardplan.torch._lowering.values import Node, Value

# As LayerOf in core/program/segments.h.
_LAYERS = (re.compile(r"(.*?\.)??\d{1,9}(?=\.|$)"), re.compile(r".*?(?<!\d)\d{1,9}(?=[._/-]|$)"))
_MOST_KEPT = 0.25  # Of a region's bytes, between its layers.


def scope_regions(nodes: Sequence[Node]) -> None:
    """A region becomes the layer "checkpoint.N", unless the model's own layers serve as well."""
    shared: set[int | None] = set()
    for layer, run in itertools.groupby(nodes, _layer_of):
        if layer and len(regions := {x.region for x in run} - {None}) > 1:
            shared |= regions
    numbers = itertools.count()
    for region, run in itertools.groupby(nodes, lambda x: x.region):
        members = list(run)
        if region is not None and (region in shared or not _has_useful_layers(members)):
            number = next(numbers)
            for node in members:
                node.scope = f"checkpoint.{number}.{node.scope}".removesuffix(".")


def _layer_of(node: Node) -> str:
    return next((found[0] for x in _LAYERS if (found := x.match(node.scope))), "")


def _has_useful_layers(nodes: Sequence[Node]) -> bool:
    """Blocks are, and leave a pipeline more places to cut. The ops of a `Sequential` are not."""
    layers = {node: _layer_of(node) for node in nodes}
    kept = {
        x
        for node in nodes
        for x in node.inputs
        if x is not None and x.node in layers and layers[x.node] != layers[node]
    }
    made = (x for node in nodes for x in node.outputs if x is not None)
    return any(layers.values()) and _bytes(kept) <= _MOST_KEPT * _bytes(made)


def _bytes(values: Iterable[Value]) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in values)
