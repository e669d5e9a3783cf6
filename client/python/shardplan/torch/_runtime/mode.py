"""One mode of a model, traced and matched with its plan."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardplan.errors import FailedPreconditionError
from shardplan.plan import Plan
from shardplan.torch._program import Fixed, Program
from shardplan.torch._runtime.arguments import check_same_batch, describe, own_shard
from shardplan.torch._runtime.compiler import compile_plan
from shardplan.torch._runtime.dtensors import is_placed, placements
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.layout import own_copy
from shardplan.torch._runtime.reshards import gathered
from shardplan.torch._runtime.state import Slot
from shardplan.torch._runtime.step import run_step


class Mode:
    """All processes must make one together."""

    def __init__(self, grid: Grid, plan: Plan, program: Program) -> None:
        self._grid, self._program = grid, program
        self._compiled = compile_plan(grid, plan, program)
        self._has_checked_batch = False
        self._trained = {
            given.name: not given.frozen
            for given in plan.inputs
            if given.parameter and self._compiled.gradients
        }
        # A tensor attribute is as much a part of the model as a weight, and may have been drawn.
        self._constants = {
            name: self._shard(name, grid.from_first(value))
            for name, value in program.constants.items()
        }

    def __call__(self, slots: Mapping[str, Slot], arguments: Sequence[torch.Tensor | None]) -> Any:
        program = self._program
        inputs = {name: self._state(name, slot) for name, slot in slots.items()} | self._constants
        pairs = zip(program.arguments, arguments, strict=True)
        batch = {name: tensor for name, tensor in pairs if name is not None and tensor is not None}
        if not self._has_checked_batch:  # Only once, since the plan does not count this traffic.
            check_same_batch(self._grid, batch)
            self._has_checked_batch = True
        inputs |= {name: self._shard(name, tensor) for name, tensor in batch.items()}
        outputs = run_step(self._grid, self._compiled, inputs, program.loss)
        with torch.no_grad():
            for name, output in program.updated_buffers.items():
                self._update(name, slots[name].get(), output, outputs[output])
        leaves = [r.value if isinstance(r, Fixed) else outputs[r] for r in program.results]
        return pytree.tree_unflatten(leaves, program.result_tree)

    def _shard(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return own_shard(self._grid, self._compiled.inputs[name].layout, tensor)

    def _state(self, name: str, slot: Slot) -> torch.Tensor:
        tensor, layout = slot.get(), self._compiled.inputs[name].layout
        if not is_placed(tensor, self._grid, layout):
            placed = tensor.placements if isinstance(tensor, DTensor) else "not distributed"
            raise FailedPreconditionError(
                f"{name}: is now {describe(tensor)}, {placed}, but the plan has it as "
                f"{describe(layout)}, {placements(layout)} on the mesh given to parallelize"
            )
        trained = self._trained.get(name, tensor.requires_grad)
        if torch.is_grad_enabled() and tensor.requires_grad != trained:
            raise FailedPreconditionError(
                f"{name}: has requires_grad={tensor.requires_grad}, but was planned with "
                f"{trained}; freeze parameters before planning"
            )
        if name in self._program.updated_buffers:
            assert isinstance(tensor, DTensor)
            return own_copy(tensor.to_local())  # The backward pass may read the old value.
        return tensor

    def _update(self, name: str, buffer: torch.Tensor, output: str, value: torch.Tensor) -> None:
        assert isinstance(buffer, DTensor)
        layout = self._compiled.outputs[output].layout
        shard = value.to_local() if isinstance(value, DTensor) else value
        if layout != self._compiled.inputs[name].layout:
            shard = self._shard(name, gathered(self._grid, layout, shard))
        buffer.to_local().copy_(shard)
