"""One call of a compiled plan, which autograd sees as a single function."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardplan.errors import FailedPreconditionError
from shardplan.torch._runtime.compiler import LOSS_GRADIENT, SEED, Compiled
from shardplan.torch._runtime.dtensors import as_dtensor, local_part
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.launch import Turn
from shardplan.torch._runtime.schedule import Registers, Schedule
from shardplan.torch._sharding import own_copy


def run_call(
    grid: Grid, compiled: Compiled, inputs: Mapping[str, torch.Tensor], loss: str | None
) -> dict[str, torch.Tensor]:
    """Gives the graph's outputs: the loss and other scalars plain, and the rest as DTensors.

    Args:
        inputs: By name: this process's shard, or a DTensor that is placed as planned.
    """
    call = _Call(grid, compiled, loss, list(inputs))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs.values()):
        outputs = _Function.apply(call, *inputs.values())
    else:
        with torch.no_grad():
            outputs = call.forward(tuple(inputs.values()), for_backward=False)
    return dict(zip(compiled.outputs, outputs, strict=True))


class _Call:
    def __init__(self, grid: Grid, compiled: Compiled, loss: str | None, inputs: list[str]) -> None:
        self._grid, self._compiled, self._loss, self._inputs = grid, compiled, loss, inputs
        self._registers: Registers | None = None

    def forward(self, inputs: tuple[torch.Tensor, ...], for_backward: bool) -> list[torch.Tensor]:
        compiled = self._compiled
        registers: Registers = {SEED: Turn(self._draw_seed() if compiled.is_random else 0, 0)}
        for name, tensor in zip(self._inputs, inputs, strict=True):
            registers[compiled.inputs[name].register] = local_part(tensor).detach()
        self._run(compiled.forward if for_backward else compiled.inference, registers)
        if for_backward:
            self._registers = {r: registers[r] for r in compiled.backward.needs - {LOSS_GRADIENT}}
        return [
            # A copy, so that `loss /= n` changes nothing that the backward pass reads.
            own_copy(registers[place.register])
            if name == self._loss or not place.sharding.shape
            else as_dtensor(self._grid, place.sharding, registers[place.register])
            for name, place in compiled.outputs.items()
        ]

    def backward(self, gradients: tuple[torch.Tensor | None, ...]) -> list[torch.Tensor | None]:
        compiled = self._compiled
        given = {n: g for n, g in zip(compiled.outputs, gradients, strict=True) if g is not None}
        if not given:
            return [None] * len(self._inputs)
        registers, self._registers = self._registers, None
        assert registers is not None
        (seed,) = given.values()
        if isinstance(seed, DTensor):  # The loss was added to one, such as a penalty on a weight.
            seed = seed.full_tensor()
        registers[LOSS_GRADIENT] = own_copy(seed)
        self._run(compiled.backward, registers)

        storages: set[int] = set()
        result: dict[str, torch.Tensor] = {}
        for name, place in compiled.gradients.items():
            shard = registers.pop(place.register)
            # Optimizers and clipping write to gradients, so no two may share memory.
            storage = shard.untyped_storage()
            if storage.data_ptr() in storages or storage.nbytes() != shard.nbytes:
                shard = own_copy(shard)
            storages.add(shard.untyped_storage().data_ptr())
            result[name] = as_dtensor(self._grid, place.sharding, shard)
        return [result.get(name) for name in self._inputs]

    def check_backward(self, gradients: tuple[torch.Tensor | None, ...]) -> None:
        if not self._compiled.gradients:
            raise FailedPreconditionError(
                "backward: this forward pass was planned without one; plan with training=True, "
                "and call the model in train() mode"
            )
        for name, gradient in zip(self._compiled.outputs, gradients, strict=True):
            if gradient is not None and name != self._loss:
                raise FailedPreconditionError(
                    f"backward: got a gradient for the output {name!r}, but only that of the loss "
                    "is planned; have the model itself compute the whole loss"
                )
        if torch.is_grad_enabled():
            raise FailedPreconditionError("backward: got create_graph=True, which is not planned")
        if self._registers is None:
            raise FailedPreconditionError(
                "backward: called twice for one forward pass, but the plan frees its buffers as it "
                "goes, even with retain_graph=True"
            )

    def _run(self, schedule: Schedule, registers: Registers) -> None:
        # The plan states every dtype.
        with torch.autocast(self._grid.device.type, enabled=False):
            schedule.run(registers)

    def _draw_seed(self) -> int:
        """Every process draws, so that generators that were in step stay so."""
        return int(self._grid.from_first(torch.randint(2**62, (), device="cpu")))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = call.forward(inputs, for_backward=True)
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *(out for out in outputs if isinstance(out, DTensor)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        ctx.call.check_backward(gradients)
        _ = ctx.saved_tensors  # Raises if any was changed in place since the forward pass.
        return None, *ctx.call.backward(gradients)
