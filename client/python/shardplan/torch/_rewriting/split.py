"""Finds how to split a call into microbatches, and does so again without a server."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from shardplan import _checks
from shardplan.client import Client
from shardplan.errors import InvalidArgumentError
from shardplan.torch._matching import Mismatch
from shardplan.torch._rewriting.choice import Unsplittable, choose
from shardplan.torch._rewriting.draft import Draft, Node
from shardplan.torch._rewriting.forms import Way
from shardplan.torch._rewriting.listing import ask, call_of
from shardplan.torch._rewriting.microbatch import of_one_microbatch
from shardplan.torch._rewriting.ways import Ways
from shardplan.torch._tracing.trace import Trace


@dataclass(frozen=True)
class Split:
    """It suits any trace whose calls it knows, since the choice is made anew for each.

    Attributes:
        count: Of the microbatches.
        cuts: The batch's dim in the arguments that the choice starts from.
        training: Whether the loss is differentiated.
        ways: By call, as the server listed them.
    """

    count: int
    cuts: Mapping[str, int]
    training: bool
    ways: Mapping[str, Sequence[Way]]

    def apply(self, traced: Trace) -> Trace:
        """The trace of one microbatch. Raises Mismatch."""
        draft = Draft.of(traced)
        ways = Ways(draft, traced.constants, self.count, self._listed)
        try:
            choice = choose(traced, draft, ways, self.cuts, self.training, pools=True)
        except Unsplittable as cause:
            raise Mismatch(f"its {cause}") from None
        return of_one_microbatch(traced, draft, choice, self.count)

    def _listed(self, draft: Draft, node: Node, parts: int) -> Sequence[Way]:
        call = call_of(draft, node, parts)
        if call not in self.ways:
            raise Mismatch(f"its {node.op} of {list(node.inputs)} is not in the plan")
        return self.ways[call]


def find_split(
    client: Client, traced: Trace, count: int, training: bool, timeout_seconds: float | None
) -> Split:
    """Raises InvalidArgumentError if the microbatches would not add up to the whole batch."""
    draft = Draft.of(traced)
    known: dict[str, Sequence[Way]] = {}

    def listed(draft: Draft, node: Node, parts: int) -> Sequence[Way]:
        call = call_of(draft, node, parts)
        if call not in known:
            found = ask(client, draft, node, parts, traced.custom_rules, timeout_seconds)
            known[call] = tuple(found)
        return known[call]

    candidates = list(_candidates(traced))
    if not candidates:
        expected = "1, since none of the model's arguments has several rows to split"
        raise _checks.mismatch("microbatches", count, expected)
    # A total with a gradient takes a second forward pass, so it is the last resort.
    for pools, cuts in itertools.product((False, True), candidates):
        name, dim = next(iter(cuts.items()))
        rows = traced.specs[name].shape[dim]
        # If `count` does not divide them, this tells whether they are the batch at all.
        parts = rows if rows % count else count
        ways = Ways(draft, traced.constants, parts, listed)
        try:
            choose(traced, draft, ways, cuts, training, pools)
        except Unsplittable as error:
            if cuts is candidates[0]:
                cause = f"along dim {dim} of {name}: {error}"
            continue
        if parts != count:
            expected = f"a number that divides the batch, which is dim {dim} of {name}: {rows} rows"
            raise _checks.mismatch("microbatches", count, expected)
        return Split(count, cuts, training, known)
    raise InvalidArgumentError(
        f"microbatches: got {count}, but the model cannot be split {cause}. Rows must not depend "
        "on each other, as they do under batch norm in train() mode or a contrastive loss. Change "
        "that, or plan a smaller batch with microbatches=1 and accumulate gradients by hand, "
        "which gives other results than the whole batch"
    )


def _candidates(traced: Trace) -> Iterator[dict[str, int]]:
    """An argument's first dim, or else its second: with the others of that size, and alone."""
    shapes = {name: traced.specs[name].shape for name in traced.arguments if name}
    seen = []
    for dim in (0, 1):
        for name, shape in shapes.items():
            if len(shape) > dim and min(shape[: dim + 1]) > 1:
                alike = [x for x, other in shapes.items() if other[dim : dim + 1] == (shape[dim],)]
                for cuts in (dict.fromkeys(alike, dim), {name: dim}):
                    if cuts not in seen:
                        seen.append(cuts)
                        yield cuts
