"""Finds the backend of the `torch.compile` around a call, and keeps Dynamo out of the call."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback

from shardplan.errors import InvalidArgumentError
from shardplan.torch._runtime.fusion.runner import FusingRunner
from shardplan.torch._runtime.schedule import Runner, Schedule

_F = TypeVar("_F", bound=Callable[..., Any])

_REASON = (
    "a parallelized model checks its call and communicates in Python, and hands its segments to "
    "the backend itself; compile it without fullgraph=True"
)


def untraced(function: _F, *, recursive: bool = True) -> _F:
    """Dynamo ends its graph before this function, and leaves it alone."""
    disable: Any = torch.compiler.disable
    wrapped: _F = disable(function, recursive=recursive, reason=_REASON)
    return wrapped


def entry(function: _F) -> _F:
    """The function can ask for the `compile_callback`, and must call only what is `untraced`."""
    return untraced(function, recursive=False)


compile_callback = get_eval_frame_callback


class Runners:
    """One model's, for each backend that it has been compiled with."""

    def __init__(self) -> None:
        self._fusing: list[FusingRunner] = []  # Backends can be compared, but not hashed.

    def under(self, callback: Any) -> Runner:
        """Given what Dynamo calls for each frame, if anything."""
        if not callback:
            return Schedule.run
        # Innermost is the user's backend, with its mode and options bound.
        backend = callback
        while hasattr(backend, "_torchdynamo_orig_backend"):
            if getattr(backend, "_one_graph", False):
                raise InvalidArgumentError(f"torch.compile: {_REASON}")
            backend = backend._torchdynamo_orig_backend
        for runner in self._fusing:
            if runner.backend == backend:
                return runner
        self._fusing.append(FusingRunner(backend))
        return self._fusing[-1]
