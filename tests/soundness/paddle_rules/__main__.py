"""Compares our answers with those of Paddle's own rules, and executes both."""

import argparse
import concurrent.futures
import functools
import multiprocessing
import sys
from pathlib import Path

from tests.soundness.paddle_rules.comparison import Batch, Findings, compare
from tests.soundness.paddle_rules.page import page
from tests.soundness.paddle_rules.questions import exposed_methods
from tests.soundness.paddle_rules.verdicts import Verdict
from tests.soundness.simulator.server import connect
from tests.support.server_process import running_server

_REQUESTS_PER_CALL = 16


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev compare", description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument("--rules", nargs="+", metavar="RULE", help="default: all that Paddle has")
    parser.add_argument("--page", type=Path, help="where to write the page on differences")
    args = parser.parse_args()
    with running_server() as address:
        with connect(address) as server:
            methods = exposed_methods(server.rules)
        if unknown := set(args.rules or ()).difference(rule for rule, _ in methods):
            parser.error(f"--rules: got {sorted(unknown)}, expected rules that Paddle exposes")
        methods = [method for method in methods if not args.rules or method[0] in args.rules]
        batches = []
        for call, first in enumerate(range(0, args.requests, _REQUESTS_PER_CALL)):
            number, turn = divmod(call, len(methods))
            seed = "/".join([*methods[turn], str(args.seed), str(number)])
            batches.append(
                Batch(*methods[turn], seed, min(_REQUESTS_PER_CALL, args.requests - first))
            )
        findings = Findings()
        # gRPC does not survive a fork.
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(args.jobs, context) as pool:
            shares = [batches[job :: args.jobs] for job in range(args.jobs)]
            for share in pool.map(functools.partial(compare, address), shares):
                findings.add(share)
    print(*findings.faults(), sep="\n")
    print(", ".join(f"{verdict.value} {findings.count([verdict])}" for verdict in Verdict))
    if args.page:
        command = f"./dev compare --requests {args.requests} --seed {args.seed} --page {args.page}"
        args.page.write_text(page(findings, command))
    return int(bool(findings.faults()))


if __name__ == "__main__":
    sys.exit(main())
