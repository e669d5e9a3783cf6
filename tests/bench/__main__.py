"""Measures shardplan. A missed target is reported; only a failure to measure is an error."""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from shardplan import ShardplanError
from tests.bench import (
    architectures,
    bridge,
    finetune,
    gpu,
    guards,
    hard,
    inference,
    jobs,
    overload,
    paddle_rules,
    page,
    peaks,
    plan,
    private,
    recipes,
    reshard,
    runs,
    samples,
    solver,
    stampede,
    step,
    timings,
    traffic,
)
from tests.bench.report import Figure, print_figures

_PARTS: dict[str, Callable[[argparse.Namespace], Iterator[Figure]]] = {
    "inference": inference.measure,
    "paddle": paddle_rules.measure,
    "reshard": reshard.measure,
    "plan": plan.measure,
    "hard": hard.measure,
    "jobs": jobs.measure,
    "bridge": bridge.measure,
    "guards": guards.measure,
    "step": step.measure,
    "finetune": finetune.measure,
    "peaks": peaks.measure,
    "gpu": gpu.measure,
    "samples": samples.measure,
    "architectures": architectures.measure,
    "traffic": traffic.measure,
    "timings": timings.measure,
    "runs": runs.measure,
    "recipes": recipes.measure,
    "solver": solver.measure,
    "stampede": stampede.measure,
    "overload": overload.measure,
    "page": page.measure,
    "private": private.measure,
}


def _part(name: str) -> str:
    if name not in _PARTS:
        raise argparse.ArgumentTypeError(f"got {name!r}, expected one of {', '.join(_PARTS)}")
    return name


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected 1 or more")
    return int(text)


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", type=_part, metavar="PART", help=f"of {', '.join(_PARTS)}; default: all"
    )
    parser.add_argument(
        "--rounds", type=_count, help="turns that the server and a peer each take, for any figure"
    )
    parser.add_argument(
        "--memory_calls",
        type=_count,
        default=1_000_000,
        help="inference: further calls before peak memory is read (default: %(default)s)",
    )
    parser.add_argument(
        "--steps",
        type=_count,
        default=200,
        help="finetune: the steps of each run (default: %(default)s)",
    )
    parser.add_argument(
        "--types", nargs="+", metavar="TYPE", help="architectures: only these model types"
    )
    parser.add_argument(
        "--verdicts",
        type=Path,
        help="architectures: a JSON file that keeps each type's result, so that a run can resume",
    )
    parser.add_argument(
        "--optima",
        type=Path,
        default="../shared/peers/README.md",
        help="traffic: a page with a table of known optima (default: %(default)s)",
    )
    parser.add_argument(
        "--iopddl",
        type=Path,
        default="../shared/iopddl",
        help="solver: the folder of B.json.gz and G.json.gz (default: %(default)s)",
    )
    parser.add_argument(
        "--timings",
        type=Path,
        default="../shared/jobs",
        help="timings, runs, recipes: the folder of published measurements (default: %(default)s)",
    )
    return parser.parse_intermixed_args()


def main() -> int:
    flags = _parse_flags()
    figures: list[Figure] = []
    failed = False
    for part in flags.parts or _PARTS:
        print(f"\n== {part}", flush=True)
        try:
            for figure in _PARTS[part](flags):
                print(f"Measured {figure.name}", flush=True)
                figures.append(figure)
        except (ShardplanError, OSError, RuntimeError) as error:
            print(f"{part} failed: {error}", file=sys.stderr)
            failed = True
    if figures:
        print_figures(figures)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
