"""Each side notices when the other goes silent."""

import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardplan import Client, UnavailableError
from tests.server.serving.tools import PATIENCE_SECONDS, calls_answered, host_and_port, wait_until
from tests.support.server_process import REPOSITORY_ROOT, started_server

HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
SETTINGS, PING = 4, 6


def test_a_plan_does_not_wait_for_a_dead_server():
    with (
        started_server() as server,
        Client(server.address, reconnect_timeout_seconds=0.2, plan_timeout_seconds=20) as client,
    ):
        client.server_info()
        server.process.kill()
        server.process.wait()
        with pytest.raises(UnavailableError, match=r"stopped answering.* within 0\.2 s"):
            client.plan_graph({})


def is_pinged_when_idle(address):
    """Answers what a new connection is sent at once, and then waits for a ping."""
    with socket.create_connection(host_and_port(address)) as connection:
        connection.sendall(HTTP2_GREETING)
        connection.settimeout(2)
        while True:
            try:
                header = connection.recv(9, socket.MSG_WAITALL)
            except TimeoutError:
                connection.settimeout(PATIENCE_SECONDS)
                return connection.recv(9, socket.MSG_WAITALL)[3] == PING
            payload = connection.recv(int.from_bytes(header[:3], "big"), socket.MSG_WAITALL)
            if header[3:5] == bytes([SETTINGS, 0]):
                connection.sendall(bytes([0, 0, 0, SETTINGS, 1, 0, 0, 0, 0]))
            elif header[3] == PING:
                connection.sendall(bytes([0, 0, 8, PING, 1, 0, 0, 0, 0]) + payload)


def test_pings_find_a_frozen_server_and_idle_clients(stack):
    """One test, so that the waits for pings overlap."""
    threads = stack.enter_context(ThreadPoolExecutor(2))
    idle = stack.enter_context(started_server("--health_listen=127.0.0.1:0"))
    pinged = threads.map(is_pinged_when_idle, [idle.address, idle.health_address])

    frozen = stack.enter_context(started_server())
    stack.callback(frozen.process.kill)
    command = [REPOSITORY_ROOT / "build/tests/steady_caller", f"--server={frozen.address}"]
    cpp = stack.enter_context(
        subprocess.Popen(
            [*command, "--timeout=600s"], stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
    )
    wait_until(lambda: calls_answered(frozen) > 20)
    python = stack.enter_context(Client(frozen.address, reconnect_timeout_seconds=1))
    python.server_info()
    frozen.process.send_signal(signal.SIGSTOP)
    os.waitpid(frozen.process.pid, os.WUNTRACED)

    with pytest.raises(UnavailableError, match="stopped answering"):
        python.plan_graph({})
    assert "stopped answering" in cpp.communicate(timeout=PATIENCE_SECONDS)[1]
    assert list(pinged) == [True, True]
