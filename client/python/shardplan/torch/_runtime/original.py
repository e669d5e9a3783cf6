"""The model that a parallelized one stands for."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from shardplan.errors import FailedPreconditionError
from shardplan.torch._arguments import Arguments
from shardplan.torch._captures import Memo, capture
from shardplan.torch._runtime.state import StateRef, on_meta, state_refs
from shardplan.torch._tracing.flat_call import code_among
from shardplan.torch._tracing.options import ImportOptions
from shardplan.torch._tracing.snapshot import UNSET, Reads, Snapshot
from shardplan.torch._tracing.trace import Capture

HOOKS = ("_forward_pre_hooks", "_forward_hooks")

# The last is what `model.compile()` sets.
_REPLACED = ("forward", *HOOKS, "_compiled_call_impl")


class Original:
    """Keeps what is traced, whatever takes its place on the model afterwards."""

    def __init__(self, model: nn.Module, refs: Mapping[str, StateRef]) -> None:
        self.model, self.refs = model, refs
        self._own = {name: vars(model)[name] for name in _REPLACED[:-1] if name in vars(model)}

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """The model has its own forward and hooks for a while."""
        attributes = vars(self.model)
        present = {name: attributes.pop(name) for name in _REPLACED if name in attributes}
        attributes.update(self._own)
        try:
            yield
        finally:
            attributes.update(present)

    def capture(
        self,
        call: Arguments,
        options: ImportOptions,
        training: bool | None,
        grad_enabled: bool,
        memos: list[Memo] | None = None,
    ) -> Capture:
        """Once its parameters are distributed. It sends nothing."""
        with torch.inference_mode(False), self.restored(), on_meta(self.refs):
            return capture(self.model, call, options, training, grad_enabled, memos)

    def snapshot(self, call: Arguments, reads: Reads) -> Snapshot:
        own = dict.fromkeys(_REPLACED, UNSET) | self._own
        return Snapshot(reads, self.model, code_among(list(call.leaves.values())), own)

    def check_same_state(self) -> None:
        """The graph may stay the same, but would run on the tensors of a module that is gone."""
        present = state_refs(self.model)
        for name in (*self.refs, *present):
            if present.get(name) != self.refs.get(name):
                raise FailedPreconditionError(
                    f"model: its {name} was added, removed, tied, untied or given another module "
                    "since parallelize; make such changes before planning"
                )
