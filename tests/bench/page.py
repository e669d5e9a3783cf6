"""The HTML report's time to load and to search, in headless Chromium, at 10,000 nodes."""

import statistics
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

from shardplan import Client, Graph, Mesh, Plan
from tests.bench.report import Figure, Turns
from tests.client.report.browser import Browser, running_browser
from tests.support.server_process import running_server
from tests.workloads import job_request, plan_request

_ROUNDS, _NODES = 5, 10_000
_LLAMA_LAYERS = 263  # Of 38 nodes each.
# Every row, none, and a few that lie deep in the model.
_QUERIES = ("l", "no such thing", "layer200")

# What no page can do without.
_UNPACK = """(async () => {
  const bytes = Uint8Array.fromBase64(document.getElementById("data").textContent);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  await new Response(stream).json();
})()"""
_PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def measure(flags: Namespace) -> Iterator[Figure]:
    rounds = flags.rounds or _ROUNDS
    with running_server() as address, Client(address) as client:
        llama = plan_request("llama", layers=_LLAMA_LAYERS, mesh=(32, 8), training=True)
        plans = {
            "llama": client.plan_graph(llama),
            "nothing to fold": _unlike_layers(client),
            "16 stages": client.plan_graph(job_request("llama-405b")),
        }
    with tempfile.TemporaryDirectory() as folder:
        for name, plan in plans.items():
            page = Path(folder, "plan.html")
            plan.write_html(page)
            loads, floors, searches = zip(*(_visit(page) for _ in range(rounds)), strict=True)
            turns = Turns(loads, floors)
            yield Figure(f"{name}: load / unpacking", turns.ratio, "x", "at most", 10, str(turns))
            slowest = 1e3 * statistics.median(searches)
            yield Figure(f"{name}: slowest search", slowest, " ms", "at most", 200, "")
            parts = [stage.plan for stage in plan.pipeline.stages] if plan.pipeline else [plan]
            nodes = f"{sum(len(part.nodes) for part in parts)} nodes"
            yield Figure(f"{name}: file", page.stat().st_size / 1e6, " MB", "under", 1, nodes)


def _unlike_layers(client: Client) -> Plan:
    graph = Graph()
    for i in range(_NODES):
        weight = graph.input(f"layer{i}.weight", [8 + i, 64], [0, 1], parameter=True)
        graph.output(graph.op("softmax", [weight]))
    return client.plan_graph(graph.request(Mesh([4, 8]), policy="propagate"))


def _visit(page: Path) -> tuple[float, float, float]:
    """In a fresh browser: the CPU seconds to load, to only unpack, and of the slowest search."""
    with running_browser() as browser:
        browser.call("Performance.enable", timeDomain="threadTicks")
        browser.open(page)
        browser.evaluate(_PAINTED)
        load = _thread_seconds(browser)
        floor = _until_painted(browser, browser.evaluate, _UNPACK)
        searches = [_until_painted(browser, browser.type, "[type=search]", q) for q in _QUERIES]
        if complaints := browser.complaints():
            raise RuntimeError(f"the page failed: {complaints}")
        return load, floor, max(searches)


def _until_painted(browser: Browser, action: Callable[..., object], *arguments: str) -> float:
    before = _thread_seconds(browser)
    action(*arguments)
    browser.evaluate(_PAINTED)
    return _thread_seconds(browser) - before


def _thread_seconds(browser: Browser) -> float:
    """The CPU time of the page's main thread so far."""
    metrics = browser.call("Performance.getMetrics")["metrics"]
    return next(float(metric["value"]) for metric in metrics if metric["name"] == "ThreadTime")
