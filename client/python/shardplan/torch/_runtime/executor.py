"""Runs one trace of a model under its plan."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils import _pytree as pytree

from shardplan.errors import FailedPreconditionError, InvalidArgumentError
from shardplan.torch._matching import Match
from shardplan.torch._model_plan import ModelPlan
from shardplan.torch._runtime.arguments import describe
from shardplan.torch._runtime.call import Call
from shardplan.torch._runtime.compiled import Compiled
from shardplan.torch._runtime.dtensors import is_placed, local_part, placements
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.inputs import Inputs, as_data
from shardplan.torch._runtime.reshards import gathered
from shardplan.torch._runtime.schedule import Runner
from shardplan.torch._runtime.state import StateRef
from shardplan.torch._runtime.unreduced import Unreduced
from shardplan.torch._sharding import Sharding, shard_of
from shardplan.torch._stages import given_inputs, input_shardings, stored_shardings
from shardplan.torch._tracing.results import Fixed


class Executor:
    """All processes must make one together."""

    def __init__(self, grid: Grid, matched: Match, primary: ModelPlan) -> None:
        """The matched plan is the `primary` one, which placed the model, or its evaluation."""
        plan, traced = matched.plan, matched.traced
        self._grid, self.traced = grid, traced
        self._stored = stored_shardings(primary, primary.stored_dtypes)
        trains = plan is primary and primary.training
        self._compiled = Compiled(grid, matched, self._stored, trains)
        self._checked: dict[tuple[str, bool], object] = {}
        self._trained = {
            x.name: x.parameter and not x.frozen for _, x in given_inputs(plan) if trains
        }
        # A DTensor's shard is of the whole batch, and another stage may want another.
        self._usable = {} if self._compiled.is_stepwise else input_shardings(plan)
        # A tensor attribute is as much a part of the model as a weight, and may have been drawn.
        self._constants = {name: grid.from_first(x).cpu() for name, x in traced.constants.items()}
        self._taken: dict[str, Any] = {name: {} for name in self._constants}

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

    def __call__(
        self,
        refs: Mapping[str, StateRef],
        batch: Mapping[str, torch.Tensor],
        unreduced: Unreduced,
        runner: Runner,
    ) -> Any:
        grid, traced = self._grid, self.traced
        state = {name: ref.get() for name, ref in refs.items()}
        with torch.no_grad():
            shards = {name: local_part(tensor).detach() for name, tensor in state.items()}
            data = {name: as_data(grid, x, self._usable.get(name)) for name, x in batch.items()}
            for name in traced.updated:  # The backward pass may read the old value.
                given = data if name in batch else shards
                given[name] = given[name].clone()
        inputs = Inputs(grid, traced.microbatches, shards, data | self._constants, self._taken)
        outputs = Call(self._compiled, inputs, unreduced, runner).run(state)
        with torch.no_grad():
            for name, output in traced.updated.items():
                shard, sharding = local_part(outputs[output]), self._compiled.outputs[output]
                if name in batch:
                    _overwrite(batch[name], shard)
                else:
                    self._update(state[name], self._stored[name], shard, sharding)
        for assignment in traced.assignments:
            assignment.repeat(grid.device)
        leaves = [r.value if isinstance(r, Fixed) else outputs[r] for r in traced.results]
        return pytree.tree_unflatten(leaves, traced.result_tree)

    def _check_state(self, name: str, tensor: torch.Tensor) -> None:
        sharding = self._stored[name]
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

    def _update(
        self, buffer: torch.Tensor, stored: Sharding, shard: torch.Tensor, sharding: Sharding
    ) -> None:
        if not stored.is_held(self._grid.coordinate):
            return
        if sharding.cuts != stored.cuts:
            whole = gathered(self._grid, sharding, shard)
            shard = shard_of(whole, stored.block(self._grid.coordinate))
        local_part(buffer).copy_(shard)


def _overwrite(argument: torch.Tensor, whole: torch.Tensor) -> None:
    if isinstance(argument, DTensor):
        mesh, placed = argument.device_mesh, argument.placements
        whole = distribute_tensor(whole, mesh, placed, src_data_rank=None)
    argument.copy_(whole)
