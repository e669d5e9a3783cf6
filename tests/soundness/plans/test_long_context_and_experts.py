"""Plans that cut causal attention along the sequence, and that send tokens to their experts."""

import random

import grpc
import pytest

from shardplan.v1 import inference_pb2
from tests.soundness.plans.execution import execute
from tests.soundness.plans.graph import Graph
from tests.soundness.plans.planning import checked_plan
from tests.soundness.simulator import notation
from tests.soundness.simulator.layout import WrongAnswerError
from tests.soundness.simulator.requests import changed

FLASH, SDPA = "flash_attn", "scaled_dot_product_attention"
POLICIES = [inference_pb2.CHEAPEST, inference_pb2.PROPAGATE]


def attention(server, op, mesh, cuts, *, length=24, mask=None, frozen_q=False, **attrs):
    """One causal call with grouped heads. `cuts` are its result's batch, positions and heads."""

    def layout(batch, positions, heads):
        return (batch, positions, heads) if op == FLASH else (batch, heads, positions)

    def tensor(heads):
        return "x".join(map(str, (*layout(2, length, heads), 3)))

    g = Graph(server.rules, mesh, random.Random(0))
    g.request.context_parallel = True
    inputs = [g.parameter(tensor(4), frozen_q), g.parameter(tensor(2)), g.parameter(tensor(2))]
    if mask:
        inputs += ["", g.data(mask)] if op == FLASH else [g.parameter(mask)]
    out = g.op(op, *inputs, causal=True, **attrs)
    g.train(g.pin(out, f"[{','.join(layout(*cuts))},-]"))
    return g.finish()


def experts(server, mesh, tokens, stacks, *, count=6, length=10, frozen_x=False):
    """One block, with the given cuts on its tokens and on its experts."""
    g = Graph(server.rules, mesh, random.Random(0))
    g.request.expert_parallel = True
    g.request.policy = inference_pb2.PROPAGATE
    x = g.parameter(f"{length}x4 [{tokens},-]", frozen_x)
    up, down = (g.parameter(f"{count}x{shape} [{stacks},-,-]") for shape in ("4x6", "3x4"))
    ids, weights = g.data(f"{length}x2 int64"), g.parameter(f"{length}x2")
    biases = g.parameter(f"{count}x6"), g.parameter(f"{count}x4")
    g.train(g.op("moe_experts", x, up, down, ids, weights, *biases))
    return g.finish()


def owing(plan, kind):
    return [node for node in plan.nodes if kind in node.answer.obligations]


def executed(server, request):
    plan = checked_plan(server, request)
    execute(plan, server.rules)
    return plan


@pytest.mark.parametrize("window", [1, 5, 30])
def test_a_window_holds_across_the_cuts_of_the_sequence(server, window):
    plan = executed(server, attention(server, FLASH, (4,), ("-", "0", "-"), window=window))
    assert len(owing(plan, "BALANCE_QUERIES")) == 2


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("dropout", [0.0, 0.4])
@pytest.mark.parametrize("op", [FLASH, SDPA])
@pytest.mark.parametrize(
    ("mesh", "cuts", "group"),
    [
        ((4,), ("-", "0", "-"), (0,)),
        ((3,), ("-", "0", "-"), (0,)),
        ((2, 3), ("-", "10", "-"), (0, 1)),
        ((2, 2, 2), ("2", "0", "1"), (0,)),
    ],
    ids=str,
)
def test_attention_cut_along_the_sequence_is_sound(server, op, mesh, cuts, group, dropout, policy):
    request = attention(server, op, mesh, cuts, dropout=dropout)
    request.policy = policy
    forward, gradient = owing(executed(server, request), "BALANCE_QUERIES")
    assert (forward.op, gradient.op) == (op, op + "_grad")
    assert forward.answer.obligations["BALANCE_QUERIES"] == group


@pytest.mark.parametrize("op", [FLASH, SDPA])
def test_a_mask_of_keys_needs_no_swap(server, op):
    plan = executed(server, attention(server, op, (4,), ("-", "0", "-"), mask="2x1x1x24"))
    assert owing(plan, "BALANCE_QUERIES")


def test_a_gradient_that_is_not_needed_is_not_sent(server):
    swaps = executed(server, attention(server, SDPA, (2,), ("-", "0", "-"), frozen_q=True))
    sent = owing(swaps, "BALANCE_QUERIES")[1].answer.exchanges
    assert [exchange.what for exchange in sent] == ["q", "out", "out_grad"]
    routes = executed(server, experts(server, (2,), "0", "0", frozen_x=True))
    assert "x_grad" not in [sent.what for sent in owing(routes, "ROUTE_TOKENS")[1].answer.exchanges]


@pytest.mark.parametrize(
    "options",
    [{"length": 12}, {"mask": "24x24"}, {"return_softmax": True}, {"allowed": False}],
    ids=["unequal halves", "a mask with rows", "weights are returned", "not asked for"],
)
def test_queries_that_cannot_be_swapped_stay_whole(server, options):
    attrs = {name: value for name, value in options.items() if name != "allowed"}
    request = attention(server, FLASH, (4,), ("-", "0", "-"), **attrs)
    request.context_parallel = options.get("allowed", True)
    with pytest.raises(grpc.RpcError, match="but no strategy of"):
        checked_plan(server, request)


