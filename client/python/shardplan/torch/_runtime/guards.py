"""What must stay as it was for a trace to hold."""

import warnings
from collections.abc import Callable

import torch

from shardplan.errors import FailedPreconditionError
from shardplan.torch._matching import Match, Mismatch
from shardplan.torch._stages import forward_nodes
from shardplan.torch._tracing.autocast import autocast_dtype
from shardplan.torch._tracing.options import ImportOptions, dtype_named
from shardplan.torch._tracing.snapshot import Reads, Snapshot, is_foundation
from shardplan.torch._tracing.trace import Trace
from shardplan.v1.graph_pb2 import Graph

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
    present, planned = autocast_dtype(device.type), dtype_named(options.autocast_dtype)
    if present != planned:
        raise FailedPreconditionError(
            f"model: is called {_under(present)}, but was planned {_under(planned)}, and a plan "
            f"fixes every dtype. Call plan and the model under the same "
            f"torch.autocast({device.type!r})"
        )
    for hooks in _GLOBAL_HOOKS:
        for hook in hooks.values():
            # PyTorch's own, such as the flop counter's, only look on.
            if not is_foundation(getattr(hook, "__module__", None)):
                raise FailedPreconditionError(
                    f"model: is called with the global module hook {hook!r}, but a planned model "
                    "calls no submodule. Register it on the modules, before planning"
                )


def check_checkpoints(matched: Match, options: ImportOptions) -> None:
    """A plan fits a trace whatever that checkpoints, but would recompute something else."""
    if not matched.traced.shows_checkpoints:
        return
    traced = matched.traced.graph.request(matched.plan.mesh).graph.nodes
    forward = [x.node for x in forward_nodes(matched.plan)]
    for at, index in sorted(matched.nodes.items()):
        is_planned = forward[at].recompute == Graph.Node.ALWAYS
        if is_planned == (traced[index].recompute == Graph.Node.ALWAYS):
            continue
        if options.version == 1:
            warnings.warn(
                "plan: was saved by 0.1.0, which ignored activation checkpointing. Plan again to "
                "save that memory",
                stacklevel=2,
            )
            return
        raise Mismatch(
            f"it has activation checkpointing {'off' if is_planned else 'on'} for "
            f"{forward[at].outputs[0]!r}, but was planned with it {'on' if is_planned else 'off'}"
        )


def likely_cause(device: torch.device, options: ImportOptions) -> str:
    """Of a trace that does not match its plan."""
    if options.on(device.type) == options:
        return "Other versions of PyTorch or of the model's library can cause this"
    return (
        f"The plan is for {options.device_type} devices and the mesh has {device.type} devices, "
        "which have other rules for autocast. Plan with this mesh, or with its hardware"
    )


def _under(dtype: torch.dtype | None) -> str:
    return f"under autocast to {dtype}" if dtype else "without autocast"
