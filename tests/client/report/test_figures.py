"""The page's figures are the plan's."""

import collections
import math

import pytest

from shardplan import Graph, Mesh, Plan
from shardplan.v1.graph_pb2 import PlanGraphResponse
from tests.workloads import plan_request


def figures(page, selector):
    return page.each(f"{selector} data", "Number(e.value)")


def reshards_of(plan):
    operands = [reshard for node in plan.nodes for reshard in node.strategy.reshards]
    return operands + [output.reshard for output in plan.outputs]


def traffic_of(plan):
    """Calls, bytes and seconds by the page's words for the mesh dims and the collective."""
    collectives = [
        (step.kind.lower().replace("_", "-"), step)
        for reshard in reshards_of(plan)
        for step in reshard.steps
    ] + [(f"inside {node.op}", owed) for node in plan.nodes for owed in node.strategy.obligations]
    sums = collections.defaultdict(lambda: [0, 0, 0])
    for kind, sender in collectives:
        if sender.cost and sender.cost.collectives:
            total = sums["Over " + " ".join(f"m{dim}" for dim in sorted(sender.mesh_dims)), kind]
            total[0] += sender.cost.collectives
            total[1] += sender.cost.bytes_sent
            total[2] += sender.cost.seconds
    return sums


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("llama", {"training": True}),
        ("moe", {"training": True}),
        ("gpt", {"pins": "fsdp", "mesh": [16]}),
    ],
)
def test_totals_are_the_plans(client, show, model, options):
    request = plan_request(model, layers=4, **options)
    plan = client.plan_graph(request)
    page, cost = show(plan), plan.cost

    assert figures(page, "#time") == [
        cost.seconds,
        cost.compute_seconds,
        cost.communication_seconds,
    ]
    assert figures(page, "#gap") == [plan.lower_bound_seconds]
    peak, budget, stored, other = figures(page, "#memory")
    assert peak == stored + other == plan.peak_memory_bytes
    assert budget == request["cluster"]["memory_bytes"]
    shards = [client.locate_shards(plan.mesh, i.tensor, [0]) for i in plan.inputs if i.parameter]
    assert stored == sum(2 * math.prod(layout.shards[0].shape) for layout in shards)

    totals = [cost.collectives, cost.bytes_sent, cost.communication_seconds]
    assert figures(page, "#traffic .total") == pytest.approx(totals)
    rows = page.each(
        "#traffic .collective",
        """[e.parentNode.querySelector("th").textContent, e.firstChild.textContent,
            [...e.querySelectorAll("data")].map(d => Number(d.value))]""",
    )
    assert {(dims, kind): pytest.approx(row) for dims, kind, row in rows} == traffic_of(plan)

    assert sum(figures(page, ".group > summary")) == pytest.approx(cost.seconds)

    page.click("#reshards .more")
    seconds = figures(page, "#reshards td:last-child")
    assert seconds == sorted(seconds, reverse=True)
    assert sum(seconds) == pytest.approx(sum(r.cost.seconds for r in reshards_of(plan)))


def test_repeated_reshard_has_one_row(client, show):
    graph = Graph()
    x = graph.input("x", [64, 64], ["dp", None])
    for i in range(5):
        x = graph.op("matmul", [x, graph.input(f"fc{i}.w", [64, 64], ["dp", None], parameter=True)])
    graph.output(x)
    page = show(client.plan_graph(graph.request(Mesh.named(dp=4), policy="propagate")))
    (row,) = page.each("#reshards tbody tr")
    assert "fc{0..4} · for matmul" in row
    assert "5 times" in row


def test_reshards_are_matched_by_name_where_a_layer_has_another_op(client, show):
    graph = Graph()
    x = graph.input("x", [64, 64], ["dp", None])
    for layer in "h.0", "h.1", "h.2":
        if layer == "h.0":
            x = graph.op("relu", [x], name="h.0.extra")
        for name in "gate", "up":
            weight = graph.input(f"{layer}.{name}", [64, 64], ["dp", None], parameter=True)
            x = graph.op("matmul", [x, weight])
    graph.output(x)
    page = show(client.plan_graph(graph.request(Mesh.named(dp=4), policy="propagate")))
    assert page.each("#reshards .link") == ["gate", "up"]
    assert page.each("#reshards .what small") == ["h.{0..2} · for matmul"] * 2


@pytest.mark.parametrize(
    ("seconds", "bound", "time", "gap"),
    [
        (0.9997, 0.9997, "1.00 s", "0.00%"),
        (0.0100001, 0.01, "10.0 ms", "0.01%"),
        (2.5e-6, 2e-6, "2.50 µs", "25.00%"),
        (1234.0, 0.0, "1234 s", "Not known"),
        (0.0, 0.0, "0 s", "0.00%"),
    ],
)
def test_rounds_the_time_to_three_digits_and_the_gap_up(show, seconds, bound, time, gap):
    response = PlanGraphResponse(cost={"seconds": seconds}, lower_bound_seconds=bound)
    page = show(Plan(Mesh([2]), response))
    assert page.each("#time strong, #gap strong") == [time, gap]
    assert page.each("#model .empty") == ["The graph is empty."]


def test_says_what_a_plan_lacks(client, show):
    graph = Graph()
    graph.output(graph.op("relu", [graph.input("x", [8], [0])]))
    page = show(client.plan_graph(graph.request(Mesh([2]), policy="propagate")))
    assert page.each("h1") == ["Forward pass on a mesh of 2"]
    assert page.each("#gap strong") == ["Not known"]
    assert page.each("#memory .value") == ["32 B with no budget"]
    assert page.each(".empty") == ["No process sends anything.", "No reshard needs a collective."]
    assert page.each(".part > summary") == ["Tensors 1", "Forward 1"]


def test_graph_without_nodes_pays_for_its_output(client, show):
    graph = Graph()
    graph.output(graph.input("x", [8], [0]), [None])
    plan = client.plan_graph(graph.request(Mesh([2])))
    page = show(plan)
    assert page.each("#reshards .step") == ["all-gather m0"]
    assert figures(page, ".group > summary") == [plan.cost.seconds] != [0]
