"""Checks that a model's parameters and buffers are still as its plan stores them."""

from collections.abc import Mapping

import torch
from torch.distributed.tensor import DTensor

from shardplan.errors import FailedPreconditionError
from shardplan.torch._arguments import describe
from shardplan.torch._runtime.dtensors import is_placed, placements
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.state import StateRef
from shardplan.torch._sharding import Sharding


class Stored:
    """It sends nothing."""

    def __init__(
        self, grid: Grid, refs: Mapping[str, StateRef], shardings: Mapping[str, Sharding]
    ) -> None:
        self._grid, self._refs, self._shardings = grid, refs, shardings
        self._checked: dict[str, object] = {}

    def check(self) -> None:
        with torch._C.DisableTorchFunctionSubclass():  # Which would take most of the time.
            for name, ref in self._refs.items():
                tensor = ref.get()
                seen = getattr(tensor, "_spec", None), tensor.dtype, tensor.requires_grad
                if self._checked.get(name) != seen:
                    self._check(name, tensor)
                    self._checked[name] = seen

    def _check(self, name: str, tensor: torch.Tensor) -> None:
        sharding = self._shardings[name]
        if not is_placed(tensor, self._grid, sharding):
            placed = tensor.placements if isinstance(tensor, DTensor) else "not distributed"
            raise FailedPreconditionError(
                f"{name}: is now {describe(tensor)}, {placed}, but the plan has it as "
                f"{describe(sharding)}, {placements(sharding)} on the mesh given to parallelize"
            )
        if tensor.requires_grad and not self._refs[name].is_parameter:
            raise FailedPreconditionError(
                f"{name}: has requires_grad=True, but a plan gives a buffer no gradient; make it "
                "a parameter"
            )
