"""What PlanJob predicts for published training runs, beside what was measured."""

import json
import statistics
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from google.protobuf.json_format import MessageToDict
from matplotlib.figure import Figure as Plot

from shardplan import Client, JobPlan
from tests.bench.processes import fresh_server
from tests.bench.report import Figure, print_table
from tests.bench.run_fit import Fit, Json, Rates, rates_of
from tests.support.server_process import REPOSITORY_ROOT

_PLOT = REPOSITORY_ROOT / "build/accuracy.png"
_LEAST_GROUP = 4


def measure(flags: Namespace) -> Iterator[Figure]:
    if not (flags.timings / "runs.jsonl").is_file():
        print(f"No runs to compare with: there is no {flags.timings}/runs.jsonl; see --timings")
        return
    runs = _read(flags.timings / "runs.jsonl")
    with fresh_server() as server, Client(server.address) as client:
        plans = [client.plan_job(**run["request"], limit=1) for run in runs]
        seconds = [plan.best.step_seconds for plan in plans]
        left_out = _left_out(client, runs, plans)
        yield from _times(runs, seconds, left_out)
        yield _first_choices(runs, seconds, left_out)
        yield _memory(runs, plans)
        yield from _experts(client, flags.timings)
    _plot(runs, seconds)
    print(f"The plot is {_PLOT}")


def _read(table: Path) -> list[Json]:
    return [json.loads(line) for line in table.read_text().splitlines()]


def _percent(predicted: float, measured: float) -> float:
    return 100 * abs(predicted / measured - 1)


def _by(key: str, runs: Sequence[Json]) -> dict[str, list[int]]:
    indices = defaultdict(list)
    for index, run in enumerate(runs):
        indices[run[key]].append(index)
    return indices


def _left_out(client: Client, runs: Sequence[Json], plans: Sequence[JobPlan]) -> list[float]:
    """Each run's time, with constants that were fitted to the other sources alone."""

    def predict(run: Json, rates: Rates) -> float:
        return client.plan_job(**run["request"], limit=1, sustained=rates).best.step_seconds

    own = [MessageToDict(p.response.sustained, preserving_proto_field_name=True) for p in plans]
    fit = Fit(runs, own, predict)
    fits = {source: fit.solve(without=source) for source in _by("source", runs)}
    columns = [fit.own, fit.solve(), *fits.values()]
    print_table(
        ["Constant", "Server's", "Refitted", *(f"No {source}" for source in fits)],
        [[str(c), *(f"{column[c]:.3g}" for column in columns)] for c in sorted(fit.own, key=str)],
    )
    return [predict(run, rates_of(run["request"], fits[run["source"]])) for run in runs]


def _times(
    runs: Sequence[Json], seconds: Sequence[float], left_out: Sequence[float]
) -> Iterator[Figure]:
    rows = []
    for source, indices in {**_by("source", runs), "all": list(range(len(runs)))}.items():
        errors, apart = (
            [_percent(times[i], runs[i]["step_seconds"]) for i in indices]
            for times in (seconds, left_out)
        )
        bias = statistics.median(100 * (seconds[i] / runs[i]["step_seconds"] - 1) for i in indices)
        median, high = statistics.median(errors), statistics.quantiles(errors, n=10)[-1]
        cells = (
            f"{median:.1f}%",
            f"{high:.0f}%",
            f"{bias:+.1f}%",
            f"{statistics.median(apart):.1f}%",
        )
        rows.append([source, str(len(indices)), *cells])
        most = 7 if source == "all" else 15
        yield Figure(
            f"step time, {source}: median error",
            median,
            "%",
            "at most",
            most,
            f"{len(errors)} runs",
        )
    print_table(["Source", "Runs", "Median error", "9 in 10", "Median bias", "Left out"], rows)


