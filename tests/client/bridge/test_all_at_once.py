"""Every feature together, on eight processes, against one."""

import contextlib
import functools

import pytest
import torch

import shardplan.torch
from tests.client.bridge import zoo
from tests.client.bridge.meshes import device_mesh, device_type
from tests.client.bridge.pool import Pool
from tests.client.bridge.test_features import nodes_of, reshards_of
from tests.client.bridge.training import gradients_of, plan_of, state_of

MESH = (2, 2, 2)  # Stages, then two dims for all else.
STEPS = 2


def checkpointed(make_model):
    model = make_model(num_hidden_layers=4, num_attention_heads=1, num_key_value_heads=1)
    model.activation_checkpointing_enable()
    return model


def ragged_text():
    """The first microbatch has no label at all."""
    tokens = torch.randint(64, (8, 64))
    counted = torch.arange(64) < torch.tensor([0, 0, 3, 64, 9, 2, 64, 40])[:, None]
    return (), {"input_ids": tokens, "labels": tokens.where(counted, -100)}


def train(model, case, device):
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for step in range(STEPS):
        with torch.autocast(device, torch.bfloat16):
            loss = model(**{name: x.to(device) for name, x in case.batch(step)[1].items()}).loss
        loss.backward()
        gradients = gradients_of(model) if step == 0 else None
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        history.append(([loss.item(), norm.item()], gradients))
        optimizer.step()
        optimizer.zero_grad()
    return history, state_of(model)


def train_from_meta(case, plan):
    with torch.device("cpu" if torch.distributed.get_rank() == 0 else "meta"):
        model = case.model()
    return train(shardplan.torch.parallelize(model, plan, device_mesh(MESH)), case, device_type())


@pytest.fixture(scope="module")
def large_pool(pytestconfig):
    with contextlib.closing(Pool(size=8, on_gpus=pytestconfig.getoption("gpu"))) as processes:
        yield processes


@pytest.mark.parametrize(
    ("make_model", "pins", "owed"),
    [
        pytest.param(zoo.llama, {"*.mlp.*": [(1, 2), None]}, "balance_queries", id="llama"),
        pytest.param(zoo.mixtral, {"*.experts.*": [1, None, None]}, "route_tokens", id="mixtral"),
    ],
)
def test_training_matches_one_process(client, large_pool, ranks_device, make_model, pins, owed):
    case = zoo.Case(functools.partial(checkpointed, make_model), ragged_text)
    pipeline = shardplan.Pipeline(0, virtual_stages=2)
    with torch.autocast(ranks_device, torch.bfloat16):
        pins = pins | {"input_ids": [1, 2]}
        plan = plan_of(client, case, MESH, pins=pins, pipeline=pipeline, microbatches=4)
    assert owed in {x.kind for node in nodes_of(plan) for x in node.strategy.obligations}
    assert {"replay", "accumulate", "given"} <= {node.role for node in nodes_of(plan)}
    assert any(reshard.overlapped for reshard in reshards_of(plan))

    expected, expected_state = train(case.model().to(ranks_device), case, ranks_device)
    runs = large_pool.run(train_from_meta, case, plan)
    for history, state in runs:
        for (figures, _), (wanted, _) in zip(history, expected, strict=True):
            assert figures == pytest.approx(wanted, rel=0.02)
        for name, gradient in expected[0][1].items():
            assert history[0][1][name].dtype == torch.float32
            assert (history[0][1][name] - gradient).norm() <= 0.04 * gradient.norm(), name
        torch.testing.assert_close(state, runs[0][1], rtol=0, atol=0)
        torch.testing.assert_close(state, expected_state, rtol=0, atol=2e-3)
