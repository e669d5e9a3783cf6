"""The bytes that the busiest rank's tensors take in a training step, beside the plan's peak."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing

from shardplan import Client, Plan
from tests.bench.processes import fresh_server
from tests.bench.report import Figure

_PERCENT = 3


def measure(flags: Namespace) -> Iterator[Figure]:
    # The other parts need not wait for PyTorch to load.
    from tests.client.bridge import peak_cases
    from tests.client.bridge.pool import Pool

    with fresh_server() as server, Client(server.address) as client:
        client.wait_until_ready()
        with closing(Pool()) as pool:
            for name, run in peak_cases.SMALL.items():
                yield from _figures(name, *run.measure(client, pool))
        for name, job in peak_cases.LARGE.items():
            yield from _figures(f"{name}, fake", *job.measure(client))


def _figures(name: str, plan: Plan, live_bytes: int) -> Iterator[Figure]:
    peak, budget = plan.peak_memory_bytes, plan.memory_budget_bytes
    off = 100 * abs(live_bytes / peak - 1)
    basis = f"{_size(live_bytes)} live, {_size(peak)} planned"
    yield Figure(f"{name}: off the planned peak", off, "%", "at most", _PERCENT, basis)
    if budget:
        share, basis = 100 * live_bytes / budget, f"{_size(live_bytes)} of {_size(budget)}"
        yield Figure(f"{name}: share of the budget", share, "%", "at most", 100, basis)


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:.2f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.2f} MB"
