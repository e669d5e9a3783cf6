"""Runs one trace of a model under its plan."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shardplan.errors import InvalidArgumentError
from shardplan.torch._lookup import Draws, Found, Question, draws_of
from shardplan.torch._model_plan import ModelPlan
from shardplan.torch._runtime.batch import Batch
from shardplan.torch._runtime.call import Call
from shardplan.torch._runtime.compiled import Compiled
from shardplan.torch._runtime.dtensors import local_part
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.inputs import Inputs
from shardplan.torch._runtime.model_function import Outcome, run_as_function
from shardplan.torch._runtime.reshards import gathered
from shardplan.torch._runtime.schedule import Runner
from shardplan.torch._runtime.unreduced import Unreduced
from shardplan.torch._sharding import Sharding, shard_of
from shardplan.torch._stages import input_shardings, stored_shardings
from shardplan.torch._tracing.results import Fixed
from shardplan.torch._tracing.trace import Seeds


class Executor:
    """All processes must make one together.

    Attributes:
        seeds: Those of its backward pass, if it has one.
    """

    def __init__(self, grid: Grid, primary: ModelPlan, question: Question, found: Found) -> None:
        """The `primary` plan is the one that placed the model."""
        self._grid, self._matched, self._traced = grid, found.matched, found.matched.traced
        traced, self._primary = self._traced, primary
        self._stored = stored_shardings(primary, primary.stored_dtypes)
        self._compiled = Compiled(grid, found.matched, self._stored, found.trains)
        self.seeds = traced.seeds if found.trains else ()
        self._differentiable = question.captured.differentiable if primary.training else None
        self._fields = dict(zip(filter(None, traced.arguments), question.call.fields, strict=True))
        # A DTensor's shard is of the whole batch, and another stage may want another.
        self._usable = {} if self._compiled.is_stepwise else input_shardings(found.matched.plan)
        with grid.together() if traced.constants else contextlib.nullcontext():
            for name in (name for name, x in traced.constants.items() if x.is_meta):
                raise InvalidArgumentError(
                    f"model: its plain attribute {name!r} is on the meta device, where nothing "
                    "can fill it; register it as a buffer"
                )
        # A tensor attribute is as much a part of the model as a weight, and may have been drawn.
        self._constants = {name: grid.from_first(x).cpu() for name, x in traced.constants.items()}
        self._taken: dict[str, Any] = {name: {} for name in self._constants}

    @functools.cached_property
    def draws(self) -> Draws:
        return draws_of(self._matched)

    def check(self, batch: Batch) -> None:
        """Refuses arguments that the plan cannot run on. It sends nothing."""
        for field in (self._fields[x] for x in self._traced.updated if x in self._fields):
            storage = local_part(batch.tensors[field]).untyped_storage()
            for other, tensor in batch.tensors.items():
                if other != field and local_part(tensor).untyped_storage() is storage:
                    raise InvalidArgumentError(
                        f"{field}: shares memory with {other}, and the model changes it in place, "
                        "but a plan takes the two apart; pass a clone"
                    )

    def __call__(
        self,
        state: Mapping[str, torch.Tensor],
        batch: Batch,
        unreduced: Unreduced,
        runner: Runner,
        replan: Callable[["Executor", Seeds], "Executor"],
        label: str,
    ) -> Any:
        """`label` tells this call from all others on these processes."""
        traced, fields = self._traced, self._fields
        with torch.no_grad():
            shards = {name: local_part(tensor).detach() for name, tensor in state.items()}
            for name in traced.updated.keys() & shards.keys():  # The backward pass may read it.
                shards[name] = shards[name].clone()

        def call_of(executor: Executor) -> Call:
            return Call(executor._compiled, executor._inputs(shards, batch), unreduced, runner)

        is_in_parts = self._primary.rewrite.keep is not None
        outcome = Outcome(
            label,
            call_of(self),
            batch,
            self._differentiable,
            None if is_in_parts else lambda seeds: call_of(replan(self, seeds)),
        )
        results = run_as_function(outcome, state)
        with torch.no_grad():
            for name, shard in outcome.take_updates().items():
                if name in fields:
                    batch.overwrite(fields[name], shard)
                else:
                    sharding = self._compiled.outputs[traced.updated[name]]
                    self._update(state[name], self._stored[name], shard, sharding)
        for assignment in traced.assignments:
            assignment.repeat(self._grid.device)
        leaves = [r.value if isinstance(r, Fixed) else results[r] for r in traced.results]
        return pytree.tree_unflatten(leaves, traced.result_tree)

    @torch.no_grad()
    def _inputs(self, shards: Mapping[str, torch.Tensor], batch: Batch) -> Inputs:
        traced = self._traced
        data = {name: batch.data(x, self._usable.get(name)) for name, x in self._fields.items()}
        for name in traced.updated.keys() & data.keys():
            data[name] = data[name].clone()
        return Inputs(self._grid, traced.microbatches, shards, data | self._constants, self._taken)

    def _update(
        self, buffer: torch.Tensor, stored: Sharding, shard: torch.Tensor, sharding: Sharding
    ) -> None:
        if not stored.is_held(self._grid.coordinate):
            return
        if sharding.cuts != stored.cuts:
            whole = gathered(self._grid, sharding, shard)
            shard = shard_of(whole, stored.block(self._grid.coordinate))
        local_part(buffer).copy_(shard)
