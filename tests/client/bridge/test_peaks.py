"""The memory that a step's tensors really take, beside the plan's peak."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from shardplan import Pipeline
from shardplan.torch._headroom import headroom_bytes
from shardplan.torch._runtime import forward
from tests.client.bridge import full_size, live_bytes, peak_cases, zoo
from tests.client.bridge.memory import Memory
from tests.client.bridge.meshes import device_type
from tests.client.bridge.test_precision import AutocastLlama
from tests.client.bridge.training import check_training, loss_of, parallel_model, plan_of

SIZES = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 768, "vocab_size": 1024}
TEXT = functools.partial(zoo.text, 8, 64, 1024)


def peak_of_a_step(case, plan):
    model = parallel_model(case, plan)
    dist.barrier()
    with Memory() as memory:
        loss_of(model, case).backward()
    return memory.peak


@pytest.mark.parametrize("llama", [zoo.llama, AutocastLlama])
def test_a_llama_takes_what_was_planned(client, pool, llama):
    case = zoo.Case(functools.partial(llama, **SIZES), TEXT)
    plan = plan_of(client, case, (2, 2), optimizer_bytes_per_element=0, overlap=False)
    # The ranks hold equal shards, but gloo's threads let go of some ranks' buffers late.
    peak = min(pool.run(peak_of_a_step, case, plan))
    assert peak == pytest.approx(plan.peak_memory_bytes, rel=0.02)


def test_overlap_and_buckets_take_no_more_than_was_planned(client, pool):
    case = zoo.Case(functools.partial(zoo.llama, **SIZES), TEXT)
    plan = plan_of(client, case, (2, 2), optimizer_bytes_per_element=0)
    assert min(pool.run(peak_of_a_step, case, plan)) < 1.01 * plan.peak_memory_bytes


# With many tokens the peak is in the loss, which has vectors of its own. With few it is in a
# weight's gradient, which is made in bfloat16 and then widened.
@pytest.mark.parametrize("tokens", [(8, 64), (4, 4)], ids=["many tokens", "few tokens"])
def test_a_budget_leaves_room_for_what_the_server_does_not_count(
    client, pool, ranks_device, tokens
):
    model = functools.partial(zoo.llama, hidden_size=64, vocab_size=1024)
    case = zoo.Case(model, functools.partial(zoo.text, *tokens))
    with live_bytes.autocast(device=ranks_device):
        budget = plan_of(client, case, (4,), overlap=False).peak_memory_bytes
        plan = plan_of(client, case, (4,), overlap=False, memory_bytes=budget)
    assert plan.peak_memory_bytes < plan.memory_budget_bytes == budget
    assert min(pool.run(live_bytes.real_peak, case, plan, True)) <= budget


def test_a_rank_on_fake_tensors_takes_what_was_planned(client):
    job = peak_cases.Large(full_size.LLAMA, 1, (8,), (1, 4096), {"overlap": False})
    plan, peak = job.measure(client)
    assert peak == pytest.approx(plan.peak_memory_bytes, rel=0.03)


class Transposing(nn.Module):
    """Each layer saves a tensor, and also its transpose as a matrix, which is no view of it."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(24))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x.view(-1, 4, 4).tanh().mT.reshape(-1, 16))
        return x.sum()


def rows():
    return (torch.randn(4096, 16),), {}


def test_a_reshape_that_copies_is_not_saved(client, pool):
    case = zoo.Case(Transposing, rows)
    plan = plan_of(client, case, (4,), pins={"x": [0, None]}, optimizer_bytes_per_element=0)
    # A few copies pass while a layer runs. To save one in each would double the peak.
    assert min(pool.run(peak_of_a_step, case, plan)) < 1.15 * plan.peak_memory_bytes
    check_training(pool, case, plan)


class NarrowLayers(nn.Module):
    """What a stage receives is about as large as anything that it saves."""

    def __init__(self, frozen):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(8))
        )
        self.layers[:frozen].requires_grad_(False)

    def forward(self, x):
        return self.layers(x).sum()


def peak_in_a_pipeline(case, plan):
    """Without the caller's batch, and the two floats that are the loss and its scale."""
    model, x = parallel_model(case, plan), case.batch()[0][0].to(device_type())
    # The exchange before a call is no part of its step. Gloo's thread may free its few bytes late,
    # and on a GPU the batch's checksum has scratch space.
    with mock.patch.object(forward, "agree", lambda *_: True), Memory() as memory:
        memory.add(x)
        model(x).backward()
    return memory.peak - x.nbytes - 8


# If only the last stage trains, no gradient holds the others back.
@pytest.mark.parametrize(("frozen", "chunks"), [(0, ()), (7, (1, 1, 1, 6))])
def test_headroom_covers_what_arrives_before_its_pass(client, pool, frozen, chunks):
    case = zoo.Case(functools.partial(NarrowLayers, frozen), rows)
    stages = Pipeline(0, chunk_segments=chunks)
    options = {"pipeline": stages, "microbatches": 8, "optimizer_bytes_per_element": 0}
    plan = plan_of(client, case, (4,), **options)
    peaks = pool.run(peak_in_a_pipeline, case, plan)
    for peak, stage, room in zip(peaks, plan.pipeline.stages, headroom_bytes(plan), strict=True):
        assert peak <= stage.plan.peak_memory_bytes + room
