"""PlanGraph's time, memory and gap on whole models, beside Shardy's propagation."""

import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from shardplan import Client, Plan
from shardplan.v1.graph_pb2 import PlanGraphRequest
from tests.bench.processes import Peer, fresh_server
from tests.bench.report import Figure, Turns, duration
from tests.workloads import plan_request
from tests.workloads.builder import Json

_ROUNDS, _LAYERS = 5, 32
# The server frees a call's memory after it has replied, and that is part of the cost.
_CLEANUP_SECONDS = 0.2


@dataclass(frozen=True)
class Run:
    plan: Plan
    cpu_seconds: float
    peak_bytes: int


def measure(flags: Namespace) -> Iterator[Figure]:
    rounds = flags.rounds or _ROUNDS
    with closing(Peer("xla")) as xla:
        name = "llama"
        turns, runs = _beside_shardy(xla, rounds, "llama")
        yield Figure(f"{name}: CPU / Shardy", turns.ratio, "x", "under", 1, str(turns))
        yield Figure(f"{name}: peak memory", _peak_bytes(runs) / 1e6, " MB", "under", 200, "")
        yield gap_figure(name, runs[0].plan, percent=1)

        name = "llama in 12 GB"
        turns, runs = _beside_shardy(xla, rounds, "llama", budget_bytes=12 * 10**9)
        yield Figure(f"{name}: CPU / Shardy", turns.ratio, "x", "at most", 10, str(turns))
        yield gap_figure(name, runs[0].plan, percent=3)
        tight, free = (
            runs[0].plan.cost,
            run_alone(training_request("llama", budget_bytes=0)).plan.cost,
        )
        basis = f"{duration(tight.seconds)} and {duration(free.seconds)}"
        slowdown = tight.seconds / free.seconds
        yield Figure(f"{name}: step / no budget", slowdown, "x", "at most", 1.2, basis)

        for name, model, mesh in (
            ("llama on 2x4x8", "llama", (2, 4, 8)),
            ("gpt", "gpt", (4, 8)),
            ("moe", "moe", (4, 8)),
        ):
            turns, runs = _beside_shardy(xla, rounds, model, mesh=mesh)
            yield Figure(f"{name}: CPU / Shardy", turns.ratio, "x", "at most", 10, str(turns))
            yield gap_figure(name, runs[0].plan, percent=2)
    yield from _scaling(rounds)


def _beside_shardy(xla: Peer, rounds: int, model: str, **options: Any) -> tuple[Turns, list[Run]]:
    """Shardy searches nothing, so it is given Megatron's pins. The server is given none."""
    unpinned, pinned = (
        training_request(model, **options),
        training_request(model, pins="megatron", **options),
    )
    theirs, runs = [], []
    for _ in range(rounds):
        theirs.append(xla.run("propagation", request=pinned))
        runs.append(run_alone(unpinned))
    return Turns([run.cpu_seconds for run in runs], theirs), runs


def _scaling(rounds: int) -> Iterator[Figure]:
    short = training_request("llama")
    long = training_request("llama", 10 * short["cluster"]["memory_bytes"], layers=10 * _LAYERS)
    long_runs, short_runs = [], []
    for _ in range(rounds):
        long_runs.append(run_alone(long))
        short_runs.append(run_alone(short))
    name = f"llama, {10 * _LAYERS} layers / {_LAYERS}"
    turns = Turns([run.cpu_seconds for run in long_runs], [run.cpu_seconds for run in short_runs])
    yield Figure(f"{name}: CPU", turns.ratio, "x", "at most", 15, str(turns))
    more, less = _peak_bytes(long_runs), _peak_bytes(short_runs)
    basis = f"{more / 1e6:.0f} MB and {less / 1e6:.0f} MB"
    yield Figure(f"{name}: peak memory", more / less, "x", "at most", 15, basis)


def training_request(
    model: str, budget_bytes: int | None = None, layers: int = _LAYERS, **options: Any
) -> Json:
    """A training step, by default under the workload's own budget."""
    request = plan_request(model, layers=layers, training=True, **options)
    if budget_bytes is not None:
        request["cluster"]["memory_bytes"] = budget_bytes
    return request


def run_alone(request: Json | PlanGraphRequest) -> Run:
    """On a server of its own, so that nothing is warm and the peak is this plan's."""
    with fresh_server() as server, Client(server.address) as client:
        client.wait_until_ready()
        before = server.cpu_seconds()
        plan = client.plan_graph(request)
        time.sleep(_CLEANUP_SECONDS)
        run = Run(plan, server.cpu_seconds() - before, server.peak_bytes())
    if 0 < plan.memory_budget_bytes < plan.peak_memory_bytes:
        raise RuntimeError(f"{plan} is over its budget")
    return run


def _peak_bytes(runs: list[Run]) -> float:
    return statistics.median(run.peak_bytes for run in runs)


def gap_figure(name: str, plan: Plan, percent: float) -> Figure:
    assert plan.gap is not None
    basis = f"a step of {duration(plan.cost.seconds)} in {plan.peak_memory_bytes / 1e9:.1f} GB"
    return Figure(f"{name}: gap", 100 * plan.gap, "%", "at most", percent, basis)
