"""Traces a call only once, for as long as a plan or a parallelized model remembers it."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from shardplan.torch._arguments import Arguments
from shardplan.torch._progress import progress
from shardplan.torch._tracing.flat_call import code_among
from shardplan.torch._tracing.options import ImportOptions
from shardplan.torch._tracing.snapshot import Reads, Snapshot
from shardplan.torch._tracing.trace import Capture


@dataclass(frozen=True, eq=False)
class Memo:
    """A capture, and all that it depends on."""

    captured: Capture
    model: nn.Module
    call: object
    facts: object


_memos: weakref.WeakSet[Memo] = weakref.WeakSet()


def capture(
    model: nn.Module,
    call: Arguments,
    options: ImportOptions,
    grad_enabled: bool,
    memos: list[Memo] | None = None,
) -> Capture:
    """Of the model in its present mode. It is remembered while `memos` holds it."""
    key = call.described, call.fields, dataclasses.astuple(options), grad_enabled
    for memo in _memos:
        is_alike = memo.model is model and memo.call == key
        is_alike = is_alike and call.meets(memo.captured.conditions, call.fields)
        if is_alike and memo.facts == _Outline(memo.captured.reads, model, call).facts:
            break
    else:
        with progress("tracing the model"):
            captured = Capture(model, call.args, call.kwargs, options, None, grad_enabled)
        if memos is None:
            return captured
        memo = Memo(captured, model, key, _Outline(captured.reads, model, call).facts)
        _memos.add(memo)
    if memos is not None and memo not in memos:
        memos.append(memo)
    return memo.captured


@contextlib.contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """If the model is in that mode, modules that were put in the other stay so."""
    flags = {module: module.training for module in model.modules()}
    if model.training != training:
        model.train(training)
    try:
        yield
    finally:
        for module, flag in flags.items():
            module.training = flag


@contextlib.contextmanager
def all_in_evaluation(model: nn.Module) -> Iterator[None]:
    with in_mode(model, False):
        model.eval()
        yield


class _Outline(Snapshot):
    """Without the values of parameters and buffers, which no trace reads."""

    def __init__(self, reads: Reads, model: nn.Module, call: Arguments) -> None:
        self._state = {id(x) for x in (*model.parameters(), *model.buffers())}
        super().__init__(reads, model, code_among(list(call.leaves.values())))

    def _follow_tensor(self, path: str, tensor: torch.Tensor) -> None:
        if id(tensor) in self._state:
            self.facts.append((path, (tensor.shape, tensor.dtype, tensor.requires_grad)))
        else:
            super()._follow_tensor(path, tensor)
