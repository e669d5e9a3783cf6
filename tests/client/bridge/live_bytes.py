"""The most that a rank holds in a training step, with its weights and AdamW's state."""

import contextlib
import functools
import math
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import _sharding_prop
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardplan.torch
from shardplan.torch import _parallelize
from shardplan.torch._lowering.expert_routes import Routes
from shardplan.torch._runtime import forward
from shardplan.torch._runtime.dtensors import as_dtensor, local_part
from shardplan.torch._runtime.grid import Grid
from tests.client.bridge.fake_cuda import even_routes
from tests.client.bridge.memory import Memory
from tests.client.bridge.training import parallel_model

_STEPS = 2


def autocast(enabled=True, device="cpu"):
    return torch.autocast(device, torch.bfloat16, enabled=enabled)


def real_peak(case, plan, mixed):
    """For a pool. Gloo's threads sometimes let go of a buffer late, so it takes the best step."""
    model, (_, batch) = parallel_model(case, plan), case.batch()
    held = _held_by_training(model)
    return min(_peak(model, batch, held, mixed, Memory()) for _ in range(_STEPS))


@contextlib.contextmanager
def fake_mesh(shape):
    """This process plays its first rank. It is of CPUs, as autograd would ask a GPU for streams."""
    dist.init_process_group("fake", rank=0, world_size=math.prod(shape), store=FakeStore())
    try:
        yield init_device_mesh("cpu", shape)
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def parallel_fakes(model, plan, mesh):
    """Parallelizes a model on meta, with shards that have no values, and gives their fake mode."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    # Only what reads a tensor's values, or another process's, is replaced.
    with (
        mock.patch.object(_parallelize, "distribute", functools.partial(_distribute_fakes, mode)),
        mock.patch.object(Grid, "collect", lambda _, value: {0: value}),
        mock.patch.object(forward, "agree", lambda *_: True),
        mock.patch.object(Routes, "_tally", even_routes),
    ):
        shardplan.torch.parallelize(model, plan, mesh)
        yield mode


def fake_peak(model, batch, plan, mesh):
    """Under autocast, from a model on meta, and with tensors that have no values."""
    with (
        parallel_fakes(model, plan, mesh) as mode,
        mode,
        # DTensor would work out global shapes on our fake tensors, and they would be counted.
        mock.patch.object(_sharding_prop, "detect_fake_mode", FakeTensorMode),
    ):
        batch = {name: torch.empty(x.shape, dtype=x.dtype) for name, x in batch.items()}
        return _peak(model, batch, _held_by_training(model), True, Memory(mode))


def _distribute_fakes(mode, grid, model, refs, shardings, *_):
    for name, ref in refs.items():
        sharding = shardings[name]
        is_held = sharding.is_held(grid.coordinate)
        grid.mesh_of(sharding.stages)  # A mesh is made of real tensors.
        with mode:
            shape = sharding.block(grid.coordinate).shape if is_held else (0,)
            shard = torch.empty(shape, dtype=sharding.dtype)
            ref.put(ref.wrapped(as_dtensor(grid, sharding, shard)))


def _held_by_training(model):
    """The shards of the model's state, and of AdamW's after a step."""
    with torch.no_grad():
        shards = {x: local_part(x).detach() for x in (*model.parameters(), *model.buffers())}
    trained = [shard for x, shard in shards.items() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0)
    for shard in trained:
        shard.grad = torch.zeros_like(shard)
    optimizer.step()
    optimizer.zero_grad()
    return [*shards.values(), *(x for state in optimizer.state.values() for x in state.values())]


def _peak(model, batch, held, mixed, memory):
    """Without the whole batch, which is the caller's and may lie on the host."""
    model.zero_grad()
    for tensor in batch.values():
        memory.add(tensor)
    batch_bytes = memory.now
    for tensor in held:
        memory.add(tensor)
    with memory:
        with autocast(mixed, held[0].device.type):
            loss = model(**batch).loss
        loss.backward()
    return memory.peak - batch_bytes
