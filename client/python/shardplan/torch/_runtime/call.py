"""One call of a planned model, which autograd sees as a single function."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardplan.errors import FailedPreconditionError
from shardplan.torch._runtime.agreement import in_step
from shardplan.torch._runtime.compiled import Compiled
from shardplan.torch._runtime.dtensors import as_dtensor
from shardplan.torch._runtime.fusion.backends import untraced
from shardplan.torch._runtime.gradients import make_writable
from shardplan.torch._runtime.inputs import Inputs
from shardplan.torch._runtime.reshards import gathered
from shardplan.torch._runtime.schedule import Runner
from shardplan.torch._runtime.step import Step
from shardplan.torch._runtime.unreduced import Unreduced
from shardplan.torch._sharding import own_copy


class Call:
    """With microbatches or stages, its forward half runs the backward passes too.

    The backward half then only scales the gradients by the loss's, and hands them over.
    """

    def __init__(
        self, compiled: Compiled, inputs: Inputs, unreduced: Unreduced, runner: Runner
    ) -> None:
        self._compiled, self._grid, self._inputs = compiled, inputs.grid, inputs
        self._unreduced, self._runner = unreduced, runner
        self._holds = unreduced.is_asked
        self._state: Mapping[str, torch.Tensor] = {}
        self._step: Step | None = None
        self._shards: list[torch.Tensor] | None = None
        self._closes, self._scale = True, compiled.loss_scale

    def run(self, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Gives the graph's outputs: the loss and other scalars plain, and the rest as DTensors."""
        self._state = state
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in state.values()):
            outputs = _Function.apply(self, *state.values())
        else:
            with torch.no_grad():
                outputs = self.forward(trains=False)
        return dict(zip(self._compiled.outputs, outputs, strict=True))

    def forward(self, trains: bool) -> list[torch.Tensor]:
        compiled, grid = self._compiled, self._grid
        trains = trains and compiled.training is not None
        sweep = compiled.training if compiled.training and trains else compiled.inference
        with self._running():
            seed = self._draw_seed() if sweep.program.is_random else 0
            self._find_totals(seed)
            step = Step(grid, sweep, self._inputs, seed, self._runner)
            if trains and compiled.is_stepwise:
                self._decide_closing()
                # A copy, since it may become the gradient of a scalar that is added to the loss.
                step.run(loss_gradient=self._scale.clone(), closes=self._closes)
                self._shards = step.take_gradients(self._closes)
            else:
                step.run(backward=[False])
            shards = step.take_results(compiled.shared_outputs)
        self._step = step if trains else None
        return [
            # A copy, so that `loss /= n` changes nothing that the backward pass reads.
            own_copy(shards[name])
            if name == compiled.loss or not sharding.shape
            else as_dtensor(grid, sharding, shards[name])
            for name, sharding in compiled.outputs.items()
        ]

    def unchanging(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """What the backward pass is yet to read."""
        if self._step is None or self._compiled.is_stepwise:
            return []
        large = [output for output in outputs if isinstance(output, DTensor)]
        return [*self._state.values(), *self._step.held_inputs(), *large]

    def backward(self, gradients: tuple[torch.Tensor | None, ...]) -> list[torch.Tensor | None]:
        given = [gradient for gradient in gradients if gradient is not None]
        if not given:
            return [None] * len(self._state)
        (seed,) = given
        if isinstance(seed, DTensor):  # The loss was added to one, such as a penalty on a weight.
            seed = seed.full_tensor()
        with self._running():
            found = self._differentiate(own_copy(seed))
        return [found.get(name) for name in self._state]

    def check_backward(self, gradients: tuple[torch.Tensor | None, ...]) -> None:
        if self._compiled.training is None:
            raise FailedPreconditionError(
                "backward: this forward pass was planned without one; call the model in train() "
                "mode, and plan with training=True"
            )
        for name, gradient in zip(self._compiled.outputs, gradients, strict=True):
            if gradient is not None and name != self._compiled.loss:
                raise FailedPreconditionError(
                    f"backward: got a gradient for the output {name!r}, but only that of the loss "
                    "is planned; have the model itself compute the whole loss"
                )
        if torch.is_grad_enabled():
            raise FailedPreconditionError("backward: got create_graph=True, which is not planned")
        if self._step is None:
            raise FailedPreconditionError(
                "backward: called twice for one forward pass, but the plan frees its buffers as it "
                "goes, even with retain_graph=True"
            )

    def _differentiate(self, seed: torch.Tensor) -> dict[str, torch.Tensor]:
        compiled, step, shards = self._compiled, self._step, self._shards
        assert step is not None and compiled.training is not None
        self._step = self._shards = None
        if shards is None:
            self._decide_closing()
            step.run(backward=[True], loss_gradient=seed, closes=self._closes)
            shards = step.take_gradients(self._closes)
        make_writable(shards)
        if compiled.is_stepwise:
            compiled.note_loss_gradient(seed.reshape(()))
            if shards:
                torch._foreach_mul_(shards, seed.reshape(()) / self._scale)
        if not self._closes:
            self._unreduced.add_to(shards)
            if self._holds:
                self._unreduced.hold(shards, map(self._state.__getitem__, compiled.gradients.names))
                return {}
            shards = step.close(shards)
        names = [name for name, _ in compiled.training.gradients]
        return compiled.gradients.of_parameters(names, shards)

    def _decide_closing(self) -> None:
        """Earlier calls' gradients are added before the reduction, so that there is only one."""
        self._closes = not self._holds and self._unreduced.parameter is None

    def _find_totals(self, seed: int) -> None:
        """Sums over the whole batch that each microbatch needs, such as its count of labels."""
        for totals, sweep in self._compiled.totals:
            step = Step(self._grid, sweep, self._inputs, seed, self._runner)
            step.run()
            shards = step.take_results(shared=totals.values())
            for name, output in totals.items():
                sharding = sweep.results[output].sharding
                self._inputs.data[name] = gathered(self._grid, sharding, shards[output])

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        # The plan states every dtype.
        with in_step(self._grid), torch.autocast(self._grid.device.type, enabled=False):
            yield

    def _draw_seed(self) -> int:
        """Every process draws, so that generators that were in step stay so."""
        return int(self._grid.from_first(torch.randint(2**62, (), device="cpu")))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = call.forward(trains=True)
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*call.unchanging(outputs))
        return tuple(outputs)

    @staticmethod
    @untraced  # A compiled function may call for the backward pass.
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        ctx.call.check_backward(gradients)
        _ = ctx.saved_tensors  # Raises if any was changed in place since the forward pass.
        return None, *ctx.call.backward(gradients)
