"""What the search box finds, and where it shows that."""

import pytest

from shardplan import Graph, Mesh
from tests.client.report.test_model import TITLES, chain
from tests.client.report.test_steps import OPEN_ALL
from tests.workloads import plan_request


def count(page, query):
    page.type("[type=search]", query)
    return int(page.each("[role=status]")[0].split()[0])


def rows_with(plan, kind, mesh_dims=()):
    """The nodes that pay for such a step, be it for an operand or to make an output."""
    reshards = [(i, r) for i, node in enumerate(plan.nodes) for r in node.strategy.reshards]
    producers = {name: i for i, node in enumerate(plan.nodes) for name in node.outputs}
    reshards += [(producers[output.name], output.reshard) for output in plan.outputs]
    return {
        i
        for i, reshard in reshards
        for step in reshard.steps
        if step.kind == kind and set(mesh_dims) <= set(step.mesh_dims)
    }


@pytest.fixture(scope="module")
def unscoped(client):
    """Its ops and results say nothing of their layer, and 3 starts other layers' numbers."""
    request = plan_request("llama", layers=32, training=True)
    for node in request["graph"]["nodes"]:
        del node["scope"]
    return client.plan_graph(request)


def test_search_finds_rows_with_all_its_words(llama, show):
    page = show(llama)
    unfiltered = page.each(TITLES)

    page.type("[type=search]", "LAYER3.gate  Matmul_Grad")
    assert page.each("[role=status]") == ["1 match"]
    assert page.each(TITLES) == ["layer3"]
    assert page.each(".nodes b") == ["matmul_grad"]

    page.type("[type=search]", "flash_attn_grad ALL_TO_ALL")
    moving = [
        node
        for node in llama.nodes
        if node.op == "flash_attn_grad"
        and any(step.kind == "all_to_all" for r in node.strategy.reshards for step in r.steps)
    ]
    assert page.each("[role=status]") == [f"{len(moving)} matches"]

    page.type("[type=search]", "layer.*")
    assert page.each("[role=status]") == ["0 matches"]
    assert page.each(TITLES) == []

    page.press("Escape")
    assert page.each(TITLES) == unfiltered


def test_search_finds_ops_by_their_scope(llama, show):
    page = show(llama)
    page.type("[type=search]", "layer3.mlp swiglu_grad")
    assert page.each(TITLES) == ["layer3"]
    assert page.each(".nodes b") == ["swiglu_grad"]

    page.type("[type=search]", "mlp. swiglu_grad")
    assert page.each("[role=status]") == ["6 matches"]


def test_mesh_dim_belongs_to_the_collective_beside_it(unscoped, show):
    page = show(unscoped)
    outer, inner = (rows_with(unscoped, "all_to_all", [dim]) for dim in (0, 1))
    assert 0 < len(outer) < len(inner)
    assert count(page, "all-to-all m0") == count(page, "M0 all_to_all") == len(outer)
    assert count(page, "all-to-all m1") == len(inner)
    assert count(page, "all-to-all m0,m1") == len(rows_with(unscoped, "all_to_all", [0, 1]))
    both = rows_with(unscoped, "all_gather", [0]) & rows_with(unscoped, "all_gather", [1])
    assert count(page, "gather m0 gather m1") == len(both) > 0


def test_layer_is_found_by_its_name_however_that_is_written(unscoped, show):
    (layer,) = (
        range(section.first_node, section.first_node + section.node_count)
        for group in unscoped.summary.section_groups
        for section in group.sections
        if section.name == "layer3"
    )
    rows = rows_with(unscoped, "all_to_all")
    expected = sum(i in layer or unscoped.nodes[i].backward_of in layer for i in rows)
    page = show(unscoped)
    for name in "layer3.", "layer3", "layer 3", "Layer 03":
        assert count(page, f"{name} all-to-all") == expected > 0
        assert page.each(TITLES) == ["layer3"]

    page.type("[type=search]", "layer 3 q")
    assert page.each(TITLES) == ["layer3"]
    assert page.each(".inputs .link") == ["layer3.attention.q.weight"]


@pytest.mark.parametrize("query", ["h.1", "h 1", "layer 1", "gpt.h.1.", "h.1.weight"])
def test_number_matches_no_longer_number(client, show, query):
    page = show(chain(client, [f"gpt.h.{i}.weight" for i in range(13)]))
    page.type("[type=search]", query)
    assert page.each(TITLES) == ["gpt.h.1"]


def test_layer_does_not_match_the_next_one_that_reads_its_result(client, show):
    graph = Graph()
    x = graph.input("x", [8])
    for i in range(3):
        x = graph.op("relu", [x], name=f"h.{i}.out", scope=f"h.{i}")
    graph.output(graph.op("squeeze", [x], {"axis": []}, name="end"))
    page = show(client.plan_graph(graph.request(Mesh([2]), policy="propagate")))
    assert [count(page, query) for query in ("h.1", "h.1.out", "q", "sq", "eez")] == [1, 1, 0, 1, 1]


def test_group_keeps_its_heading_if_several_of_its_layers_match(client, show):
    names = [f"h.{i}.{'gain' if i in (1, 10, 11, 12) else 'weight'}" for i in range(13)]
    page = show(chain(client, names))
    page.type("[type=search]", "gain multiply_grad")
    assert page.each(TITLES) == ["h.{1..12}"]
    assert page.each(".group .title small")[0].endswith("matches in 4 of them")
    assert page.each("option") == ["1", "10", "11", "12"]


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize("scrolled", [0, 10**6], ids=["from above", "from below"])
def test_first_result_is_in_the_window(llama, show, width, scrolled):
    page = show(llama, width=width)
    page.type("[type=search]", "a")
    page.evaluate(OPEN_ALL)
    page.evaluate(f"scrollTo(0, {scrolled})")
    page.call("Input.insertText", text="dd")
    (box,) = page.each("#model > .heading", "e.getBoundingClientRect().bottom")
    assert 0 < box <= page.each(".group", "e.getBoundingClientRect().top")[0] < 450


def test_search_leads_to_the_stage_that_has_the_layer(pipelined, show):
    page = show(pipelined)
    page.click("#stages tbody tr:last-child button")
    assert count(page, "layer 0 qkv") == 0
    (offer,) = page.each("#elsewhere button")
    page.click("#elsewhere button")
    assert page.each(TITLES) == ["layer0"]
    assert offer == f"{page.each('[role=status]')[0].split()[0]} in stage 0"
