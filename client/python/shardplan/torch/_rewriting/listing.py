"""The ways in which a node's rule lets it run on one microbatch.

Microbatches are like the processes along a mesh dim that cannot talk to each other. So these are
the node's strategies on such a mesh, under all of which its kernel is right.
"""

from collections.abc import Callable, Iterator, Sequence

from shardplan.client import Client
from shardplan.inference import CustomRule, Strategy
from shardplan.placement import Mesh, Tensor
from shardplan.torch._rewriting.draft import Draft, Node
from shardplan.torch._rewriting.forms import SUMMED, WHOLE, Form, Part, Way

Listing = Callable[[Draft, Node, int], Sequence[Way]]
"""Gives a node's ways for so many microbatches, but for the one in which all is whole."""


def call_of(draft: Draft, node: Node, count: int) -> str:
    """Equal for nodes that have the same ways."""
    operands = [x and f"{x.dtype}{list(x.shape)}" for x in draft.tensors(node.inputs)]
    return f"{node.op.partition('#')[0]} {operands} {node.attrs} {len(node.outputs)} {count}"


def ask(
    client: Client,
    draft: Draft,
    node: Node,
    count: int,
    custom_rules: Sequence[CustomRule],
    timeout_seconds: float | None,
) -> Iterator[Way]:
    """Lists a node's ways for `count` microbatches."""
    listed = client.list_strategies(
        node.op,
        Mesh([count]),
        draft.tensors(node.inputs),
        node.attrs,
        custom_rules=[rule for rule in custom_rules if rule.op == node.op],
        timeout_seconds=timeout_seconds,
    )
    for strategy in listed.strategies:
        if _needs_no_other(node, strategy, count):
            way = Way(
                tuple(map(_form, strategy.inputs[: len(node.inputs)])),
                tuple(map(_form, strategy.outputs[: len(node.outputs)])),
                any(x.kind == "distinct_seeds" and x.mesh_dims for x in strategy.obligations),
            )
            if not way.is_whole:
                yield way


def _needs_no_other(node: Node, strategy: Strategy, count: int) -> bool:
    """Whether a microbatch is then a call of its own, which need not know its place among them."""
    owed = {obligation.kind for obligation in strategy.obligations} - {"distinct_seeds"}
    if "shape" in node.attrs:
        owed.discard("local_shape")
    if node.op == "moe_experts" and _form(strategy.inputs[1]) != WHOLE:
        return False  # Its kernel asks which experts it has.
    return not owed and all(
        all(size % count == 0 for size, cut in zip(x.shape, x.cuts, strict=True) if cut)
        and all(kind == "sum" and x.dtype != "bool" for _, kind in x.partial)
        for x in filter(None, (*strategy.inputs, *strategy.outputs))
    )


def _form(tensor: Tensor | None) -> Form:
    if tensor is None:
        return WHOLE
    cut = [dim for dim, mesh_dims in enumerate(tensor.cuts) if mesh_dims]
    return SUMMED if tensor.partial else Part(cut[0]) if cut else WHOLE
