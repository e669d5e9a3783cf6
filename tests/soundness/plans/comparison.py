"""Prints, as a Markdown table, how searched plans compare with the same models pinned by hand."""

import argparse
from collections.abc import Sequence

from tests.soundness.plans.plan import Plan
from tests.soundness.plans.planning import plan_if_it_fits, with_budget, workload
from tests.soundness.simulator.server import Server, connect
from tests.support.server_process import running_server
from tests.workloads import MODELS

LAYOUTS = {"data": "Data parallel", "fsdp": "FSDP", "megatron": "Megatron", "none": "Searched"}


def plans_by_layout(
    server: Server, model: str, layers: int, mesh: Sequence[int], budget: int | None = None
) -> dict[str, Plan | None]:
    """Training steps, each the best that its pins allow. None where none fits the budget."""
    plans = {}
    for pins in LAYOUTS:
        request = workload(model, layers=layers, mesh=mesh, training=True, pins=pins)
        plans[pins] = plan_if_it_fits(
            server, request if budget is None else with_budget(request, budget)
        )
    return plans


def _cell(plan: Plan | None) -> str:
    if plan is None:
        return "does not fit"
    return (
        f"{plan.response.cost.seconds * 1e3:.1f} ms, {plan.response.peak_memory_bytes / 1e9:.1f} GB"
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tests.soundness.plans.comparison", description=__doc__
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["llama", "gpt", "moe"])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--mesh", type=int, nargs="+", default=[4, 8], metavar="SIZE")
    parser.add_argument("--budgets", type=float, nargs="+", default=[80, 12], metavar="GB")
    args = parser.parse_args(arguments)
    if min(args.layers, *args.mesh, *args.budgets) <= 0:
        parser.error("layers, mesh sizes and budgets must be positive")
    print("| Model | Budget |", " | ".join(LAYOUTS.values()), "|")
    print("|---" * (len(LAYOUTS) + 2) + "|")
    with running_server() as address, connect(address) as server:
        for model in args.models:
            for budget in args.budgets:
                plans = plans_by_layout(server, model, args.layers, args.mesh, int(budget * 1e9))
                print(f"| {model} | {budget:g} GB |", " | ".join(map(_cell, plans.values())), "|")


if __name__ == "__main__":
    main()
