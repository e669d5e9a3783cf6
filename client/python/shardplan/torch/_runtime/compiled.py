"""A plan, ready for this process to run."""

import functools
from collections.abc import Mapping

import torch

from shardplan.torch._matching import Match
from shardplan.torch._runtime.compiler import compile_plan
from shardplan.torch._runtime.gradients import Gradients
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.schedule import Runner
from shardplan.torch._runtime.step import whole_call
from shardplan.torch._runtime.sweep import Sweep
from shardplan.torch._sharding import Sharding
from shardplan.torch._stages import held_by, stages_of
from shardplan.torch._tracing.trace import LOSS


class Compiled:
    """All processes must make one together. Its tensors go by the trace's names.

    Attributes:
        leaves: By output that the caller gets, LOSS or else its first place among the results.
        is_stepwise: Whether a backward pass must run before the last forward pass has.
        training: The sweep that has backward passes, if the plan is for training.
        totals: The sweeps that come first, each with the inputs that its outputs become.
        outputs: The results and updated tensors, of all the microbatches together.
        shared_outputs: Those that every stage gets.
    """

    def __init__(
        self, grid: Grid, matched: Match, stored: Mapping[str, Sharding], trains: bool
    ) -> None:
        plan, traced = matched.plan, matched.traced
        self._matched, self._program = matched, compile_plan(grid, matched)
        self.traced, self.loss, self.is_random = traced, traced.loss, self._program.is_random
        self.leaves: dict[str, int] = {}
        for index in (LOSS, *range(len(traced.results))):
            if name := traced.output(index):
                self.leaves.setdefault(name, index)
        self.is_stepwise = plan.microbatches > 1 or plan.pipeline is not None
        everyones = {*traced.updated.values(), *filter(None, [traced.loss])}
        self._wanted = everyones | self.leaves.keys()
        self.training = self._sweep(trains=True) if trains else None
        self.totals = [
            (totals, Sweep(self._program, matched, totals.values(), trains=False))
            for totals in traced.microbatches.totals
        ]
        self.gradients = Gradients(grid, matched, stored)

        sweep = self.training or self.inference
        self.shared_outputs = everyones | {
            name for name, result in sweep.results.items() if not result.sharding.shape
        }
        self.outputs = {
            name: whole_call(sweep, name)
            if name in self.shared_outputs
            else held_by(plan, {result.stage}, whole_call(sweep, name))
            for name, result in sweep.results.items()
        }
        self._device = grid.device
        nodes = (node for stage in stages_of(plan) for node in stage.plan.response.nodes)
        self._is_half = any(x.dtype == "float16" for y in nodes for x in y.strategy.outputs)

    @functools.cached_property
    def inference(self) -> Sweep:
        """The sweep that has only forward passes."""
        return self._sweep(trains=False)

    @functools.cached_property
    def loss_scale(self) -> torch.Tensor:
        """What the backward passes of a stepwise call take for the loss's gradient."""
        return torch.ones((), device=self._device)

    def note_loss_gradient(self, gradient: torch.Tensor) -> None:
        """A loss is scaled so that float16 gradients do not vanish, but that is learnt too late.

        So each call takes the power of two that the last one was scaled by.
        """
        if self._is_half:
            self.loss_scale = torch.exp2(gradient.float().frexp().exponent.clamp(min=1) - 1.0)

    def reduce(self, unreduced: list[torch.Tensor], runner: Runner) -> dict[str, torch.Tensor]:
        """Gives the parameters' gradients. It empties the list, so that each is freed in turn."""
        sweep = self.training
        assert sweep is not None
        registers = dict(zip(sweep.gradient_registers(closed=False), unreduced, strict=True))
        unreduced.clear()
        runner(sweep.closing, registers)
        shards = [registers[register] for register in sweep.gradient_registers(closed=True)]
        registers.clear()
        return self.of_parameters(shards)

    def of_parameters(self, reduced: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        assert self.training is not None
        return self.gradients.of_parameters([name for name, _ in self.training.gradients], reduced)

    def _sweep(self, trains: bool) -> Sweep:
        return Sweep(self._program, self._matched, self._wanted, trains)
