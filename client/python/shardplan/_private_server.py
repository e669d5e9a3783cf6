"""A server for this process alone. client/cli/private_server.cc does the same for the CLI."""

import contextlib
import os
import shutil
import socket
import subprocess
import weakref
from pathlib import Path

from shardplan.errors import UnavailableError

_PROGRAM = "shardplan-server"
_READY = " listening on unix:"
_PROBE_SECONDS = 1
_START_SECONDS = 30
_END_SECONDS = 1


def find_program() -> str | None:
    """The server that came in the wheel, or else the one in PATH."""
    return shutil.which(_PROGRAM, path=Path(__file__).with_name("_bin")) or shutil.which(_PROGRAM)


def is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), _PROBE_SECONDS).close()
    except OSError:
        return False
    return True


class PrivateServer:
    """Ready once it is made. Ends at `close`, with this object, or else with this process."""

    def __init__(self, program: str) -> None:
        self._child = _Child(program)
        self.close = weakref.finalize(self, self._child.end)
        try:
            self.address = f"unix:{self._child.wait_until_ready()}"
        except BaseException:
            self.close()
            raise

    def is_running(self) -> bool:
        """False in a forked child, since its parent may end the server at any time."""
        return self._child.owner == os.getpid() and self._child.process.poll() is None

    def raise_if_ended(self) -> None:
        """For after a failed call. A dying server hangs up a moment before it is seen to end."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            raise UnavailableError(
                f"the private server {_ending(self._child.process.wait(_END_SECONDS))}. "
                "The next call starts another"
            )


class _Child:
    """What a finalizer needs, which must not refer to the PrivateServer."""

    def __init__(self, program: str) -> None:
        self.owner = os.getpid()
        self._program = program
        self._socket_path: Path | None = None
        # Unlike a pipe, a socket can be read with a timeout.
        self._output, theirs = socket.socketpair()
        with theirs:
            theirs.setblocking(True)  # Whatever socket.setdefaulttimeout says.
            file = theirs.fileno()
            command = [program, f"--private_to={self.owner}"]
            try:
                self.process = subprocess.Popen(command, stdin=file, stdout=file, stderr=file)
            except OSError as error:
                self._output.close()
                raise self._failure(f"cannot be run: {error.strerror}") from error

    def wait_until_ready(self) -> Path:
        said = []
        self._output.settimeout(_START_SECONDS)
        try:
            with self._output.makefile(errors="replace") as lines:
                for line in map(str.strip, lines):
                    if _READY in line:
                        self._socket_path = Path(line.partition(_READY)[2])
                        return self._socket_path
                    said.append(line)
        except TimeoutError:
            raise self._failure(f"was not ready within {_START_SECONDS} s") from None
        raise self._failure(" ".join([f"{_ending(self.process.wait())}.", *said]))

    def end(self) -> None:
        self._output.close()
        if self.owner != os.getpid():
            self.process.returncode = 0  # Or else Popen warns that it is still running.
            return
        self.process.terminate()
        try:
            self.process.wait(_END_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
        # A server that was killed could not do this itself.
        if self.process.wait() < 0 and self._socket_path is not None:
            with contextlib.suppress(OSError):
                self._socket_path.unlink(missing_ok=True)
                self._socket_path.parent.rmdir()

    def _failure(self, what: str) -> UnavailableError:
        return UnavailableError(f"cannot start a private server: {self._program} {what}")


def _ending(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
