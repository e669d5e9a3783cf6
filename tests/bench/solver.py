"""The solver alone, on two instances of the IOPDDL contest."""

import json
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing

from tests.bench.iopddl import Instance
from tests.bench.processes import PROGRAMS, Helper
from tests.bench.report import Figure, duration

_CONTESTS_BEST = {"B": 532_843, "G": 217_039}


def measure(flags: Namespace) -> Iterator[Figure]:
    for name, best in _CONTESTS_BEST.items():
        path = flags.iopddl / f"{name}.json.gz"
        if not path.is_file():
            print(f"Skipped IOPDDL {name}: there is no {path}; see --iopddl")
            continue
        instance = Instance.read(path)
        line = " ".join(map(str, instance.numbers()))
        with closing(Helper(PROGRAMS / "solver_bench")) as solver:
            before = time.monotonic()
            answer = json.loads(solver.ask(line))
            seconds = time.monotonic() - before
        cost, bound = instance.checked_cost(answer["choices"]), round(answer["lower_bound"])
        if cost != answer["cost"] or bound > min(cost, best):
            raise RuntimeError(
                f"{name}: the solver states a cost of {answer['cost']} and a bound of {bound}, "
                f"but its answer costs {cost} and the contest's best {best}"
            )
        basis = f"{cost:,} and {best:,}, or {cost / best:.4f}x; the bound is {bound:,}"
        excess = 100 * (cost / best - 1)
        yield Figure(f"IOPDDL {name}: over the contest's best", excess, "%", "at most", 1, basis)
        basis = f"{duration(answer['cpu_seconds'])} of CPU"
        yield Figure(f"IOPDDL {name}: time", seconds, " s", "at most", 60, basis)
