"""PlanJob's search on jobs that experts ran, beside Shardy's propagation of llama."""

import itertools
import json
import statistics
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from shardplan import Client, JobPlan
from tests.bench.plan import training_request
from tests.bench.processes import Peer, fresh_server
from tests.bench.report import Figure, duration, print_table
from tests.workloads.builder import Json


@dataclass(frozen=True)
class _Search:
    recipe: Json
    found: JobPlan
    expert: JobPlan
    cpu_seconds: float
    shardy_seconds: float
    peak_bytes: int
    layouts: int

    @property
    def ratio(self) -> float:
        return self.cpu_seconds / self.shardy_seconds

    @property
    def is_as_good(self) -> bool:
        ours, theirs = self.found.best, self.expert.best
        return ours.fits and ours.step_seconds <= theirs.step_seconds * (1 + 1e-6)


def measure(flags: Namespace) -> Iterator[Figure]:
    table = flags.timings / "recipes.jsonl"
    if not table.is_file():
        print(f"No jobs to search: there is no {table}; see --timings")
        return
    with closing(Peer("xla")) as xla:
        pinned = training_request("llama", pins="megatron")
        searches = [
            _search(json.loads(line), flags.timings, xla.run("propagation", request=pinned))
            for line in table.read_text().splitlines()
        ]
    print_table(
        ["Model", "Devices", "Trainer", "Step", "Expert's", "CPU", "Ratio"],
        [_row(search) for search in searches],
    )
    good = sum(search.is_as_good for search in searches)
    rivals = f"{sum(search.expert.best.fits for search in searches)} of the experts' layouts fit"
    yield Figure("fit, and as quick as the expert's", good, "", "at least", len(searches), rivals)
    shardy = duration(statistics.median(search.shardy_seconds for search in searches))
    for name, pick, target in ("median", statistics.median, 5), ("worst", max, 25):
        basis = f"{duration(pick([search.cpu_seconds for search in searches]))} and {shardy}"
        ratio = pick([search.ratio for search in searches])
        yield Figure(f"search: {name} CPU / Shardy", ratio, "x", "at most", target, basis)
    peak = max(search.peak_bytes for search in searches)
    yield Figure("search: peak memory", peak / 1e6, " MB", "under", 500, "the most of any job")
    rates = [search.layouts / search.cpu_seconds for search in searches]
    basis = "the median job; most are ruled out by bounds, and splits are not counted"
    yield Figure("search: layouts a second", statistics.median(rates), "", "at least", 86, basis)


def _search(recipe: Json, folder: Path, shardy_seconds: float) -> _Search:
    model = folder / "models" / f"{recipe['model']}.json"
    with fresh_server() as server, Client(server.address) as client:
        client.wait_until_ready()
        before = server.cpu_seconds()
        found = client.plan_job(model, **recipe["request"])
        seconds, peak = server.cpu_seconds() - before, server.peak_bytes()
        expert = client.plan_job(
            model, **recipe["request"], layout=recipe["expert_layout"], limit=1
        )
    layouts = _count_layouts(json.loads(model.read_text()), recipe["request"])
    return _Search(recipe, found, expert, seconds, shardy_seconds, peak, layouts)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _count_layouts(config: Json, request: Json) -> int:
    """Those that the sizes allow, whatever the trainer. Experts' degrees are not counted."""
    heads = config.get("num_attention_heads") or config["n_head"]
    segments = (config.get("num_hidden_layers") or config["n_layer"]) + 2
    devices, batch = request["hardware"]["devices"], request["global_batch"]
    count = 0
    for tensor, context, pipeline in itertools.product(_divisors(devices), repeat=3):
        data, rest = divmod(devices, tensor * context * pipeline)
        if rest or heads % tensor or batch % data or pipeline > segments:
            continue
        if request["sequence_length"] % (2 * tensor * context):
            continue
        for microbatches in _divisors(batch // data):
            interleaves = pipeline > 1 and microbatches % pipeline == 0
            # There are 4 ZeRO levels and 3 kinds of recomputation.
            count += 12 * (segments // pipeline if interleaves else 1) * (2 if tensor > 1 else 1)
    return count


def _row(search: _Search) -> list[str]:
    request, expert = search.recipe["request"], search.expert.best
    return [
        search.recipe["model"],
        str(request["hardware"]["devices"]),
        request["trainer"]["name"],
        duration(search.found.best.step_seconds),
        duration(expert.step_seconds) + ("" if expert.fits else " (does not fit)"),
        duration(search.cpu_seconds),
        f"{search.ratio:.1f}x",
    ]
