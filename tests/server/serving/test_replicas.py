"""Replicas come and go under each client's load, and no call fails."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from tests.server.serving.name_server import name_server
from tests.server.serving.tools import (
    PATIENCE_SECONDS,
    address_of,
    calls_answered,
    reserved_port,
    wait_until,
)
from tests.support.server_process import REPOSITORY_ROOT, started_server

CALLERS = {
    "cpp": [REPOSITORY_ROOT / "build/tests/steady_caller"],
    "python": [sys.executable, REPOSITORY_ROOT / "tests/server/serving/steady_caller.py"],
}


class Fleet:
    """Replicas, and one client's load on them."""

    def __init__(self, stack, caller):
        self._stack, self._caller = stack, caller

    def start(self, *flags, listen="127.0.0.1:0"):
        return self._stack.enter_context(started_server(*flags, listen=listen))

    @contextlib.contextmanager
    def load(self, target, request_bytes=1):
        """Fails at the end if any call did."""
        command = [*self._caller, f"--server={target}", f"--request_bytes={request_bytes}"]
        env = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT / "client/python")}
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=env) as caller:
            yield
        assert caller.returncode == 0


@pytest.fixture(params=CALLERS)
def fleet(request, stack):
    return Fleet(stack, CALLERS[request.param])


def wait_for_more_calls(*servers):
    for server in servers:
        enough = calls_answered(server) + 20
        wait_until(lambda: calls_answered(server) >= enough)  # noqa: B023


@pytest.mark.parametrize("request_bytes", [1, 2**20])
@pytest.mark.parametrize(
    ("stop", "drain_timeout", "status"),
    [(signal.SIGTERM, "20s", 0), (signal.SIGTERM, "0", 0), (signal.SIGKILL, "0", -signal.SIGKILL)],
    ids=["drained", "cut_short", "killed"],
)
def test_stopping_one_of_two_fails_no_call(fleet, stop, drain_timeout, status, request_bytes):
    leaving, staying = fleet.start(f"--drain_timeout={drain_timeout}"), fleet.start()
    with fleet.load(f"ipv4:{leaving.address},{staying.address}", request_bytes):
        wait_for_more_calls(leaving, staying)
        leaving.process.send_signal(stop)
        assert leaving.process.wait(PATIENCE_SECONDS) == status
        wait_for_more_calls(staying)


def test_restarting_the_only_replica_fails_no_call(fleet):
    with reserved_port() as port:
        old = fleet.start(listen=address_of(port))
        with fleet.load(old.address):
            wait_for_more_calls(old)
            old.process.kill()
            old.process.wait()
            wait_for_more_calls(fleet.start(listen=old.address))


def test_listed_replica_that_starts_late_gets_calls(fleet):
    first = fleet.start()
    with reserved_port() as port, fleet.load(f"ipv4:{first.address},{address_of(port)}"):
        wait_for_more_calls(first)
        wait_for_more_calls(fleet.start(listen=address_of(port)), first)


def test_replica_added_to_dns_gets_calls_and_can_take_over(fleet):
    old = fleet.start("--max_connection_age=500ms")
    port = old.address.rsplit(":", 1)[1]
    hosts = ["127.0.0.1"]
    # The last dot keeps the machine's search domains out of it.
    with name_server(hosts) as dns, fleet.load(f"dns://{dns}/shardplan.test.:{port}", 2**20):
        wait_for_more_calls(old)
        new = fleet.start(listen=f"127.0.0.2:{port}")
        hosts.append("127.0.0.2")
        wait_for_more_calls(new, old)
        hosts.remove("127.0.0.1")
        old.process.terminate()
        assert old.process.wait(PATIENCE_SECONDS) == 0
        wait_for_more_calls(new)
