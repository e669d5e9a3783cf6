"""A network of a test's own, so that whatever has the machine's default port is never called."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

# A new network's loopback is down.
_HOLDER = """
import fcntl, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
print("up", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def own_network() -> Iterator[list[str]]:
    """Yields the words that run a command in it. Raises PermissionError where none can be made."""
    is_root = os.geteuid() == 0
    unshare = ["unshare", "--net", *([] if is_root else ["--map-root-user"])]
    pipe = subprocess.PIPE
    command = [*unshare, sys.executable, "-S", "-c", _HOLDER]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as holder:
        assert holder.stdout is not None
        if not holder.stdout.readline():
            raise PermissionError(f"cannot make a network namespace: {holder.communicate()[1]}")
        as_user = [] if is_root else ["--user", "--preserve-credentials"]
        yield ["/usr/bin/nsenter", f"--target={holder.pid}", "--net", *as_user]
