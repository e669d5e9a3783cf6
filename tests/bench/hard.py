"""The search on ordinary models that strain it, over the whole range of budgets."""

import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing

from shardplan import Client, Plan, ShardplanError
from tests.bench.plan import gap_figure, run_alone, training_request
from tests.bench.processes import Peer, fresh_server
from tests.bench.report import Figure, Turns, duration

_ROUNDS, _BUDGETS = 3, 16
_GAP_PERCENT = {"resnet": 3, "densenet": 3, "rnn": 10}
_DEVICE_BYTES = 80 * 10**9


def measure(flags: Namespace) -> Iterator[Figure]:
    for model, percent in _GAP_PERCENT.items():
        with fresh_server() as server, Client(server.address) as client:
            client.wait_until_ready()
            plans = [
                client.plan_graph(training_request(model, budget))
                for budget in _budgets(client, model)
            ]
        yield from _range_figures(model, plans, percent)

    name = "densenet on 2x4x8"
    request = training_request("densenet", _DEVICE_BYTES, mesh=(2, 4, 8))
    theirs, runs = [], []
    with closing(Peer("xla")) as xla:
        for _ in range(flags.rounds or _ROUNDS):
            theirs.append(
                xla.run("propagation", request=training_request("llama", pins="megatron"))
            )
            runs.append(run_alone(request))
    turns = Turns([run.cpu_seconds for run in runs], theirs)
    yield Figure(f"{name}: CPU / Shardy's llama", turns.ratio, "x", "at most", 25, str(turns))
    yield gap_figure(name, runs[0].plan, _GAP_PERCENT["densenet"])


def _budgets(client: Client, model: str) -> list[int]:
    """In equal ratios, from the least that the search reaches to what the quickest plan takes."""
    most = client.plan_graph(training_request(model, 0)).peak_memory_bytes
    try:
        client.plan_graph(training_request(model, 1))
    except ShardplanError as error:
        if reached := re.search(r"the least memory reached is (\d+) bytes", str(error)):
            least = int(reached[1])
            return [round(least * (most / least) ** (i / (_BUDGETS - 1))) for i in range(_BUDGETS)]
        raise
    raise RuntimeError(f"{model} fits in 1 byte")


def _range_figures(model: str, plans: Sequence[Plan], percent: float) -> Iterator[Figure]:
    """The plans are by rising budget."""
    if over := [plan for plan in plans if plan.peak_memory_bytes > plan.memory_budget_bytes]:
        raise RuntimeError(f"{over[0]} is over its budget")
    gaps = sorted(((100 * (plan.gap or 0), _megabytes(plan)) for plan in plans), reverse=True)
    basis = f"{len(plans)} budgets from {_megabytes(plans[0])} to {_megabytes(plans[-1])}; "
    basis += ", ".join(f"{gap:.1f}% in {budget}" for gap, budget in gaps[:3])
    yield Figure(f"{model}: widest gap", gaps[0][0], "%", "at most", percent, basis)

    less, more = max(
        ((less, more) for i, less in enumerate(plans) for more in plans[i + 1 :]),
        key=lambda pair: pair[1].cost.seconds / pair[0].cost.seconds,
    )
    loss = max(0, more.cost.seconds / less.cost.seconds - 1)
    basis = " and ".join(f"{duration(p.cost.seconds)} in {_megabytes(p)}" for p in (less, more))
    yield Figure(f"{model}: time lost to more memory", 100 * loss, "%", "at most", 1, basis)


def _megabytes(plan: Plan) -> str:
    return f"{plan.memory_budget_bytes / 1e6:,.0f} MB"
