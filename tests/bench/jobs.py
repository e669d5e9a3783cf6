"""PlanGraph on training jobs that people really run, beside Shardy's propagation of llama."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing

from shardplan import FailedPreconditionError
from tests.bench.plan import gap_figure, run_alone, training_request
from tests.bench.processes import Peer
from tests.bench.report import Figure, Turns, duration
from tests.workloads import JOBS, job_request

_ROUNDS = 3
# The most CPU, as a multiple of Shardy's, and the largest gap, in percent. Others must only fit.
_TARGETS = {"llama-70b": (10, 2), "llama-405b": (25, 3)}


def measure(flags: Namespace) -> Iterator[Figure]:
    with closing(Peer("xla")) as xla:
        for name in JOBS:
            try:
                yield from _job(xla, name, flags.rounds or _ROUNDS)
            except FailedPreconditionError as error:
                yield Figure(f"{name}: plans that fit", 0, "", "at least", 1, error.message)


def _job(xla: Peer, name: str, rounds: int) -> Iterator[Figure]:
    request, pinned = job_request(name), training_request("llama", pins="megatron")
    theirs, runs = [], []
    for _ in range(rounds):
        theirs.append(xla.run("propagation", request=pinned))
        runs.append(run_alone(request))
    plan, turns = runs[0].plan, Turns([run.cpu_seconds for run in runs], theirs)
    assert plan.gap is not None
    basis = (
        f"{plan.peak_memory_bytes / 1e9:.1f} GB, for a step of {duration(plan.cost.seconds)} with "
        f"a gap of {plan.gap:.2%}, in {duration(runs[0].cpu_seconds)} of CPU"
    )
    share = 100 * plan.peak_memory_bytes / plan.memory_budget_bytes
    yield Figure(f"{name}: peak / budget", share, "%", "at most", 100, basis)
    if name in _TARGETS:
        ratio, percent = _TARGETS[name]
        yield Figure(f"{name}: CPU / Shardy", turns.ratio, "x", "at most", ratio, str(turns))
        yield gap_figure(name, plan, percent)
