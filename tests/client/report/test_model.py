"""Folding and paging through the model."""

import pytest

from shardplan import Graph, Mesh
from tests.workloads import plan_request

MESH = Mesh.named(dp=2, tp=2)
TITLES = ".group h3"


def chain(client, weights, cuts=lambda name: [None]):
    """The plan of multiplying by each weight in turn, in its module, then of a loss."""
    graph = Graph()
    x = graph.input("x", [8, 8], ["dp", "tp"])
    for name in weights:
        weight, scope = graph.input(name, [8], cuts(name), parameter=True), name.rpartition(".")[0]
        x = graph.op("multiply", [graph.op("relu", [x], scope=scope), weight], scope=scope)
    graph.output(graph.op("mean", [x], name="loss"))
    return client.plan_graph(graph.request(MESH, policy="propagate", loss="loss"))


@pytest.mark.parametrize(
    ("pattern", "title"),
    [
        ("model.layers.{}.mlp.up_proj.weight", "model.layers.{1..11}"),
        ("gpt2.h.{}.ln_1.weight", "gpt2.h.{1..11}"),
        ("block{:02}_fc2.weight", "block{01..11}"),
    ],
)
def test_layers_fold_by_the_number_in_their_names(client, show, pattern, title):
    page = show(chain(client, map(pattern.format, range(12))))
    # The first layer has no gradient to pass on.
    assert page.each(TITLES)[2:] == [title, "mean"]
    assert page.each(".group .count") == ["\N{MULTIPLICATION SIGN} 11"]


def test_layers_that_are_placed_differently_stay_apart(client, show):
    names = [f"layers.{i}.weight" for i in range(14)]
    odd_ones = {names[4], names[9]}
    page = show(chain(client, names, lambda name: ["tp" if name in odd_ones else None]))
    assert page.each(TITLES) == [
        "Inputs",
        "layers.0",
        "layers.{1..3,5..8,10..13}",
        "layers.{4,9}",
        "mean",
    ]
    assert page.each(".group .title small")[3].endswith("rows unlike layers.{1..3,5..8,10..13}")
    marked = "[...e.getAttribute('d').matchAll(/M(\\d+)/g)].map((found) => Number(found[1]))"
    assert page.each(".strip .members", marked) == [
        [0],
        [1, 2, 3, 5, 6, 7, 8, 10, 11, 12, 13],
        [4, 9],
    ]

    page.type("[type=search]", "layers.9.weight")
    assert page.each(".inputs .what .link") == ["layers.9.weight"]
    assert page.each(".inputs .tag") == ["differs"]
    assert page.each(".inputs .notation > span") == ["[tp]"]


def test_every_other_layer_is_written_with_a_step(client, show):
    names = [f"h.{i}.weight" for i in range(12)]
    page = show(chain(client, names, lambda n: ["tp" if names.index(n) % 2 else None]))
    assert page.each(TITLES) == ["Inputs", "h.0", "h.{1..11..2}", "h.{2..10..2}", "mean"]


def test_ops_without_parameters_stay_with_their_layer(client, show):
    request = plan_request("mlp", layers=4, tiny=True, pins="data") | {"policy": "PROPAGATE"}
    page = show(client.plan_graph(request))
    assert page.each(TITLES) == ["Inputs", "layer{0..3}", "loss"]


def test_graph_without_scopes_goes_by_its_parameters(client, show):
    request = plan_request("llama", layers=4, tiny=True, pins="data") | {"policy": "PROPAGATE"}
    for node in request["graph"]["nodes"]:
        del node["scope"]
    page = show(client.plan_graph(request))
    assert page.each(TITLES) == ["Inputs", "embedding", "layer{0..3}", "norm, head"]


def test_other_sections_go_by_their_modules(client, show):
    ends = ["bert.embeddings.words.weight", "bert.embeddings.norm.weight"], ["norm.w", "head.w"]
    page = show(chain(client, [*ends[0], "bert.layer.0.weight", *ends[1]]))
    assert page.each(TITLES) == [
        "Inputs",
        "bert.embeddings.words, bert.embeddings.norm",
        "bert.layer.0",
        "norm, head",
    ]


def test_group_shows_the_names_of_any_member(client, show):
    page = show(chain(client, [f"h.{i}.weight" for i in range(5)]))
    page.each("select", "(e.value = '3', e.dispatchEvent(new Event('change')))")
    page.click(".member + div .link")
    assert page.each("dialog h2") == ["h.3.weight"]


def test_every_op_has_a_row(llama, show):
    page = show(llama)
    page.evaluate("""(async () => {
      for (let closed; (closed = document.querySelector("details:not([open])")); ) {
        closed.open = true;
        await new Promise((resolve) => closed.addEventListener("toggle", resolve));
      }
    })()""")
    page.each(".more:not([hidden])", "e.click()")
    rows = page.each(
        ".group",
        """e.querySelectorAll(".nodes tbody tr").length *
           (e.querySelector("select")?.length ?? 1)""",
    )
    assert sum(rows) == len(llama.nodes)


@pytest.mark.parametrize(("count", "layered"), [(10_000, True), (1_000, False)])
def test_large_model_with_nothing_to_fold_is_drawn_on_demand(client, show, count, layered):
    graph = Graph()
    for i in range(count):
        x = graph.input(f"w{i}", [i + 1], parameter=layered)
        graph.op("relu", [x], name=f"y{i}!")
    graph.output("y0!")
    plan = client.plan_graph(graph.request(MESH, policy="propagate"))
    page = show(plan)
    assert len(page.each("*", "0")) < 2000

    page.type("[type=search]", "relu")
    assert page.each("[role=status]") == [f"{count:,} matches"]
    listed = ".group" if layered else ".nodes tbody tr"
    before = len(page.each(listed, "0"))
    page.click(".groups + .more" if layered else ".nodes + .more")
    assert len(page.each(listed, "0")) == before + 100

    page.type("[type=search]", f"y{count - 1}!")
    assert page.each(".nodes .link") == [f"y{count - 1}!"]
