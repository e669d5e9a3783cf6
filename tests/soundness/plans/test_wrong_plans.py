"""The checks reject wrong plans. Each is a right plan with one thing changed."""

import random

import pytest

from shardplan.v1 import inference_pb2
from tests.soundness.plans.execution import execute
from tests.soundness.plans.graph import Graph
from tests.soundness.plans.plan import read_plan
from tests.soundness.plans.planning import checked_plan
from tests.soundness.plans.promises import check_promises
from tests.soundness.simulator.layout import WrongAnswerError
from tests.soundness.simulator.requests import changed


@pytest.fixture(scope="module")
def plan(server):
    g = Graph(server.rules, (2, 2), random.Random(0))
    g.request.policy = inference_pb2.PROPAGATE
    x = g.op("embedding", g.data("4x3 [0,-] int64"), g.parameter("6x4 [1,-]"))
    g.train(g.op("scale", g.op("tanh", x), scale=2.0), g.op("sin", x))
    return checked_plan(server, g.finish())


def node(response, op):
    return next(node for node in response.nodes if node.node.op == op)


def drop_a_summand(request, response):
    summands = next(n.node.inputs for n in reversed(response.nodes) if n.node.op == "add_n")
    summands[0] = summands[1]


def reuse_what_was_never_made(request, response):
    node(response, "embedding").strategy.reshards[0].reused = True


def hide_values_that_are_read(request, response):
    node(response, "embedding").strategy.reshards[0].shape_only = True


def skip_a_reduction(request, response):
    node(response, "tanh").strategy.reshards[0].Clear()


def misstate_the_peak(request, response):
    response.peak_memory_bytes -= 1


def exceed_the_budget(request, response):
    request.cluster.memory_bytes = response.peak_memory_bytes - 1


def misstate_the_traffic(request, response):
    response.cost.bytes_sent += 1


def ignore_a_pin(request, response):
    request.graph.pins.add(tensor=request.graph.nodes[0].outputs[0], open_mesh_dims=[1])


@pytest.mark.parametrize(
    ("corrupt", "fault"),
    [
        (lambda _, r: node(r, "embedding").strategy.obligations.pop(), "the kernel fails"),
        (lambda _, r: node(r, "embedding_grad").strategy.obligations.pop(), "the kernel fails"),
        (lambda _, r: node(r, "scale_grad").node.attrs.Clear(), "values differ"),
        (lambda _, r: node(r, "full_like").node.attrs.update({"value": 2}), "values differ"),
        (drop_a_summand, "values differ"),
        (reuse_what_was_never_made, "no reshard has put it there"),
        (hide_values_that_are_read, "not how the kernel reads"),
        (skip_a_reduction, "the steps end at"),
        (misstate_the_peak, "peak_memory_bytes is"),
        (exceed_the_budget, "exceed the budget"),
        (misstate_the_traffic, "the plan has cost.bytes_sent"),
        (ignore_a_pin, "misses its pin"),
    ],
)
def test_rejects(server, plan, corrupt, fault):
    execute(plan, server.rules)
    request, response = changed(plan.request), changed(plan.response)
    corrupt(request, response)
    with pytest.raises(WrongAnswerError, match=fault):
        wrong = read_plan(request, response, server.rules)
        check_promises(wrong)
        execute(wrong, server.rules)
