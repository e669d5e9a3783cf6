"""Small graphs that each stress one corner of planning, executed."""

import random

import grpc
import pytest

from shardplan.v1 import catalog_pb2, inference_pb2
from tests.soundness.plans.execution import execute
from tests.soundness.plans.features import cut_share
from tests.soundness.plans.graph import Graph
from tests.soundness.plans.planning import checked_plan, tightest_plan
from tests.soundness.simulator.requests import changed


def tied_weights(g):
    table = g.parameter("7x4")
    x = g.op("tanh", g.op("embedding", g.data("4x3 [0,-] int64"), table))
    logits = g.op("matmul", x, table, transpose_y=True)
    g.train(g.node("cross_entropy_with_softmax", logits, g.data("4x3x1 int64"))[1])


def a_tied_head_fused_with_its_loss(g):
    table = g.parameter("7x4")
    x = g.op("tanh", g.op("embedding", g.data("4x3 [0,-] int64"), table))
    g.train(g.node("linear_cross_entropy", x, table, g.data("4x3x1 int64"), chunks=3)[0])


def weight_tied_through_a_view(g):
    weight = g.parameter("4x6")
    hidden = g.op("tanh", g.op("matmul", g.data("8x4 [0,-]"), weight))
    g.train(g.op("matmul", hidden, g.op("transpose", weight, perm=[1, 0])))


def frozen_parameters(g):
    x = g.op("matmul", g.data("6x4 [0,-]"), g.parameter("4x4", frozen=True))
    x = g.op("linear_v2", x, g.parameter("4x4", frozen=True), g.parameter("4"))
    g.train(g.op("linear_v2", x, g.parameter("4x6"), g.parameter("6", frozen=True)))


def several_readers(g):
    x = g.op("matmul", g.data("4x6 [-,0]"), g.parameter("6x4 [0,1]"))
    g.train(g.op("tanh", x), g.op("softmax", x, axis=0), g.op("softmax", x, axis=1), x)


def one_node_reads_a_tensor_twice(g):
    weight = g.parameter("4x4 [0,1]")
    x = g.op("matmul", weight, weight)
    g.train(g.op("add_n", g.op("multiply", x, x), x, x), g.op("concat", x, weight, x))


def results_that_nothing_reads(g):
    x = g.op("matmul", g.data("6x4 [0,-]"), g.parameter("4x6"))
    g.op("exp", g.op("matmul", x, g.parameter("6x8")))
    _, middle, _ = g.node("split_with_num", x, num=3, axis=1)
    g.train(g.op("layer_norm", middle, g.parameter("2"), g.parameter("2")))


def unused_inputs(g):
    g.parameter("4x4"), g.data("3 int64"), g.parameter("5 [1]")
    g.train(g.op("multiply", g.data("4x6 [0,-]"), g.parameter("6")))


def a_parameter_that_only_lends_its_shape(g):
    ones = g.op("full_like", g.parameter("4x6"), value=1.0)
    g.train(g.op("multiply", ones, g.parameter("4x6 [0,-]")))


def a_path_through_indices(g):
    scores = g.op("matmul", g.data("6x4 [0,-]"), g.parameter("4x5"))
    values, indices = g.node("topk", scores, k=2)
    g.train(g.op("embedding", indices, g.parameter("5x4")), values)


def list_ops(g):
    rows = g.node("unbind", g.parameter("3x4x6 [-,0,-]"), axis=0)
    stacked = g.op("stack", rows[2], g.data("4x6"), rows[0], axis=1)
    left, right = g.node("split", stacked, sections=[2, -1], axis=2)
    g.train(g.op("einsum", left, right, equation="bsi,bsj->ij"))


def one_of_several_results_has_a_gradient(g):
    q, k, v = (g.parameter("2x4x2x2 [0,-,-,-]") for _ in range(3))
    g.train(g.node("fused_rotary_position_embedding", q, k, v)[1])


def random_ops(g):
    q = g.op("dropout", g.parameter("2x4x4x2 [0,-,1,-]"), p=0.3)
    y = g.op("flash_attn", q, g.parameter("2x3x2x2"), g.parameter("2x3x2x2"), dropout=0.4)
    g.train(g.op("fused_dropout_add", y, q, p=0.5))


def attention_in_test_mode(g):
    q = g.parameter("2x3x2x2 [0,-,-,-]")
    g.train(g.op("flash_attn", q, q, q, dropout=0.4, is_test=True))


def defaults_that_the_gradient_op_lacks(g):
    g.train(g.op("pow", g.op("exp", g.parameter("4x6 [0,-]"))))


def custom_rules(g):
    g.request.custom_rules.add(
        op="project", signature="... k, k (h d) -> ... h d, ...", sizes={"d": 2}, summed=list("khd")
    )
    heads, totals = g.node("project", g.data("4x3x6 [0,-,-]"), g.parameter("6x8 [1,-]"))
    g.train(g.op("tanh", heads), totals)


def inner_pins(g):
    x = g.pin(g.op("matmul", g.data("8x4"), g.parameter("4x6")), "[-,1]", open_mesh_dims=[0])
    x = g.pin(g.op("matmul", g.op("tanh", x), g.parameter("6x4")), "SUM(1)", open_mesh_dims=[0])
    g.train(g.pin(g.op("tanh", x), "[10,-]"))


