"""Chooses the way in which each node runs on a microbatch.

The cuts of the arguments are followed forwards. A node takes the way that is cheapest to bring its
operands to, and these are the only changes of form that there are:

- What is whole can be sliced, or shared out as terms of a sum.
- Terms become their *total*, which a sweep over all microbatches computes before the step.
- Whatever depends on no parameter can be computed whole instead.

A total may have a gradient, as in `mse.sqrt()`, only if that is the same in every microbatch. So
what is computed from such a total is *pooled*, and may not meet a part or a term.

Then the slices are moved backwards as far as they go, so that a mask, say, is never made whole.
"""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardplan.torch._lowering.builder import STOP_GRADIENT
from shardplan.torch._lowering.values import is_inexact
from shardplan.torch._rewriting.draft import Draft, Node
from shardplan.torch._rewriting.forms import SUMMED, WHOLE, Form, Part, Way
from shardplan.torch._rewriting.ways import Ways
from shardplan.torch._tracing.trace import Trace

# What changes of form cost. A total of activations takes a forward pass of its own.
_LOCAL, _LATE_TOTAL, _WHOLE_DATA, _SWEEP, _POOLING = 1, 3, 10, 100, 10_000


class Unsplittable(Exception):
    """The message names the node at which the microbatches would need each other."""


@dataclass(frozen=True)
class Choice:
    """How a graph runs on a microbatch.

    Attributes:
        ways: By node.
        forms: Of each tensor, as it is given or produced.
        differentiated: The tensors between a trained parameter and the loss.
    """

    ways: Sequence[Way]
    forms: Mapping[str, Form]
    differentiated: frozenset[str]


def choose(
    traced: Trace, draft: Draft, ways: Ways, cuts: Mapping[str, int], training: bool, pools: bool
) -> Choice:
    """Raises Unsplittable.

    Args:
        cuts: The batch's dim in some of the arguments. Others are cut if all their readers agree.
        training: Whether the loss is differentiated.
        pools: Whether a total may have a gradient.
    """
    return _Chooser(traced, draft, ways, training, pools).run(cuts)


