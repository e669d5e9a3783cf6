"""The runtime refuses a plan with a feature that it would otherwise leave out in silence."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

from shardplan import InvalidArgumentError, Pipeline
from shardplan.torch._tracing.trace import trace
from tests.client.bridge import zoo
from tests.client.bridge.training import parallel_model, plan_of


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)) for _ in range(3))
        )

    def forward(self, x):
        return self.layers(x).sum()


def rows():
    return (torch.randn(64, 8),), {}


LAYERS = zoo.Case(Layers, rows)


@pytest.fixture(scope="module")
def plan(client):
    return plan_of(client, LAYERS, (2, 2))


@pytest.fixture(scope="module")
def traced():
    return trace(*LAYERS.build(), training=True)


def refusal(plan):
    with pytest.raises(InvalidArgumentError, match="which parallelize cannot run") as raised:
        parallel_model(LAYERS, plan)
    return raised.value.message


def assert_refused(pool, plan, response, feature):
    for message in pool.run(refusal, dataclasses.replace(plan, response=response)):
        assert message.startswith(f"plan: uses {feature}, which")


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({"microbatches": 2}, "microbatches"),
        ({"overlap": True}, "overlap"),
        ({"pipeline": Pipeline(0)}, "a pipeline"),
        ({"reduce_dtype": "bfloat16"}, "gradients of another dtype than their parameters"),
    ],
)
def test_option_is_refused(client, pool, plan, traced, options, feature):
    cluster = zoo.slow_cluster((2, 2))
    request = traced.graph.request(plan.mesh, loss=traced.loss, cluster=cluster, **options)
    assert_refused(pool, plan, client.plan_graph(request).response, feature)


def pin_replays(request):
    for node in request.graph.nodes:
        node.recompute = node.ALWAYS


def hand_in_the_gradient(request):
    request.training.output_gradients.append(request.training.loss)
    request.training.ClearField("loss")


def differentiate_the_batch(request):
    next(given for given in request.graph.inputs if given.name == "x").needs_gradient = True


@pytest.mark.parametrize(
    ("change", "feature"),
    [
        (pin_replays, "recomputation"),
        (hand_in_the_gradient, "output_gradients"),
        (differentiate_the_batch, "needs_gradient"),
    ],
)
def test_changed_graph_is_refused(client, pool, plan, traced, change, feature):
    change(request := traced.graph.request(plan.mesh, loss=traced.loss))
    assert_refused(pool, plan, client.plan_graph(request).response, feature)


@pytest.mark.parametrize(
    ("kind", "feature"),
    [("BALANCE_QUERIES", "context_parallel"), ("ROUTE_TOKENS", "expert_parallel")],
)
def test_obligation_is_refused(pool, plan, kind, feature):
    response = copy.deepcopy(plan.response)
    response.nodes[0].strategy.obligations.add(kind=kind, mesh_dims=[0])
    assert_refused(pool, plan, response, feature)
