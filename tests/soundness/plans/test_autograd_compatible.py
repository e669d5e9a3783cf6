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


def test_a_gradient_reads_what_its_forward_node_read(server):
    def build(g):
        product = g.op("matmul", g.data("6x2 [-,0]"), g.parameter("2x6 [0,-]"))
        g.pin(product, "[-,-] SUM(0)")
        g.train(g.pin(g.op("multiply", product, g.parameter("6x6 [-,-]")), "[-,-] SUM(0)"))

    g = Graph(server.rules, MESH, random.Random(0))
    build(g)
    request = g.finish()
    # The product must stay a partial sum, but the weight's gradient reads it reduced.
    checked_plan(server, request)
    with pytest.raises(grpc.RpcError, match="multiply"):
        checked_plan(server, changed(request, autograd_compatible=True))


def test_every_stage_of_a_pipeline_is_held_to_it(server):
    def build(g):
        x = g.data("1x10")
        for g.scope in "layers.0", "layers.1", "layers.2":
            x = g.op("tanh", g.op("multiply", x, g.parameter("1x10")))
        g.train(x)
        g.request.process_mesh.shape.append(2)
        g.request.cluster.links.append(g.request.cluster.links[0])
        g.request.training.pipeline.mesh_dim, g.request.training.microbatches = 2, 2

    def cutting_dims(plan):
        return [{d for x in operands(y) for d in x.placement.cutting_dims()} for y in plan.stages]

    free, held = without_and_with(server, build)
    assert (cutting_dims(free), cutting_dims(held)) == ([{0, 1}] * 2, [{0}] * 2)


@pytest.mark.parametrize(
    ("given", "made", "output", "options", "message"),
    [
        ("4", None, None, {"policy": inference_pb2.PROPAGATE}, "policy: got PROPAGATE"),
        ("4", None, None, {"expert_parallel": True}, "expert_parallel: got true"),
        ("4", None, None, {"context_parallel": True}, "context_parallel: got true"),
        ("4 [1]", None, None, {}, r"graph.inputs\[0\]: got an uneven cut of 'input_0'"),
        ("4", "[1]", None, {}, r"graph.pins\[0\]: got an uneven cut of 'tanh_1'"),
        ("4", None, "[1]", {}, r"graph.outputs\[0\]: got an uneven cut of 'tanh_1'"),
    ],
)
def test_what_contradicts_it_is_refused(server, given, made, output, options, message):
    g = Graph(server.rules, MESH, random.Random(0))
    result = g.op("tanh", g.data(given))
    g.output(g.pin(result, made) if made else result, output)
    request = changed(g.finish(), **options)
    checked_plan(server, request)
    with pytest.raises(grpc.RpcError, match=f"{message}, but .*autograd_compatible"):
        checked_plan(server, changed(request, autograd_compatible=True))
