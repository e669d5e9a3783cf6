"""The wheel's commands. They stand outside the package, whose import would slow every run."""

import importlib.util
import os
import signal
import sys


def cli() -> None:
    _become("shardplan")


def server() -> None:
    _become("shardplan-server")


def _become(name: str) -> None:
    package = importlib.util.find_spec("shardplan")
    assert package is not None and package.origin is not None
    program = os.path.join(os.path.dirname(package.origin), "_bin", name)
    # Python ignores these, and the program would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [program, *sys.argv[1:]])
