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
    training: bool | None,
    grad_enabled: bool,
    memos: list[Memo] | None = None,
) -> Capture:
    """In that mode, or else as the model is. It is remembered while `memos` holds it."""
    key = call.key, call.fields, dataclasses.astuple(options), grad_enabled

    def facts(captured: Capture) -> object:
        with contextlib.nullcontext() if training is None else _in_mode(model, training):
            return _Outline(captured.reads, model, call).facts

    for memo in _memos:
        is_alike = memo.model is model and memo.call == key
        is_alike = is_alike and call.meets(memo.captured.conditions, call.fields)
        if is_alike and memo.facts == facts(memo.captured):
            break
    else:
        with progress("tracing the model"):
            captured = Capture(model, call.args, call.kwargs, options, training, grad_enabled)
        if memos is None:
            return captured
        memo = Memo(captured, model, key, facts(captured))
        _memos.add(memo)
    if memos is not None and memo not in memos:
        memos.append(memo)
    return memo.captured


def mode_for(model: nn.Module, training: bool) -> bool | None:
    """None if the model is in that mode, so that modules that were put in the other stay so."""
    return None if model.training == training else training


@contextlib.contextmanager
def _in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """A model's `train` may do anything, such as merge its adapters, so it gets no real weights."""
    saved = [(module, dict(vars(module))) for module in model.modules()]
    twins = {id(x): _on_meta(x) for x in (*model.parameters(), *model.buffers())}
    try:
        for module, attributes in saved:
            for registry in ("_parameters", "_buffers"):
                tensors = attributes[registry].items()
                vars(module)[registry] = {name: twins.get(id(x)) for name, x in tensors}
        model.train(training)
        yield
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    twin = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin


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
