"""Runs the real server for the length of a test."""

import contextlib
import os
import re
import select
import subprocess
from collections.abc import Iterator
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]

_READY_LINE = re.compile(r"shardplan-server \S+ listening on (\S+), metrics on \S+")
_PATIENCE_SECONDS = 60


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
    command = [str(server_path()), f"--listen={listen}", "--metrics_listen=127.0.0.1:0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield _read_address(process), process.pid
        finally:
            _stop(process)
    if process.returncode != 0:
        raise RuntimeError(f"the server exited with status {process.returncode}, expected 0")


def _read_address(process: subprocess.Popen[str]) -> str:
    assert process.stdout is not None
    readable, _, _ = select.select([process.stdout], [], [], _PATIENCE_SECONDS)
    line = process.stdout.readline().strip() if readable else ""
    ready = _READY_LINE.fullmatch(line)
    if ready is None:
        raise RuntimeError(f"the server printed {line!r}, expected {_READY_LINE.pattern!r}")
    return ready[1]


def _stop(process: subprocess.Popen[str]) -> None:
    process.terminate()
    try:
        process.wait(_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        raise
