"""Makes a model follow its plan."""

from collections.abc import Mapping
from typing import TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardplan import _checks
from shardplan.client import Client
from shardplan.errors import InvalidArgumentError
from shardplan.plan import Plan
from shardplan.torch._arguments import describe
from shardplan.torch._hub_kernels import switch_off_hub_kernels
from shardplan.torch._model_plan import ModelPlan
from shardplan.torch._runtime.checkpoint import Source
from shardplan.torch._runtime.forward import PlannedForward
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.hugging_face.methods import install_methods
from shardplan.torch._runtime.initialize import Init
from shardplan.torch._runtime.original import Original
from shardplan.torch._runtime.rank_order import put_in_order
from shardplan.torch._runtime.state import StateRef, state_refs
from shardplan.torch._runtime.supply import Supply
from shardplan.torch._runtime.weights import distribute
from shardplan.torch._sharding import Sharding
from shardplan.torch._stages import given_inputs, stages_of, stored_shardings
from shardplan.torch._tracing.compiled import uncompiled

_M = TypeVar("_M", bound=nn.Module)


def parallelize(
    model: _M,
    plan: ModelPlan,
    device_mesh: DeviceMesh,
    *,
    client: Client | None = None,
    checkpoint: Source | None = None,
    checkpoint_key: str | None = None,
    init: Init | None = None,
) -> _M:
    """Changes a model in place so that it runs as planned, and returns it.

    Every process of the mesh must call this. If it fails on one, it raises on all.

    Parameters and buffers become DTensors under their own names, so make the optimizer afterwards.
    Each takes its value from `checkpoint`, or else from the model on the mesh's lowest rank, or,
    where that is on the meta device, from `init`. With a pipeline, every process has them all,
    but those of other stages take no memory.

    Args:
        model: The model that was planned, or one built alike, with or without `torch.compile`.
        plan: From `plan` or `load_plan`.
        device_mesh: Of the plan's shape. It decides the device. If its ranks do not ascend, it is
            given process groups that follow its order.
        client: Plans the calls that the plan has not met. By default it is the one that made the
            plan, if that was in this process. One rank's is enough.
        checkpoint: A `torch.distributed.checkpoint` folder or reader, saved under any plan or none,
            or a folder of safetensors. With `init`, it may lack new parts of the model.
        checkpoint_key: Where that keeps the model's state dict, if not at its top: "model" for one
            saved as `{"model": ..., "optimizer": ...}`.
        init: Called on each module as by `Module.apply`. Only what one call touches is held whole.

    Raises:
        InvalidArgumentError: The model or the mesh is not the plan's, or a tensor gets no value.
        FailedPreconditionError: The processes have different plans, or another of them failed.
    """
    grid = Grid(_checks.instance("device_mesh", device_mesh, DeviceMesh))
    with grid.together():
        inner = uncompiled(_checks.instance("model", model, nn.Module))
        if not isinstance(plan, ModelPlan):
            raise _checks.mismatch("plan", plan, "what shardplan.torch.plan or load_plan returns")
        if client is not None:
            _checks.instance("client", client, Client)
        if checkpoint is None and checkpoint_key is not None:
            raise InvalidArgumentError("checkpoint_key: needs a checkpoint")
        if init is not None and not callable(init):
            raise _checks.mismatch("init", init, "a function of a module")
    advice = ", as those do that plan for their own rows without a DeviceMesh"
    grid.check_agreement("plan" + advice * plan.settings.per_rank, plan.fingerprint)
    grid.check_agreement("batch= and pad=", (plan.settings.per_rank, repr(plan.settings.pad)))
    grid.check_agreement("use of checkpoint= and init=", (checkpoint is None, init is None))
    with grid.together():
        _check_mesh(plan, device_mesh)
        refs = state_refs(inner)
        shardings = _stored_shardings(plan, refs)
        _check_expressible(plan, shardings)
        switch_off_hub_kernels(inner)
    put_in_order(grid)
    supply = Supply(grid, plan, client or plan.origin.client)
    with grid.together():
        forward = PlannedForward(Original(inner, refs), supply, inner.forward)
    with forward.installing():
        distribute(grid, inner, refs, shardings, checkpoint, checkpoint_key, init)
        install_methods(grid, inner, plan.options)
    return model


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


def _stored_shardings(plan: ModelPlan, refs: Mapping[str, StateRef]) -> dict[str, Sharding]:
    """How the plan keeps each parameter and buffer, once those are seen to be the plan's."""
    planned = {given.name: given for _, given in given_inputs(plan)}
    for name, given in planned.items():
        if given.parameter and name not in refs:
            raise InvalidArgumentError(
                f"model: lacks the planned parameter {name!r}, or has it tied"
            )
    stored, shardings = stored_shardings(plan, plan.stored_dtypes), {}
    for name, ref in refs.items():
        tensor = ref.get()
        if isinstance(tensor, DTensor):
            raise InvalidArgumentError(f"model: {name!r} is distributed already; build it anew")
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise InvalidArgumentError(
                f"model: {name!r} has a gradient hook, which would be lost; register it afterwards"
            )
        if name not in planned:
            raise InvalidArgumentError(f"model: has {name!r}, which the planned model had not")
        given = planned[name]
        shardings[name] = stored[name]
        if describe(tensor) != describe(shardings[name]):
            raise InvalidArgumentError(
                f"model: {name!r} is {describe(tensor)}, "
                f"but the plan is for {describe(shardings[name])}"
            )
        if plan.training and given.parameter and tensor.requires_grad == given.frozen:
            raise InvalidArgumentError(
                f"model: {name!r} has requires_grad={tensor.requires_grad}, "
                f"but was planned with {not given.frozen}"
            )
    return shardings


def _check_expressible(plan: ModelPlan, stored: Mapping[str, Sharding]) -> None:
    placed = [(x.name, x.tensor) for _, x in given_inputs(plan) if x.name in stored]
    placed += [(x.name, x.tensor) for stage in stages_of(plan) for x in stage.plan.outputs]
    for name, tensor in placed:
        if not Sharding.of(tensor, plan.mesh).fits_dtensor:
            raise InvalidArgumentError(f"plan: no DTensor can hold {name!r} as {tensor}")
