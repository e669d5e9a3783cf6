"""A model's own activation checkpointing becomes replays that save memory and change no result."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

import shardplan.torch
from shardplan import FailedPreconditionError, InvalidArgumentError, Mesh
from shardplan.v1.graph_pb2 import Graph, PlanGraphResponse
from tests.client.bridge import zoo
from tests.client.bridge.traces import trace
from tests.client.bridge.training import (
    assert_close,
    check_training,
    gradients_of,
    loss_of,
    parallel_model,
    plan_of,
    state_of,
)

X = torch.empty(512, 4)
lazily = functools.partial(checkpoint, use_reentrant=False)
reentrant = functools.partial(checkpoint, use_reentrant=True)


def block():
    return nn.Sequential(nn.Linear(4, 64, bias=False), nn.GELU(), nn.Linear(64, 4, bias=False))


class Blocks(nn.Module):
    def __init__(self, run, names="01234567"):
        super().__init__()
        self.run, self.blocks = run, nn.ModuleDict({name: block() for name in names})

    def forward(self, x):
        return self.run(list(self.blocks.values()), x).square().mean()


def each(call):
    return lambda blocks, x: functools.reduce(lambda x, block: call(block, x), blocks, x)


def wrapped():
    model = Blocks(each(nn.Module.__call__))
    model.blocks.update({name: checkpoint_wrapper(x) for name, x in model.blocks.items()})
    return model


def flattened():
    model = Blocks(lambda blocks, x: checkpoint_sequential(blocks, 8, x, use_reentrant=False))
    model.blocks = nn.ModuleDict(
        {str(i): op for i, op in enumerate(op for x in model.blocks.values() for op in x)}
    )
    return model


CHECKPOINTED = {
    "reentrant": lambda: Blocks(lambda blocks, x: each(reentrant)(blocks[1:], blocks[0](x))),
    "wrapped": wrapped,
    "without numbers": lambda: Blocks(each(lazily), "abcdefgh"),
    "one block many times": lambda: Blocks(lambda blocks, x: each(lazily)(blocks * 8, x), "0"),
    "numbered ops": flattened,
    "across blocks": lambda: Blocks(lambda blocks, x: lazily(each(nn.Module.__call__), blocks, x)),
    "nested": lambda: Blocks(lambda blocks, x: lazily(each(lazily), blocks, x), "abcdefgh"),
}


def peak(client, model):
    return shardplan.torch.plan(client, model, X, mesh=1, training=True).peak_memory_bytes


@pytest.fixture(scope="module")
def plain_peak(client):
    return peak(client, Blocks(each(nn.Module.__call__)))


@pytest.mark.parametrize("name", CHECKPOINTED)
def test_it_saves_memory_however_the_modules_are_laid_out(client, plain_peak, name):
    assert peak(client, CHECKPOINTED[name]()) < plain_peak / 2


def pins_of(model, training=True):
    nodes = trace(model, (X,), {}, training=training).graph.request(Mesh([1])).graph.nodes
    return [(x.op, Graph.Node.Recompute.Name(x.recompute)) for x in nodes if x.recompute]


def test_a_selective_policy_is_asked_and_evaluation_has_no_pins():
    saving = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model = Blocks(each(functools.partial(lazily, context_fn=saving)), "0")
    assert pins_of(model) == [("matmul", "NEVER"), ("gelu", "ALWAYS"), ("matmul", "NEVER")]
    assert pins_of(model, training=False) == []


def replays(plan):
    return [x.node for x in plan.response.nodes if x.role == PlanGraphResponse.REPLAY]


def checkpointed_llama():
    model = zoo.llama(num_hidden_layers=2)
    model.gradient_checkpointing_enable()
    return model


LLAMA = zoo.Case(checkpointed_llama, zoo.text)


def switch_off(plan):
    with pytest.raises(InvalidArgumentError, match="has activation checkpointing off"):
        parallel_model("llama", plan)
    model = parallel_model(LLAMA, plan)
    with torch.no_grad():  # Then transformers does not checkpoint, which is no change.
        loss_of(model, LLAMA)
    model.model.layers[1].gradient_checkpointing = False
    with pytest.raises(FailedPreconditionError, match="gradient_checkpointing was True"):
        loss_of(model, LLAMA)


def test_a_llama_replays_its_layers(client, pool):
    plan = plan_of(client, LLAMA, (2, 2))
    replayed = {x.outputs[0] for x in replays(plan)}
    assert {"model.layers.0.mlp.up_proj.linear", "model.layers.1.mlp.mul"} <= replayed
    assert plan.evaluation is None
    check_training(pool, LLAMA, plan)
    pool.run(switch_off, plan)


def wrapped_mlp():
    model = zoo.Mlp()
    model.layers[0] = torch.compile(model.layers[0], backend="eager")
    model.layers[3] = checkpoint_wrapper(model.layers[3])
    return model


def test_wrapped_and_compiled_layers_train(client, pool):
    case = zoo.Case(wrapped_mlp, functools.partial(zoo.labelled, 16, 16))
    check_training(pool, case, plan_of(client, case, (2, 2)))


class Noisy(nn.Module):
    """Its loss is linear in `scale`, so the two agree only if the replay drops what was dropped."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.scale = nn.Parameter(torch.ones(8))

    def body(self, x):
        return nn.functional.dropout(self.norm(self.first(x)), 0.5).exp() * self.scale

    def forward(self, x, labels):
        return lazily(self.body, x).mean()


NOISY = zoo.Case(Noisy, functools.partial(zoo.labelled, 16, 8))


def noisy_step(plan):
    model = NOISY.model() if plan is None else parallel_model(NOISY, plan)
    loss = loss_of(model, NOISY)
    before_replay = state_of(model)  # PyTorch's own replay updates the buffers again.
    loss.backward()
    return loss.detach(), gradients_of(model), state_of(model) if plan else before_replay


def test_a_replay_draws_the_same_numbers_and_updates_no_buffer(client, pool):
    plan = plan_of(client, NOISY, (2, 2))
    assert "dropout" in [x.op for x in replays(plan)]
    for loss, gradients, state in pool.run(noisy_step, plan):
        assert_close(gradients["scale"].sum(), loss)
        assert_close(state, noisy_step(None)[2])
