"""The checks reject wrong plans. Each is a right plan with one thing changed."""

import copy
import random

import pytest

from shardplan.v1 import inference_pb2
from tests.soundness.plans.execution import execute
from tests.soundness.plans.graph import Graph
from tests.soundness.plans.plan import Response, read_plan
from tests.soundness.plans.planning import checked_plan, workload
from tests.soundness.plans.promises import check_promises
from tests.soundness.plans.small_model import small_model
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
    ],
)
def test_execution_rejects(server, plan, corrupt, fault):
    execute(plan, server.rules)
    request, response = changed(plan.request), changed(plan.response)
    corrupt(request, response)
    wrong = read_plan(request, response, server.rules)
    with pytest.raises(WrongAnswerError, match=fault):
        execute(wrong, server.rules)


@pytest.mark.parametrize(
    ("corrupt", "fault"),
    [
        (drop_a_summand, "no SUM of the shares"),
        (reuse_what_was_never_made, "no reshard has put it there"),
        (hide_values_that_are_read, "not how the kernel reads"),
        (skip_a_reduction, "the steps end at"),
        (misstate_the_peak, "peak_memory_bytes is"),
        (exceed_the_budget, "exceed the budget"),
        (misstate_the_traffic, "the plan's cost.bytes_sent is"),
        (ignore_a_pin, "misses its pin"),
    ],
)
def test_rejects(server, plan, corrupt, fault):
    request, response = changed(plan.request), changed(plan.response)
    corrupt(request, response)
    with pytest.raises(WrongAnswerError, match=fault):
        check_promises(read_plan(request, response, server.rules))


@pytest.fixture(scope="module")
def layered(server):
    """Its first layer differs from the three others, since it passes no gradient on."""
    request = workload("mlp", layers=4, tiny=True, training=True, pins="fsdp")
    return checked_plan(server, changed(request, policy=inference_pb2.PROPAGATE))


def group(response, name):
    return next(group for group in response.summary.section_groups if group.name == name)


def add(message, field, amount=1):
    setattr(message, field, getattr(message, field) + amount)


def swap(message, one, other):
    first, second = copy.copy(getattr(message, one)), copy.copy(getattr(message, other))
    message.ClearField(one)
    message.ClearField(other)
    message.MergeFrom(type(message)(**{one: second, other: first}))


def swap_gradients(response):
    first, _, third = response.outputs[1:4]
    first.gradient_of, third.gradient_of = third.gradient_of, first.gradient_of


def fold_an_unlike_layer(response):
    group(response, "layer{1..3}").sections.append(group(response, "layer0").sections.pop())
    response.summary.section_groups.remove(group(response, "layer0"))


