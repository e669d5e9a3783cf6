"""The ways in which a node can run on one microbatch.

Microbatches are like the processes along a mesh dim that cannot talk to each other. So a node's
ways are its strategies on such a mesh, under all of which its kernel is right.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal

import torch

from shardplan.client import Client
from shardplan.inference import CustomRule, Strategy
from shardplan.placement import Mesh, Tensor
from shardplan.torch._lowering.kernel import Local
from shardplan.torch._rewriting.draft import Draft, Node

WHOLE: Final = "whole"
SUMMED: Final = "summed"

Form = int | Literal["whole", "summed"]
"""What a microbatch has of a tensor: its part along this dim, all of it, or a term of its sum."""


@dataclass(frozen=True)
class Way:
    """The forms of a node's operands and results.

    Attributes:
        draws: Whether each microbatch needs random numbers of its own.
        amend: Gives the node that runs, if that differs in more than its shapes.
    """

    inputs: tuple[Form, ...]
    outputs: tuple[Form, ...]
    draws: bool = False
    amend: Callable[[Node], Node] | None = None

    @classmethod
    def whole(cls, node: Node) -> "Way":
        return cls((WHOLE,) * len(node.inputs), (WHOLE,) * len(node.outputs))

    @property
    def is_whole(self) -> bool:
        return all(form == WHOLE for form in (*self.inputs, *self.outputs))


Listing = Callable[[Draft, Node], Sequence[Way]]
"""Gives those of a node's ways that its rule states, but for the one in which all is whole."""


def call_of(draft: Draft, node: Node) -> str:
    """Equal for nodes that have the same ways."""
    operands = [x and f"{x.dtype}{list(x.shape)}" for x in draft.tensors(node.inputs)]
    return f"{node.op.partition('#')[0]} {operands} {node.attrs} {len(node.outputs)}"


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
    return SUMMED if tensor.partial else cut[0] if cut else WHOLE


class Ways:
    """Those of the rules, and a few that hold for microbatches alone."""

    def __init__(
        self, draft: Draft, constants: Mapping[str, torch.Tensor], count: int, listing: Listing
    ) -> None:
        self._draft, self._count, self._listing = draft, count, listing
        # The tensors that are 0, 1, 2 and so on, in whichever shape.
        self._ranges = {name for name, value in constants.items() if _is_range(value)}
        for node in draft.nodes:
            if node.op == "reshape" and node.inputs[0] in self._ranges:
                self._ranges.add(node.outputs[0])

    def of(self, node: Node) -> list[Way]:
        listed = self._listing(self._draft, node)
        others = (*self._of_terms(node), *self._of_counts(node))
        return [Way.whole(node), *self._of_own_rows(node, listed), *listed, *others]

    def _of_counts(self, node: Node) -> Iterator[Way]:
        """What `scatter_add` adds up, such as each expert's tokens, can be added up in parts."""
        attrs = node.attrs
        if node.op == "put_along_axis" and attrs["reduce"] == "add" and attrs["include_self"]:
            values = self._draft.specs[node.inputs[2]]
            axis = attrs["axis"] % len(values.shape)
            if values.shape[axis] % self._count == 0 and values.dtype != torch.bool:
                yield Way((SUMMED, axis, axis), (SUMMED,))

    def _of_terms(self, node: Node) -> Iterator[Way]:
        """Rounding each term of a sum, and adding a share of a number to each, as in `1 - mean`."""
        if node.op not in ("cast", "scale"):
            return
        if all(self._draft.specs[x].dtype.is_floating_point for x in (*node.inputs, *node.outputs)):
            yield Way((SUMMED,), (SUMMED,), amend=self._share_bias if node.op == "scale" else None)

    def _share_bias(self, node: Node) -> Node:
        scale, bias = float(node.attrs["scale"]), node.attrs["bias"] / self._count
        attrs = {"scale": scale, "bias": bias}
        return dataclasses.replace(node, attrs=attrs, kernel=lambda _, x: x * scale + bias)

    def _of_own_rows(self, node: Node, listed: Sequence[Way]) -> Iterator[Way]:
        """In `x[torch.arange(len(x)), columns]`, each microbatch picks from its own rows."""
        if node.op != "index":
            return
        for slot, name in enumerate(node.inputs[1:], 1):
            axis = node.attrs["axis"] + slot - 1
            rows, shape = (
                self._draft.specs[node.inputs[0]].shape[axis],
                self._draft.specs[name].shape,
            )
            if name in self._ranges and rows in shape and torch.Size(shape).numel() == rows:
                for way in listed:
                    if way.inputs[0] == WHOLE and way.inputs[slot] == shape.index(rows):
                        amend = _counting_from_zero(slot, rows // self._count)
                        yield Way((axis, *way.inputs[1:]), way.outputs, amend=amend)


def _is_range(x: torch.Tensor) -> bool:
    if x.is_meta or x.dtype not in (torch.int32, torch.int64):
        return False
    return torch.equal(x.flatten(), torch.arange(x.numel(), dtype=x.dtype, device=x.device))


def _counting_from_zero(slot: int, rows: int) -> Callable[[Node], Node]:
    def amend(node: Node) -> Node:
        def kernel(local: Local, *operands: Any) -> Any:
            return node.kernel(
                local, *operands[:slot], operands[slot] % rows, *operands[slot + 1 :]
            )

        return dataclasses.replace(node, kernel=kernel)

    return amend
