"""The page's figures are the plan's."""

import collections
import copy
import gzip

import pytest

from shardplan import Graph, Mesh, Plan
from shardplan.torch import load_plan
from shardplan.v1.graph_pb2 import PlanGraphResponse
from shardplan.v1.summary_pb2 import PlanSummary
from tests.support.server_process import REPOSITORY_ROOT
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
    assert figures(page, "#memory") == [plan.peak_memory_bytes, request["cluster"]["memory_bytes"]]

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


def kinds(page, card):
    row = "[e.firstChild.textContent, Number(e.querySelector('data').value)]"
    return dict(page.each(f"{card} li", row))


def test_time_and_memory_by_kind_are_the_summarys(llama, show):
    plan = Plan(llama.mesh, copy.deepcopy(llama.response))
    summary = plan.response.summary
    # Each kind gets a figure of its own, whatever this plan has of it.
    for field in summary.time.DESCRIPTOR.fields:
        getattr(summary.time, field.name).seconds = field.number
    summary.memory.MergeFrom(
        PlanSummary.Memory(
            weights_bytes=1,
            gradients_bytes=2,
            optimizer_state_bytes=3,
            activations_bytes=4,
            copies_bytes=5,
            buffers_bytes=6,
        )
    )
    page = show(plan)
    assert kinds(page, "#time-kinds") == {
        "Forward kernels": 1,
        "Backward kernels": 2,
        "Resharding weights": 3,
        "Resharding gradients": 4,
        "Resharding activations": 5,
        "Recomputation": 6,
        "Optimizer": 7,
        "Between stages": 8,
    }
    assert kinds(page, "#memory-kinds") == {
        "Weights": 1,
        "Gradients": 2,
        "Optimizer state": 3,
        "Activations": 4,
        "Copies": 5,
        "Buffers": 6,
    }


@pytest.mark.parametrize("before", [0, 2])
def test_peak_leads_to_its_op(client, show, before):
    graph = Graph()
    x = graph.input("x", [8])
    for _ in range(before):
        x = graph.op("relu", [x], scope="h.0")
    x = graph.op("concat", [x] * 4, name="h.1.wide", scope="h.1.mlp")
    graph.output(x)
    plan = client.plan_graph(graph.request(Mesh([2]), policy="propagate"))
    page = show(plan)
    assert page.each("#memory p:last-child") == ["Reached at concat in h.1.mlp, which makes wide."]
    assert list(kinds(page, "#memory-kinds")) == ["Activations"]
    page.click("#memory .link")
    assert page.each("dialog h2") == ["h.1.wide"]
    assert "In h.1.mlp" in page.each("dialog .note")


def test_draws_a_plan_file_of_the_release(show, tmp_path):
    stored = REPOSITORY_ROOT / "tests/client/bridge/release/transformer.json.gz"
    (tmp_path / "plan.json").write_bytes(gzip.decompress(stored.read_bytes()))
    plan = load_plan(tmp_path / "plan.json")
    page = show(plan)
    assert figures(page, "#memory")[0] == plan.peak_memory_bytes
    assert page.each("h1")[0].startswith("Training step on ")
    assert page.each("#memory-kinds, #memory-curve, #memory p:not(.value), .parallelism") == []
    assert sum(kinds(page, "#time-kinds").values()) == pytest.approx(plan.cost.seconds)
    assert sum(figures(page, "#traffic .collective td:nth-child(2)")) == plan.cost.collectives > 0
    assert sum(figures(page, ".group > summary")) == pytest.approx(plan.cost.seconds)
    titles = page.each(".group h3")
    assert len(titles) == len(plan.summary.section_groups)
    assert all(titles)


def test_repeated_reshard_has_one_row(client, show):
    graph = Graph()
    x = graph.input("x", [64, 64], ["dp", None])
    for i in range(5):
        x = graph.op("matmul", [x, graph.input(f"fc{i}.w", [64, 64], ["dp", None], parameter=True)])
    graph.output(x)
    page = show(client.plan_graph(graph.request(Mesh.named(dp=4), policy="propagate")))
    (row,) = page.each("#reshards tbody tr")
    assert "fc* · for matmul" in row  # Of two groups, since the last layer makes the output.
    assert "5 times" in row


def test_reshard_that_only_some_layers_have_names_them(client, show):
    graph = Graph()
    x = graph.input("x", [64, 64], ["dp", None])
    for i in range(6):
        weight = graph.input(f"fc{i}.w", [64, 64], ["dp" if i > 1 else None, None], parameter=True)
        x = graph.op("matmul", [x, weight])
    graph.output(x)
    page = show(client.plan_graph(graph.request(Mesh.named(dp=4), policy="propagate")))
    assert page.each("#reshards .what small") == ["fc{2..4}, fc5 · for matmul"]


def test_reshards_are_matched_by_name_where_a_layer_has_another_op(client, show):
    graph = Graph()
    x = graph.input("x", [64, 64], ["dp", None])
    for layer in "h.0", "h.1", "h.2":
        if layer == "h.0":
            x = graph.op("relu", [x], scope=layer)
        for name in "gate", "up":
            weight = graph.input(f"{layer}.{name}", [64, 64], ["dp", None], parameter=True)
            x = graph.op("matmul", [x, weight], scope=layer)
    graph.output(x)
    page = show(client.plan_graph(graph.request(Mesh.named(dp=4), policy="propagate")))
    assert page.each("#reshards .link") == ["gate", "up"]
    assert page.each("#reshards .what small") == ["h.* · for matmul"] * 2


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
    assert page.each("h1") == ["Forward pass of a model with no parameters"]
    assert page.each("#gap strong") == ["Not known"]
    assert page.each("#memory .value") == ["32 B with no budget"]
    assert page.each(".empty") == ["No process sends anything.", "No reshard needs a collective."]
    assert page.each(".part > summary") == ["Tensors 1", "Forward 1"]


def test_largest_budget_is_none(show):
    plan = Plan(Mesh([2]), PlanGraphResponse(peak_memory_bytes=8, memory_budget_bytes=2**63 - 1))
    assert show(plan).each("#memory .value") == ["8 B with no budget"]


def test_graph_without_nodes_pays_for_its_output(client, show):
    graph = Graph()
    graph.output(graph.input("x", [8], [0]), [None])
    plan = client.plan_graph(graph.request(Mesh([2])))
    page = show(plan)
    assert page.each("#reshards .step") == ["all-gather m0"]
    assert figures(page, ".group > summary") == [plan.cost.seconds] != [0]
    assert page.each("#memory p:last-child") == ["Reached before the first op."]
