"""Writes the graph of one microbatch."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardplan.torch._lowering.kernel import Kernel, Local
from shardplan.torch._lowering.values import Spec, dtype_name
from shardplan.torch._rewriting.choice import Choice
from shardplan.torch._rewriting.draft import Draft, Input, Node
from shardplan.torch._rewriting.forms import SUMMED, WHOLE, Form, Part, Way
from shardplan.torch._tracing.trace import Microbatches, Trace


def of_one_microbatch(traced: Trace, whole: Draft, choice: Choice, count: int) -> Trace:
    return _Writer(whole, choice, count).run(traced)


class _Writer:
    """A tensor keeps its name in the form in which it is produced."""

    def __init__(self, whole: Draft, choice: Choice, count: int) -> None:
        self._whole, self._choice, self._count = whole, choice, count
        specs = {name: self._spec(name, choice.forms[name]) for name in _tensors(whole)}
        self._draft = Draft(whole.name, dict(whole.inputs), [], {}, specs)
        self._varying: set[int] = set()
        self._totals: dict[str, str] = {}  # The input for each tensor's.
        self._sweeps: dict[str, int] = {}  # How many must come before a tensor can be computed.

    def run(self, traced: Trace) -> Trace:
        whole, draft, forms = self._whole, self._draft, dict(self._choice.forms)
        for node, way in zip(whole.nodes, self._choice.ways, strict=True):
            self._add_own(node, way)
        renamed: dict[Any, str] = {}
        if traced.loss and forms[traced.loss] == WHOLE:  # The step differentiates their sum.
            scope = draft.nodes[-1].scope if draft.nodes else ""
            renamed[traced.loss] = loss = self._read(traced.loss, SUMMED, scope, flows=True)
            forms[loss] = SUMMED
        draft.outputs = {renamed.get(name, name): x for name, x in whole.outputs.items()}
        rounds: dict[int, dict[str, str]] = {}
        for name, total in self._totals.items():
            draft.outputs[name] = True
            rounds.setdefault(self._sweeps[total], {})[total] = name
        ends = {name: forms[name] for name in (*whole.inputs, *draft.outputs)}
        return draft.replacing(
            traced,
            (self._count, [(way.inputs, way.outputs) for way in self._choice.ways]),
            loss=renamed.get(traced.loss, traced.loss),
            results=[renamed.get(x, x) if isinstance(x, str) else x for x in traced.results],
            updated={name: renamed.get(x, x) for name, x in traced.updated.items()},
            microbatches=Microbatches(
                self._count,
                cuts={name: form.dim for name, form in ends.items() if isinstance(form, Part)},
                summed=frozenset(name for name, form in ends.items() if form == SUMMED),
                totals=[rounds[index] for index in sorted(rounds)],
                varying=frozenset(self._varying),
            ),
        )

    def _spec(self, name: str, form: Form) -> Spec:
        spec = self._whole.specs[name]
        shape = list(spec.shape)
        if isinstance(form, Part):
            shape[form.dim] //= self._count
        return Spec(tuple(shape), spec.dtype)

    def _add(self, node: Node, varies: bool = False) -> None:
        if varies:
            self._varying.add(len(self._draft.nodes))
        self._draft.nodes.append(node)
        sweeps = max((self._sweeps.get(name, 0) for name in node.inputs), default=0)
        self._sweeps.update(dict.fromkeys(filter(None, node.outputs), sweeps))

    def _add_own(self, node: Node, way: Way) -> None:
        differentiated = self._choice.differentiated
        flows = not differentiated.isdisjoint(node.outputs)
        inputs = [
            name and self._read(name, form, node.scope, flows and name in differentiated)
            for name, form in zip(node.inputs, way.inputs, strict=True)
        ]
        attrs = dict(node.attrs)
        if "shape" in attrs and isinstance(way.outputs[0], Part):
            attrs["shape"] = self._draft.specs[node.outputs[0]].shape
        node = dataclasses.replace(node, inputs=inputs, attrs=attrs)
        varies = way.draws or (node.may_draw and not way.is_whole)
        self._add(way.amend(node) if way.amend else node, varies)

    def _read(self, name: str, form: Form, scope: str, flows: bool) -> str:
        """The name of a tensor in this form. Its gradient `flows` back from there, or need not."""
        have, count = self._choice.forms[name], self._count
        if have == form:
            return name
        spec, source = self._spec(name, form), name

        def made(
            label: str,
            op: str,
            inputs: Sequence[str],
            kernel: Kernel,
            attrs: Mapping[str, Any],
            varies: bool = False,
        ) -> str:
            result = f"{name}#{label}"
            if result not in self._draft.specs:
                self._draft.specs[result] = spec
                self._add(Node(op, inputs, [result], attrs, kernel, scope), varies)
            return result

        typed = {"dtype": dtype_name(spec.dtype)}
        if have == SUMMED:
            source = self._total(name)
            if flows:
                # Each microbatch hands its term all of the gradient, of which it is given a share.
                def pooled(_: Local, total: torch.Tensor, term: torch.Tensor) -> torch.Tensor:
                    return total + (term - term.detach()) * count

                return made("pooled", "elementwise", [source, name], pooled, typed)
        else:
            assert have == WHOLE, name
        if form == WHOLE:
            return source
        if isinstance(form, Part):
            dim, runs = form

            def part(local: Local, x: torch.Tensor) -> torch.Tensor:
                pieces = torch.unflatten(x, dim, (runs, count, spec.shape[dim] // runs))
                return pieces.select(dim + 1, local.microbatch).flatten(dim, dim + 1)

            attrs = {"axes": [dim], "starts": [0], "ends": [spec.shape[dim]]}
            return made(f"part{dim}x{runs}", "slice", [source], part, attrs, varies=True)
        if flows:  # In equal shares, which keep the gradients of pooled tensors equal.
            return made("share", "scale", [source], lambda _, x: x / count, {"scale": 1 / count})
        return made("once", "elementwise", [source], _once, typed, varies=True)

    def _total(self, name: str) -> str:
        if name not in self._totals:
            total = self._totals[name] = f"total#{len(self._totals)}"
            self._draft.inputs[total] = Input()
            self._draft.specs[total] = self._whole.specs[name]
            self._sweeps[total] = self._sweeps[name] + 1
        return self._totals[name]


def _once(local: Local, x: torch.Tensor) -> torch.Tensor:
    """Terms that add up to `x` without rounding."""
    return x.masked_fill(x.new_full((), local.microbatch > 0, dtype=torch.bool), 0)


def _tensors(draft: Draft) -> list[str]:
    results = itertools.chain.from_iterable(node.outputs for node in draft.nodes)
    return [*draft.inputs, *filter(None, results)]
