"""A server under a cap on its memory, and calls to it that are never retried."""

import contextlib
import re
import resource
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc

from tests.support.server_process import Server, started_server

CAP_BYTES = 2 * 10**9
HEALTH_CHECK = "/grpc.health.v1.Health/Check"

# Only there to turn a hang into a failure.
_PATIENCE_SECONDS = 300


def path_of(method: str) -> str:
    return method if method.startswith("/") else f"/shardplan.v1.ShardPlanner/{method}"


class Rig:
    def __init__(self, server: Server, channels: contextlib.ExitStack) -> None:
        self.server = server
        self._channels = channels
        self.channel = self.connect()

    def connect(self, *options: tuple[str, int]) -> grpc.Channel:
        """A connection of its own."""
        defaults = [
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
            ("grpc.enable_http_proxy", 0),
            ("grpc.max_receive_message_length", -1),
        ]
        channel = grpc.insecure_channel(self.server.address, [*defaults, *options])
        return self._channels.enter_context(channel)

    def send(
        self,
        method: str,
        request: bytes,
        *,
        channel: grpc.Channel | None = None,
        timeout: float = _PATIENCE_SECONDS,
        read: Callable[[bytes], object] | None = None,
    ) -> grpc.Future:
        """Its result is the reply's bytes, or what `read` makes of them."""
        stub = (channel or self.channel).unary_unary(path_of(method), response_deserializer=read)
        return stub.future(request, timeout=timeout, wait_for_ready=True)

    def metric(self, series: str) -> float:
        """`series` is a name without "shardplan_", and any labels."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.server.metrics_address}/metrics") as page:
            (value,) = re.findall(
                rf"^shardplan_{re.escape(series)} (\S+)$", page.read().decode(), re.MULTILINE
            )
        return float(value)

    def wait_for(self, series: str, value: float) -> None:
        self.wait_until(series, lambda now: now == value)

    def wait_until(self, series: str, condition: Callable[[float], bool]) -> None:
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while not condition(now := self.metric(series)):
            if time.monotonic() > give_up:
                raise TimeoutError(f"{series} is still {now}")
            time.sleep(0.01)

    def peak_bytes(self) -> int:
        return peak_resident_bytes(self.server.process.pid)


def peak_resident_bytes(pid: int) -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024


@contextlib.contextmanager
def capped_server(*flags: str, cap_bytes: int = CAP_BYTES) -> Iterator[Rig]:
    """Its address space is limited to `cap_bytes`, so it crashes if it ever needs more."""
    # The server starts with the usual limit on open files, which a thousand ranks would pass.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most_files))
    with (
        started_server("--slow_call_threshold=inf", *flags, stderr=subprocess.DEVNULL) as server,
        contextlib.ExitStack() as channels,
    ):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (cap_bytes, cap_bytes))
        yield Rig(server, channels)
    if server.process.returncode != 0:
        raise RuntimeError(f"the server exited with status {server.process.returncode}, expected 0")
