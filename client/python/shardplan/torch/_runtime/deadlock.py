"""Ends the wait for a rank that has run out of data, and now waits for the others elsewhere.

Neither side would notice before the process group's timeout. So a thread in each process looks at
what its main thread is doing, and the threads talk through the store, only while they are waiting.
"""

import atexit
import contextlib
import datetime
import logging
import os
import sys
import threading
import time
import types
import weakref
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed import distributed_c10d as c10d

_TICK_SECONDS = 1.0
_TICKS_TO_BE_SURE = 4
# No member can have left one of these long before another.
_COLLECTIVES = (
    "barrier",
    "all_reduce",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
)
_UNUSED_TAG = 0x5AFE


class Watch:
    """One for each group whose members meet before every call.

    Attributes:
        cause: Why it has broken the group, if it has.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._rank = weakref.ref(group), dist.get_rank()
        store, name = c10d._get_default_store(), f"shardplan {group.group_name}"
        attempt = (store.add(name, 1) - 1) // group.size()  # A store may outlast a restart.
        self._store = PrefixStore(f"{name} {attempt}", store)
        self._meetings, self._is_waiting = 0, False
        self.cause: str | None = None
        threading.Thread(target=self._run, name="shardplan deadlock", daemon=True).start()
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # It outlasts every rank.
            atexit.register(self._leave)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self._meetings, self._is_waiting = self._meetings + 1, True
        try:
            yield
        finally:
            self._is_waiting = False

    def _run(self) -> None:
        last: object = None
        ticks = 0
        while self._group() is not None and self.cause is None:
            time.sleep(_TICK_SECONDS)
            frame = _collective_of_main_thread()
            place = self._meetings if self._is_waiting else frame and (id(frame), self._meetings)
            is_stalled, last = place is not None and place == last, place
            with contextlib.suppress(RuntimeError, KeyError, ValueError):  # The job is ending.
                if is_stalled and self._is_waiting:
                    self._ask_after_the_others()
                is_missed = is_stalled and frame and not self._is_waiting and self._is_missed(frame)
                ticks = ticks + 1 if is_missed else 0
                if frame and ticks == _TICKS_TO_BE_SURE:
                    cause = f"rank {self._rank} waits in {frame.f_code.co_name}() instead"
                    self._store.set(f"absent from {self._meetings + 1}", cause)
                    self._break(cause, _group_of(frame))
            del frame

    def _ask_after_the_others(self) -> None:
        self._store.set(f"waiting in {self._meetings}", str(self._rank))
        if self._store.check([key := f"absent from {self._meetings}"]):
            self._break(self._store.get(key).decode())

    def _is_missed(self, frame: types.FrameType) -> bool:
        """Whether a rank that this collective needs is waiting for this one's next call."""
        key = f"waiting in {self._meetings + 1}"
        return self._store.check([key]) and (
            int(self._store.get(key)) in dist.get_process_group_ranks(_group_of(frame))
        )

    def _leave(self) -> None:
        """NCCL does not notice that a process has ended."""
        with contextlib.suppress(RuntimeError):
            self._store.set(f"absent from {self._meetings + 1}", f"rank {self._rank} has ended")

    def _break(self, cause: str, *others: dist.ProcessGroup) -> None:
        self.cause = cause
        logging.getLogger("shardplan").error(
            "shardplan: ranks wait for a call of the model, but %s. Has it run out of data?", cause
        )
        for group in filter(None, {self._group(), *others}):
            if "gloo" not in dist.get_backend_config(group):
                group.abort()
                continue
            # Gloo cannot abort, but closes all of a group's connections when a receive times out.
            with contextlib.suppress(RuntimeError):
                peer = (group.rank() + 1) % group.size()
                never = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                never.wait(datetime.timedelta(milliseconds=1))


_watches: weakref.WeakKeyDictionary[dist.ProcessGroup, Watch] = weakref.WeakKeyDictionary()


def watch_of(group: dist.ProcessGroup) -> Watch:
    if group not in _watches:
        _watches[group] = Watch(group)
    return _watches[group]


def _collective_of_main_thread() -> types.FrameType | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    is_one = frame and frame.f_globals is vars(c10d) and frame.f_code.co_name in _COLLECTIVES
    return frame if is_one else None


def _group_of(frame: types.FrameType) -> dist.ProcessGroup:
    group: dist.ProcessGroup = frame.f_locals.get("group") or c10d._get_default_group()
    return group
