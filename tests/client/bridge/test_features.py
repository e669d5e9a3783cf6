"""Each feature of a training step, on each of the zoo's models, against one process."""

import functools
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

import shardplan.torch
from shardplan import FailedPreconditionError, InvalidArgumentError, Pipeline
from shardplan.torch._stages import stages_of
from tests.client.bridge import zoo
from tests.client.bridge.training import (
    assert_close,
    assert_same_training,
    case_of,
    loss_of,
    parallel_model,
    plan_of,
    state_of,
    train,
    train_in_parallel,
)

DEEP_LLAMA = zoo.Case(functools.partial(zoo.llama, num_hidden_layers=3), zoo.text)
DEEP_GPT2 = zoo.Case(functools.partial(zoo.gpt2, n_layer=3), zoo.text)


def nodes_of(plan):
    return [node for stage in stages_of(plan) for node in stage.plan.nodes]


def reshards_of(plan):
    outputs = (x.reshard for stage in stages_of(plan) for x in stage.plan.outputs)
    return [*outputs, *(x for node in nodes_of(plan) for x in node.strategy.reshards)]


def tightest_plan(client, case, mesh_shape, **options):
    """The plan for the least memory that the server can reach."""
    with pytest.raises(FailedPreconditionError) as raised:
        plan_of(client, case, mesh_shape, memory_bytes=1, **options)
    least = int(re.search(r"least memory reached is (\d+)", raised.value.message)[1])
    return plan_of(client, case, mesh_shape, memory_bytes=least, **options)


def check(pool, case, plan):
    runs = pool.run(train_in_parallel, case, plan)
    assert_same_training(runs, train(case_of(case).model(), case))
    return runs


def batch_of(name):
    """The zoo's lambdas cannot be sent to a pool."""
    return zoo.CASES[name].make_batch()


def checkpointed(name):
    model = zoo.CASES[name].make_model()
    if isinstance(model, PreTrainedModel):
        model.activation_checkpointing_enable()
    return model


@pytest.mark.parametrize("name", zoo.CASES)
def test_stages_with_microbatches_and_replays_match_one_process(client, pool, name):
    case = zoo.Case(functools.partial(checkpointed, name), functools.partial(batch_of, name))
    # Batch norm needs the whole batch at once, and five rows have no equal parts but one.
    microbatches = {"convnet": 1, "uneven_llama": 5, "uneven_mlp": 5}.get(name, 2)
    plan = plan_of(client, case, (2, 2), pipeline=0, microbatches=microbatches)
    has_replays = any(node.role == "replay" for node in nodes_of(plan))
    assert has_replays != name.endswith(("mlp", "convnet"))
    check(pool, case, plan)


def test_the_replays_that_meet_a_budget_match_one_process(client, pool):
    case = zoo.Case(
        functools.partial(zoo.llama, num_hidden_layers=2), functools.partial(zoo.text, 16, 32)
    )
    budget = plan_of(client, case, (4,)).peak_memory_bytes * 3 // 4
    plan = plan_of(client, case, (4,), memory_bytes=budget, relative_gap=0.2)
    assert any(node.role == "replay" for node in nodes_of(plan))
    check(pool, case, plan)


@pytest.mark.parametrize(
    ("case", "mesh_shape", "pipeline", "microbatches"),
    [
        pytest.param(DEEP_LLAMA, (4,), 0, 2, id="fewer microbatches than stages"),
        pytest.param(DEEP_LLAMA, (2, 2), Pipeline(1, virtual_stages=2), 4, id="interleaved"),
        pytest.param(DEEP_GPT2, (4,), 0, 8, id="tied across stages"),
        pytest.param(DEEP_GPT2, (4, 1), Pipeline(1, virtual_stages=2), 2, id="tied within one"),
    ],
)
def test_schedules_match_one_process(client, pool, case, mesh_shape, pipeline, microbatches):
    check(
        pool, case, plan_of(client, case, mesh_shape, pipeline=pipeline, microbatches=microbatches)
    )


class Stashing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = x > 0  # Where no hook on saved tensors sees it.
        return x * ctx.mask

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.mask


class Habits(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
        self.offset = nn.Parameter(torch.ones(()))  # Its gradient is the loss's own.
        self.dummy = torch.ones(1, requires_grad=True)  # It gives the checkpoint a gradient.

    def forward(self, x, _):
        x = checkpoint(lambda x, _: self.layers[0](x), x, self.dummy, use_reentrant=True)
        return Stashing.apply(self.layers[1](x)).square().mean() + self.offset


HABITS = zoo.Case(Habits, functools.partial(zoo.labelled, 16, 8))


def scaled_and_clipped(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        (3 * loss_of(model, HABITS, step)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    return state_of(model)


def scaled_and_clipped_in_parallel(plan):
    return scaled_and_clipped(parallel_model(HABITS, plan))


def test_no_step_reuses_a_tensor_of_an_earlier_one(client, pool):
    plan = plan_of(client, HABITS, (2, 2), pipeline=0)
    for state in pool.run(scaled_and_clipped_in_parallel, plan):
        assert_close(state, scaled_and_clipped(HABITS.model()))


def plan_again(plan):
    with pytest.raises(InvalidArgumentError, match="model: is parallelized already"):
        shardplan.torch.plan(None, parallel_model("mlp", plan), *case_of("mlp").batch(), mesh=4)


def test_a_parallelized_model_is_not_planned_again(client, pool):
    pool.run(plan_again, plan_of(client, "mlp", (4,)))
