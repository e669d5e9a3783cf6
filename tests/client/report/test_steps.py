"""The page for a step with microbatches, recomputation, overlap or stages."""

import copy
import re

import pytest

from shardplan import Graph, Mesh, Plan
from tests.client.report.test_figures import figures, kinds, reshards_of
from tests.client.report.test_page import OVERFLOWS
from tests.workloads import plan_request

OPEN_ALL = """(async () => {
  for (let closed; (closed = document.querySelector("details:not([open])")); ) {
    closed.open = true;
    await new Promise((resolve) => closed.addEventListener("toggle", resolve));
  }
})()"""


@pytest.fixture(scope="module")
def accumulating(client):
    request = plan_request("llama", layers=4, training=True, pins="fsdp")
    request["training"] |= {"microbatches": 4, "overlap": True}
    for node in request["graph"]["nodes"]:
        if node["op"] == "swiglu":
            node["recompute"] = "ALWAYS"
    return client.plan_graph(request)


def rows_of_ops(page):
    page.evaluate(OPEN_ALL)
    page.each(".more:not([hidden])", "e.click()")
    count = (
        'e.querySelectorAll(".nodes tbody tr").length * (e.querySelector("select")?.length ?? 1)'
    )
    return sum(page.each(".group", count))


def test_hidden_time_is_set_apart(accumulating, show):
    page, cost = show(accumulating), accumulating.cost
    assert cost.hidden_seconds > 0
    assert figures(page, "#time") == [
        cost.seconds,
        cost.compute_seconds,
        cost.communication_seconds,
        cost.hidden_seconds,
    ]
    assert sum(page.each("#time .bar > span", "parseFloat(e.style.width)")) == pytest.approx(
        100, rel=1e-4
    )
    by_kind = kinds(page, "#time-kinds")
    assert by_kind.keys() >= {"Recomputation", "Optimizer"}
    assert sum(by_kind.values()) == pytest.approx(cost.seconds + cost.hidden_seconds)
    assert sum(kinds(page, "#memory-kinds").values()) == accumulating.peak_memory_bytes
    assert "do not overlap" not in page.each("#summary .note")[0]
    assert "4 microbatches" in page.each("header")[0]


def test_reshards_count_as_often_as_they_run(accumulating, show):
    page = show(accumulating)
    page.each("#reshards .more", "e.click()")
    reshards = [x for x in reshards_of(accumulating) if x.cost.collectives]
    assert {x.once for x in reshards} == {False, True}
    expected = sum(x.cost.seconds * (1 if x.once else 4) for x in reshards)
    assert sum(figures(page, "#reshards td:last-child")) == pytest.approx(expected)
    assert "once a step, overlapped" in page.each("#reshards .how small")


def test_levels_and_replays_are_the_summarys(accumulating, show):
    page, summary = show(accumulating), accumulating.summary
    assert page.each(
        "#zero tbody tr", "[e.firstChild.textContent, e.querySelector('b').textContent]"
    ) == [
        [group.names, f"ZeRO-{group.zero_level}"]
        for group in summary.input_groups
        if group.HasField("zero_level")
    ]
    assert page.each("#replays td.what") == ["swiglu"]
    assert figures(page, "#replays") == [4, summary.replays[0].cost.seconds]
    assert rows_of_ops(page) == len(accumulating.nodes)
    page.type("[type=search]", "recomputed swiglu")
    assert page.each("[role=status]") == ["4 matches"]


def test_given_gradients_are_marked(client, show):
    graph = Graph()
    x = graph.op("relu", [graph.input("data", [8], needs_gradient=True)], name="x")
    graph.output(x)
    graph.output(graph.op("tanh", [x], name="y"))
    plan = client.plan_graph(graph.request(Mesh([2]), output_gradients=["x", "y"]))
    page = show(plan)
    assert rows_of_ops(page) == len(plan.nodes)
    assert page.each(".nodes .tag") == ["given"] * 2