def pins_on_inputs(g):
    weight = g.pin(g.parameter("4x6"), "[-,1]", open_mesh_dims=[0])
    g.train(g.op("matmul", g.pin(g.data("8x4"), "[0,-]"), weight))


def pinned_and_partial_outputs(g):
    data, weight = g.data("4x6 [-,0]"), g.parameter("6x4 [0,-]")
    x = g.op("matmul", data, weight)
    for placement in ("SUM(0)", "[1,0]", "[1,0]", "MAX(1)", "", None):
        g.output(x, placement)
    g.output(data, "[0,-]"), g.output(weight), g.output(g.data("4 [1]"), "")
    g.train(g.output(g.op("reshape", x, shape=[16]), "[01]"))


def partial_inputs(g):
    x = g.op("add", g.data("4x6 [1,-] SUM(0)"), g.data("4x6 [-,-] SUM(0)"))
    x = g.op("matmul", x, g.parameter("6x4"))
    g.train(g.op("multiply", x, g.op("transpose", g.data("4x4 [-,1] MAX(0)"), perm=[1, 0])))


def uneven_sizes(g):
    x = g.op("matmul", g.data("5x7 [01,-]"), g.parameter("7x3 [1,0]"))
    g.train(g.op("mean", g.op("tanh", x), axis=[0]), g.op("matmul", x, g.parameter("3x1 [01,-]")))


def a_loss_that_is_no_output(g):
    loss = g.op("mean", g.op("square", g.op("matmul", g.data("4x6 [0,-]"), g.parameter("6x2"))))
    g.request.training.loss = loss
    g.output(g.op("scale", loss, scale=2.0))


def mixed_precision(g):
    weight = g.op("cast", g.parameter("6x4 [0,-]"), dtype="bfloat16")
    g.train(g.op("matmul", g.data("4x6 bfloat16"), weight))
    g.request.training.optimizer_bytes_per_element = 2.7


def names_that_the_backward_pass_would_take(g):
    weight = g.parameter("4x6 [0,-]")
    for name in (f"{weight}@GRAD", f"{weight}@GRAD.0"):
        g.request.graph.inputs.add(name=name, tensor={"shape": [2]})
    g.train(g.op("multiply", weight, weight))


def ops_without_a_rule_of_their_own(g):
    x = g.op("default_data_parallel", g.data("4x6 [0,1]"), output_shapes=[(4, 3)])
    g.train(g.op("matmul", g.op("replicated", x, output_shapes=[(6, 4)]), g.parameter("4x2")))


GRAPHS = [
    tied_weights,
    a_tied_head_fused_with_its_loss,
    weight_tied_through_a_view,
    frozen_parameters,
    several_readers,
    one_node_reads_a_tensor_twice,
    results_that_nothing_reads,
    unused_inputs,
    a_parameter_that_only_lends_its_shape,
    a_path_through_indices,
    list_ops,
    one_of_several_results_has_a_gradient,
    random_ops,
    attention_in_test_mode,
    defaults_that_the_gradient_op_lacks,
    custom_rules,
    inner_pins,
    pins_on_inputs,
    pinned_and_partial_outputs,
    partial_inputs,
    uneven_sizes,
    a_loss_that_is_no_output,
    mixed_precision,
    names_that_the_backward_pass_would_take,
    ops_without_a_rule_of_their_own,
]


def request_for(server, build, mesh):
    g = Graph(server.rules, mesh, random.Random(f"{build.__name__}{mesh}"))
    build(g)
    return g.finish()


@pytest.mark.parametrize("mesh", [(2, 2), (3, 2), (2, 1, 2)], ids=str)
@pytest.mark.parametrize("build", GRAPHS)
def test_gives_the_unsharded_results(server, build, mesh):
    request = request_for(server, build, mesh)
    plans = [checked_plan(server, request), tightest_plan(server, request)]
    plans.append(checked_plan(server, changed(request, policy=inference_pb2.PROPAGATE)))
    for plan in plans:
        execute(plan, server.rules)
    assert plans[0].gradients()
    assert max(map(cut_share, plans)) > 0


def test_more_gradients_meet_than_one_op_can_add(server):
    limits = server.stub.GetServerInfo(catalog_pb2.GetServerInfoRequest()).limits
    g = Graph(server.rules, (2,), random.Random(0))
    weight, x = g.parameter("4"), g.data("4 [0]")
    for _ in range(limits["max_operands"] + 2):
        x = g.op("add", x, weight)
    g.train(x)
    plan = checked_plan(server, g.finish())
    execute(plan, server.rules)
    assert sum(node.op == "add_n" for node in plan.nodes) > 1


def a_statistic_in_the_loss(g):
    g.train(g.node("layer_norm", g.parameter("4x6"))[1])


def probabilities_in_the_loss(g):
    g.train(*g.node("cross_entropy_with_softmax", g.parameter("4x6"), g.data("4x1 int64")))


def a_trained_attention_mask(g):
    q = g.parameter("2x3x2x2")
    g.train(g.op("flash_attn", q, q, q, "", g.parameter("2x2x3x3")))


@pytest.mark.parametrize(
    "build", [a_statistic_in_the_loss, probabilities_in_the_loss, a_trained_attention_mask]
)
def test_a_gradient_that_no_op_computes_is_refused_not_dropped(server, build):
    with pytest.raises(grpc.RpcError, match=r"graph\.nodes\[0\]"):
        checked_plan(server, request_for(server, build, (2, 2)))
