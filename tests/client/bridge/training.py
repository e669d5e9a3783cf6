"""Trains a model alone and on a mesh, and compares the two."""

import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import shardplan.torch
from tests.client.bridge import zoo
from tests.client.bridge.meshes import device_mesh
from tests.client.bridge.traffic import Traffic

STEPS = 3
AGREEMENT_BYTES = 3 * 8  # Before a call, each rank sends two int32s to the three others.


@dataclasses.dataclass
class Run:
    """The gradients are the first step's, and the state and the bytes the last's."""

    losses: list
    gradients: dict
    state: dict
    bytes_sent: float


def case_of(case):
    """The zoo's cases go to a pool by name. Any other must be made of module-level functions."""
    return zoo.CASES[case] if isinstance(case, str) else case


def plan_of(client, case, mesh_shape, *, memory_bytes=0, **options):
    options = {"training": True, "cluster": zoo.slow_cluster(mesh_shape, memory_bytes)} | options
    return shardplan.torch.plan(client, *case_of(case).build(), mesh=mesh_shape, **options)


def parallel_model(case, plan):
    """The ranks start from different weights, of which rank 0's must win."""
    model = case_of(case).model(seed=dist.get_rank())
    return shardplan.torch.parallelize(model, plan, device_mesh(plan.mesh.shape))


def whole(tensor):
    return (
        (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)
        .detach()
        .to("cpu", copy=True)
    )


def gradients_of(model):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def state_of(model):
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}


def loss_of(model, case, step=0):
    args, kwargs = case_of(case).batch(step)
    returned = model(*args, **kwargs)
    return returned["loss"] if isinstance(returned, dict) else returned


def adamw(model, **options):
    # A small epsilon would blow the rounding noise in a zero gradient up to a whole step.
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, **options)


def train(model, case):
    optimizer, losses = adamw(model), []
    for step in range(STEPS):
        optimizer.zero_grad()
        with Traffic() as traffic:
            loss = loss_of(model, case, step)
            loss.backward()
        if step == 0:
            gradients = gradients_of(model)
        assert type(loss) is torch.Tensor
        losses.append(loss.detach())
        optimizer.step()
    return Run(losses, gradients, state_of(model), traffic.bytes_sent)


def train_in_parallel(case, plan):
    return train(parallel_model(case, plan), case)


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance / 100, check_device=False
    )


def assert_same_training(runs, expected):
    for run in runs:
        assert_close(run.losses, expected.losses)
        assert_close(run.gradients, expected.gradients)
        torch.testing.assert_close(run.state, expected.state, rtol=1e-3, atol=1e-4)


def check_training(pool, case, plan):
    """The loss, every gradient and three AdamW steps must match, and the bytes be the plan's."""
    runs = pool.run(train_in_parallel, case, plan)
    assert_same_training(runs, train(case_of(case).model(), case))
    if case_of(case).divides:
        most_sent = max(run.bytes_sent for run in runs) - AGREEMENT_BYTES
        assert most_sent == pytest.approx(plan.cost.bytes_sent, rel=0.05), (most_sent, plan.cost)
    return runs


@functools.cache
def client_of(address):
    """A rank's own, which stays open."""
    return shardplan.Client(address)


def planned_on_ranks(address, model, args, kwargs, shape=(2, 2), **options):
    """Plans on every rank, so that the model can plan again. Without an address it stays plain."""
    if address is None:
        return model, None
    options = {"training": True, "cluster": zoo.slow_cluster(shape)} | options
    mesh = device_mesh(shape)
    plan = shardplan.torch.plan(client_of(address), model, args, kwargs, mesh=mesh, **options)
    return shardplan.torch.parallelize(model, plan, mesh), plan


def take_gradients(model):
    gradients = gradients_of(model)
    model.zero_grad()
    return gradients
