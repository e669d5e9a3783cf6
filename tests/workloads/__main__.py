"""Prints a PlanGraphRequest as JSON."""

import argparse
import json
import re

from tests.workloads import HARD_MODELS, JOBS, MODELS, PINS, job_request, plan_request


def _count(text: str) -> int:
    if not re.fullmatch("[0-9]+", text):
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a whole number")
    return int(text)


def _mesh(text: str) -> list[int]:
    if not re.fullmatch("[1-9][0-9]*([x,][1-9][0-9]*)*", text):
        raise argparse.ArgumentTypeError(f"got {text!r}, expected sizes of 1 or more, as in 4x8")
    return [int(size) for size in re.split("[x,]", text)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.workloads", description=__doc__)
    parser.add_argument(
        "model", choices=[*MODELS, *HARD_MODELS, *JOBS], help="a model, or a whole job"
    )
    parser.add_argument("--layers", type=_count, help="default: 2, or all of a job's")
    parser.add_argument("--tiny", action="store_true", help="small enough to execute; no budget")
    parser.add_argument("--mesh", type=_mesh, help="default: 4x8, 2x2 with --tiny, or a job's own")
    parser.add_argument("--training", action="store_true", help="a job always is")
    parser.add_argument(
        "--pins",
        choices=PINS,
        default="none",
        help="; ".join(f"{name}: {meaning}" for name, meaning in PINS.items()),
    )
    options = {key: value for key, value in vars(parser.parse_args()).items() if value is not None}
    if options["model"] in JOBS:
        del options["training"]
        print(json.dumps(job_request(options.pop("model"), **options)))
    else:
        print(json.dumps(plan_request(**options)))


if __name__ == "__main__":
    main()
