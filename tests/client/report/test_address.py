"""The address says what is shown, so a reader can share it and go back."""

import pytest

from shardplan import Graph, Mesh
from tests.client.report.test_steps import OPEN_ALL

PANEL = "dialog[open] :is(h2, h3, .words, #block)"


@pytest.fixture(scope="module")
def odd_names(client):
    """A recomputed result has the name of the first, and a result may have none."""
    graph = Graph()
    x = graph.input("a&b=#c %+", [8, 4], [0, None], parameter=True)
    y = graph.op("tanh", [x], name="twice", recompute=True)
    graph.node("relu", [y], [None])
    graph.output(graph.op("mean", [graph.op("tanh", [y], recompute=True)], name="loss"))
    graph.output(x, [None, None])
    return client.plan_graph(graph.request(Mesh([2]), policy="propagate", loss="loss"))


def test_every_tensor_has_an_address_of_its_own(odd_names, show):
    page = show(odd_names)
    page.evaluate(OPEN_ALL)
    opened = f"""(e.click(), [location.hash, e.textContent,
        [...document.querySelectorAll("{PANEL}")].map((part) => part.textContent)])"""
    links = page.each("#model .link", opened)
    assert len({fragment for fragment, _, _ in links}) == len(links)
    names = [name for _, name, _ in links]
    assert names.count("twice") == 2 and "(unnamed)" in names
    for fragment, name, panel in links:
        if name in ("twice", "(unnamed)", "a&b=#c %+"):
            assert show(odd_names, fragment=fragment).each(PANEL) == panel != []


def test_address_keeps_the_placement_and_the_process(odd_names, show):
    page = show(odd_names)
    page.click(".inputs .link")
    page.click(".choices label:last-child input")
    page.type(".process input", "1")
    panel = page.each(PANEL)
    assert "m0 holds 2 copies" in panel
    page = show(odd_names, fragment=page.evaluate("location.hash"))
    assert page.each(PANEL) == panel
    assert page.each(".grid [aria-current] small") == ["1"]


def test_process_that_does_not_exist_has_no_block_in_any_placement(odd_names, show):
    page = show(odd_names)
    page.click(".inputs .link")
    page.type(".process input", "2")
    page.click(".choices label:last-child input")
    assert page.each("#block, .grid [aria-current]") == ["The mesh has no such process."]
    page.click(".grid td[title]")
    assert page.each("#block p")[0].startswith("It holds block B0: 8")


def test_back_retraces_the_tensors_and_then_closes_the_panel(llama, show):
    page = show(llama)
    page.type("[type=search]", "layer2.up.weight")
    page.click(".inputs .link")
    page.click("dialog .muted .link")
    page.press("Escape")
    for expected in ["layer2.up.weight@GRAD"], ["layer2.up.weight"], []:
        page.back()
        assert page.each("dialog[open] h2") == expected
    assert page.each(".inputs .link") == ["layer2.up.weight"]


def test_address_keeps_the_stage_and_the_search(pipelined, show):
    page = show(pipelined)
    for stage in 1, 2:
        page.click(f"#stages tbody tr:nth-child({stage}) button")
        page.type("[type=search]", "qkv.weight")
        page.click(".inputs .link")
        shown = page.each(f"#stage > .heading h2, .group h3, {PANEL}")
        page = show(pipelined, fragment=page.evaluate("location.hash"))
        assert page.each(f"#stage > .heading h2, .group h3, {PANEL}") == shown
        page.press("Escape")


@pytest.mark.parametrize("fragment", ["#tensor=<b>&stage=9", "#tensor=mask&of=length&repeat=-1"])
def test_address_of_nothing_says_so(pipelined, show, fragment):
    page = show(pipelined, fragment=fragment)
    assert page.each("dialog[open] p") == ["This plan has no such tensor."]
    assert len(page.each("#stage")) == 1
