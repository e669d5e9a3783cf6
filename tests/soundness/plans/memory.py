"""A plan's peak memory on the busiest process, from its steps alone."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

from tests.soundness.plans.plan import Node, Plan, Read
from tests.soundness.plans.roles import kind_of_results
from tests.soundness.simulator.answer import Placed
from tests.soundness.simulator.costs import busiest_bytes, busiest_shape
from tests.soundness.simulator.kernel_costs import VIEWS
from tests.soundness.simulator.layout import Placement, WrongAnswerError

_DEFAULT_OPTIMIZER_BYTES = 12


class Peak(NamedTuple):
    # By the kinds of PlanSummary.Memory.
    bytes: collections.Counter[str]
    node: int | None


@dataclasses.dataclass
class _Buffer:
    """It is held from its first moment to its last, both included."""

    kind: str
    bytes: int
    first: int
    last: int


def _moments(plan: Plan) -> list[Node | Read]:
    """The nodes, with each output straight after the last one that names its tensor."""
    last_named = plan.last_nodes()
    after = collections.defaultdict(list)
    for output in plan.outputs:
        after[last_named.get(output.name)].append(output)
    return after[None] + [m for n, node in enumerate(plan.nodes) for m in (node, *after[n])]


def _optimizer_bytes(plan: Plan) -> int:
    training = plan.request.training
    is_stated = training.HasField("optimizer_bytes_per_element")
    rate = training.optimizer_bytes_per_element if is_stated else _DEFAULT_OPTIMIZER_BYTES
    shapes = (busiest_shape(plan.tensors[name], plan.mesh) for name in plan.gradients())
    return sum(math.ceil(rate * math.prod(shape)) for shape in shapes)


def memory_at_peak(plan: Plan, kinds: Mapping[str, str]) -> Peak:
    """A buffer goes by the tensor that it is made for, so a view has the kind of its base."""
    moments = _moments(plan)
    end = len(moments)
    buffers: list[_Buffer] = []
    # By tensor, the buffer that it was produced in; by tensor and placement, its latest copy.
    sources: dict[str, _Buffer] = {}
    copies: dict[tuple[str, Placement], _Buffer] = {}

    def allocate(kind: str, tensor: Placed, first: int, last: int) -> _Buffer:
        buffers.append(_Buffer(kind, busiest_bytes(tensor, plan.mesh), first, last))
        return buffers[-1]

    def perform(read: Read, now: int) -> _Buffer:
        key = (read.name, read.needed.placement)
        if read.reused and key not in copies:
            raise WrongAnswerError(f"{read.name!r} is reused, but no reshard has put it there")
        buffer = copies[key] if read.reused else sources[read.name]
        buffer.last = max(buffer.last, now)
        if read.steps:
            kind = "gradients" if kinds[read.name] == "gradients" else "copies"
            buffer = copies[key] = allocate(kind, read.needed, now, now)
        return buffer

    for given in plan.response.inputs:
        sources[given.name] = allocate(kinds[given.name], plan.tensors[given.name], 0, end)
    for now, moment in enumerate(moments):
        if isinstance(moment, Read):
            perform(moment, now).last = end
            continue
        operands = [perform(read, now) for read in moment.reads if read and not read.shape_only]
        is_view = moment.target.name in VIEWS
        for name, tensor in zip(moment.names, moment.answer.outputs, strict=True):
            if tensor:
                # A forward result without a name has no entry of its own.
                kind = kinds[name] if name else kind_of_results(moment, kinds)
                kind = "copies" if kind == "weights" else kind
                sources[name] = operands[0] if is_view else allocate(kind, tensor, now, now)

    changes = [0] * (end + 2)
    for buffer in buffers:
        changes[buffer.first] += buffer.bytes
        changes[buffer.last + 1] -= buffer.bytes
    totals = list(itertools.accumulate(changes))
    peak = totals.index(max(totals))
    held = collections.Counter(optimizer_state=_optimizer_bytes(plan))
    for buffer in buffers:
        if buffer.first <= peak <= buffer.last:
            held[buffer.kind] += buffer.bytes
    begun = sum(isinstance(moment, Node) for moment in moments[: peak + 1])
    return Peak(held, begun - 1 if begun else None)