def _first_choices(
    runs: Sequence[Json], seconds: Sequence[float], left_out: Sequence[float]
) -> Figure:
    groups = [indices for indices in _by("group", runs).values() if len(indices) >= _LEAST_GROUP]
    losses, apart = (
        [
            _percent(
                runs[min(indices, key=times.__getitem__)]["step_seconds"],
                min(runs[i]["step_seconds"] for i in indices),
            )
            for indices in groups
        ]
        for times in (seconds, left_out)
    )
    basis = f"{len(losses)} groups; the worst is {max(losses):.0f}%"
    basis += f"; {statistics.mean(apart):.1f}% with their source left out"
    return Figure("first choice: slower by", statistics.mean(losses), "%", "at most", 5, basis)


def _memory(runs: Sequence[Json], plans: Sequence[JobPlan]) -> Figure:
    pairs = list(zip(runs, (plan.best for plan in plans), strict=True))
    reserved = [
        run["reserved_bytes"] / best.peak_memory_bytes
        for run, best in pairs
        if "reserved_bytes" in run
    ]
    print(f"\nIn {len(reserved)} runs, the allocator had reserved a median of", end=" ")
    print(f"{statistics.median(reserved):.2f} times the predicted peak.")
    print(f"{sum(best.fits for _, best in pairs)} of the {len(runs)} runs are said to fit.")
    errors = [
        _percent(best.peak_memory_bytes, run["allocated_bytes"])
        for run, best in pairs
        if "allocated_bytes" in run
    ]
    basis = f"{len(errors)} runs; the worst is {max(errors):.1f}%"
    return Figure("memory: median error", statistics.median(errors), "%", "at most", 3, basis)


def _experts(client: Client, folder: Path) -> Iterator[Figure]:
    """The layouts that their authors ran in bfloat16. What they did not publish is searched."""
    rows, errors, fitting = [], [], 0
    for recipe in _read(folder / "recipes.jsonl"):
        if recipe["precision"] != "bf16":
            continue
        model = folder / "models" / f"{recipe['model']}.json"
        plan = client.plan_job(model, **recipe["request"], layout=recipe["expert_layout"], limit=1)
        best, counts = plan.best, plan.response.model
        devices = plan.request.hardware.devices
        flops = 3 * (counts.matmul_flops_per_token + counts.attention_flops_per_token)
        measured = recipe.get("tokens_per_second_per_device") or (
            recipe.get("model_tflops_per_device", 0) * 1e12 / flops
        )
        predicted = best.tokens_per_second / devices
        fitting += best.fits
        if measured:
            errors.append(_percent(predicted, measured))
        rates = f"{predicted:.0f}", f"{measured:.0f}" if measured else ""
        share = f"{best.peak_memory_bytes / plan.response.memory_budget_bytes:.0%}"
        rows.append([recipe["model"], recipe["source"], str(devices), *rates, share])
    print_table(["Model", "Source", "Devices", "Tokens/s each", "Measured", "Of budget"], rows)
    yield Figure("experts' layouts that fit", fitting, "", "at least", len(rows), "in bfloat16")
    basis = f"{len(errors)} rates; the worst is {max(errors):.0f}%"
    median = statistics.median(errors)
    yield Figure("experts' rates: median error", median, "%", "at most", 20, basis)


def _plot(runs: Sequence[Json], seconds: Sequence[float]) -> None:
    plot = Plot(figsize=(6.4, 6), layout="constrained")
    axes = plot.subplots()
    ends = [0.2, 200]
    axes.fill_between(ends, [0.85 * e for e in ends], [1.15 * e for e in ends], color="0.9")
    axes.plot(ends, ends, color="0.4", linewidth=0.7, label="exact, and within 15%")
    for (source, indices), marker in zip(_by("source", runs).items(), "os^DvP*Xh<>", strict=False):
        measured = [runs[i]["step_seconds"] for i in indices]
        axes.scatter(measured, [seconds[i] for i in indices], 12, marker=marker, label=source)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
    axes.set(xlabel="Measured step time (s)", ylabel="Predicted step time (s)")
    axes.legend(frameon=False)
    plot.savefig(_PLOT, dpi=110)
