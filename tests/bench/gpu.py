"""Training steps on a real GPU, beside plain PyTorch and beside their plans."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from shardplan import Client, Plan
from tests.bench.processes import fresh_server
from tests.bench.report import Figure, duration

_PEAK_PERCENT, _TIME_PERCENT, _LOSS_PERCENT = 3, 20, 0.5


def measure(flags: Namespace) -> Iterator[Figure]:
    # The other parts need not wait for PyTorch to load.
    import torch

    from tests.client.bridge import gpu_steps

    if not torch.cuda.is_available():
        print("Skipped: PyTorch finds no GPU.")
        return
    with fresh_server() as server, Client(server.address) as client:
        client.wait_until_ready()
        for name, job in gpu_steps.JOBS.items():
            run, figures = _planned(client, name, job)
            yield from figures
            if job.is_alone:
                yield from _against_plain(name, run, job.plain())


def _planned(client: Client, name: str, job: Any) -> tuple[Any, list[Figure]]:
    """No plan outlives this, since it would keep its model on the GPU."""
    plan, measured, run = job.planned(client)
    figures = [*_against_plan(name, plan, run)]
    if job.is_alone:
        figures.append(_off_time(f"{name}: off the planned time", plan, run))
        figures.append(_off_time(f"{name}: off that at measured rates", measured, run))
    else:
        print(f"{name}: its step and the plan's take {_times(run.seconds, plan.cost.seconds)}")
    return run, figures


def _against_plan(name: str, plan: Plan, run: Any) -> Iterator[Figure]:
    peak, budget = plan.peak_memory_bytes, plan.memory_budget_bytes
    off, basis = 100 * abs(run.peak_bytes / peak - 1), _sizes(run.peak_bytes, peak)
    yield Figure(f"{name}: off the planned peak", off, "%", "at most", _PEAK_PERCENT, basis)
    share, basis = 100 * run.peak_bytes / budget, _sizes(run.peak_bytes, budget)
    yield Figure(f"{name}: share of the budget", share, "%", "at most", 100, basis)


def _off_time(name: str, plan: Plan, run: Any) -> Figure:
    off, basis = (
        100 * abs(run.seconds / plan.cost.seconds - 1),
        _times(run.seconds, plan.cost.seconds),
    )
    return Figure(name, off, "%", "at most", _TIME_PERCENT, basis)


def _against_plain(name: str, run: Any, plain: Any) -> Iterator[Figure]:
    ratio, basis = run.seconds / plain.seconds, _times(run.seconds, plain.seconds)
    yield Figure(f"{name}: time against plain PyTorch", ratio, "x", "at most", 1.05, basis)
    ratio, basis = run.peak_bytes / plain.peak_bytes, _sizes(run.peak_bytes, plain.peak_bytes)
    yield Figure(f"{name}: peak against plain PyTorch", ratio, "x", "at most", 1.05, basis)
    off = max(100 * abs(x / y - 1) for x, y in zip(run.losses, plain.losses, strict=True))
    basis = f"the worst of {len(run.losses)} steps"
    yield Figure(f"{name}: off its losses", off, "%", "at most", _LOSS_PERCENT, basis)


def _sizes(*sizes_bytes: int) -> str:
    return " and ".join(f"{size / 1e9:.2f} GB" for size in sizes_bytes)


def _times(*seconds: float) -> str:
    return " and ".join(map(duration, seconds))