@pytest.mark.parametrize(
    ("mesh", "tokens", "stacks", "group", "summed"),
    [
        ((2,), "0", "0", (0,), []),
        ((4,), "0", "0", (0,), []),  # Shards are uneven, and one has no expert.
        ((2, 3), "01", "1", (1,), []),
        ((2, 3), "10", "1", (1,), []),
        ((2, 3), "01", "10", (0, 1), []),
        ((2, 3), "0", "01", (0,), [1]),
        ((2, 2, 2), "10", "21", (1,), [2]),
    ],
    ids=str,
)
def test_tokens_sent_to_experts_are_sound(server, mesh, tokens, stacks, group, summed):
    request = experts(server, mesh, tokens, stacks)
    forward, gradient = owing(executed(server, request), "ROUTE_TOKENS")
    for node in (forward, gradient):
        assert node.answer.obligations["ROUTE_TOKENS"] == group
        assert node.answer.inputs[0] == notation.placed(f"10x4 [{tokens},-]")
        assert not any(read.steps for read in node.reads[:3])
    assert [dim for dim, _ in forward.answer.outputs[0].placement.partial] == summed

    request.policy = inference_pb2.CHEAPEST
    executed(server, request)
    request.expert_parallel = False
    assert not owing(executed(server, request), "ROUTE_TOKENS")


@pytest.mark.parametrize("kind", ["BALANCE_QUERIES", "ROUTE_TOKENS"])
def test_every_exchange_is_needed(server, kind):
    if kind == "ROUTE_TOKENS":
        plan = checked_plan(server, experts(server, (2,), "0", "0"))
    else:
        plan = checked_plan(server, attention(server, FLASH, (2,), ("-", "0", "-")))
    assert len(owing(plan, kind)) == 2
    for node in owing(plan, kind):
        owed, listed = node.answer.obligations, node.answer.exchanges
        wrong = [{"exchanges": listed[:i] + listed[i + 1 :]} for i in range(len(listed))]
        wrong.append({"obligations": {other: owed[other] for other in owed if other != kind}})
        for change in wrong:
            broken = node._replace(answer=node.answer._replace(**change))
            nodes = [broken if other is node else other for other in plan.nodes]
            with pytest.raises(WrongAnswerError):
                execute(plan._replace(nodes=nodes), server.rules)


def block(server, mesh, length, width, count):
    """Attention with one key head and then experts, over one sequence that nothing pins.

    The nodes are added without running them, so the sizes may be real ones.
    """
    g = Graph(server.rules, mesh, random.Random(0))
    graph, heads = g.request.graph, 2

    def op(name, *inputs, outputs=1, **attrs):
        names = [f"{name}_{len(graph.nodes)}_{i}" for i in range(outputs)]
        graph.nodes.add(op=name, inputs=inputs, outputs=names).attrs.update(attrs)
        return names[0]

    def project(x, columns):
        return op("matmul", x, g.parameter(f"{width}x{columns} bfloat16"))

    x = g.data(f"{length}x{width} bfloat16")
    q, k, v = (
        op("reshape", project(x, n * width // heads), shape=[1, length, n, width // heads])
        for n in (heads, 1, 1)
    )
    x = op("reshape", op(FLASH, q, k, v, causal=True, dropout=0.1), shape=[length, width])
    up = g.parameter(f"{count}x{width}x{2 * width} bfloat16")
    down = g.parameter(f"{count}x{width}x{width} bfloat16")
    y = op("moe_experts", x, up, down, g.data(f"{length}x1 int64"), project(x, 1))
    g.request.training.loss = g.output(op("sum", op("square", y)))
    return g.request


def test_the_search_takes_both_where_they_win(server):
    plain = block(server, (8,), length=65536, width=1024, count=64)
    plain.cluster.links[0].bytes_per_second, plain.cluster.links[0].latency_seconds = 200e9, 1e-5
    plain.cluster.flops_per_second, plain.cluster.memory_bytes_per_second = 400e12, 2e12
    seconds = {}
    for context, expert in [(False, False), (True, False), (True, True)]:
        request = changed(plain)
        request.context_parallel, request.expert_parallel = context, expert
        plan = checked_plan(server, request)
        assert len(owing(plan, "BALANCE_QUERIES")) == 2 * context
        assert len(owing(plan, "ROUTE_TOKENS")) == 2 * expert
        seconds[context, expert] = plan.response.cost.seconds
    # Two heads keep only two of the eight processes busy.
    assert seconds[True, False] < seconds[False, False] / 2
    assert seconds[True, True] < seconds[True, False] * 0.95


def test_the_search_leaves_both_where_they_lose(server):
    request = block(server, (2,), length=64, width=64, count=2)
    request.cluster.links[0].bytes_per_second, request.cluster.links[0].latency_seconds = 1e9, 1e-3
    request.cluster.flops_per_second, request.cluster.memory_bytes_per_second = 400e12, 2e12
    request.context_parallel = request.expert_parallel = True
    assert not any(node.answer.exchanges for node in checked_plan(server, request).nodes)


def test_both_in_one_searched_plan_are_sound(server):
    request = block(server, (2, 2), length=16, width=4, count=4)
    request.context_parallel = request.expert_parallel = True
    for link in request.cluster.links:
        link.bytes_per_second, link.latency_seconds = 100, 0
    request.cluster.flops_per_second, request.cluster.memory_bytes_per_second = 1, 100
    plan = executed(server, request)
    assert owing(plan, "BALANCE_QUERIES") and owing(plan, "ROUTE_TOKENS")
