"""With `dtensor_compatible`, a DTensor can hold every input and output that the planner places."""

import random

import pytest
import torch

from shardplan.torch._sharding import Sharding
from shardplan.v1 import inference_pb2
from tests.soundness.plans.execution import execute
from tests.soundness.plans.graph import Graph
from tests.soundness.plans.planning import checked_plan
from tests.soundness.simulator.requests import changed

MESH = (3, 4)
EVEN, UNEVEN = 24, 15  # Some uneven sizes fall into the same blocks either way, but not this one.
DESCENDING = ((1, 0),)
POLICIES = pytest.mark.parametrize("policy", ["CHEAPEST", "PROPAGATE"])


def fits_dtensor(tensor):
    """The bridge's tests hold this against the blocks that PyTorch's DTensor finds."""
    return Sharding(MESH, tensor.shape, torch.float32, tensor.placement.cuts).fits_dtensor


def without_and_with(server, build, policy):
    """Both plans are executed. Links are slow, so that the cheapest plan would move nothing."""
    g = Graph(server.rules, MESH, random.Random(0))
    for link in g.request.cluster.links:
        link.bytes_per_second, link.latency_seconds = 1, 1
    build(g)
    request = changed(g.finish(), policy=inference_pb2.Policy.Value(policy), relative_gap=0)
    plans = [checked_plan(server, changed(request, dtensor_compatible=x)) for x in (False, True)]
    for plan in plans:
        execute(plan, server.rules)
    return plans


def pinned_result(size, output=None):
    return lambda g: g.output(g.pin(g.op("tanh", g.data(f"{size} [10]")), "[10]"), output)


def trained_beside_pinned_data(size):
    def build(g):
        product = g.op("multiply", g.parameter(str(size)), g.data(f"{size} [10]"))
        g.request.training.loss = g.output(g.op("sum", g.pin(product, "[10]")))

    return build


@POLICIES
def test_an_uneven_output_is_placed_anew(server, policy):
    free, held = without_and_with(server, pinned_result(UNEVEN), policy)
    assert not fits_dtensor(free.outputs[0].needed)
    assert fits_dtensor(held.outputs[0].needed)


def test_the_search_stores_an_uneven_parameter_anew(server):
    free, held = without_and_with(server, trained_beside_pinned_data(UNEVEN), "CHEAPEST")
    assert [fits_dtensor(read.needed) for read in free.gradients().values()] == [False]
    assert [fits_dtensor(read.needed) for read in held.gradients().values()] == [True]


@POLICIES
@pytest.mark.parametrize("graph", [pinned_result, trained_beside_pinned_data])
def test_even_cuts_may_descend(server, graph, policy):
    free, held = without_and_with(server, graph(EVEN), policy)
    assert held.response == free.response
    assert all(fits_dtensor(read.needed) for read in held.outputs)


@POLICIES
def test_pins_stand(server, policy):
    _, held = without_and_with(server, pinned_result(UNEVEN, output="[10]"), policy)
    for tensor in held.tensors[held.response.inputs[0].name], held.outputs[0].needed:
        assert tensor.placement.cuts == DESCENDING
        assert not fits_dtensor(tensor)
