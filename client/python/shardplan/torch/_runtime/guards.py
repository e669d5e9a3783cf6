"""What must stay as it was for a trace to hold."""

from collections.abc import Callable

import torch

from shardplan.errors import FailedPreconditionError
from shardplan.torch._tracing.options import ImportOptions
from shardplan.torch._tracing.snapshot import Change, Reads, Snapshot, is_foundation
from shardplan.torch._tracing.trace import Capture, Trace

_GLOBAL_HOOKS = [
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]


class Guards:
    """They cover the model's state, and not the call's arguments."""

    def __init__(
        self, traced: Capture | Trace, grad_enabled: bool, take: Callable[[Reads], Snapshot]
    ) -> None:
        """`take` gives a snapshot of the model, which must be as it was traced."""
        self._take = take
        self._snapshot = take(traced.reads)
        self._grad_enabled = grad_enabled if traced.reads_grad_mode else None

    def hold_plainly(self) -> bool:
        """The quick check, which wants the very same objects."""
        return self._fit_grad_mode() and self._snapshot.is_current()

    def hold(self) -> bool:
        """Objects may have been replaced by equal ones. The quick check then wants those."""
        now = self._take(self._snapshot.reads)
        if now.facts != self._snapshot.facts:
            return False
        self._snapshot = now
        return self._fit_grad_mode()

    def changes(self) -> list[Change]:
        changes = self._take(self._snapshot.reads).changes(self._snapshot)
        if not self._fit_grad_mode():
            changes.append(
                Change("torch.is_grad_enabled()", self._grad_enabled, torch.is_grad_enabled())
            )
        # One call of `eval()` changes every module, which would crowd out the rest.
        return sorted(changes, key=lambda change: change.path.endswith(".training"))

    def _fit_grad_mode(self) -> bool:
        return self._grad_enabled in (None, torch.is_grad_enabled())


def check_global_hooks() -> None:
    """They would change a call of the model itself, but are kept out of every trace."""
    for hooks in _GLOBAL_HOOKS:
        for hook in hooks.values():
            # PyTorch's own, such as the flop counter's, only look on.
            if not is_foundation(getattr(hook, "__module__", None)):
                raise FailedPreconditionError(
                    f"model: is called with the global module hook {hook!r}, but a planned model "
                    "calls no submodule. Register it on the modules, before planning"
                )


def likely_cause(device: torch.device, options: ImportOptions) -> str:
    """Of a trace that does not match its plan."""
    if options.on(device.type) == options:
        return "Other versions of PyTorch or of the model's library can cause this"
    return (
        f"The plan is for {options.device_type} devices and the mesh has {device.type} devices, "
        "which have other rules for autocast. Plan with this mesh, or with its hardware"
    )
