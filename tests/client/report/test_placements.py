"""What is drawn on the mesh agrees with the server's LocateShards."""

import math

import pytest

from shardplan import Graph, Mesh, Tensor


def inspect(client, show, mesh, tensor):
    graph = Graph()
    graph.output(graph.input("x", tensor.shape, tensor.cuts))
    page = show(client.plan_graph(graph.request(mesh, policy="propagate")))
    page.click(".inputs .link")
    return page


def extents(shard):
    return [f"{at}:{at + size}" for at, size in zip(shard.offset, shard.shape, strict=True)]


@pytest.mark.parametrize(
    ("mesh", "tensor", "cells"),
    [
        (Mesh([4]), Tensor([5], [0]), 4),
        (Mesh([2, 2], process_ids=[7, 2**60 + 1, 0, 3]), Tensor([10, 3], [(1, 0), None]), 4),
        (Mesh([2, 3, 2]), Tensor([7, 1, 5], [2, None, 1]), 12),
        (Mesh([64, 2, 4, 8]), Tensor([1000, 30], [(3, 0), 1]), 128),
        (Mesh([4096]), Tensor([2**55 + 1], [0]), 16),
    ],
)
def test_each_cell_names_its_process_and_block(client, show, mesh, tensor, cells):
    page = inspect(client, show, mesh, tensor)
    drawn = page.each(
        ".grid td[title]", "[e.lastChild.textContent, e.title, e.firstChild.innerText]"
    )
    assert len(drawn) == cells
    shards = client.locate_shards(mesh, tensor, [int(process) for process, _, _ in drawn]).shards
    labels = set()
    for shard, (_, title, label) in zip(shards, drawn, strict=True):
        held = f"[{', '.join(extents(shard))}]" if math.prod(shard.shape) else "nothing"
        assert title == f"Process {shard.process_id}: {held}"
        labels.add((held, label))
    assert len(labels) == len(dict(labels)) == len({label for _, label in labels})


def test_any_process_of_a_large_mesh_can_be_asked_for(client, show):
    mesh, tensor = Mesh([64, 64]), Tensor([1000, 100], [1, 0])
    page = inspect(client, show, mesh, tensor)
    page.type(".process input", "2345")
    (shard,) = client.locate_shards(mesh, tensor, [2345]).shards
    assert page.each("#block code", "e.textContent.split(' ')[0]") == extents(shard)
    assert page.each(".grid [aria-current] small") == ["2345"]

    page.type(".process input", "4096")
    assert page.each("#block") == ["The mesh has no such process."]
    assert page.each(".grid [aria-current], .grid .alike") == []


@pytest.mark.parametrize(
    ("cuts", "rows", "columns", "shades"),
    [([None], 1, 1, 1), ([0], 2, 1, 2), ([1], 1, 4, 4), ([(0, 1)], 2, 4, 8)],
)
def test_glyph_has_a_patch_for_each_block(client, show, cuts, rows, columns, shades):
    page = inspect(client, show, Mesh([2, 4]), Tensor([8], cuts))
    counts = [
        len(set(page.each(".inputs .glyph rect", f"e.getAttribute('{name}')")))
        for name in ("y", "x", "fill-opacity")
    ]
    assert counts == [rows, columns, shades]


def test_panel_leads_from_a_parameter_to_its_gradient_and_uses(llama, show):
    page = show(llama)
    page.type("[type=search]", "layer2.up.weight")
    page.click(".inputs .link")
    assert page.each("dialog .uses li > span:first-child > bdi") == ["matmul", "matmul_grad"]
    page.click("dialog .muted .link")
    assert page.each("dialog h2") == ["layer2.up.weight@GRAD"]
    assert page.each("dialog h3")[0].startswith("Produced by matmul_grad")


def test_partial_sum_is_shown_until_it_is_reduced(client, show):
    graph = Graph()
    x, w = graph.input("x", [8, 6], ["dp", "tp"]), graph.input("w", [6, 4], ["tp", None])
    graph.output(graph.op("matmul", [x, w], name="y"))
    page = show(client.plan_graph(graph.request(Mesh.named(dp=2, tp=3), policy="propagate")))
    assert page.each(".nodes .partial + .notation > span") == ["[dp,-] sum(tp)"]

    page.click(".nodes .link")
    cut = "dp cuts tensor dim 0 into 2"
    assert page.each(".words li") == [cut, "tp holds 3 partial values, to reduce by sum"]
    assert page.each(".grid .partial b") == ["B0"] * 3 + ["B1"] * 3

    page.click(".choices label:last-child input")
    assert page.each(".words li") == [cut, "tp holds 3 copies"]
    assert page.each(".grid .partial") == []
