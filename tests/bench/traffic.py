"""What plans of two-layer models send, beside XLA's plans and the known optima."""

import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from shardplan import Client, Cost
from tests.bench.processes import Peer, fresh_server
from tests.bench.report import Figure, print_table
from tests.workloads import plan_request
from tests.workloads.builder import Json

_PERCENT_SAVED = {"llama": 15, "gpt": 15, "moe": 50}
_PASSES = ("forward", "training")
# With equal links and no latency, the quickest plan is the one that sends least for its work.
_EVEN_LINK = {"bytes_per_second": 50e9}
# | model | MB sent forward, in training | ms a step forward, in training |
_OPTIMA_ROW = re.compile(r"^\| (\w+) \| ([\d.]+), ([\d.]+) \| ([\d.]+), ([\d.]+) \|", re.MULTILINE)


def measure(flags: Namespace) -> Iterator[Figure]:
    optima = _read_optima(flags.optima)
    rows = []
    with fresh_server() as server, Client(server.address) as client, closing(Peer("xla")) as xla:
        for model, target in _PERCENT_SAVED.items():
            for kind in _PASSES:
                name, training = f"{model}, 2 layers, {kind}", kind == "training"
                pinned = plan_request(model, training=training, pins="megatron")
                pinned["cluster"]["links"] = [_EVEN_LINK] * len(pinned["cluster"]["links"])
                ours = _best_cost(client, pinned).bytes_sent / 1e6
                theirs = xla.run("bytes_sent", request=pinned) / 1e6
                saved, basis = 100 * (1 - ours / theirs), f"{ours:.2f} MB and {theirs:.2f} MB"
                yield Figure(f"{name}: bytes saved on XLA's", saved, "%", "at least", target, basis)

                step = 1e3 * _best_cost(client, plan_request(model, training=training)).seconds
                least_sent, least_step = optima.get((model, kind), ("", ""))
                rows.append([name, f"{ours:.2f}", least_sent, f"{step:.2f}", least_step])
    print_table(["Workload", "MB sent, pinned", "Optimum", "Step ms, unpinned", "Optimum"], rows)


def _best_cost(client: Client, request: Json) -> Cost:
    unlimited = request["cluster"] | {"memory_bytes": 0}
    return client.plan_graph(request | {"cluster": unlimited, "relative_gap": 0}).cost


def _read_optima(page: Path) -> dict[tuple[str, str], tuple[str, str]]:
    if not page.is_file():
        print(f"No optima to compare with: there is no {page}; see --optima")
        return {}
    return {
        (model, kind): (cells[index], cells[index + len(_PASSES)])
        for model, *cells in _OPTIMA_ROW.findall(page.read_text())
        for index, kind in enumerate(_PASSES)
    }
