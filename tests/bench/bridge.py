"""Tracing and planning full-size PyTorch models, beside the graph of tests/workloads."""

import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from shardplan import Client, Plan
from tests.bench.plan import gap_figure, run_alone, training_request
from tests.bench.processes import fresh_server
from tests.bench.report import Figure, Turns, duration

_ROUNDS = 5


class _Recorder(Client):
    """Keeps its last request, so that a model is traced only once."""

    last_request: Any = None

    def plan_graph(self, request: Any, **options: Any) -> Plan:
        self.last_request = request
        return super().plan_graph(request, **options)


def measure(flags: Namespace) -> Iterator[Figure]:
    # The other parts need not wait for PyTorch to load.
    from tests.bench import startup
    from tests.client.bridge import full_size

    written = training_request("llama")
    for name in (full_size.LLAMA, full_size.MIXTRAL):
        model = full_size.model_on_meta(name)
        with fresh_server() as server, closing(_Recorder(server.address)) as client:
            client.wait_until_ready()
            before = time.process_time()
            plan = full_size.plan_training(client, model)
            tracing_seconds = time.process_time() - before

        exported, by_hand = [], []
        for _ in range(flags.rounds or _ROUNDS):
            exported.append(run_alone(client.last_request).cpu_seconds)
            by_hand.append(run_alone(written).cpu_seconds)
        basis = (
            f"{len(plan.nodes)} nodes; {duration(tracing_seconds)} of the client's CPU to trace, "
            f"and {duration(statistics.median(exported))} of the server's to plan"
        )
        peak, budget = plan.peak_memory_bytes / 1e9, full_size.BUDGET_BYTES / 1e9
        yield Figure(f"{name}: planned peak", peak, " GB", "at most", budget, basis)
        yield gap_figure(name, plan, percent=1)
        if name == full_size.LLAMA:
            turns = Turns(exported, by_hand)
            yield Figure(f"{name}: CPU / llama's", turns.ratio, "x", "at most", 10, str(turns))
        else:
            share = 100 * full_size.share_of_tokens(plan)
            yield Figure(f"{name}: tokens on a process", share, "%", "under", 100, "in its experts")
    yield from startup.measure(flags.rounds or _ROUNDS)
