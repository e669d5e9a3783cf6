"""Tells a cache from state that matters, by comparing a model's second call with its first."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch.fx import Node

from shardplan.torch._lowering import operators
from shardplan.torch._lowering.values import Spec
from shardplan.torch._tracing.flat_call import FlatCall
from shardplan.torch._tracing.recorder import Recorder


def call_earlier(
    call: FlatCall, recorder: Recorder, tensors: Sequence[torch.Tensor], updated: Collection[str]
) -> None:
    """Runs before the call that is exported, and leaves behind only its Python state."""
    model = call.model
    with recorder.noting(earlier=True), ExitStack() as patches:
        copies = {id(x): x.clone() for name, x in model.named_buffers() if name in updated}
        for module in model.modules():
            own = {k: copies[id(x)] for k, x in module._buffers.items() if id(x) in copies}
            patches.enter_context(mock.patch.dict(module._buffers, own))
        call(recorder, *(x.clone() for x in tensors))


def computations(
    graph: torch.fx.Graph, sources: Mapping[str, str], varying: Collection[str]
) -> list[Any]:
    """For each output, a hash of how it is computed, whatever the order and names of the nodes.

    What an earlier call made counts like the same thing made now, unless it was drawn or came
    from a `varying` input.

    Args:
        sources: By placeholder, the argument, parameter or buffer that it is.
    """
    hashes: dict[Node, int] = {}
    *nodes, output = graph.nodes
    for node in nodes:
        if not callable(node.target):
            hashes[node] = hash(
                sources.get(node.name) or (node.op == "placeholder" and _spec(node))
            )
            continue
        name = operators.name_of(node.target)
        only_shapes = "_like." in name or ".new_" in name
        of_operand: Callable[[Node], Any] = _spec if only_shapes else hashes.__getitem__
        varies = operators.is_random(node.target) or (
            not only_shapes and any(sources.get(x.name) in varying for x in node.all_input_nodes)
        )
        call = repr(torch.fx.map_arg((node.args, node.kwargs), of_operand))
        hashes[node] = hash((name, call, varies and "earlier" in node.meta))
    return [hashes.get(x, x) for x in output.args[0]]


def _spec(node: Node) -> Spec:
    return Spec.of(node.meta["val"])
