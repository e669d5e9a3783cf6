"""The states in which a model has been traced, each with its guards and its compiled plan."""

import collections
import contextlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils import _pytree as pytree

from shardplan.errors import FailedPreconditionError, InvalidArgumentError
from shardplan.plan import Plan
from shardplan.torch._flat_call import code_among
from shardplan.torch._model_plan import ModelPlan
from shardplan.torch._program import Program
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.guards import Guards
from shardplan.torch._runtime.mode import Mode
from shardplan.torch._runtime.state import Slot, on_meta, slots_of
from shardplan.torch._snapshot import UNSET, Reads, Snapshot
from shardplan.torch._trace import trace

HOOKS = ("_forward_pre_hooks", "_forward_hooks")

_MOST_VARIANTS = 8
_RESTLESS_MISSES = 3
_CHANGES_SHOWN = 3


@dataclass(frozen=True)
class Variant:
    """All processes number theirs alike."""

    number: int
    guards: Guards
    mode: Mode


class Variants:
    """All processes must make, start and add to theirs together."""

    def __init__(
        self, grid: Grid, model: nn.Module, plan: ModelPlan, slots: Mapping[str, Slot]
    ) -> None:
        self._grid, self._model, self._plan, self._slots = grid, model, plan, slots
        # What is traced, whatever takes their place on the model afterwards.
        self._original = {name: vars(model).get(name, UNSET) for name in ("forward", *HOOKS)}
        self._misses_in_a_row = 0
        self._traced_hooks = self._hooks()
        self._variants: collections.deque[Variant] = collections.deque(maxlen=_MOST_VARIANTS)
        with _in_mode(model, plan.training), grid.together():
            program = self._trace(grad_enabled=plan.training)
            if program.digest not in plan.digests:
                raise InvalidArgumentError(
                    f"model: is not the one that was planned: {_difference(program, plan)}. "
                    "Other versions of PyTorch or of the model's library can cause this"
                )
        self.planned = self._compile(program)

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
                self._refuse_other_slots()
                try:
                    with _attributes(self._model, self._original), on_meta(self._slots):
                        program = self._trace(grad_enabled)
                except Exception as error:
                    raise FailedPreconditionError(
                        f"model: has changed since it was planned, and cannot be traced: "
                        f"{changes}. {error}"
                    ) from error
                if program.digest not in self._plan.digests:
                    raise FailedPreconditionError(
                        f"model: has changed, to give a graph that was not planned: {changes}. "
                        "Undo that, or plan and parallelize a model that is built so"
                    )
            graph = "training" if program.digest == self._plan.digests[0] else "evaluation"
            self._grid.check_agreement("train() or eval() mode", f"the graph for {graph}")
            self._warn_if_restless(changes)
            return self._add(self._compile(program), grad_enabled)

    def changes(self) -> str:
        """Since the nearest state that was traced. It is empty if the model is in such a state."""
        changes = min((variant.guards.changes() for variant in self._variants), key=len)
        more = len(changes) - _CHANGES_SHOWN
        return "; ".join(changes[:_CHANGES_SHOWN]) + (f"; and {more} more" if more > 0 else "")

    def _trace(self, grad_enabled: bool) -> Program:
        plan = self._plan
        program = trace(
            self._model,
            plan.args,
            plan.kwargs,
            plan.options,
            training=None,
            grad_enabled=grad_enabled,
        )
        for name, value in program.constants.items():
            if value.is_meta:
                raise InvalidArgumentError(
                    f"model: its plain attribute {name!r} is on the meta device, where nothing can "
                    "fill it; register it as a buffer"
                )
        return program

    def _compile(self, program: Program) -> Mode:
        plan = self._plan if program.digest == self._plan.digests[0] else self._plan.evaluation
        assert plan is not None
        return Mode(self._grid, plan, program)

    def _add(self, mode: Mode, grad_enabled: bool) -> Variant:
        number = self._variants[0].number + 1 if self._variants else 0
        guards = Guards(mode.program, grad_enabled, self._snapshot)
        self._variants.appendleft(Variant(number, guards, mode))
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

    def _refuse_other_slots(self) -> None:
        """The graph may stay the same, but would run on the tensors of a module that is gone."""
        present = slots_of(self._model)
        for name in (*self._slots, *present):
            if present.get(name) != self._slots.get(name):
                raise FailedPreconditionError(
                    f"model: its {name} was added, removed, tied, untied or given another module "
                    "since parallelize; make such changes before planning"
                )


def _difference(program: Program, plan: Plan) -> str:
    traced = program.graph.request(plan.mesh).graph.nodes
    planned = [entry.node for entry in plan.response.nodes if not entry.HasField("backward_of")]
    for ours, theirs in zip(traced, planned, strict=False):
        if (ours.op, ours.inputs, ours.attrs) != (theirs.op, theirs.inputs, theirs.attrs):
            return f"its {ours.op} of {list(ours.inputs)} differs from the plan's {theirs.op}"
    if len(traced) != len(planned):
        return f"it has {len(traced)} ops, but the plan has {len(planned)}"
    return "its ops have other settings"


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
    before = {name: vars(model).pop(name) for name in values}
    vars(model).update({name: value for name, value in values.items() if value is not UNSET})
    try:
        yield
    finally:
        vars(model).update(before)
