"""What a gradient node's operands and results are to its forward node."""

from dataclasses import dataclass

import torch

from shardplan.errors import FailedPreconditionError
from shardplan.placement import Mesh
from shardplan.plan import PlannedNode
from shardplan.torch._sharding import Sharding


@dataclass(frozen=True)
class Ties:
    """Slots count the forward node's operands, and then its results.

    Attributes:
        values: By slot, the gradient node's operand that holds its value.
        shapes: By slot, the one that holds only its shape.
        result_gradients: By slot, the one that holds its gradient.
        wanted: By the gradient node's result, the slot that it is the gradient of.
        shardings: By slot, as the gradient node has it placed.
        reruns: Whether that differs from the forward node's. The forward kernel's autograd graph
            is then of no use, and the kernel runs again on the gradient node's operands.
        is_widened: Whether the op is linear, and its gradients are in another dtype than its
            tensors, as when a float32 weight is cast and then transposed. Autograd would round
            them, so the kernel runs again too, on zeros of the gradients' dtype.
    """

    values: dict[int, int]
    shapes: dict[int, int]
    result_gradients: dict[int, int]
    wanted: dict[int, int]
    shardings: list[Sharding | None]
    reruns: bool
    is_widened: bool


def slot_shardings(node: PlannedNode, mesh: Mesh) -> list[Sharding | None]:
    """A node's operands as it reads them, and then its results."""
    tensors = *node.strategy.inputs[: len(node.inputs)], *node.strategy.outputs
    return [None if tensor is None else Sharding.of(tensor, mesh) for tensor in tensors]


def tie(forward: PlannedNode, gradient: PlannedNode, mesh: Mesh) -> Ties:
    before, given = slot_shardings(forward, mesh), slot_shardings(gradient, mesh)
    after = list(before)
    values: dict[int, int] = {}
    shapes: dict[int, int] = {}
    result_gradients: dict[int, int] = {}
    for operand, (name, tied) in enumerate(zip(gradient.inputs, gradient.input_ties, strict=True)):
        if name is None:
            continue
        slot = tied.index + (0 if tied.kind == "input" else len(forward.inputs))
        after[slot] = given[operand]
        if tied.kind == "output_gradient":
            result_gradients[slot] = operand
        else:
            (shapes if gradient.strategy.reshards[operand].shape_only else values)[slot] = operand

    wanted = {at: gradient.output_ties[at].index for at, x in enumerate(gradient.outputs) if x}
    for result, slot in wanted.items():
        if slot not in values:
            after[slot] = given[len(gradient.inputs) + result]

    operands = range(len(forward.inputs))
    is_recut = list(map(_cuts, before)) != list(map(_cuts, after))
    for slot in operands:
        if is_recut and slot not in values and slot not in shapes and any(_cuts(before[slot])):
            raise FailedPreconditionError(
                f"plan: {gradient.op} is cut otherwise than {forward.op} but does not read "
                f"{forward.inputs[slot]!r}, so PyTorch cannot work it out"
            )
    reruns = is_recut or any(before[slot] != after[slot] for slot in operands if slot in values)
    is_widened = not values and any(
        _dtype(before[slot]) != _dtype(after[slot]) for slot in result_gradients
    )
    return Ties(values, shapes, result_gradients, wanted, after, reruns or is_widened, is_widened)


def _dtype(sharding: Sharding | None) -> torch.dtype | None:
    return None if sharding is None else sharding.dtype


def _cuts(sharding: Sharding | None) -> tuple[tuple[int, ...], ...]:
    return () if sharding is None else sharding.cuts
