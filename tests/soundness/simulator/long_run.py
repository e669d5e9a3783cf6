"""The long run of the property test: `python -m tests.soundness.simulator --requests 1000000`."""

import argparse
import collections
import concurrent.futures
import json
import math
import multiprocessing
import sys
import time
import traceback
from collections.abc import Sequence
from typing import NamedTuple

import grpc

from tests.soundness.simulator.calls import CUSTOM_OPS, NoKernelError, resolve
from tests.soundness.simulator.features import ALL_FEATURES
from tests.soundness.simulator.properties import Tally, call_name, check_random_call
from tests.soundness.simulator.server import connect
from tests.soundness.simulator.strategies import check_listed_strategies
from tests.support.server_process import running_server

_REQUESTS_PER_CALL = 12
# Executing all of a call's strategies takes about as long as this many calls' requests.
_CALLS_PER_LIST = 8
_CALLS_PER_TASK = 400
_PROGRESS_INTERVAL_SECONDS = 15
# One broken rule fails thousands of requests alike.
_FAILURES_SHOWN_PER_OP = 3


class _Task(NamedTuple):
    """Some of a run's calls. Calls go to the ops in turn."""

    address: str
    ops: Sequence[str]
    seed: int
    requests: int
    calls: range


def _run_task(task: _Task) -> tuple[Tally, float]:
    """Returns what it found, and the CPU seconds that it took."""
    started, tally = time.process_time(), Tally()
    with connect(task.address) as server:
        for call in task.calls:
            number, turn = divmod(call, len(task.ops))
            requests = min(_REQUESTS_PER_CALL, task.requests - call * _REQUESTS_PER_CALL)
            op = task.ops[turn]
            try:
                tally.add(check_random_call(server, op, task.seed, number, requests))
                if number % _CALLS_PER_LIST == 0:
                    tally.add(check_listed_strategies(server, op, task.seed, number))
            except grpc.RpcError as error:
                # Unlike the error, this survives the way back from a worker.
                raise ConnectionError(f"{call_name(op, task.seed, number)}: {error}") from None
            except Exception:
                # A fault of the simulator's own fails the run, but need not throw the rest away.
                name, fault = call_name(op, task.seed, number), traceback.format_exc()
                tally.failures.append({"name": name, "fault": fault, "request": {"op": op}})
    return tally, time.process_time() - started


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text}, expected 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tests.soundness.simulator", description=__doc__
    )
    parser.add_argument("--requests", type=_positive, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=_positive, default=1, help="worker processes")
    parser.add_argument("--ops", help="comma-separated names; default: all, and custom rules")
    return parser


def _run(tasks: list[_Task], jobs: int) -> tuple[Tally, float]:
    """Prints failures on stdout, a JSON object a line, and progress on stderr."""
    total, cpu_seconds, shown = Tally(), 0.0, collections.Counter[str]()
    reported_at = time.monotonic()
    # gRPC does not survive a fork.
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(jobs, context) as pool:
        for tally, seconds in pool.map(_run_task, tasks):
            for failure in tally.failures:
                shown[failure["request"]["op"]] += 1
                if shown[failure["request"]["op"]] <= _FAILURES_SHOWN_PER_OP:
                    print(json.dumps(failure, separators=(",", ":")), flush=True)
            total.add(tally)
            cpu_seconds += seconds
            if time.monotonic() - reported_at >= _PROGRESS_INTERVAL_SECONDS:
                reported_at = time.monotonic()
                done, failures = total.counts["requests"], len(total.failures)
                _note(f"{done} of {tasks[0].requests} requests, {failures} failures")
    return total, cpu_seconds


def _note(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _summarize(tally: Tally, cpu_seconds: float, ops: Sequence[str]) -> None:
    counts = tally.counts
    _note("executed: " + ", ".join(f"{name} {tally.features[name]}" for name in ALL_FEATURES))
    _note("never cut: " + (", ".join(op for op in ops if not tally.cut_answers[op]) or "none"))
    by_op = collections.Counter(failure["request"]["op"] for failure in tally.failures)
    if by_op:
        _note("failures: " + ", ".join(f"{op} {count}" for op, count in sorted(by_op.items())))
    _note(
        f"{counts['requests']} requests over {len(ops)} ops: {counts['executed']} executed, "
        f"{counts['repeated']} repeated an executed answer, {counts['guarantee void']} cut an "
        f"unknown size unevenly, {counts['failed']} failed; {counts['asked again']} asked again; "
        f"{counts['strategies']} listed strategies executed; "
        f"{1000 * cpu_seconds / counts['requests']:.2f} ms of simulator CPU per request"
    )
    _note(f"{len(tally.failures)} failures")


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(arguments)
    with running_server() as address:
        with connect(address) as server:
            ops = args.ops.split(",") if args.ops else [*server.rules, *CUSTOM_OPS]
            try:
                for op in set(ops).difference(CUSTOM_OPS):
                    resolve(op, server.rules)
            except NoKernelError as error:
                parser.error(str(error))
        calls = range(math.ceil(args.requests / _REQUESTS_PER_CALL))
        tasks = [
            _Task(address, ops, args.seed, args.requests, calls[first : first + _CALLS_PER_TASK])
            for first in calls[::_CALLS_PER_TASK]
        ]
        tally, cpu_seconds = _run(tasks, args.jobs)
    _summarize(tally, cpu_seconds, ops)
    return 1 if tally.failures else 0
