"""PyTorch's own samples of its ops and modules, each of which must be right or refused."""

import json
import subprocess
import sys
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator

from tests.bench.report import Figure, print_table
from tests.support.server_process import REPOSITORY_ROOT

_COLUMNS = {
    "right": "Right",
    "cut": "Of those, cut",
    "refused": "Refused",
    "replicated": "Of those, right when replicated",
    "crashed": "Crashed",
    "wrong": "Wrong",
    "left out": "Left out",
}


def measure(_: Namespace) -> Iterator[Figure]:
    # In a process of its own, since importing PyTorch's test suite changes global settings.
    command = [sys.executable, "-m", "tests.client.bridge.sweep"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY_ROOT)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    yield from _figures(done.stdout)


def _figures(lines: str) -> Iterator[Figure]:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for row in map(json.loads, lines.splitlines()):
        verdict = row["verdict"]
        count = counts[f"{row['suite']} in {row['where']}"]
        count[verdict] += 1
        count["cut"] += row.get("cut", False)
        count["refused"] += verdict == "replicated"
        if verdict in ("crashed", "wrong"):
            print(f"{row['sample']} in {row['where']}, {verdict}: {row['why']}")
    print_table(
        ["Samples", *_COLUMNS.values()],
        [[name, *(str(count[column]) for column in _COLUMNS)] for name, count in counts.items()],
    )
    for name, count in counts.items():
        basis = f"{count['right']} right and {count['refused']} refused"
        faults = count["wrong"] + count["crashed"]
        yield Figure(f"{name}: wrong or crashed", faults, "", "at most", 0, basis)
