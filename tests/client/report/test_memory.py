"""Memory over the step: the summary's curve, and its chart."""

import pytest

from shardplan import Graph, Mesh
from tests.client.report.test_figures import figures


def by_kind(memory):
    return [size for field, size in memory.ListFields() if field.name != "node"]


def total(memory):
    return sum(by_kind(memory))


def test_curve_has_what_is_held_at_each_node(client):
    graph = Graph()
    x, weight = graph.input("x", [10]), graph.input("w", [10], [0], parameter=True)
    wide = graph.op("concat", [x] * 4)
    graph.output(graph.op("relu", [graph.op("sum", [wide])]))
    graph.output(weight)
    curve = client.plan_graph(graph.request(Mesh([2]), policy="propagate")).summary.memory_curve
    # The input stays, and every result goes after its last read.
    assert [point.activations_bytes for point in curve] == [40 + 160, 40 + 160 + 4, 40 + 4 + 4]
    assert [(point.node, point.weights_bytes) for point in curve] == [(0, 20), (1, 20), (2, 20)]


def test_curve_has_a_point_in_each_run_and_the_peak_among_them(llama, pipelined):
    for plan in llama, *(stage.plan for stage in pipelined.pipeline.stages):
        curve, nodes = plan.summary.memory_curve, len(plan.nodes)
        assert len(curve) == 64
        for run, point in enumerate(curve):
            assert run * nodes // 64 <= point.node < (run + 1) * nodes // 64
        assert max(curve, key=total) == plan.summary.memory
        assert total(plan.summary.memory) == plan.peak_memory_bytes
        assert len({(point.weights_bytes, point.optimizer_state_bytes) for point in curve}) == 1


def test_chart_stacks_the_curve_and_reads_out_any_point(llama, show):
    page, curve = show(llama), llama.summary.memory_curve
    assert page.each(".chart .budget") == []  # It is far above the peak.
    tops = page.each(".chart path", "e.getAttribute('d').match(/[\\d.]+(?=h)/g).map(Number)")
    scale = llama.peak_memory_bytes
    assert [1 - y for y in tops[0]] == pytest.approx([total(x) / scale for x in curve], abs=1e-4)
    assert [1 - y for y in tops[-1]] == pytest.approx(
        [curve[0].weights_bytes / scale] * 64, abs=1e-4
    )
    assert page.each(".passes span") == ["Forward", "Backward"]
    assert figures(page, "#memory-curve .keys")[0] == llama.peak_memory_bytes

    (box,) = page.each(".chart", "(e.scrollIntoView(), e.getBoundingClientRect().toJSON())")
    x = box["x"] + box["width"] * 10.5 / 64
    page.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=box["y"] + 20)
    whole, *parts = figures(page, "#memory-curve .keys")
    assert whole == total(curve[10]) != llama.peak_memory_bytes
    assert sorted(filter(None, parts)) == sorted(by_kind(curve[10]))
