"""How much longer a command takes when it has to start its own server."""

import subprocess
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from tests.bench.report import Figure, Turns
from tests.support.own_network import own_network
from tests.support.server_process import REPOSITORY_ROOT, server_command, server_path

_ROUNDS = 40
_ADDRESS = "127.0.0.1:50052"


def _elapsed_seconds(*command: str | Path) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - start


def measure(flags: Namespace) -> Iterator[Figure]:
    plan = server_path().with_name("shardplan"), "plan", REPOSITORY_ROOT / "examples/mlp.json"
    private, running = [], []
    with own_network() as enter:
        serve = [*enter, *server_command("--plan_cache_bytes=0", listen=_ADDRESS)]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
            try:
                assert server.stdout is not None
                server.stdout.readline()
                for _ in range(flags.rounds or _ROUNDS):
                    private.append(_elapsed_seconds(*enter, *plan))
                    running.append(_elapsed_seconds(*enter, *plan, f"--server={_ADDRESS}"))
            finally:
                server.terminate()
    turns = Turns(private, running)
    name = "small plan: private server / running server, elapsed"
    yield Figure(name, turns.ratio, "x", "at most", 3, str(turns))
