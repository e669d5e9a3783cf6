"""Makes a model follow its plan."""

import collections
import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardplan import _checks
from shardplan.errors import FailedPreconditionError, InvalidArgumentError
from shardplan.plan import Plan
from shardplan.torch._model_plan import ModelPlan
from shardplan.torch._program import Program
from shardplan.torch._runtime.arguments import PlannedCall, describe
from shardplan.torch._runtime.checkpoint import Source
from shardplan.torch._runtime.dtensors import is_expressible
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.initialize import Init
from shardplan.torch._runtime.layout import Layout
from shardplan.torch._runtime.mode import Mode
from shardplan.torch._runtime.state import Slot, on_meta, slots_of
from shardplan.torch._runtime.weights import distribute
from shardplan.torch._trace import trace

_M = TypeVar("_M", bound=nn.Module)

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def parallelize(
    model: _M,
    plan: ModelPlan,
    device_mesh: DeviceMesh,
    *,
    checkpoint: Source | None = None,
    checkpoint_key: str | None = None,
    init: Init | None = None,
) -> _M:
    """Changes a model in place so that it runs as planned, and returns it.

    Every process of the mesh must call this. If it fails on one, it raises on all.

    Parameters and buffers become DTensors under their own names, so make the optimizer afterwards.
    Each takes its value from `checkpoint`, or else from the model on the mesh's lowest rank, or,
    where that is on the meta device, from `init`.

    Args:
        model: The model that was planned, or one built alike.
        plan: From `plan` or `load_plan`.
        device_mesh: Of the plan's shape. It decides the device.
        checkpoint: A `torch.distributed.checkpoint` folder or reader, saved under any plan or none.
        checkpoint_key: Where that keeps the model's state dict, if not at its top: "model" for one
            saved as `{"model": ..., "optimizer": ...}`.
        init: Called on each module as by `Module.apply`. Only what one call touches is held whole.

    Raises:
        InvalidArgumentError: The model or the mesh is not the plan's, or a tensor gets no value.
        FailedPreconditionError: The processes have different plans, or another of them failed.
    """
    grid = Grid(_checks.instance("device_mesh", device_mesh, DeviceMesh))
    with grid.together():
        _checks.instance("model", model, nn.Module)
        if not isinstance(plan, ModelPlan):
            raise _checks.mismatch("plan", plan, "what shardplan.torch.plan or load_plan returns")
        if checkpoint is None and checkpoint_key is not None:
            raise InvalidArgumentError("checkpoint_key: needs a checkpoint")
        if init is not None and not callable(init):
            raise _checks.mismatch("init", init, "a function of a module")
    _check_agreement(grid, "plan", plan.fingerprint)
    _check_agreement(grid, "evaluation plan", plan.evaluation and plan.evaluation.fingerprint)
    _check_agreement(grid, "program", plan.digests)
    _check_agreement(grid, "use of checkpoint= and init=", (checkpoint is None, init is None))
    with grid.together():
        _check_mesh(plan, device_mesh)
        slots = slots_of(model)
        layouts = _stored_layouts(plan, slots)
    forward = _PlannedForward(grid, model, plan, slots)
    distribute(
        grid, model, slots, layouts, checkpoint=checkpoint, checkpoint_key=checkpoint_key, init=init
    )
    forward.install()
    return model


def _check_agreement(grid: Grid, what: str, value: object) -> None:
    (first, expected), *others = grid.collect(value).items()
    for rank, other in others:
        if other != expected:
            raise FailedPreconditionError(
                f"the ranks differ in their {what}: "
                f"rank {first} has {expected!r}, but rank {rank} has {other!r}"
            )


def _check_mesh(plan: Plan, device_mesh: DeviceMesh) -> None:
    shape, names = tuple(device_mesh.shape), device_mesh.mesh_dim_names
    if shape != plan.mesh.shape:
        raise InvalidArgumentError(
            f"device_mesh: has shape {shape}, but the plan is for {plan.mesh.shape}"
        )
    if names and plan.mesh.dim_names and tuple(names) != plan.mesh.dim_names:
        raise InvalidArgumentError(
            f"device_mesh: has dims {tuple(names)}, but the plan is for {plan.mesh.dim_names}"
        )
    if any((device_mesh.mesh.diff(dim=dim) < 0).any() for dim in range(len(shape))):
        warnings.warn(
            "device_mesh: its ranks do not ascend along every dim. The plan runs correctly, but "
            "PyTorch's DTensor.full_tensor() and redistribute() may join shards in the wrong order",
            stacklevel=3,
        )


def _stored_layouts(plan: ModelPlan, slots: Mapping[str, Slot]) -> dict[str, Layout]:
    """How the plan keeps each parameter and buffer, once those are seen to be the plan's."""
    planned = {given.name: given for given in plan.inputs}
    for name, given in planned.items():
        if given.parameter and name not in slots:
            raise InvalidArgumentError(
                f"model: lacks the planned parameter {name!r}, or has it tied"
            )
    layouts = {}
    for name, slot in slots.items():
        tensor = slot.get()
        if isinstance(tensor, DTensor):
            raise InvalidArgumentError(f"model: {name!r} is distributed already; build it anew")
        if name not in planned:
            raise InvalidArgumentError(f"model: has {name!r}, which the planned model had not")
        given = planned[name]
        layouts[name] = Layout.of(given.tensor, plan.mesh)
        if describe(tensor) != describe(layouts[name]):
            raise InvalidArgumentError(
                f"model: {name!r} is {describe(tensor)}, "
                f"but the plan is for {describe(layouts[name])}"
            )
        if plan.training and given.parameter and tensor.requires_grad == given.frozen:
            raise InvalidArgumentError(
                f"model: {name!r} has requires_grad={tensor.requires_grad}, "
                f"but was planned with {not given.frozen}"
            )
        if not is_expressible(given.tensor, plan.mesh):
            raise InvalidArgumentError(
                f"plan: no DTensor can hold {name!r} as {given.tensor}; pin it otherwise"
            )
    return layouts


class _PlannedForward:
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
            with _attributes(self._model, self._original), torch.inference_mode(False):
                with on_meta(self._slots):
                    program = self._trace()
            if program.digest not in self._plan.digests:
                planned = "as they were for plan(), or call" if self._plan.training else "with"
                raise FailedPreconditionError(
                    "model: its modules' train() and eval() modes give a graph that was not "
                    f"planned; set them {planned} model.eval()"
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
