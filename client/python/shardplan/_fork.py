"""Keeps gRPC's channels out of forked children, and knows when a child cannot use gRPC at all.

gRPC's own fork handlers let a child open new channels. Where they did not run, the child shares
the parent's poller: its calls never end, not even at their deadline, and may crash the parent.
"""

import ctypes
import functools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path

import grpc

from shardplan.errors import FailedPreconditionError

# Held across a fork, so that no call starts meanwhile and no child finds it taken.
LOCK = threading.RLock()

_own_channels: weakref.WeakSet[grpc.Channel] = weakref.WeakSet()
# Never connected and never closed. When its last channel ends, gRPC shuts down in the background
# without its fork handlers, and a child that is forked just then inherits locks that stay taken.
_idle_channel: grpc.Channel | None = None
# Why gRPC cannot work in this process, and in the child that is being forked.
_obstacle: str | None = None
_childs_obstacle: str | None = None


def own(open_channel: Callable[[], grpc.Channel]) -> grpc.Channel:
    """A new channel, which belongs to this process alone."""
    global _idle_channel
    with LOCK:
        if _obstacle is not None:
            raise FailedPreconditionError(
                f"this process cannot call a server, because it was forked {_obstacle}. "
                'Start it with the method "spawn" or "forkserver", or call from its parent'
            )
        if _idle_channel not in _own_channels:
            _own_channels.add(_idle_channel := grpc.insecure_channel("unix:idle"))
        _own_channels.add(channel := open_channel())
        return channel


def is_own(channel: grpc.Channel) -> bool:
    return channel in _own_channels


@functools.cache
def _has_fork_handlers() -> bool:
    """They are on by default in PyPI's wheels, but not in a shared library such as conda's."""
    if sys.platform != "linux":
        return False
    if setting := os.environ.get("GRPC_ENABLE_FORK_SUPPORT"):
        return setting.lower() in ("1", "true", "yes")
    return b"/libgrpc.so" not in Path("/proc/self/maps").read_bytes()


def _find_obstacle() -> str | None:
    if not _has_fork_handlers():
        return "after using a gRPC whose fork support is off"
    # gRPC skips its handlers if any thread is inside it, on behalf of whichever library.
    if any(
        str(frame.f_globals.get("__name__")).startswith(("grpc.", "shardplan._transport"))
        for thread, top in sys._current_frames().items()
        if thread != threading.get_ident()
        for frame, _ in traceback.walk_stack(top)
    ):
        return "while another thread was using gRPC"
    return None


def _before_fork() -> None:
    global _childs_obstacle
    LOCK.acquire()
    _childs_obstacle = _obstacle or (_find_obstacle() if _idle_channel else None)


def _in_child() -> None:
    global _obstacle
    _obstacle = _childs_obstacle
    # Freeing the parent's channels, even at exit, would wait for threads that are not here.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_own_channels)))
    _own_channels.clear()
    LOCK.release()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=LOCK.release, after_in_child=_in_child)
