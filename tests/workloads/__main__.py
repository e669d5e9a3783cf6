"""Prints a PlanGraphRequest as JSON."""

import argparse
import json
import re

from tests.workloads import MODELS, PINS, plan_request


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
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--layers", type=_count, default=2)
    parser.add_argument("--tiny", action="store_true", help="small enough to execute; no budget")
    parser.add_argument("--mesh", type=_mesh, help="default: 4x8, or 2x2 with --tiny")
    parser.add_argument("--training", action="store_true")
    parser.add_argument(
        "--pins",
        choices=PINS,
        default="none",
        help="; ".join(f"{name}: {meaning}" for name, meaning in PINS.items()),
    )
    print(json.dumps(plan_request(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
