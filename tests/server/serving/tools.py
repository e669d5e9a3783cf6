"""Ways to watch and call a server from outside."""

import re
import socket
import subprocess
import time
import urllib.request

import grpc

from tests.support.server_process import server_path

PATIENCE_SECONDS = 60
PLANNER = "shardplan.v1.ShardPlanner"
# HealthCheckResponse on the wire.
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def cli(address, *words):
    command = [server_path().with_name("shardplan"), f"--server={address}", *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)


def raw_call(address, method, request=b""):
    """One attempt in plaintext, with none of the clients' help."""
    with grpc.insecure_channel(address) as channel:
        return channel.unary_unary(method)(request, timeout=PATIENCE_SECONDS)


def health(address, service=""):
    request = bytes([0x0A, len(service)]) + service.encode()
    return raw_call(address, "/grpc.health.v1.Health/Check", request)


def calls_answered(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{server.metrics_address}/metrics") as page:
        counts = re.findall(r'shardplan_calls_total\{.*"OK".*\} (\S+)', page.read().decode())
    return sum(map(float, counts))


def host_and_port(address):
    host, port = address.rsplit(":", 1)
    return host, int(port)


def reserved_port():
    """A socket that refuses connections, and keeps its port from all but a server told of it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def address_of(bound):
    return "{}:{}".format(*bound.getsockname())
