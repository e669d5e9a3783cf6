"""The page as a file: what it may do, what names may do to it, and how it is used."""

import math
import re
import subprocess

import pytest

from shardplan import Graph, Mesh
from tests.client.report.browser import chromium_command

NAMES = [
    "</script><script>document.title = 'taken'</script>",
    "<!--<script>",
    "<img src=x onerror=alert(1)>",
    "\"'`\\ &amp;",
    "a\N{LINE SEPARATOR}b\nc\0",
    "${data} ${script} $& $1 {0} @js@",
    "__proto__",
    "constructor",
    "重み.7.🙂",
    "9" * 50_000,
]
OVERFLOWS = "document.documentElement.scrollWidth > innerWidth"


def test_names_stay_text(client, show):
    graph = Graph(NAMES[0])
    weights = [graph.input(name, [4], [0], parameter=True) for name in NAMES]
    graph.output(graph.op("add_n", weights, name="toString"), [None])
    page = show(client.plan_graph(graph.request(Mesh([2], NAMES[:1]), policy="propagate")))

    title = f"Forward pass of {NAMES[0]} with 40 parameters"
    assert page.evaluate("document.title") == f"{title} · shardplan"
    assert page.each("h1, dt") == [title, NAMES[0]]
    opened = """(e.click(), [document.querySelector("dialog h2").textContent,
                             document.querySelectorAll("script, img").length])"""
    assert page.each(".inputs .link", opened) == [[name, 2] for name in NAMES]
    assert not page.evaluate(OVERFLOWS)

    page.press("Escape")
    page.type("[type=search]", "<img src")
    assert page.each(".inputs .link") == [NAMES[2]]


@pytest.mark.parametrize("suffix", ["", ".0"], ids=["no layer", "layer"])
def test_scopes_stay_text(client, show, suffix):
    graph = Graph()
    x = graph.input("x", [4], [0])
    scopes = [name + suffix for name in NAMES[:3]]
    for scope in scopes:
        x = graph.op("softmax", [x], scope=scope)
    graph.output(x)
    page = show(client.plan_graph(graph.request(Mesh([2]), policy="propagate")))

    assert ", ".join(page.each(".group h3")[1:]) == ", ".join(scopes)
    page.click(".nodes .link")
    assert f"In {scopes[0]}" in page.each("dialog .note")
    assert len(page.each("script, img")) == 2


def test_attribute_may_be_infinite(client, show):
    graph = Graph()
    x = graph.op("clip", [graph.input("x", [4])], {"min": 0, "max": 1})
    graph.output(x)
    request = graph.request(Mesh([2]))
    request.graph.nodes[0].attrs["max"] = math.inf
    plan = client.plan_graph(request)
    page = show(plan)
    page.click(".nodes .link")
    assert 'max="inf", min=0' in page.each("dialog .note")
    assert plan.response.nodes[0].node.attrs["max"] == math.inf


def test_page_loads_nothing_and_may_not(llama, show, browser, tmp_path):
    page = show(llama)
    requested = [event["request"]["url"] for event in page.events("Network.requestWillBeSent")]
    assert requested == [(tmp_path / "plan.html").as_uri()]

    tampered = tmp_path / "tampered.html"
    extra = "<script>document.body.id = 'ran'</script><img src='plan.html'>"
    tampered.write_text(llama.to_html().replace("</body>", extra), encoding="utf-8")
    browser.open(tampered)
    assert browser.evaluate("document.body.id") == ""
    refusals = [entry["entry"]["text"] for entry in browser.complaints()]
    assert ["Content Security Policy" in text for text in refusals] == [True, True]
    show(llama)


def test_damaged_data_is_reported(llama, browser, tmp_path):
    damaged = tmp_path / "damaged.html"
    damaged.write_text(re.sub("(H4sI.{400}).{400}", r"\1", llama.to_html()), encoding="utf-8")
    browser.open(damaged)
    assert browser.each("main")[0].startswith("The plan cannot be shown")


def test_page_is_complete_when_it_has_loaded(llama, tmp_path):
    llama.write_html(tmp_path / "plan.html")
    with chromium_command() as command:
        dump = [*command, "--dump-dom", (tmp_path / "plan.html").as_uri()]
        done = subprocess.run(dump, capture_output=True, check=True, timeout=120)
    assert f'<data value="{llama.peak_memory_bytes}">'.encode() in done.stdout


def test_keyboard_searches_and_inspects(llama, show):
    page = show(llama)
    page.press("/")
    assert page.each(":focus", "[e.type, e.value]") == [["search", ""]]
    page.evaluate("document.querySelector('.inputs .link').focus()")
    page.press("Enter")
    assert page.each("dialog", "e.open") == [True]
    page.press("Escape")
    assert page.each("dialog", "e.open") == [False]
    assert page.evaluate("document.activeElement.matches('.inputs .link')")


@pytest.mark.parametrize("width", [360, 900])
def test_narrow_window_does_not_scroll_sideways(llama, show, width):
    assert not show(llama, width=width).evaluate(OVERFLOWS)


def test_follows_the_dark_scheme(llama, show):
    red = "Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0])"
    assert show(llama, dark=True).evaluate(red) < 50 < 200 < show(llama).evaluate(red)


def test_unwritable_path_raises(llama, tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        llama.write_html(tmp_path / "missing/plan.html")
