"""Runs the real server for the length of a test."""

import contextlib
import os
import re
import select
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]

_READY_LINE = re.compile(
    r"shardplan-server \S+ listening on (\S+), metrics on (\S+?)(?:, health on (\S+))?"
)
_PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[str]
    address: str
    metrics_address: str
    health_address: str | None


def server_path() -> Path:
    """The server binary: $SHARDPLAN_SERVER, or else the one in build/."""
    path = Path(os.environ.get("SHARDPLAN_SERVER", REPOSITORY_ROOT / "build/bin/shardplan-server"))
    if not path.is_file():
        raise FileNotFoundError(f"no server at {path}: build it, or set SHARDPLAN_SERVER")
    return path


@contextlib.contextmanager
def running_server(*flags: str, listen: str = "127.0.0.1:0") -> Iterator[str]:
    """Yields the address of a fresh server, and fails if that does not then stop cleanly."""
    with server_with_pid(*flags, listen=listen) as (address, _):
        yield address


@contextlib.contextmanager
def server_with_pid(*flags: str, listen: str = "127.0.0.1:0") -> Iterator[tuple[str, int]]:
    """The same, with the server's process id."""
    with started_server(*flags, listen=listen) as server:
        yield server.address, server.process.pid
    if (status := server.process.returncode) != 0:
        raise RuntimeError(f"the server exited with status {status}, expected 0")


@contextlib.contextmanager
def started_server(
    *flags: str, listen: str = "127.0.0.1:0", stderr: IO[bytes] | int | None = None
) -> Iterator[Server]:
    """Yields a fresh server, which the caller may end in any way."""
    command = server_command(*flags, listen=listen)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            yield _wait_until_ready(process)
        finally:
            _stop(process)


def server_command(*flags: str, listen: str = "127.0.0.1:0") -> list[str]:
    return [str(server_path()), f"--listen={listen}", "--metrics_listen=127.0.0.1:0", *flags]


def _wait_until_ready(process: subprocess.Popen[str]) -> Server:
    assert process.stdout is not None
    readable, _, _ = select.select([process.stdout], [], [], _PATIENCE_SECONDS)
    line = process.stdout.readline().strip() if readable else ""
    ready = _READY_LINE.fullmatch(line)
    if ready is None:
        raise RuntimeError(f"the server printed {line!r}, expected {_READY_LINE.pattern!r}")
    return Server(process, *ready.groups())


def _stop(process: subprocess.Popen[str]) -> None:
    process.terminate()
    try:
        process.wait(_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        raise
