"""InferSpmd beside a gRPC echo and DTensor."""

import statistics
import subprocess
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing

from tests.bench.processes import PROGRAMS, Helper, Peer, Server, fresh_server
from tests.bench.report import Figure, Turns

_ECHO_ROUNDS, _DTENSOR_ROUNDS = 61, 7
_CALLS_PER_TURN = {"InferSpmd": 4000, "BatchInferSpmd": 40}


def measure(flags: Namespace) -> Iterator[Figure]:
    subprocess.run([PROGRAMS / "core_bench"], check=True)
    with (
        fresh_server() as server,
        closing(Helper(PROGRAMS / "echo_server")) as echo_process,
        closing(Helper(PROGRAMS / "load_generator")) as load,
    ):
        echo = Server(echo_process.read_line(), echo_process.pid)
        rounds = flags.rounds or _ECHO_ROUNDS
        turns = _beside_echo(load, server, echo, "InferSpmd", rounds)
        yield Figure("unary call / echo", turns.ratio, "x", "at most", 1.25, str(turns))
        turns = _beside_echo(load, server, echo, "BatchInferSpmd", rounds)
        yield Figure("batched item / echo", turns.ratio, "x", "at most", 3, str(turns))
        turns = _beside_dtensor(load, server, flags.rounds or _DTENSOR_ROUNDS)
        yield Figure("DTensor / batched item", turns.ratio, "x", "at least", 500, str(turns))

        load.ask(f"{server.address} InferSpmd {flags.memory_calls}")
        basis = f"the rounds and {flags.memory_calls} more calls"
        yield Figure(
            "inference: peak memory", server.peak_bytes() / 1e6, " MB", "under", 100, basis
        )


def _seconds_per_op(load: Helper, server: Server, rpc: str) -> float:
    before = server.cpu_seconds()
    ops = int(load.ask(f"{server.address} {rpc} {_CALLS_PER_TURN[rpc]}"))
    return (server.cpu_seconds() - before) / ops


def _beside_echo(load: Helper, server: Server, echo: Server, rpc: str, rounds: int) -> Turns:
    seconds: dict[Server, list[float]] = {server: [], echo: []}
    for index in range(rounds + 1):
        for contender in (server, echo) if index % 2 else (echo, server):
            seconds[contender].append(_seconds_per_op(load, contender, rpc))
    # The first round only lets threads and heaps settle.
    return Turns(seconds[server][1:], seconds[echo][1:])


def _beside_dtensor(load: Helper, server: Server, rounds: int) -> Turns:
    theirs, ours = [], []
    with closing(Peer("dtensor")) as dtensor:
        for _ in range(rounds):
            by_op = dtensor.run("propagation", mesh=[4, 8], samples=21)
            theirs.append(statistics.median(by_op.values()))
            ours.append(_seconds_per_op(load, server, "BatchInferSpmd"))
    return Turns(theirs, ours)