def test_missed_gap_is_said(llama, show):
    for missed in False, True:
        plan = Plan(llama.mesh, copy.deepcopy(llama.response))
        plan.response.gap_missed = missed
        assert ("The requested gap was missed" in show(plan).each("#gap")[0]) == missed


def test_pipeline_shows_its_stages_and_transfers(pipelined, client, show):
    page, pipeline = show(pipelined), pipelined.pipeline
    stages = [stage.plan for stage in pipeline.stages]
    assert figures(page, "#time")[-1] == pipelined.cost.idle_seconds > 0
    assert figures(page, "#memory")[0] == pipelined.peak_memory_bytes
    assert figures(page, "#stages") == [
        figure
        for stage in stages
        for figure in (stage.cost.seconds, stage.peak_memory_bytes, stage.cost.bytes_sent)
    ]
    assert f"{pipeline.bubble:.1%} bubble" in page.each("#stages .heading")[0]
    assert page.each("#stages .note") == [
        "embedding is stored by chunks 0, 3, which sum its gradient once a step."
    ]
    sends = {
        stages[pipeline.chunks[x.from_chunk].stage].outputs[x.output].send.seconds
        for x in pipeline.transfers
    }
    assert set(figures(page, "#transfers td:last-child")) == sends

    # The tied table counts once.
    whole = client.plan_graph(
        plan_request("gpt", layers=7) | {"policy": "PROPAGATE", "cluster": {}}
    )
    assert page.each("h1") == [f"Training step of {whole.response.description.model}"]


def test_each_stage_can_be_chosen(pipelined, show):
    page, stages = show(pipelined), [stage.plan for stage in pipelined.pipeline.stages]
    busiest = max((0, 1), key=lambda stage: stages[stage].cost.seconds)
    assert page.each("#stage > .heading h2, [aria-pressed=true]") == [f"Stage {busiest}"] * 2
    for number, stage in enumerate(stages):
        page.click(f"#stages tbody tr:nth-child({number + 1}) button")
        assert page.each("#stage > .heading h2") == [f"Stage {number}"]
        assert sum(kinds(page, "#time-kinds").values()) == pytest.approx(stage.cost.seconds)
        assert sum(kinds(page, "#memory-kinds").values()) == stage.peak_memory_bytes
        calls = figures(page, "#traffic .collective td:nth-child(2)")
        assert sum(calls) == stage.cost.collectives
        assert rows_of_ops(page) == len(stage.nodes)
        page.each(".link[aria-haspopup]", "e.click()")
        page.press("Escape")
    assert not show(pipelined, width=360).evaluate(OVERFLOWS)


@pytest.mark.parametrize("chunks", [1, 2])
def test_schedule_draws_each_pass_when_the_server_runs_it(client, show, chunks):
    request = plan_request("mlp", layers=11, mesh=[4], training=True) | {"cluster": {}}
    pipeline = {"mesh_dim": 0, "virtual_stages": chunks}
    request["training"] |= {"microbatches": 8, "pipeline": pipeline}
    plan = client.plan_graph(request)
    page = show(plan)
    (seconds,) = figures(page, "#schedule")
    # The step also has the optimizer's time, and is never quicker than the cost model's formula.
    assert 0.9 * plan.cost.seconds < seconds <= plan.cost.seconds

    for direction in "forward", "backward":
        drawn = "".join(page.each(f".lanes .{direction}", "e.getAttribute('d')"))
        boxes = [[float(x) for x in box] for box in re.findall(r"M(\S+) (\d)\.08H(.*?)v", drawn)]
        assert len(boxes) == 8 * 4 * chunks
        for stage in range(4):
            busy = sum(end - start for start, lane, end in boxes if lane == stage)
            passes = [getattr(x, f"{direction}_seconds") for x in plan.pipeline.chunks[stage::4]]
            assert busy / 1000 * seconds == pytest.approx(8 * sum(passes), rel=0.01)
