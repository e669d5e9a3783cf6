"""Notes on each node of an export which `torch.utils.checkpoint` it ran in."""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch._ops import OpOverload
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy

from shardplan.torch._tracing.recorder import Recorder, Run

aten = torch.ops.aten


def checkpoint_of(node: torch.fx.Node) -> tuple[int | None, bool | None]:
    """The number of its innermost region, and whether it must be recomputed, or must not."""
    noted: tuple[int | None, bool | None] = node.meta.get("checkpoint", (None, None))
    return noted


class Checkpoints:
    """PyTorch's own machinery is kept out of the trace, which has no backward pass."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type
        self._numbers = itertools.count()
        self._open: list[int] = []
        self._policies: dict[int, Callable[..., Any]] = {}

    @contextmanager
    def region(self) -> Iterator[None]:
        self._open.append(next(self._numbers))
        try:
            yield
        finally:
            self._open.pop()

    @contextmanager
    def noting(self, recorder: Recorder) -> Iterator[None]:
        """Goes around the model's call. A reentrant checkpoint is an autograd function instead."""
        self._graph, thread = recorder.graph, threading.get_ident()

        def instead(
            owner: object, name: str, own: Callable[..., Any]
        ) -> AbstractContextManager[Any]:
            theirs = getattr(owner, name)
            return mock.patch.object(
                owner, name, lambda *x: (own if threading.get_ident() == thread else theirs)(*x)
            )

        def select(mode: Any) -> None:
            self._policies[self._open[-1]] = mode.policy_fn

        selective = checkpoint._CachingTorchDispatchMode
        with (
            instead(checkpoint, "_checkpoint_hook", lambda _: self.region()),
            instead(selective, "__enter__", select),
            instead(selective, "__exit__", lambda *_: None),
            recorder.intercepting(self._handle),
        ):
            yield

    def _handle(
        self, record: Run, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if not self._open:
            return record(op, args, kwargs)
        region, before = self._open[-1], len(self._graph.nodes)
        policy = self._policies.get(region)
        asking = _Asking(policy, self._device_type) if policy else None
        with asking or nullcontext():
            result = record(op, args, kwargs)
        for node in itertools.islice(reversed(self._graph.nodes), len(self._graph.nodes) - before):
            node.meta["checkpoint"] = region, asking.recompute if asking else True
        return result


class _Asking(TorchDispatchMode):
    """Asks a selective policy about the parts of one op. To save any is to save the op's result."""

    def __init__(self, policy: Callable[..., Any], device_type: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._policy, self._device_type = policy, device_type
        self.recompute: bool | None = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op in checkpoint.SAC_IGNORED_OPS:
            return result
        if op is aten._scaled_dot_product_flash_attention_for_cpu.default:
            is_cpu = self._device_type == "cpu"
            op = op if is_cpu else aten._scaled_dot_product_flash_attention.default
        context = checkpoint.SelectiveCheckpointContext(is_recompute=False)
        context.op_output = result
        answer = self._policy(context, op, *args, **kwargs or {})
        if answer is True or answer is CheckpointPolicy.MUST_SAVE:
            self.recompute = False
        elif answer is CheckpointPolicy.PREFER_SAVE and self.recompute:
            self.recompute = None
        return result
