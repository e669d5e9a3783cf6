"""What a gradient node's operands and results are to its forward node."""

from dataclasses import dataclass

from shardplan.errors import FailedPreconditionError
from shardplan.placement import Mesh
from shardplan.plan import PlannedNode
from shardplan.torch._runtime.layout import Layout

# The server names each gradient after its tensor, and may add a suffix.
_GRADIENT_MARK = "@GRAD"


@dataclass(frozen=True)
class Ties:
    """Slots count the forward node's operands, and then its results.

    Attributes:
        values: By slot, the gradient node's operand that holds its value.
        shapes: By slot, the one that holds only its shape.
        result_gradients: By slot, the one that holds its gradient.
        wanted: By the gradient node's result, the slot that it is the gradient of.
        layouts: By slot, as the gradient node has it placed.
        reruns: Whether that differs from the forward node's. The forward kernel's autograd graph
            is then of no use, and the kernel runs again on the gradient node's operands.
    """

    values: dict[int, int]
    shapes: dict[int, int]
    result_gradients: dict[int, int]
    wanted: dict[int, int]
    layouts: list[Layout | None]
    reruns: bool


def slot_layouts(node: PlannedNode, mesh: Mesh) -> list[Layout | None]:
    """A node's operands as it reads them, and then its results."""
    tensors = *node.strategy.inputs[: len(node.inputs)], *node.strategy.outputs
    return [None if tensor is None else Layout.of(tensor, mesh) for tensor in tensors]


def tie(forward: PlannedNode, gradient: PlannedNode, mesh: Mesh) -> Ties:
    names = [*forward.inputs, *forward.outputs]
    before, given = slot_layouts(forward, mesh), slot_layouts(gradient, mesh)
    after = list(before)
    values: dict[int, int] = {}
    shapes: dict[int, int] = {}
    result_gradients: dict[int, int] = {}
    for operand, name in enumerate(gradient.inputs):
        if name is None:
            continue
        if name in names:
            taken = values.keys() | shapes.keys()
            slot = _slot(name, given[operand], names, before, taken)
            (shapes if gradient.strategy.reshards[operand].shape_only else values)[slot] = operand
        else:
            slot = names.index(_differentiated(name), len(forward.inputs))
            result_gradients[slot] = operand
        after[slot] = given[operand]

    wanted: dict[int, int] = {}
    unread = {slot for slot, read in enumerate(forward.strategy.reshards) if read.shape_only}
    for result, name in enumerate(gradient.outputs):
        if name is not None:
            layout = given[len(gradient.inputs) + result]
            slot = _slot(_differentiated(name), layout, names, before, unread | {*wanted.values()})
            wanted[result] = slot
            if slot not in values:
                after[slot] = layout

    operands = range(len(forward.inputs))
    is_recut = list(map(_cuts, before)) != list(map(_cuts, after))
    for slot in operands:
        if is_recut and slot not in values and slot not in shapes and any(_cuts(before[slot])):
            raise FailedPreconditionError(
                f"plan: {gradient.op} is cut otherwise than {forward.op} but does not read "
                f"{names[slot]!r}, so PyTorch cannot work it out"
            )
    reruns = is_recut or any(before[slot] != after[slot] for slot in operands if slot in values)
    return Ties(values, shapes, result_gradients, wanted, after, reruns)


def _differentiated(gradient_name: str) -> str:
    return gradient_name.rpartition(_GRADIENT_MARK)[0]


def _cuts(layout: Layout | None) -> tuple[tuple[int, ...], ...]:
    return () if layout is None else layout.cuts


def _slot(
    name: str,
    layout: Layout | None,
    names: list[str | None],
    layouts: list[Layout | None],
    taken: set[int],
) -> int:
    """A node may read one tensor twice, as in x @ x. Then the cuts tell, or else the order."""
    free = [slot for slot, other in enumerate(names) if other == name and slot not in taken]
    return min(free, key=lambda slot: _cuts(layouts[slot]) != _cuts(layout))
