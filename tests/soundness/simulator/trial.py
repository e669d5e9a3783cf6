"""One call of an op with random inputs, and the unsharded results to compare with."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tests.soundness.simulator.answer import Placed
from tests.soundness.simulator.layout import Placement, Shape
from tests.soundness.simulator.op import Op, bind
from tests.soundness.simulator.process import Launch, Process
from tests.soundness.simulator.rules import Attrs, Operand, Rule, by_name, each, flatten
from tests.soundness.simulator.values import Context

# A kernel with its attributes fixed, from flat inputs to flat outputs.
LocalKernel = Callable[[Process, list[torch.Tensor | None]], list[torch.Tensor | None]]


class TensorType(NamedTuple):
    shape: Shape
    dtype: str = ""


class Value(NamedTuple):
    """A whole tensor. Whatever its dtype, the array is float64, int64 or bool."""

    array: np.ndarray
    dtype: str

    @property
    def shape(self) -> Shape:
        return self.array.shape


@dataclasses.dataclass(frozen=True)
class Trial:
    inputs: list[Value | None]
    outputs: list[Value | None]
    # Where each operand's name starts among the inputs and then the outputs.
    positions: Mapping[str, int]
    kernel: LocalKernel
    seed: int


def positions_of(named: Mapping[str, Any], first: int = 0) -> dict[str, int]:
    positions = {}
    for name, entry in named.items():
        positions[name] = first
        first += len(entry) if isinstance(entry, list) else 1
    return positions


def shapes_of(named: Mapping[str, Any]) -> list[Shape]:
    return [value.shape for value in flatten(named.values()) if value]


def random_inputs(
    op: Op, types: Mapping[str, Any], attrs: Attrs, rng: np.random.Generator
) -> dict[str, Any]:
    """A Value for each TensorType, by operand name."""
    shapes = {name: each(lambda tensor: tensor.shape, entry) for name, entry in types.items()}

    def fill(name: str, tensor: TensorType, item: int = 0) -> Value:
        dtype = tensor.dtype or "float32"
        context = Context(shapes, attrs, item)
        return Value(op.values_of(name).fill(rng, tensor.shape, dtype, context), dtype)

    return {
        name: [fill(name, tensor, item) for item, tensor in enumerate(entry)]
        if isinstance(entry, list)
        else entry and fill(name, entry)
        for name, entry in types.items()
    }


def sole_process(inputs: Mapping[str, Any], seed: int) -> Process:
    """The process of an unsharded run."""
    tensors = [
        value and Placed(value.shape, value.dtype, Placement.replicated(len(value.shape)))
        for value in flatten(inputs.values())
    ]
    return Process(Launch((1,), tensors, positions_of(inputs), {"DISTINCT_SEEDS": ()}, (), seed), 0)


def to_torch(value: Value) -> torch.Tensor:
    return torch.from_numpy(value.array)


def output_values(
    op: Op,
    operands: Sequence[Operand],
    results: Sequence[Any],
    inputs: Mapping[str, Any],
    attrs: Attrs,
) -> dict[str, Any]:
    """A kernel's unsharded results by name, with the dtypes that they should be given."""

    def dtype_of(name: str) -> str:
        stated = op.output_dtypes.get(name)
        if isinstance(stated, str):
            return flatten([inputs[stated]])[0].dtype if stated in inputs else stated
        if attrs.get("dtype", "undefined") != "undefined":
            return attrs["dtype"]
        value_operands = flatten(v for n, v in inputs.items() if not op.values_of(n).dtypes)
        dtype = next(value.dtype for value in value_operands if value)
        return stated(dtype, attrs) if stated else dtype

    return {
        name: each(lambda tensor, name=name: Value(tensor.detach().numpy(), dtype_of(name)), result)
        for (name, _, _), result in zip(operands, results, strict=True)
    }


def forward_kernel(
    op: Op, rule: Rule, inputs: Mapping[str, Any], outputs: Mapping[str, Any], attrs: Attrs
) -> tuple[dict[str, int], LocalKernel]:
    """The positions and the kernel of a call with these operands, by name."""
    run = bind(op.kernel, attrs | {"input_shapes": shapes_of(inputs)})
    return (
        positions_of(outputs, len(flatten(inputs.values()))) | positions_of(inputs),
        lambda process, shards: flatten(run(process, by_name(rule.inputs, shards).values())),
    )


def forward_trial(
    op: Op, rule: Rule, types: Sequence[TensorType | None], attrs: Attrs, seed: int
) -> Trial:
    inputs = random_inputs(op, by_name(rule.inputs, types), attrs, np.random.default_rng(seed))
    run = bind(op.kernel, attrs | {"input_shapes": shapes_of(inputs)})
    results = run(sole_process(inputs, seed), [each(to_torch, v) for v in inputs.values()])
    outputs = output_values(op, rule.outputs, results, inputs, attrs)
    positions, kernel = forward_kernel(op, rule, inputs, outputs, attrs)
    return Trial(flatten(inputs.values()), flatten(outputs.values()), positions, kernel, seed)
