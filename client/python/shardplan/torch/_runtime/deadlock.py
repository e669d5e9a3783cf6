"""Ends the wait for a rank that has run out of data, and now waits for the others elsewhere.

Neither side would notice before the process group's timeout. So a thread in each process looks on,
and the threads talk through the store. A rank that waits for a call says how many collectives it
has started in each group. If one that has not made that call has started more, neither can go on.
"""

import atexit
import contextlib
import datetime
import json
import logging
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed import distributed_c10d as c10d

_TICK_SECONDS = 2.0
_TICKS_TO_BE_SURE = 2
_COMMUNICATING = (c10d.__name__, "torch.distributed._functional_collectives")
_UNUSED_TAG = 0x5AFE


class Watch:
    """One for each group whose members meet before every call.

    Attributes:
        cause: Why it has broken the group, if it has.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._rank = weakref.ref(group), dist.get_rank()
        store, name = c10d._get_default_store(), f"shardplan {group.group_name}"
        # A store may outlast a restart. That of the fake backend cannot count in PyTorch 2.11.
        is_fake = dist.get_backend(group) == "fake"
        attempt = 0 if is_fake else (store.add(name, 1) - 1) // group.size()
        self._store = PrefixStore(f"{name} {attempt}", store)
        self._meetings = 0
        self._started: int | None = None  # While it waits: the group's collectives before that.
        self.cause: str | None = None
        threading.Thread(target=self._run, name="shardplan deadlock", daemon=True).start()
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # It outlasts every rank.
            atexit.register(self._leave)

    @contextlib.contextmanager
    def waiting(self, group: dist.ProcessGroup) -> Iterator[None]:
        self._meetings, self._started = self._meetings + 1, _started(group)
        try:
            yield
        finally:
            self._started = None

    def _run(self) -> None:
        ticks = 0
        while self._group() is not None and self.cause is None:
            meetings = self._meetings
            time.sleep(_TICK_SECONDS)
            with contextlib.suppress(RuntimeError, ValueError):  # The job is ending.
                ahead = self._look(meetings) if meetings == self._meetings else None
                ticks = ticks + 1 if ahead is not None else 0
                if ahead is not None and ticks == _TICKS_TO_BE_SURE:
                    cause = f"rank {self._rank} waits in another collective"
                    self._store.set(f"absent from {meetings + 1}", cause)
                    self._break(cause, ahead)
                del ahead

    def _look(self, meetings: int) -> dist.ProcessGroup | None:
        """Gives a group in which this rank waits for one that waits for its next call."""
        groups, started = dict(c10d._world.pg_names), self._started
        if started is not None:
            own = self._group()
            counts = {name: started if x is own else _started(x) for x, name in groups.items()}
            if self._started is not None and meetings == self._meetings:
                self._store.set(f"waiting in {meetings}", json.dumps([self._rank, counts]))
            if self._store.check([key := f"absent from {meetings}"]):
                self._break(self._store.get(key).decode())
        elif self._store.check([key := f"waiting in {meetings + 1}"]):
            rank, counts = json.loads(self._store.get(key))
            for group, name in groups.items():
                is_shared = name in counts and rank in dist.get_process_group_ranks(group)
                # Gloo counts sends and receives too, but it blocks where the stack shows it.
                is_sure = is_shared and (not _is_gloo(group) or _is_communicating())
                if is_sure and _started(group) > counts[name] and meetings == self._meetings:
                    return group
        return None

    def _leave(self) -> None:
        """NCCL does not notice that a process has ended."""
        with contextlib.suppress(RuntimeError):
            self._store.set(f"absent from {self._meetings + 1}", f"rank {self._rank} has ended")

    def _break(self, cause: str, *others: dist.ProcessGroup) -> None:
        self.cause = cause
        logging.getLogger("shardplan").error(
            "shardplan: ranks wait for a call of the model, but %s. Has it run out of data?", cause
        )
        groups = list(filter(None, dict.fromkeys((self._group(), *others))))
        if not all(map(_is_gloo, groups)):
            # As NCCL's own timeout does. Its abort may hang, or let a collective return wrongly.
            os._exit(1)
        for group in groups:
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


def _started(group: dist.ProcessGroup) -> int:
    """Only these two backends count their collectives."""
    if not _backends(group) <= {"gloo", "nccl"}:
        return 0
    count: int = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


def _is_gloo(group: dist.ProcessGroup) -> bool:
    return _backends(group) == {"gloo"}


def _backends(group: dist.ProcessGroup) -> set[str]:
    return {entry.rpartition(":")[2] for entry in dist.get_backend_config(group).split(",")}


def _is_communicating() -> bool:
    """Whether the main thread is inside a collective."""
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    inner = [x.f_code.co_name for x, _ in stack if x.f_globals.get("__name__") in _COMMUNICATING]
    return bool(inner) and {"send", "recv"}.isdisjoint(inner)
