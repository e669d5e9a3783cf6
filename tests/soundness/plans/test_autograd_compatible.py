"""With `autograd_compatible`, ordinary kernels and their autograd can run the plan."""

import math
import random

import grpc
import pytest

from shardplan.v1 import inference_pb2
from tests.soundness.plans.execution import execute
from tests.soundness.plans.graph import Graph
from tests.soundness.plans.planning import checked_plan
from tests.soundness.simulator.requests import changed

MESH = (2, 3)


def without_and_with(server, build):
    """Both plans are executed. Kernels are slow, so that the cheapest plan cuts all that it may."""
    g = Graph(server.rules, MESH, random.Random(0))
    g.request.cluster.flops_per_second = g.request.cluster.memory_bytes_per_second = 1
    build(g)
    request = changed(g.finish(), policy=inference_pb2.CHEAPEST, relative_gap=0)
    plans = [checked_plan(server, changed(request, autograd_compatible=x)) for x in (False, True)]
    for plan in plans:
        execute(plan, server.rules)
    return plans


def operands(plan):
    return [x for node in plan.nodes for x in (*node.answer.inputs, *node.answer.outputs) if x]


def test_cuts_are_even(server):
    def pieces(plan):
        return {math.prod(MESH[d] for d in x.placement.cutting_dims()) for x in operands(plan)}

    free, held = without_and_with(server, lambda g: g.output(g.op("tanh", g.data("10"))))
    assert (pieces(free), pieces(held)) == ({6}, {2})


def test_one_mesh_dim_cuts_a_stored_dim(server):
    plans = without_and_with(server, lambda g: g.train(g.op("tanh", g.parameter("12"))))
    cuts = [x.needed.placement.cuts[0] for plan in plans for x in plan.gradients().values()]
    assert list(map(len, cuts)) == [2, 1]


def test_no_maximum_is_pending(server):
    plans = without_and_with(server, lambda g: g.output(g.op("max", g.data("12"))))
    kinds = [{kind for x in operands(plan) for _, kind in x.placement.partial} for plan in plans]
    assert list(map(len, kinds)) == [1, 0]


def test_no_kernel_communicates(server):
    def build(g):
        labels = g.data("1x1 int64")
        g.output(g.node("cross_entropy_with_softmax", g.data("1x12"), labels)[1])

    plans = without_and_with(server, build)
    assert [bool(plan.nodes[0].answer.obligations) for plan in plans] == [True, False]


def test_it_needs_a_search(server):
    g = Graph(server.rules, MESH, random.Random(0))
    g.output(g.op("tanh", g.data("4")))
    request = changed(g.finish(), policy=inference_pb2.PROPAGATE, autograd_compatible=True)
    with pytest.raises(grpc.RpcError, match="autograd_compatible needs CHEAPEST"):
        checked_plan(server, request)
