"""What a parallelized model runs when it is called."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from shardplan.errors import FailedPreconditionError, InvalidArgumentError
from shardplan.plan import Plan
from shardplan.torch._model_plan import ModelPlan
from shardplan.torch._program import Program
from shardplan.torch._runtime.arguments import PlannedCall
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.mode import Mode
from shardplan.torch._runtime.state import Slot, on_meta
from shardplan.torch._trace import trace

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


class PlannedForward:
    """Stands in for a model's `forward`. The planned mode is traced at once, others when met."""

    def __init__(
        self, grid: Grid, model: nn.Module, plan: ModelPlan, slots: Mapping[str, Slot]
    ) -> None:
        self._grid, self._model, self._plan, self._slots = grid, model, plan, slots
        self._modules = list(model.modules())
        # The model's own hooks are traced with it, so they must not be run around it too.
        self._original = {name: getattr(model, name) for name in ("forward", *_HOOKS)}
        self._modes: dict[tuple[bool, ...], Mode] = {}
        with _in_mode(model, plan.training):
            with grid.together():
                self._call = PlannedCall(inspect.signature(model.forward), plan.args, plan.kwargs)
                program = self._trace()
                if program.digest not in plan.digests:
                    raise InvalidArgumentError(
                        f"model: is not the one that was planned: {_difference(program, plan)}. "
                        "Other versions of PyTorch or of the model's library can cause this"
                    )
            self._add_mode(program)
        functools.update_wrapper(self, model.forward, updated=())

    def install(self) -> None:
        vars(self._model).update({name: collections.OrderedDict() for name in _HOOKS}, forward=self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = self._call.tensors(args, kwargs)
        if self._flags() not in self._modes:
            with torch.inference_mode(False):  # What it keeps must serve later calls too.
                self._meet_mode()
        return self._modes[self._flags()](self._slots, arguments)

    def __reduce__(self) -> Any:
        raise TypeError("a parallelized model cannot be copied or pickled; use its state_dict()")

    def _flags(self) -> tuple[bool, ...]:
        return tuple(module.training for module in self._modules)

    def _trace(self) -> Program:
        plan = self._plan
        program = trace(self._model, plan.args, plan.kwargs, plan.options, training=None)
        for name, value in program.constants.items():
            if value.is_meta:
                raise InvalidArgumentError(
                    f"model: its plain attribute {name!r} is on the meta device, where nothing can "
                    "fill it; register it as a buffer"
                )
        return program

    def _meet_mode(self) -> None:
        with self._grid.together():
            with _attributes(self._model, self._original), on_meta(self._slots):
                program = self._trace()
            if program.digest not in self._plan.digests:
                planned = "as they were for plan(), or call" if self._plan.training else "with"
                raise FailedPreconditionError(
                    "model: its modules' train() and eval() modes give a graph that was not "
                    f"planned; set them {planned} model.eval(). Or an attribute that it reads has "
                    "changed since it was planned"
                )
        self._add_mode(program)

    def _add_mode(self, program: Program) -> None:
        plan = self._plan if program.digest == self._plan.digests[0] else self._plan.evaluation
        assert plan is not None
        self._modes[self._flags()] = Mode(self._grid, plan, program)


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
    before = {name: getattr(model, name) for name in values}
    vars(model).update(values)
    try:
        yield
    finally:
        vars(model).update(before)