class _Chooser:
    def __init__(
        self, traced: Trace, draft: Draft, ways: Ways, training: bool, pools: bool
    ) -> None:
        self._traced, self._draft, self._ways, self._pools = traced, draft, ways, pools
        self._forms: dict[str, Form] = dict.fromkeys(("", *draft.inputs), WHOLE)
        self._pooled: set[str] = set()
        # The tensors that depend on a parameter.
        self._weighted = {name for name, given in draft.inputs.items() if given.parameter}
        trained = {name for name in self._weighted if not draft.inputs[name].frozen}
        for node in draft.nodes:
            results = [name for name in node.outputs if name]
            if not self._weighted.isdisjoint(node.inputs):
                self._weighted.update(results)
            if node.op != STOP_GRADIENT and not trained.isdisjoint(node.inputs):
                trained.update(name for name in results if is_inexact(draft.specs[name].dtype))
        self._differentiated = trained & {traced.loss} if training else set[str]()
        for node in reversed(draft.nodes):
            if not self._differentiated.isdisjoint(node.outputs):
                self._differentiated.update(trained.intersection(node.inputs))

    def run(self, cuts: Mapping[str, int]) -> Choice:
        self._forms.update({name: Part(dim) for name, dim in cuts.items()})
        chosen = [self._follow(node) for node in self._draft.nodes]
        wanted: dict[str, set[Form]] = collections.defaultdict(set)
        if self._traced.loss:
            wanted[self._traced.loss].add(SUMMED)
        for name in self._traced.updated.keys() - self._traced.arguments:
            wanted[self._traced.updated[name]].add(WHOLE)
        for name in self._draft.outputs:
            if _has_runs(self._forms[name]):
                wanted[name].add(WHOLE)
        for index, node in reversed(list(enumerate(self._draft.nodes))):
            way = chosen[index] = self._serve(node, chosen[index], wanted)
            self._forms.update(zip(node.outputs, way.outputs, strict=True))
            for name, form in zip(node.inputs, way.inputs, strict=True):
                wanted[name].add(form)
        for name in filter(None, self._traced.arguments):
            form, *others = wanted[name] or [self._forms[name]]
            self._forms[name] = WHOLE if others or form == SUMMED or _has_runs(form) else form
        for name in self._draft.outputs:
            if _has_runs(self._forms[name]):
                raise Unsplittable(f"the rows are spread all over its result {name!r}")
        for name, given in self._draft.inputs.items() if any(cuts.values()) else ():
            if given.parameter and wanted[name] - {WHOLE, SUMMED}:  # So it is a dim of features.
                raise Unsplittable(f"that would split {name}")
        self._check_work_is_shared(chosen, cuts)
        return Choice(chosen, self._forms, frozenset(self._differentiated))

    def _follow(self, node: Node) -> Way:
        operands = [name for name in node.inputs if name]
        is_differentiated = not self._differentiated.isdisjoint(node.outputs)
        flowing = self._differentiated.intersection(operands if is_differentiated else ())
        way = Way.whole(node)
        if forms := {self._forms[name] for name in operands} - {WHOLE}:
            priced = [(self._cost(node, x, flowing), x) for x in self._ways.of(node, forms)]
            cost, way = min(priced, key=lambda entry: entry[0])
            if cost == float("inf"):
                raise Unsplittable(
                    f"{_describe(node)} needs several of the batch's rows at once, or their sum"
                )
        if way.is_whole and any(x in self._pooled or self._forms[x] == SUMMED for x in flowing):
            self._pooled.update(node.outputs)
        self._forms.update(zip(node.outputs, way.outputs, strict=True))
        return way

    def _cost(self, node: Node, way: Way, flowing: set[str]) -> float:
        """Of bringing the operands to their forms. Gradients flow back to those in `flowing`."""
        cost = 0.0
        for name, want in zip(node.inputs, way.inputs, strict=True):
            if not name:
                continue
            have, is_data = self._forms[name], name not in self._weighted
            if name in flowing and name in self._pooled and not (way.is_whole or want == SUMMED):
                return float("inf")
            if have == want:
                # Terms that mix with activations might need a sweep later, and now need none.
                cost += _LATE_TOTAL if have == SUMMED and is_data else 0
            elif have == WHOLE or (have == SUMMED and is_data):
                cost += _LOCAL
            elif is_data:
                cost += _WHOLE_DATA
            elif have == SUMMED and name not in flowing:
                cost += _SWEEP
            elif have == SUMMED and self._pools and way.is_whole:
                cost += _POOLING
            else:
                return float("inf")
        return cost

    def _serve(self, node: Node, way: Way, wanted: Mapping[str, set[Form]]) -> Way:
        """The way that gives the readers what they want, if the node could run whole."""
        asked = {slot: wanted[x] for slot, x in enumerate(node.outputs) if x and wanted[x]}
        if not way.is_whole and (
            not self._weighted.isdisjoint(node.inputs)
            or all(
                way.outputs[slot] == SUMMED or x == {way.outputs[slot]} for slot, x in asked.items()
            )
        ):
            return way
        near = set[Form]().union(*asked.values())
        if near and near.isdisjoint((WHOLE, SUMMED)):
            returned = [slot for slot, x in enumerate(node.outputs) if x in self._draft.outputs]
            for other in self._ways.of(node, near):
                if (
                    SUMMED not in (*other.inputs, *other.outputs)
                    and all(forms == {other.outputs[slot]} for slot, forms in asked.items())
                    and not any(_has_runs(other.outputs[slot]) for slot in returned)
                ):
                    return other
        return Way.whole(node)

    def _check_work_is_shared(self, chosen: Sequence[Way], cuts: Mapping[str, int]) -> None:
        """The results would be right, but each microbatch would do the whole batch's work."""
        specs, (first, dim) = self._draft.specs, next(iter(cuts.items()))
        rows = specs[first].shape[dim]
        # What is whole, though it is made from an argument, and may have the batch's rows.
        uncut = {name for name in self._traced.arguments if name and self._forms[name] == WHOLE}
        # A vector may be as long by chance, as one of positions. Then nothing slices its results.
        batches = {
            name
            for name in uncut
            if name in cuts or (len(specs[name].shape) > 1 and specs[name].shape[dim] == rows)
        }
        is_shared = False
        for node, way in zip(self._draft.nodes, chosen, strict=True):
            is_weighted = not self._weighted.isdisjoint(node.inputs)
            is_shared |= is_weighted and not way.is_whole
            slices = (x for x, form in zip(node.inputs, way.inputs, strict=True) if form != WHOLE)
            if any(x in uncut and x in self._weighted for x in slices) or (
                is_weighted and way.is_whole and not batches.isdisjoint(node.inputs)
            ):
                raise Unsplittable(f"{_describe(node)} would need all rows in each microbatch")
            for found in (uncut, batches) if way.is_whole else ():
                if not found.isdisjoint(node.inputs):
                    results = filter(None, node.outputs)
                    found.update(x for x in results if any(n % rows == 0 for n in specs[x].shape))
        if self._weighted and not is_shared:
            raise Unsplittable(f"no layer works on the rows of {first}")


def _has_runs(form: Form) -> bool:
    """A call can neither take nor give such parts."""
    return isinstance(form, Part) and form.runs > 1


def _describe(node: Node) -> str:
    result = next(filter(None, node.outputs))
    op, module = node.op.partition("#")[0], node.scope or "the model itself"
    return f"{op}, which gives {result!r} in {module},"
