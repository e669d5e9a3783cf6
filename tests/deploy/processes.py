"""Finds and runs the programs that these tests borrow."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from tests.support.server_process import REPOSITORY_ROOT

DOCKER = REPOSITORY_ROOT / "docker"
PATIENCE_SECONDS = 120

_INSTALLED_BY_DEV = ("build/promtool/usr/bin", "build/validators/bin")

T = TypeVar("T")


def tool(name: str) -> str:
    """The path of a program that ./dev installed, or else of the one in PATH."""
    folders = [str(REPOSITORY_ROOT / folder) for folder in _INSTALLED_BY_DEV]
    path = shutil.which(name, path=os.pathsep.join([*folders, *os.get_exec_path()]))
    if path is None:
        raise FileNotFoundError(f"no {name}: run this test through ./dev, which installs it")
    return path


def run(
    *command: str | Path, stdin: str = "", env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, input=stdin, env=env, capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )


def output(result: subprocess.CompletedProcess[str]) -> str:
    """What a program printed, if it succeeded."""
    if result.returncode != 0:
        raise RuntimeError(
            f"{result.args} exited with status {result.returncode}:\n{result.stdout}{result.stderr}"
        )
    return result.stdout


def free_ports(count: int) -> list[int]:
    """Loopback ports, for programs that cannot take port 0 and say which they got."""
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


class Daemon:
    """A program in the background, with its output in a file."""

    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process = process
        self._log = log

    def wait_for(self, what: str, condition: Callable[[], T | None]) -> T:
        """Returns the first true value of `condition`. Fails at once if the program ends."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (value := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"waited in vain for {what}:\n{self.log()[-4000:]}")
            time.sleep(0.2)
        return value

    def log(self) -> str:
        return self._log.read_text()


@contextlib.contextmanager
def daemon(command: Sequence[str | Path], log: Path) -> Iterator[Daemon]:
    with (
        log.open("wb") as sink,
        subprocess.Popen(command, stdout=sink, stderr=sink) as process,
    ):
        try:
            yield Daemon(process, log)
        finally:
            process.kill()  # All of its state is scratch.
