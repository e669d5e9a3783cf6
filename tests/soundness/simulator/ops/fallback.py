"""Stand-ins for the rules that serve any op: each depends on all that its rule lets it."""

import math

import torch
from torch import Tensor

from tests.soundness.simulator.draw import Draw
from tests.soundness.simulator.layout import Shape
from tests.soundness.simulator.op import Drawn, Op
from tests.soundness.simulator.process import Process


def _ramp(shape: Shape) -> Tensor:
    return torch.arange(1, math.prod(shape) + 1, dtype=torch.float64).reshape(shape)


def _digest(x: Tensor, kept_dims: int) -> Tensor:
    """Depends on the value and the position of every element past the kept dims."""
    return (x * _ramp(x.shape[kept_dims:])).sin()[..., None].flatten(kept_dims).sum(-1)


def _mix_everything(inputs: list[Tensor], *, output_shapes: list[Shape]) -> list[Tensor]:
    digest = sum(_digest(x, 0) for x in inputs)
    return [(digest + _ramp(shape)).sin() for shape in output_shapes]


def _mix_each_row(
    inputs: list[Tensor], *, process: Process, input_shapes: list[Shape], output_shapes: list[Shape]
) -> list[Tensor]:
    """The rule leaves batch sizes unchecked, so an output reads the inputs that share its own."""
    outputs = []
    for item, shape in enumerate(output_shapes):
        rows = [
            _digest(x, 1)
            for x, input_shape in zip(inputs, input_shapes, strict=True)
            if input_shape[0] == shape[0]
        ]
        if not rows:
            rows = [_ramp(shape[:1])[process.stated_block("outputs", item)[:1]]]
        digest = torch.stack(rows).sum(0)
        outputs.append((digest[(..., *[None] * (len(shape) - 1))] + _ramp(shape[1:])).sin())
    return outputs


def _draw(d: Draw, batch: Shape) -> Drawn:
    inputs, outputs = (
        [batch + d.shape(0, 2, elements=24) for _ in range(d.randint(1, 3))] for _ in range(2)
    )
    return [inputs], {"output_shapes": outputs}


OPS = {
    "default_data_parallel": Op(
        _mix_each_row, lambda d: _draw(d, (d.size(),)), reads_output_shapes=True
    ),
    "replicated": Op(
        _mix_everything, lambda d: _draw(d, ()), reads_output_shapes=True, can_be_cut=False
    ),
}
