"""The forward and the backward half of one call, on this process's shards."""

import contextlib
from collections.abc import Iterator, Mapping

import torch

from shardplan.torch._runtime.agreement import in_step
from shardplan.torch._runtime.compiled import Compiled
from shardplan.torch._runtime.gradients import make_writable
from shardplan.torch._runtime.inputs import Inputs
from shardplan.torch._runtime.reshards import gathered
from shardplan.torch._runtime.schedule import Runner
from shardplan.torch._runtime.step import Step
from shardplan.torch._runtime.unreduced import Unreduced


class Call:
    """With microbatches or stages, its forward half runs the backward passes too.

    The backward half then only scales the gradients by the loss's, and hands them over.

    Attributes:
        step: What the backward half goes on with.
    """

    def __init__(
        self, compiled: Compiled, inputs: Inputs, unreduced: Unreduced, runner: Runner
    ) -> None:
        self.compiled, self.grid, self._inputs = compiled, inputs.grid, inputs
        self._unreduced, self._runner = unreduced, runner
        self._holds = unreduced.is_asked
        self.step: Step | None = None
        self._shards: list[torch.Tensor] | None = None
        self._seed: int | None = None
        self._closes, self._scale = True, compiled.loss_scale

    def forward(self, trains: bool) -> dict[str, torch.Tensor]:
        """Gives the shards of the graph's outputs."""
        compiled = self.compiled
        trains = trains and compiled.training is not None
        sweep = compiled.training if compiled.training and trains else compiled.inference
        with self.running():
            if self._seed is None:
                self._seed = self._draw_seed() if compiled.is_random else 0
            self._find_totals(self._seed)
            step = Step(self.grid, sweep, self._inputs, self._seed, self._runner)
            if trains and compiled.is_stepwise:
                self._decide_closing()
                # A copy, since it may become the gradient of a scalar that is added to the loss.
                step.run(loss_gradient=self._scale.clone(), closes=self._closes)
                self._shards = step.take_gradients(self._closes)
            else:
                step.run(backward=[False])
            self.step = step if trains else None
            return step.take_results(compiled.shared_outputs)

    def repeat(self, earlier: "Call") -> None:
        """Runs the forward half of a call that has run under another plan."""
        self._seed, self._holds = earlier._seed, earlier._holds
        self.forward(trains=True)

    def backward(
        self, given: dict[str, torch.Tensor], state: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """From the shards of the outputs' gradients, which it takes out, to the parameters'."""
        with self.running():
            gradients = self._unreduced.reduce_unless_of(self.compiled, self._runner)
            for name, gradient in self._differentiate(given, state).items():
                gradients[name] = gradients[name].add_(gradient) if name in gradients else gradient
        return gradients

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # The plan states every dtype.
        with in_step(self.grid), torch.autocast(self.grid.device.type, enabled=False):
            yield

    def _differentiate(
        self, given: dict[str, torch.Tensor], state: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        compiled, step, shards = self.compiled, self.step, self._shards
        assert step is not None
        self.step = self._shards = None
        of_loss = given.get(compiled.loss or "")
        if shards is None:
            self._decide_closing()
            step.run(backward=[True], loss_gradient=of_loss, given=given, closes=self._closes)
            shards = step.take_gradients(self._closes)
        make_writable(shards)
        if compiled.is_stepwise:
            assert of_loss is not None
            compiled.note_loss_gradient(of_loss.reshape(()))
            if shards:
                torch._foreach_mul_(shards, of_loss.reshape(()) / self._scale)
        if self._closes:
            return compiled.of_parameters(shards)
        self._unreduced.add_to(shards)
        if self._holds:
            self._unreduced.hold(compiled, shards, map(state.__getitem__, compiled.gradients.names))
            return {}
        return compiled.reduce(shards, self._runner)

    def _decide_closing(self) -> None:
        """Earlier calls' gradients are added before the reduction, so that there is only one."""
        self._closes = not self._holds and self._unreduced.parameter is None

    def _find_totals(self, seed: int) -> None:
        """Sums over the whole batch that each microbatch needs, such as its count of labels."""
        for totals, sweep in self.compiled.totals:
            step = Step(self.grid, sweep, self._inputs, seed, self._runner)
            step.run()
            shards = step.take_results(shared=totals.values())
            for name, output in totals.items():
                sharding = sweep.results[output].sharding
                self._inputs.data[name] = gathered(self.grid, sharding, shards[output])

    def _draw_seed(self) -> int:
        """Every process draws, so that generators that were in step stay so."""
        return int(self.grid.from_first(torch.randint(2**62, (), device="cpu")))
