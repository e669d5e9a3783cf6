"""The states in which a model has been traced, each with its guards and its compiled plan."""

import collections
import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils import _pytree as pytree

from shardplan.errors import FailedPreconditionError, InvalidArgumentError
from shardplan.torch._matching import Match, Mismatch, match
from shardplan.torch._model_plan import ModelPlan
from shardplan.torch._runtime.executor import Executor
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.guards import Guards, check_checkpoints, likely_cause
from shardplan.torch._runtime.state import StateRef, on_meta, state_refs
from shardplan.torch._tracing.flat_call import code_among
from shardplan.torch._tracing.snapshot import UNSET, Reads, Snapshot
from shardplan.torch._tracing.trace import Trace, trace

HOOKS = ("_forward_pre_hooks", "_forward_hooks")

_MOST_VARIANTS = 8
_RESTLESS_MISSES = 3
_CHANGES_SHOWN = 3


@dataclass(frozen=True)
class Variant:
    """All processes number theirs alike."""

    number: int
    guards: Guards
    executor: Executor


class Variants:
    """All processes must make, start and add to theirs together."""

    def __init__(
        self, grid: Grid, model: nn.Module, plan: ModelPlan, refs: Mapping[str, StateRef]
    ) -> None:
        self._grid, self._model, self._plan, self._refs = grid, model, plan, refs
        # What is traced, whatever takes their place on the model afterwards.
        self._original = {name: vars(model).get(name, UNSET) for name in ("forward", *HOOKS)}
        self._original["_compiled_call_impl"] = UNSET  # What `model.compile()` sets.
        self._misses_in_a_row = 0
        self._traced_hooks = self._hooks()
        self._variants: collections.deque[Variant] = collections.deque(maxlen=_MOST_VARIANTS)
        self._digest: str | None = None  # Of the trace that the plan itself runs, once it has one.
        with _in_mode(model, plan.training), grid.together():
            try:
                matched = self._match(self._trace(plan.training), grad_enabled=plan.training)
            except Mismatch as difference:
                raise InvalidArgumentError(
                    f"model: is not the one that was planned: {difference}. "
                    + likely_cause(grid.device, plan.options)
                ) from None
        self.planned = self._compile(matched)

    def start(self) -> None:
        """Once the parameters are distributed, since the guards hold on to them."""
        with _in_mode(self._model, self._plan.training):
            self._add(self.planned, grad_enabled=self._plan.training)

    def find(self) -> Variant | None:
        """One whose guards hold."""
        for holds in (Guards.hold_plainly, Guards.hold):
            for variant in self._variants:
                if holds(variant.guards):
                    self._misses_in_a_row = 0
                    return variant
        return None

    def add_present(self) -> Variant:
        """Traces the model as it is now. That must give a graph that was planned."""
        grad_enabled, changes = torch.is_grad_enabled(), self.changes()
        with torch.inference_mode(False):  # What it keeps must serve later calls too.
            with self._grid.together():
                self._refuse_new_hooks()
                self._refuse_other_state()
                try:
                    with _attributes(self._model, self._original), on_meta(self._refs):
                        traced = self._trace(grad_enabled)
                except Exception as error:
                    raise FailedPreconditionError(
                        f"model: has changed since it was planned, and cannot be traced: "
                        f"{changes}. {error}"
                    ) from error
                try:
                    matched = self._match(traced, grad_enabled)
                except Mismatch:
                    raise FailedPreconditionError(
                        f"model: has changed, to give a graph that was not planned: {changes}. "
                        "Undo that, or plan and parallelize a model that is built so"
                    ) from None
            executor = self._compile(matched)
            self._warn_if_restless(changes)
            return self._add(executor, grad_enabled)

    def changes(self) -> str:
        """Since the nearest state that was traced. It is empty if the model is in such a state."""
        changes = min((variant.guards.changes() for variant in self._variants), key=len)
        more = len(changes) - _CHANGES_SHOWN
        return "; ".join(changes[:_CHANGES_SHOWN]) + (f"; and {more} more" if more > 0 else "")

    def _trace(self, grad_enabled: bool) -> Trace:
        plan = self._plan
        traced = trace(
            self._model,
            plan.args,
            plan.kwargs,
            plan.options.on(self._grid.device.type),
            training=None,
            grad_enabled=grad_enabled,
        )
        for name, value in traced.constants.items():
            if value.is_meta:
                raise InvalidArgumentError(
                    f"model: its plain attribute {name!r} is on the meta device, where nothing can "
                    "fill it; register it as a buffer"
                )
        return traced

    def _match(self, traced: Trace, grad_enabled: bool) -> Match:
        """With the plan or with that for evaluation. Raises the plan's Mismatch."""
        plan = self._plan
        attempts = [self._match_plan, self._match_evaluation]
        if plan.evaluation is not None and plan.rewrite.keep is not None:
            # A call that trains nothing should give the results that the plan itself leaves out.
            traced = dataclasses.replace(traced, reads_grad_mode=True)
            if not (grad_enabled and self._model.training):
                attempts.reverse()
        differences = {}
        for attempt in attempts:
            try:
                matched = attempt(traced)
                break
            except Mismatch as difference:
                differences[attempt] = difference
        else:
            raise differences[self._match_plan]
        if matched.plan is plan and plan.training and self._model.training:
            check_checkpoints(matched, plan.options)
        # The user stated each rule for the calls that were planned, and it may not fit others.
        for call in traced.custom_calls:
            if plan.custom_calls is None:
                warnings.warn(
                    f"plan: was saved by 0.1.0, so it cannot show that its custom rule was given "
                    f"for {call}. If those arguments changed, results may be wrong; plan again",
                    stacklevel=2,
                )
            elif call not in plan.custom_calls:
                raise Mismatch(f"it calls {call}, for which the custom rule was not given")
        return matched

    def _match_plan(self, traced: Trace) -> Match:
        traced = self._plan.rewrite.apply(traced)
        # One trace only: in eval() mode, a kernel need not have the right gradient.
        is_first = self._digest is None and self._model.training == self._plan.training
        if not is_first and traced.digest != self._digest:
            raise Mismatch("it has changed")
        return match(self._plan, traced)

    def _match_evaluation(self, traced: Trace) -> Match:
        if self._plan.evaluation is None:
            raise Mismatch("there is no plan for evaluation")
        return match(self._plan.evaluation, self._plan.evaluation_rewrite.apply(traced))

    def _compile(self, matched: Match) -> Executor:
        graph = "training" if matched.plan is self._plan else "evaluation"
        self._grid.check_agreement("train() or eval() mode", f"the graph for {graph}")
        # A plan fits traces that compute different things, but the processes must run the same.
        self._grid.check_agreement("traces of the model", matched.traced.digest)
        if matched.plan is self._plan:
            self._digest = matched.traced.digest
        return Executor(self._grid, matched, self._plan)

    def _add(self, executor: Executor, grad_enabled: bool) -> Variant:
        number = self._variants[0].number + 1 if self._variants else 0
        guards = Guards(executor.traced, grad_enabled, self._snapshot)
        self._variants.appendleft(Variant(number, guards, executor))
        return self._variants[0]

    def _snapshot(self, reads: Reads) -> Snapshot:
        code = code_among(pytree.tree_leaves((self._plan.args, self._plan.kwargs)))
        return Snapshot(reads, self._model, code, self._original)

    def _warn_if_restless(self, changes: str) -> None:
        self._misses_in_a_row += 1
        if self._misses_in_a_row == _RESTLESS_MISSES:
            warnings.warn(
                f"model: is traced again in every call, which is slow, because {changes}. Pass "
                "that as a tensor argument, or keep it where the model does not read",
                stacklevel=1,
            )

    def _hooks(self) -> dict[int, str]:
        """By hook, its submodule."""
        submodules = list(self._model.named_modules())[1:]
        return {hook: path for path, x in submodules for kind in HOOKS for hook in vars(x)[kind]}

    def _refuse_new_hooks(self) -> None:
        """Even if the graph stays the same, since they were added in order to be called."""
        for hook, path in self._hooks().items():
            if hook not in self._traced_hooks:
                raise FailedPreconditionError(
                    f"model: has a new forward hook on {path}, but a planned model calls no "
                    "submodule. Register the hook before planning, or on the model itself"
                )

    def _refuse_other_state(self) -> None:
        """The graph may stay the same, but would run on the tensors of a module that is gone."""
        present = state_refs(self._model)
        for name in (*self._refs, *present):
            if present.get(name) != self._refs.get(name):
                raise FailedPreconditionError(
                    f"model: its {name} was added, removed, tied, untied or given another module "
                    "since parallelize; make such changes before planning"
                )


@contextlib.contextmanager
def _in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    flags = {module: module.training for module in model.modules()}
    if model.training != training:
        model.train(training)
    try:
        yield
    finally:
        for module, flag in flags.items():
            module.training = flag


@contextlib.contextmanager
def _attributes(model: nn.Module, values: Mapping[str, object]) -> Iterator[None]:
    before = {name: vars(model).pop(name) for name in values if name in vars(model)}
    vars(model).update({name: value for name, value in values.items() if value is not UNSET})
    try:
        yield
    finally:
        vars(model).update(before)
