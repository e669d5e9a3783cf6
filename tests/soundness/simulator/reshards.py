"""Reads a reshard's steps, prices them, and executes them."""

import math
from collections.abc import Sequence

import numpy as np

from shardplan.v1 import placement_pb2, reshard_pb2, service_pb2_grpc
from tests.soundness.simulator.answer import Placed, decode_tensor, encode_placement, encode_tensor
from tests.soundness.simulator.collectives import Shards, Step, run_step
from tests.soundness.simulator.costs import Cluster, Cost, check_cost, price_step, total
from tests.soundness.simulator.layout import Mesh, MeshDims, Placement, WrongAnswerError
from tests.soundness.simulator.server import DEADLINE_SECONDS
from tests.soundness.simulator.shards import gather, same_values, scatter

Reshard = reshard_pb2.Reshard

STEP_KINDS = tuple(name for name, number in Reshard.Step.Kind.items() if number)
_KINDS_WITH_FIELD = {
    "gathered_dim": ("ALL_GATHER", "ALL_TO_ALL"),
    "scattered_dim": ("REDUCE_SCATTER", "ALL_TO_ALL", "SLICE"),
}


def plan_reshard(
    stub: service_pb2_grpc.ShardPlannerStub,
    given: Placed,
    target: Placement,
    mesh: Mesh,
    cluster: Cluster,
) -> Reshard:
    request = reshard_pb2.PlanReshardRequest(
        process_mesh={"shape": mesh},
        tensor=encode_tensor(given),
        target=encode_placement(target),
        cluster=cluster,
    )
    return stub.PlanReshard(request, timeout=DEADLINE_SECONDS).reshard


def changed_roles(before: Placement, after: Placement, mesh: Mesh) -> MeshDims:
    """The mesh dims of a PERMUTE. A cut's role is its tensor dim and the pieces outside it."""

    def roles(placement: Placement) -> dict[int, tuple[int, int]]:
        return {
            mesh_dim: (dim, math.prod(mesh[d] for d in cuts[:depth]))
            for dim, cuts in enumerate(placement.cuts)
            for depth, mesh_dim in enumerate(cuts)
        }

    old, new = roles(before), roles(after)
    return tuple(d for d in range(len(mesh)) if old.get(d) != new.get(d))


def _decode_step(message: Reshard.Step, before: Placed, mesh: Mesh) -> Step:
    kind, mesh_dims = Reshard.Step.Kind.Name(message.kind), tuple(message.mesh_dims)
    if not mesh_dims or sorted(mesh_dims) != [d for d in range(len(mesh)) if d in mesh_dims]:
        raise WrongAnswerError(f"{mesh_dims} are not distinct dims of the mesh")
    dims = {f: getattr(message, f) for f in _KINDS_WITH_FIELD if message.HasField(f)}
    if dims.keys() != {field for field, kinds in _KINDS_WITH_FIELD.items() if kind in kinds}:
        raise WrongAnswerError(f"{kind} states the tensor dims {dims}")
    if len(set(dims.values()) & set(range(len(before.shape)))) != len(dims):
        raise WrongAnswerError(f"{dims} are not distinct dims of the tensor")
    spec = placement_pb2.TensorSpec(
        shape=before.shape, dtype=before.dtype, dist_attr=message.result
    )
    result = decode_tensor(spec, mesh).placement
    if kind == "PERMUTE":
        changed = changed_roles(before.placement, result, mesh)
        if any(mesh[d] > 1 for d in set(changed) ^ set(mesh_dims)):
            raise WrongAnswerError(f"PERMUTE names mesh dims {mesh_dims}, but {changed} change")
    return Step(kind, mesh_dims, result, **dims)


def read_reshard(
    reshard: Reshard, given: Placed, target: Placement, mesh: Mesh, cluster: Cluster
) -> tuple[list[Step], Cost]:
    """Raises WrongAnswerError unless it is well formed, claims the target and is priced right."""
    steps, costs, tensor = [], [], given
    for position, message in enumerate(reshard.steps):
        try:
            step = _decode_step(message, tensor, mesh)
        except WrongAnswerError as error:
            raise WrongAnswerError(f"steps[{position}]: {error}") from None
        steps.append(step)
        costs.append(price_step(message.cost, step.kind, step.mesh_dims, tensor, mesh, cluster))
        check_cost(f"steps[{position}]", message.cost, costs[-1])
        tensor = tensor._replace(placement=step.result)
    if tensor.placement != target:
        raise WrongAnswerError(f"the steps end at {tensor.placement}, expected {target}")
    check_cost("the reshard", reshard.cost, total(costs))
    return steps, total(costs)


def run_steps(shards: Shards, steps: Sequence[Step], given: Placed, mesh: Mesh) -> Shards:
    """Raises WrongAnswerError unless each step leaves the same tensor, placed as it states."""
    if not steps:
        return shards
    value, tensor = gather(shards, given.shape, given.placement, mesh), given
    for position, step in enumerate(steps):
        try:
            shards = run_step(shards, step, tensor, mesh)
            tensor = tensor._replace(placement=step.result)
            if not same_values(gather(shards, tensor.shape, tensor.placement, mesh), value):
                raise WrongAnswerError("values differ from those before it")
        except WrongAnswerError as error:
            raise WrongAnswerError(f"steps[{position}], {step.kind}: {error}") from None
    return shards


def check_steps(steps: Sequence[Step], given: Placed, mesh: Mesh, rng: np.random.Generator) -> None:
    """Runs the steps on random values of the tensor's type."""
    if given.dtype == "bool":
        value = rng.random(given.shape) < 0.5
    elif "int" in given.dtype:
        value = rng.integers(-1000, 1000, given.shape)
    else:
        value = rng.uniform(-3, 3, given.shape)
    run_steps(scatter(np.asarray(value), given.placement, mesh, rng), steps, given, mesh)
