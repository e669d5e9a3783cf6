"""What must stay as it was for a trace to hold."""

from collections.abc import Callable

import torch

from shardplan.errors import FailedPreconditionError
from shardplan.torch._tracing.lower import ImportOptions
from shardplan.torch._tracing.snapshot import Reads, Snapshot, is_foundation
from shardplan.torch._tracing.trace import Trace

_GLOBAL_HOOKS = [
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]


class Guards:
    """They cover the model's state. `PlannedCall` covers the arguments."""

    def __init__(
        self, traced: Trace, grad_enabled: bool, take: Callable[[Reads], Snapshot]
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

    def changes(self) -> list[str]:
        changes = self._take(self._snapshot.reads).changes(self._snapshot)
        if not self._fit_grad_mode():
            changes.append(f"torch.is_grad_enabled() was {self._grad_enabled}, and is not")
        # One call of `eval()` changes every module, which would crowd out the rest.
        return sorted(changes, key=lambda change: ".training was" in change)

    def _fit_grad_mode(self) -> bool:
        return self._grad_enabled in (None, torch.is_grad_enabled())


def check_surroundings(device: torch.device, options: ImportOptions) -> None:
    """Refuses what would change a call of the model itself, but is kept out of every trace."""
    if torch.is_autocast_enabled(device.type):
        raise FailedPreconditionError(
            f"model: is called under autocast to {torch.get_autocast_dtype(device.type)}, but its "
            "plan fixes every dtype. Call it outside of torch.autocast, and use "
            "torch.autocast(x.device.type) inside its forward instead"
        )
    for hooks in _GLOBAL_HOOKS:
        for hook in hooks.values():
            # PyTorch's own, such as the flop counter's, only look on.
            if not is_foundation(getattr(hook, "__module__", None)):
                raise FailedPreconditionError(
                    f"model: is called with the global module hook {hook!r}, but a planned model "
                    "calls no submodule. Register it on the modules, before planning"
                )
