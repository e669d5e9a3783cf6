"""One call of a model, from tensors to tensors."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shardplan.errors import InvalidArgumentError
from shardplan.torch._tracing import stand_ins
from shardplan.torch._tracing.assignments import Assignment
from shardplan.torch._tracing.autocast import Autocast
from shardplan.torch._tracing.checkpoints import Checkpoints
from shardplan.torch._tracing.function_modes import ExplicitDetach, NeverBelowZero, OnCpu
from shardplan.torch._tracing.hidden_state import GradMode, without_other_randomness
from shardplan.torch._tracing.options import ImportOptions, dtype_named
from shardplan.torch._tracing.recorder import Recorder
from shardplan.torch._tracing.recording import Recording
from shardplan.torch._tracing.results import Fixed, find_loss, flatten
from shardplan.torch._tracing.snapshot import Reads


class FlatCall:
    """Takes and gives only tensors, whatever the model's own types are.

    It gives the tensors among the results, then what was assigned to buffers, then any loss.

    Attributes:
        changed: The Python state that the last call read and then changed: by path, whether it
            only left an activation there.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: ImportOptions,
        grad_enabled: bool,
    ) -> None:
        self.model, self.args, self.kwargs = model, tuple(args), dict(kwargs)
        self.param_dtype = dtype_named(options.param_dtype)
        self._autocast = Autocast(options.device_type, dtype_named(options.autocast_dtype))
        self._follows_device = options.version > 1  # Or the CPU's own autocast applies.
        self.checkpoints = Checkpoints(options.device_type)
        self.grad_mode = GradMode(grad_enabled)
        self.frozen: frozenset[str] = frozenset()
        self.leaves, self._tree = pytree.tree_flatten((self.args, self.kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        self._recordings: list[Recording] = []
        # Known once it has been called.
        self.fixed: list[Fixed | None] = []
        self.result_tree = pytree.tree_structure(None)
        self.rebound: list[str] = []
        self.has_loss = False
        self.reads: Reads = {}
        self.changed: dict[str, bool] = {}
        self.assignments: list[Assignment] = []

    def __call__(self, recorder: Recorder, *tensors: torch.Tensor) -> list[torch.Tensor]:
        dtype = self.param_dtype
        given = (x.to(dtype) if dtype and x.is_floating_point() else x for x in tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._tree)
        passed, before = _contents(args, kwargs), stand_ins.bindings(self.model)
        frozen = [before[name] for name in self.frozen]
        recording = Recording(self.model, code_among(self.leaves))
        self._recordings.append(recording)
        with (
            self.checkpoints.noting(recorder),
            self._autocast.applying(recorder) if self._follows_device else nullcontext(),
            recording.spying(),
            without_other_randomness(),
            self.grad_mode.answering(),
            OnCpu(),
            ExplicitDetach(frozen),
            NeverBelowZero(),
        ):
            returned = self.model(*args, **kwargs)
        if changed := passed.items() ^ _contents(args, kwargs).items():
            raise InvalidArgumentError(
                f"model: adds, replaces, removes or reshapes {min(dict(changed))} in what it is "
                "given, which the caller of a planned model would not see. Change a copy instead"
            )
        rebound = stand_ins.undo_rebinding(self.model, before)
        self.reads, self.changed = recording.seen, recording.changed()
        self.assignments = recording.assignments()
        results, self.result_tree = flatten(returned)
        loss = find_loss(returned)
        self.fixed = [None if isinstance(leaf, torch.Tensor) else Fixed(leaf) for leaf in results]
        self.rebound, self.has_loss = list(rebound), loss is not None
        return [x for x in (*results, *rebound.values(), loss) if isinstance(x, torch.Tensor)]

    def take_back(self) -> None:
        """Undoes what the calls left outside the model's own attributes."""
        while self._recordings:
            self._recordings.pop().writes.take_back()


def code_among(leaves: Sequence[object]) -> list[object]:
    """The modules and functions among a call's arguments. They have state, as the model does."""
    return [leaf for leaf in leaves if callable(leaf)]


def _contents(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, object]:
    return {
        name + pytree.keystr(path): (id(x), x.shape) if torch.is_tensor(x) else repr(x)
        for name, given in (("args", args), ("kwargs", kwargs))
        for path, x in pytree.tree_leaves_with_path(given)
    }