@pytest.mark.parametrize(
    ("corrupt", "fault"),
    [
        (lambda r: node(r, "gelu").ClearField("role"), "only the graph's nodes are FORWARD"),
        (lambda r: setattr(node(r, "full_like"), "role", Response.ZEROS), "has another role"),
        (lambda r: setattr(node(r, "gelu_grad"), "role", Response.SUM), "only a GRADIENT has"),
        (lambda r: add(node(r, "add_n"), "backward_of"), "does not serve"),
        (lambda r: node(r, "gelu").node.ClearField("scope"), "is not the graph's"),
        (lambda r: node(r, "gelu_grad").input_ties.pop(), "not every tensor has one tie"),
        (lambda r: add(node(r, "matmul_grad").input_ties[0], "index"), "not what its tie says"),
        (lambda r: add(node(r, "gelu_grad").input_ties[1], "kind", -1), "not what its tie says"),
        (lambda r: add(node(r, "matmul_grad").output_ties[0], "index"), "to distinct inputs"),
        (lambda r: node(r, "matmul_grad").output_ties.reverse(), "is of another type"),
        (swap_gradients, "the ties do not lead from"),
        (lambda r: add(r.outputs[1], "after_node"), "has after_node"),
        (lambda r: r.summary.traffic.pop(), "the traffic has the rows"),
        (lambda r: add(r.summary.traffic[0].cost, "bytes_sent"), "the traffic .* cost.bytes_sent"),
        (lambda r: r.summary.traffic.reverse(), "the slowest traffic is not first"),
        (lambda r: swap(r.summary.time, "forward", "backward"), "time.forward has"),
        (lambda r: swap(r.summary.time, "weights", "activations"), "time.weights has"),
        (lambda r: swap(r.summary.memory, "activations_bytes", "copies_bytes"), "memory.activ"),
        (lambda r: add(r.summary.memory, "node"), "memory.node is"),
        (lambda r: r.summary.input_groups.pop(), "not every input is in one input group"),
        (lambda r: add(r.summary.input_groups[0], "count"), "is miscounted"),
        (lambda r: r.summary.input_groups[1].read_as.add(), "has read_as"),
        (lambda r: add(group(r, "layer0").sections[0], "node_count"), "not every node is in one"),
        (lambda r: group(r, "layer0").sections[0].inputs.pop(), "not every input is in one sec"),
        (lambda r: add(group(r, "layer0").sections[0].cost, "seconds"), "section 'layer0' has"),
        (lambda r: add(group(r, "layer0").cost, "seconds"), "section group 'layer0' has"),
        (lambda r: group(r, "layer0").sections[0].unusual_nodes.pop(), "unusual, expected"),
        (fold_an_unlike_layer, "section group .* is not planned alike"),
    ],
)
def test_rejects_a_wrong_description(server, layered, corrupt, fault):
    response = changed(layered.response)
    corrupt(response)
    with pytest.raises(WrongAnswerError, match=fault):
        check_promises(read_plan(layered.request, response, server.rules))


def test_rejects_a_group_of_unlike_inputs(server, layered):
    request = changed(layered.request)
    request.graph.inputs[1].frozen = True
    response = checked_plan(server, request).response
    response.summary.ClearField("input_groups")
    response.summary.input_groups.extend(layered.response.summary.input_groups)
    with pytest.raises(WrongAnswerError, match=r"input group .* is not planned alike"):
        check_promises(read_plan(request, response, server.rules))


@pytest.fixture(scope="module")
def staged(server):
    """Its first stage has the embedding and two layers, and its second a layer and the head."""
    request = small_model(
        server.rules,
        "PROPAGATE",
        parts=("tie", "skip"),
        layers=3,
        stages=2,
        replayed=("dropout", "gelu"),
        compute_dtype="bfloat16",
        microbatches=3,
        overlap=True,
        pipeline={"chunk_segments": [3, 2]},
    )
    plan = checked_plan(server, request)
    execute(plan, server.rules)
    return plan


def first_stage(response):
    return response.pipeline.stages[0].plan


def replays(response, op):
    return [n for n in first_stage(response).nodes if n.role == Response.REPLAY and n.node.op == op]


def reshards(stage, is_weight):
    weights = {given.name for given in stage.inputs if given.parameter}
    return [
        reshard
        for node in stage.nodes
        if node.role == Response.FORWARD
        for name, reshard in zip(node.node.inputs, node.strategy.reshards, strict=True)
        if reshard.steps and (name in weights) == is_weight
    ]


def replay_with_another_mask(response):
    later, earlier = replays(response, "dropout")
    later.backward_of = earlier.backward_of


def replay_with_one_mask_for_all_shards(response):
    replays(response, "dropout")[0].strategy.obligations[0].mesh_dims.pop()


def lose_an_activation(response):
    del response.pipeline.transfers[0]


def lose_a_gradient(response):
    response.pipeline.transfers.pop()


def cross_two_transfers(response):
    one, other = response.pipeline.transfers[:2]
    one.name, other.name = other.name, one.name


def forget_a_tie(response):
    response.pipeline.ClearField("tied_parameters")


