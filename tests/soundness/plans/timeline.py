"""One microbatch of a plan as kernels and reshards, each with the buffers that it touches."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from tests.soundness.plans.plan import Node, Plan, Read, Response, expect
from tests.soundness.simulator.answer import Placed
from tests.soundness.simulator.costs import busiest_bytes
from tests.soundness.simulator.kernel_costs import VIEWS
from tests.soundness.simulator.layout import Mesh, Placement


class Phase(NamedTuple):
    chunk: int
    backward: bool
    segment: int


class Moment(NamedTuple):
    """A node, or else an output. The other index is None."""

    phase: Phase
    node: int | None
    output: int | None


@dataclasses.dataclass(eq=False)
class Buffer:
    """It goes by the tensor that it is made for, so a view has the buffer of its base."""

    name: str
    # As in PlanSummary.Memory.
    kind: str
    bytes: int
    # It serves every microbatch: a parameter, a copy that is made once, or an accumulator.
    lasting: bool = False
    # None: it is an input.
    maker: "Action | None" = None


@dataclasses.dataclass(eq=False)
class Action:
    """A kernel, or a reshard. An output that needs no reshard has one that does nothing."""

    moment: int
    phase: Phase
    seconds: float
    uses: list[Buffer]
    makes: list[Buffer]
    # A kernel's scratch space, or a collective's buffer.
    workspace: Buffer
    # The rest are a reshard's: the kind of its tensor, and its flags.
    kind: str = ""
    once: bool = False
    overlapped: bool = False


def moments_of(plan: Plan) -> list[Moment]:
    """The nodes, with each output straight after its after_node."""
    phases = [
        Phase(plan.stage.chunk_of(node.segment), node.backward_of is not None, node.segment)
        for node in plan.nodes
    ]
    after = collections.defaultdict(list)
    for index, output in enumerate(plan.response.outputs):
        after[output.after_node if output.HasField("after_node") else None].append(index)
    first = phases[0] if phases else Phase(0, False, 0)
    moments = [Moment(first, None, index) for index in after[None]]
    for position, phase in enumerate(phases):
        moments += [
            Moment(phase, position, None),
            *(Moment(phase, None, i) for i in after[position]),
        ]
    return moments


def _communicates(before: Placement, after: Placement, mesh: Mesh) -> bool:
    before, after = before.without_unit_dims(mesh), after.without_unit_dims(mesh)
    keeps_cuts = all(
        new[: len(old)] == old for old, new in zip(before.cuts, after.cuts, strict=True)
    )
    return not (keeps_cuts and set(before.partial) <= set(after.partial))


def kind_of_results(forward: Node, kinds: Mapping[str, str]) -> str:
    read = {kinds[read.name] for read in forward.reads if read and not read.shape_only}
    return "weights" if read == {"weights"} else "activations"


class Timeline:
    """Says what depends on what. How long that takes, or is held, is for its readers to say."""

    def __init__(self, plan: Plan, kinds: Mapping[str, str]) -> None:
        self.plan, self.kinds = plan, kinds
        self.moments = moments_of(plan)
        self.actions: list[Action] = []
        self.inputs = {
            i.name: self._buffer(i.name, kinds[i.name], plan.tensors[i.name], i.parameter)
            for i in plan.response.inputs
        }
        # By the index of an output, the action that finishes it and the buffer that it ends in.
        self.outputs: dict[int, tuple[Action, Buffer]] = {}
        # By tensor, the buffer that it was produced in; by tensor and placement, its latest copy.
        self._sources = dict(self.inputs)
        self._copies: dict[tuple[str, Placement], Buffer] = {}
        for now, moment in enumerate(self.moments):
            if moment.node is not None:
                self._add_node(now, moment.node)
                continue
            buffer = self._add_read(now, plan.outputs[moment.output])
            self.outputs[moment.output] = self._add(now, 0, [buffer], [], 0), buffer

        # By chunk and whether it is backward, a pass's phases with their actions.
        self.passes: dict[tuple[int, bool], dict[Phase, list[Action]]] = {
            (chunk, backward): {}
            for backward in (False, True)
            for chunk in sorted(plan.stage.chunks, reverse=backward)
        }
        for action in self.actions:
            self.passes[action.phase[:2]].setdefault(action.phase, []).append(action)

    def _buffer(self, name: str, kind: str, tensor: Placed, lasting: bool) -> Buffer:
        return Buffer(name, kind, busiest_bytes(tensor, self.plan.mesh), lasting)

    def _add(
        self, now: int, seconds: float, uses: list[Buffer], makes: list[Buffer], workspace: int
    ) -> Action:
        phase = self.moments[now].phase
        action = Action(now, phase, seconds, uses, makes, Buffer("", "buffers", workspace))
        for buffer in makes:
            buffer.maker = action
        self.actions.append(action)
        return action

    def _add_read(self, now: int, read: Read) -> Buffer:
        key, kind = (read.name, read.needed.placement), self.kinds[read.name]
        if read.reused:
            fault = f"{read.name!r} is reused, but no reshard has put it there"
            expect(key in self._copies, fault)
            return self._copies[key]
        source = self._sources[read.name]
        if not read.steps:
            return source
        held_as = "gradients" if kind == "gradients" else "copies"
        lasting = read.once and kind != "gradients"
        copy = self._copies[key] = self._buffer(read.name, held_as, read.needed, lasting)
        size = max(busiest_bytes(read.produced, self.plan.mesh), copy.bytes)
        size *= _communicates(read.produced.placement, read.needed.placement, self.plan.mesh)
        action = self._add(now, read.cost.seconds, [source], [copy], size)
        action.kind, action.once, action.overlapped = kind, read.once, read.overlapped
        return copy

    def _add_node(self, now: int, position: int) -> None:
        node, made = self.plan.nodes[position], []
        operands = [self._add_read(now, r) for r in node.reads if r and not r.shape_only]
        for name, tensor in zip(node.names, node.answer.outputs, strict=True):
            if tensor and node.target.name in VIEWS:
                self._sources[name] = operands[0]
            elif tensor:
                # A forward result without a name has no entry of its own.
                kind = self.kinds[name] if name else kind_of_results(node, self.kinds)
                kind = "copies" if kind == "weights" else kind
                made.append(self._buffer(name, kind, tensor, node.role == Response.ACCUMULATE))
                self._sources[name] = made[-1]
        scratch = self.plan.response.nodes[position].scratch_bytes
        self._add(now, node.kernel_cost.seconds, operands, made, scratch)

    def beside(self) -> dict[Action, Phase]:
        """For each reshard that could be overlapped, the phase that it would run beside."""
        found = {}
        for phases in self.passes.values():
            order = [None, *phases, None]
            for before, phase, after in zip(order, order[1:], order[2:], strict=False):
                for action in phases[phase]:
                    if other := {"weights": before, "gradients": after}.get(action.kind):
                        found[action] = other
        return found
