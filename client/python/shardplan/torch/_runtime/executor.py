"""Runs one trace of a model under its plan."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils import _pytree as pytree

from shardplan.errors import FailedPreconditionError, InvalidArgumentError
from shardplan.torch._matching import Match
from shardplan.torch._runtime.arguments import describe, own_shard
from shardplan.torch._runtime.call import run_call
from shardplan.torch._runtime.compiler import compile_plan
from shardplan.torch._runtime.dtensors import is_placed, local_part, placements
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.reshards import gathered
from shardplan.torch._runtime.state import StateRef
from shardplan.torch._sharding import own_copy
from shardplan.torch._tracing.results import Fixed


class Executor:
    """All processes must make one together."""

    def __init__(self, grid: Grid, matched: Match) -> None:
        plan, traced = matched.plan, matched.traced
        self._grid, self.traced = grid, traced
        self._compiled = compile_plan(grid, matched)
        self._checked: dict[tuple[str, bool], object] = {}
        self._trained = {
            given.name: given.parameter and not given.frozen
            for given in plan.inputs
            if self._compiled.gradients
        }
        # A tensor attribute is as much a part of the model as a weight, and may have been drawn.
        self._constants = {
            name: self._shard(name, grid.from_first(value))
            for name, value in traced.constants.items()
        }

    def check(self, refs: Mapping[str, StateRef], batch: Mapping[str, torch.Tensor]) -> None:
        """Refuses tensors that the plan cannot run on. It sends nothing."""
        with torch._C.DisableTorchFunctionSubclass():  # Which would take most of the time.
            for name, ref in refs.items():
                tensor = ref.get()
                seen = getattr(tensor, "_spec", None), tensor.dtype, tensor.requires_grad
                if self._checked.get((name, torch.is_grad_enabled())) != seen:
                    self._check_state(name, tensor)
                    self._checked[name, torch.is_grad_enabled()] = seen
        for name in self.traced.updated.keys() & batch.keys():
            for other in batch.keys() - {name}:
                if (
                    local_part(batch[name]).untyped_storage()
                    is local_part(batch[other]).untyped_storage()
                ):
                    raise InvalidArgumentError(
                        f"{name}: shares memory with {other}, and the model changes it in place, "
                        "but a plan takes the two apart; pass a clone"
                    )

    def __call__(self, refs: Mapping[str, StateRef], batch: Mapping[str, torch.Tensor]) -> Any:
        traced = self.traced
        state = {name: ref.get() for name, ref in refs.items()}
        inputs = state | self._constants | {name: self._shard(name, x) for name, x in batch.items()}
        for name in traced.updated:  # The backward pass may read the old value.
            inputs[name] = own_copy(local_part(inputs[name]))
        outputs = run_call(self._grid, self._compiled, inputs, traced.loss)
        with torch.no_grad():
            for name, output in traced.updated.items():
                if name in batch:
                    _overwrite(batch[name], local_part(outputs[output]))
                else:
                    self._update(name, state[name], output, outputs[output])
        for assignment in traced.assignments:
            assignment.repeat(self._grid.device)
        leaves = [r.value if isinstance(r, Fixed) else outputs[r] for r in traced.results]
        return pytree.tree_unflatten(leaves, traced.result_tree)

    def _shard(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return own_shard(self._grid, self._compiled.inputs[name].sharding, tensor)

    def _check_state(self, name: str, tensor: torch.Tensor) -> None:
        sharding = self._compiled.inputs[name].sharding
        if not is_placed(tensor, self._grid, sharding):
            placed = tensor.placements if isinstance(tensor, DTensor) else "not distributed"
            raise FailedPreconditionError(
                f"{name}: is now {describe(tensor)}, {placed}, but the plan has it as "
                f"{describe(sharding)}, {placements(sharding)} on the mesh given to parallelize"
            )
        trained = self._trained.get(name, tensor.requires_grad)
        if torch.is_grad_enabled() and tensor.requires_grad != trained:
            raise FailedPreconditionError(
                f"{name}: has requires_grad={tensor.requires_grad}, but was planned with "
                f"{trained}; freeze parameters before planning, and make a trained buffer one"
            )

    def _update(self, name: str, buffer: torch.Tensor, output: str, value: torch.Tensor) -> None:
        sharding, shard = self._compiled.outputs[output].sharding, local_part(value)
        if sharding != self._compiled.inputs[name].sharding:
            shard = self._shard(name, gathered(self._grid, sharding, shard))
        local_part(buffer).copy_(shard)


def _overwrite(argument: torch.Tensor, whole: torch.Tensor) -> None:
    if isinstance(argument, DTensor):
        mesh, placed = argument.device_mesh, argument.placements
        whole = distribute_tensor(whole, mesh, placed, src_data_rank=None)
    argument.copy_(whole)
