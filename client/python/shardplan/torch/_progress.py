"""Tells the user what a long wait is for."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

import torch.distributed as dist

_QUIET_SECONDS = 5.0


@contextlib.contextmanager
def progress(doing: str) -> Iterator[None]:
    """Logs a line every few seconds, on the first rank. Without a handler, it goes to stderr."""
    start, done = time.monotonic(), threading.Event()

    def report() -> None:
        while not done.wait(max(_QUIET_SECONDS, (time.monotonic() - start) / 4)):
            seconds = time.monotonic() - start
            logging.getLogger("shardplan").warning("shardplan: %s, %.0f s so far", doing, seconds)

    if not dist.is_initialized() or dist.get_rank() == 0:
        threading.Thread(target=report, name="shardplan progress", daemon=True).start()
    try:
        yield
    finally:
        done.set()
