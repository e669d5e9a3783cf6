"""The processes that are measured, and those that help."""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tests.server.load.rig import peak_resident_bytes
from tests.support.server_process import REPOSITORY_ROOT, server_with_pid

PROGRAMS = REPOSITORY_ROOT / "build/tests"


@dataclass(frozen=True)
class Server:
    """A server, and what it has used as the kernel counts it."""

    address: str
    pid: int

    def cpu_seconds(self) -> float:
        """User and system time of all its threads."""
        clock = ctypes.c_int()
        if error := ctypes.CDLL(None).clock_getcpuclockid(self.pid, ctypes.byref(clock)):
            raise OSError(error, os.strerror(error))
        return time.clock_gettime(clock.value)

    def peak_bytes(self) -> int:
        """Resident memory, since it started."""
        return peak_resident_bytes(self.pid)


@contextlib.contextmanager
def fresh_server() -> Iterator[Server]:
    with server_with_pid("--plan_cache_bytes=0") as (address, pid):
        yield Server(address, pid)


class Helper:
    """A program that answers lines of its standard input. Its errors go to the terminal."""

    def __init__(self, *command: str | Path) -> None:
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=REPOSITORY_ROOT
        )
        self._name = " ".join(map(str, command))
        self.pid = self._process.pid

    def read_line(self) -> str:
        assert self._process.stdout is not None
        line: str = self._process.stdout.readline()
        if not line:
            raise ChildProcessError(f"{self._name} exited with {self._process.wait()}")
        return line.strip()

    def ask(self, line: str) -> str:
        with contextlib.suppress(BrokenPipeError):  # Reading says how the program ended.
            print(line, file=self._process.stdin, flush=True)
        return self.read_line()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


class Peer(Helper):
    """A program of peers/. XLA's environment is installed when it is first needed."""

    def __init__(self, name: Literal["dtensor", "xla"]) -> None:
        python = Path(sys.executable)
        if name == "xla":
            install = REPOSITORY_ROOT / "tests/support/python_env.sh"
            requirements = REPOSITORY_ROOT / "tests/bench/peers/xla_requirements.txt"
            subprocess.run([install, name, requirements], check=True)
            python = REPOSITORY_ROOT / "build/xla/bin/python"
        super().__init__(python, "-m", f"tests.bench.peers.{name}")
        print(f"The peer is {self.read_line()}")

    def run(self, job: str, **arguments: object) -> Any:
        return json.loads(self.ask(json.dumps([job, arguments])))
