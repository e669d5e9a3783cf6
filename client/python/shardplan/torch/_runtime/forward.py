"""What a parallelized model runs when it is called."""

import collections
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardplan.torch._model_plan import ModelPlan
from shardplan.torch._runtime.agreement import agree, check_in_step
from shardplan.torch._runtime.arguments import PlannedCall
from shardplan.torch._runtime.executor import Executor
from shardplan.torch._runtime.fusion import backends
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.guards import check_surroundings
from shardplan.torch._runtime.state import StateRef
from shardplan.torch._runtime.unreduced import Unreduced
from shardplan.torch._runtime.variants import HOOKS, Variant, Variants


class PlannedForward:
    """Stands in for a model's `forward`."""

    def __init__(
        self, grid: Grid, model: nn.Module, plan: ModelPlan, refs: Mapping[str, StateRef]
    ) -> None:
        self._grid, self._model, self._refs, self._options = grid, model, refs, plan.options
        with grid.together():
            self._call = PlannedCall(inspect.signature(model.forward), plan.args, plan.kwargs)
        self._variants = Variants(grid, model, plan, refs)
        self._names = [name for name in self._variants.planned.traced.arguments if name]
        self._unreduced = Unreduced()
        self._runners = backends.Runners()
        functools.update_wrapper(self, model.forward, updated=())

    def install(self) -> None:
        self._variants.start()
        # The model's own hooks are traced with it, so they must not be run around it too.
        vars(self._model).update({name: collections.OrderedDict() for name in HOOKS}, forward=self)
        vars(self._model)["no_sync"] = self._unreduced.no_sync

    @backends.entry
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(backends.compile_callback(), args, kwargs)

    @backends.untraced
    def _run(self, callback: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        executor, batch = self.check(args, kwargs)
        return executor(self._refs, batch, self._unreduced, self._runners.under(callback))

    def __reduce__(self) -> Any:
        raise TypeError("a parallelized model cannot be copied or pickled; use its state_dict()")

    def check(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Executor, dict[str, torch.Tensor]]:
        """Gives what to run, and the tensors to run it on. If one process raises, all do."""
        grid = self._grid
        check_in_step(grid)
        try:
            variant, batch = self.check_alone(args, kwargs)
        except Exception:
            agree(grid, "refused", {})
            with grid.together():
                raise
        manner = _manner(batch, self._unreduced)
        if not agree(grid, f"{variant and variant.number}, {manner}", batch):
            with grid.together():  # Raises if another process has refused its call.
                pass
            grid.check_agreement("call of the model", manner)
            variant = None  # The model may have changed on some, in a way that changes no graph.
        if variant is None:
            variant = self._variants.add_present()
            with grid.together():
                variant.executor.check(self._refs, batch)
        return variant.executor, batch

    def check_alone(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Variant | None, dict[str, torch.Tensor]]:
        """This process's guards. It sends nothing, and gives no variant if the model changed."""
        check_surroundings(self._grid.device, self._options)
        batch = dict(zip(self._names, self._call.tensors(args, kwargs), strict=True))
        if variant := self._variants.find():
            variant.executor.check(self._refs, batch)
        return variant, batch


def _manner(batch: Mapping[str, torch.Tensor], unreduced: Unreduced) -> str:
    """What else decides a call's collectives and checksums."""
    placed = [
        f"{name} as {x.placements}" if isinstance(x, DTensor) else f"{name} on {x.device.type}"
        for name, x in batch.items()
    ]
    gradients = f"gradients {'on' if torch.is_grad_enabled() else 'off'}"
    return ", ".join([gradients, *unreduced.describe(), *placed])