def reshard_an_activation_once(response):
    reshards(first_stage(response), is_weight=False)[0].once = True


@pytest.mark.parametrize(
    ("corrupt", "when_run", "when_read"),
    [
        (replay_with_another_mask, "differ|does not belong", "not in the segment that it serves"),
        (replay_with_one_mask_for_all_shards, "differ|does not belong", "does not repeat its"),
        (lose_an_activation, "nothing has sent", "not the gradient of what went the other way"),
        (lose_a_gradient, "nothing has sent", "is sent nowhere"),
        (cross_two_transfers, "values differ|local shape", "arrives otherwise|as another tensor"),
        (forget_a_tie, "the gradient of .* values differ", "the tied parameters are"),
        (reshard_an_activation_once, "microbatch 1.* values differ", "should not have once"),
    ],
)
def test_both_checks_reject_a_wrong_step(server, staged, corrupt, when_run, when_read):
    response = changed(staged.response)
    corrupt(response)
    wrong = read_plan(staged.request, response, server.rules)
    with pytest.raises(WrongAnswerError, match=when_run):
        execute(wrong, server.rules)
    with pytest.raises(WrongAnswerError, match=when_read):
        check_promises(wrong)


def flip(message, field):
    setattr(message, field, not getattr(message, field))


def pin_every(op, recompute):
    def pin(request, _):
        for node in request.graph.nodes:
            if node.op == op:
                node.recompute = type(node).Recompute.Value(recompute)

    return pin


@pytest.mark.parametrize(
    ("corrupt", "fault"),
    [
        (lambda q, _: setattr(q.training, "reduce_dtype", "bfloat16"), "is of another type"),
        (lambda q, _: setattr(q.training, "optimizer_bytes_per_element", 4), "optimizer_seconds"),
        (lambda q, _: flip(q.training, "overlap"), "should have overlapped False"),
        (lambda q, _: q.training.pipeline.chunk_segments.reverse(), "not the given one"),
        (pin_every("gelu", "NEVER"), "allows no such replay"),
        (pin_every("rms_norm", "ALWAYS"), "is kept, but its node is pinned ALWAYS"),
        (
            lambda _, r: flip(reshards(first_stage(r), True)[0], "overlapped"),
            "should have overlapped",
        ),
        (lambda _, r: flip(reshards(first_stage(r), True)[0], "once"), "the plan's cost"),
        (lambda _, r: flip(first_stage(r).outputs[-1].reshard, "once"), "should not have once"),
        (lambda _, r: add(first_stage(r).cost, "hidden_seconds"), "cost.hidden_seconds is"),
        (lambda _, r: add(first_stage(r), "peak_memory_bytes"), "peak_memory_bytes is"),
        (
            lambda _, r: add(first_stage(r).summary.memory, "buffers_bytes"),
            "memory.buffers_bytes is",
        ),
        (lambda _, r: add(first_stage(r).summary.replays[0], "count"), "the replays are"),
        (lambda _, r: add(first_stage(r).summary.input_groups[0], "zero_level"), "has zero_level"),
        (lambda _, r: add(first_stage(r).outputs[0].send, "seconds"), "the send of"),
        (lambda _, r: add(r.pipeline.stages[0], "warmup"), "a warmup is"),
        (lambda _, r: add(r.pipeline.chunks[1], "forward_seconds"), "forward_seconds is"),
        (lambda _, r: add(r.cost, "idle_seconds"), "cost.idle_seconds is"),
        (lambda _, r: add(r.pipeline, "bubble", 0.01), "the bubble is"),
    ],
)
def test_rejects_a_wrong_account_of_the_step(server, staged, corrupt, fault):
    request, response = changed(staged.request), changed(staged.response)
    corrupt(request, response)
    with pytest.raises(WrongAnswerError, match=fault):
        check_promises(read_plan(request, response, server.rules))
