"""All the ways in which a node can run on one microbatch."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from shardplan.torch._lowering.kernel import Local
from shardplan.torch._rewriting.draft import Draft, Node
from shardplan.torch._rewriting.forms import SUMMED, WHOLE, Form, Part, Way
from shardplan.torch._rewriting.listing import Listing


class Ways:
    """Those of the rules, and those that no placement on a mesh can express."""

    def __init__(
        self, draft: Draft, constants: Mapping[str, torch.Tensor], count: int, listing: Listing
    ) -> None:
        self._draft, self._count, self._listing = draft, count, listing
        # The tensors that are 0, 1, 2 and so on, in whichever shape.
        self._ranges = {name for name, value in constants.items() if _is_range(value)}
        for node in draft.nodes:
            if node.op == "reshape" and node.inputs[0] in self._ranges:
                self._ranges.add(node.outputs[0])

    def of(self, node: Node, near: Collection[Form]) -> list[Way]:
        """The whole way comes first. Of those with runs, it gives the ones that suit `near`."""
        parts = sorted({form for form in near if isinstance(form, Part)})
        runs = sorted({1, *(part.runs for part in parts)})
        listed = self._listing(self._draft, node, self._count)
        ways = [Way.whole(node), *self._of_own_rows(node, listed), *listed]
        if node.op == "reshape":
            ways += self._of_reshape(node, parts)
        elif node.op in ("cast", "scale"):
            ways += self._of_terms(node)
        elif node.op in ("concat", "split", "slice"):
            ways += self._of_pieces(node, parts)
        elif node.op == "put_along_axis":
            ways += self._of_counts(node, runs)
        # A kernel is not told which pieces it has, so it may have any of those of a finer cut.
        for number in runs[1:]:
            finer = self._listing(self._draft, node, self._count * number)
            ways += (_in_runs(way, number) for way in listed if way in finer)
        return ways

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._draft.specs[name].shape

    def _of_reshape(self, node: Node, parts: Sequence[Part]) -> Iterator[Way]:
        before, after = self._shape(node.inputs[0]), self._shape(node.outputs[0])
        for part in parts:
            if result := self._regrouped(part, before, after):
                yield Way((part,), (result,))
            if operand := self._regrouped(part, after, before):
                yield Way((operand,), (part,))

    def _regrouped(self, part: Part, shape: Sequence[int], other: Sequence[int]) -> Part | None:
        """The same elements in another shape: flattened, both have equally many runs."""
        runs = math.prod(shape[: part.dim]) * part.runs
        for dim in range(len(other) if part.fits(shape, self._count) and runs else 0):
            within, rest = divmod(runs, math.prod(other[:dim]))
            if within and not rest and Part(dim, within).fits(other, self._count):
                return Part(dim, within)
        return None

    def _of_pieces(self, node: Node, parts: Sequence[Part]) -> Iterator[Way]:
        """Joining or taking whole runs, as when two batches pass through the same layers."""
        attrs, names = node.attrs, (*node.inputs, *node.outputs)
        if "decrease_axis" in attrs:
            return
        axis = attrs["axes"][0] if node.op == "slice" else attrs["axis"]
        axis %= len(self._shape(names[0]))
        sizes = [self._shape(name)[axis] for name in names]
        lengths = {size // x.runs for size in sizes for x in parts if x.dim == axis}
        for length in sorted(lengths - {0}):
            bounds = (*sizes, *attrs.get("starts", ()))
            if all(sizes) and length % self._count == 0 and all(x % length == 0 for x in bounds):
                forms = tuple(Part(axis, size // length) for size in sizes)
                amend = None if node.op == "concat" else _with_bounds(axis, self._count)
                yield Way(forms[: len(node.inputs)], forms[len(node.inputs) :], amend=amend)

    def _of_counts(self, node: Node, runs: Sequence[int]) -> Iterator[Way]:
        """What `scatter_add` adds up, such as each expert's tokens, can be added up in parts."""
        attrs, values = node.attrs, self._draft.specs[node.inputs[2]]
        if attrs["reduce"] == "add" and attrs["include_self"] and values.dtype != torch.bool:
            for part in (Part(attrs["axis"] % len(values.shape), number) for number in runs):
                if part.fits(values.shape, self._count):
                    yield Way((SUMMED, part, part), (SUMMED,))

    def _of_terms(self, node: Node) -> Iterator[Way]:
        """Rounding each term of a sum, and adding a share of a number to each, as in `1 - mean`."""
        if all(self._draft.specs[x].dtype.is_floating_point for x in (*node.inputs, *node.outputs)):
            yield Way((SUMMED,), (SUMMED,), amend=self._share_bias if node.op == "scale" else None)

    def _share_bias(self, node: Node) -> Node:
        scale, bias = float(node.attrs["scale"]), node.attrs["bias"] / self._count
        attrs = {"scale": scale, "bias": bias}
        return dataclasses.replace(node, attrs=attrs, kernel=lambda _, x: x * scale + bias)

    def _of_own_rows(self, node: Node, listed: Sequence[Way]) -> Iterator[Way]:
        """In `x[torch.arange(len(x)), columns]`, each microbatch picks from its own rows."""
        for slot, name in enumerate(node.inputs[1:] if node.op == "index" else (), 1):
            axis, shape = node.attrs["axis"] + slot - 1, self._shape(name)
            rows = self._shape(node.inputs[0])[axis]
            if name in self._ranges and rows in shape and math.prod(shape) == rows:
                for way in listed:
                    if way.inputs[0] == WHOLE and way.inputs[slot] == Part(shape.index(rows)):
                        amend = _counting_from_zero(slot, rows // self._count)
                        yield Way((Part(axis), *way.inputs[1:]), way.outputs, amend=amend)


def _in_runs(way: Way, runs: int) -> Way:
    inputs, outputs = (
        tuple(Part(x.dim, runs) if isinstance(x, Part) else x for x in forms)
        for forms in (way.inputs, way.outputs)
    )
    return Way(inputs, outputs, way.draws)


def _with_bounds(axis: int, count: int) -> Callable[[Node], Node]:
    def amend(node: Node) -> Node:
        names = [name for name in ("sections", "starts", "ends") if name in node.attrs]
        own = {name: [bound // count for bound in node.attrs[name]] for name in names}

        def kernel(_: Local, x: torch.Tensor) -> Any:
            if node.op == "split":
                return torch.split(x, own["sections"], axis)
            return x.narrow(axis, own["starts"][0], own["ends"][0] - own["starts"][0])

        return dataclasses.replace(node, attrs={**node.attrs, **own}, kernel=kernel)

    return amend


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
