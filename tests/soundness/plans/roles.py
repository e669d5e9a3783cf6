"""Roles, ties, segments and after_node, held against what a plan's nodes read and make."""

from collections.abc import Sequence

from tests.soundness.plans.plan import Node, Plan, Response, blaming, expect
from tests.soundness.plans.precision import gradient_dtypes
from tests.soundness.plans.timeline import kind_of_results

Tie = Response.Tie


def _at(names: Sequence[str], index: int) -> str:
    """Empty for an operand that is absent, or left off the end."""
    return names[index] if 0 <= index < len(names) else ""


def _forward_kinds(plan: Plan) -> dict[str, str]:
    kinds = {i.name: "weights" if i.parameter else "activations" for i in plan.response.inputs}
    for node in plan.nodes[: len(plan.stage.positions)]:
        kinds.update(dict.fromkeys(filter(None, node.names), kind_of_results(node, kinds)))
    return kinds


def given_outputs(plan: Plan) -> set[int]:
    """Those whose gradients the caller hands back. Of two with one name, it is the first."""
    own = [
        (output.name, index)
        for index, output in enumerate(plan.response.outputs)
        if index not in plan.stage.sent
    ]
    first = dict(reversed(own))
    return {first[name] for name in plan.request.training.output_gradients if name in first}


class _Gradients:
    """Follows the backward pass. It reads no meaning into any name."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.kinds = _forward_kinds(plan)
        self._dtypes = gradient_dtypes(plan, self.kinds)
        # By gradient or share of one, the forward tensor that it is of.
        self._of: dict[str, str] = {}
        # By forward tensor, the shares of its gradient that no sum has taken yet.
        self._shares: dict[str, list[str]] = {}
        # By forward tensor, its producer, or an input's first reader.
        self._origins: dict[str, int] = {}
        self.accumulated: set[str] = set()

    def is_whole(self, gradient: str, tensor: str) -> bool:
        return self._shares.get(tensor) == [gradient]

    def check(self, position: int) -> None:
        message, node = self._plan.response.nodes[position], self._plan.nodes[position]
        role, reads = message.role, list(message.node.inputs)
        is_forward = position < len(self._plan.stage.positions)
        expect((role == Response.FORWARD) == is_forward, "only the graph's nodes are FORWARD")
        expect(message.HasField("given_for") == (role == Response.GIVEN), "only GIVEN is given_for")
        if role == Response.GRADIENT:
            self._check_ties(message, node)
        else:
            expect(not (message.input_ties or message.output_ties), "only a GRADIENT has ties")
        if is_forward:
            for name in reads + node.names:
                self._origins.setdefault(name, position)
        if is_forward or role == Response.REPLAY:
            return
        expect(not message.node.scope, "a backward node has a scope")
        if role == Response.GRADIENT:
            return
        if role in (Response.SUM, Response.ACCUMULATE):
            tensor = self._of.get(_at(reads, 0), "")
            is_sum = node.op == "add_n" and reads == self._shares.pop(tensor, None)
            expect(is_sum, "it is no SUM of the shares of one gradient")
        else:
            tensor = _at(reads, 0)
            self._check_fill(message, node, tensor)
        if role == Response.ACCUMULATE:
            is_first = len(reads) == 1 and tensor not in self.accumulated
            expect(is_first, f"it is not the one accumulation of {tensor!r}")
            self.accumulated.add(tensor)
        else:
            expect(node.backward_of == self._origins[tensor], f"it does not serve {tensor!r}")
        self._add(node.names[0], tensor)

    def _check_fill(self, message: Response.Node, node: Node, tensor: str) -> None:
        expect(node.op == "full_like", "it has another role")
        if node.role == Response.GIVEN:
            output, result = self._plan.outputs[message.given_for], node.answer.outputs[0]
            is_like = result.placement == output.needed.placement._replace(partial=())
            expect(output.name == tensor and is_like, "what it is given is not cut like its output")
            return
        is_loss = tensor == self._plan.request.training.loss
        wanted = Response.SEED if is_loss else Response.ZEROS
        fills = node.attrs.get("value") == is_loss and (is_loss or tensor not in self._shares)
        expect(node.role == wanted and fills, "it has another role")

    def _add(self, share: str, tensor: str) -> None:
        made, of = self._plan.tensors[share], self._plan.tensors.get(tensor)
        is_alike = of and (made.shape, made.dtype) == (of.shape, self._dtypes.get(tensor, of.dtype))
        expect(is_alike, f"{share!r} is tied to {tensor!r}, which is of another type")
        self._of[share] = tensor
        self._shares.setdefault(tensor, []).append(share)
        self.kinds[share] = "gradients" if self.kinds[tensor] == "weights" else "activations"

    def _check_ties(self, message: Response.Node, node: Node) -> None:
        served = self._plan.response.nodes[message.backward_of].node
        forward, own = self._plan.nodes[message.backward_of], message.node
        expect(
            node.target.is_gradient and node.target.kernel_rule == forward.target.kernel_rule,
            f"it is not the GRADIENT of a {forward.op}",
        )
        counts = len(message.input_ties), len(message.output_ties)
        expect(counts == (len(own.inputs), len(own.outputs)), "not every tensor has one tie")
        for name, tie in zip(own.inputs, message.input_ties, strict=True):
            tensor = _at(served.inputs if tie.kind == Tie.INPUT else served.outputs, tie.index)
            if tie.kind == Tie.OUTPUT_GRADIENT and tensor:
                holds = self.is_whole(name, tensor)
            else:
                holds = name == tensor and tie.kind in (Tie.INPUT, Tie.OUTPUT, Tie.OUTPUT_GRADIENT)
            expect(holds, f"its input {name!r} is not what its tie says")
        indices = {tie.index for tie in message.output_ties if tie.kind == Tie.INPUT_GRADIENT}
        expect(len(indices) == len(own.outputs), "its outputs are not tied to distinct inputs")
        for name, tie in zip(own.outputs, message.output_ties, strict=True):
            if name:
                self._add(name, _at(served.inputs, tie.index))


def _check_segments(plan: Plan) -> None:
    segments, turn = [node.segment for node in plan.nodes], len(plan.stage.positions)
    forward, backward = segments[:turn], segments[turn:]
    own = [segment for segments in plan.stage.chunks.values() for segment in segments]
    rises = forward == sorted(forward) and (not forward or list(dict.fromkeys(forward)) == own)
    expect(rises and backward == sorted(backward, reverse=True), "the segments are out of order")
    for node in plan.nodes[turn:]:
        served = forward[node.backward_of]
        if node.role in (Response.GRADIENT, Response.REPLAY):
            expect(node.segment == served, f"a {node.op} is not in the segment that it serves")
        is_near = plan.stage.chunk_of(node.segment) == plan.stage.chunk_of(served)
        # A tied parameter that gets no gradient in its chunk is given zeros at the very end.
        may_be_late = node.role in (Response.ZEROS, Response.ACCUMULATE)
        expect(is_near or may_be_late, f"a {node.op} is not in the chunk that it serves")


def _check_after_nodes(plan: Plan) -> None:
    """What another chunk or the caller is waiting for does not wait for the backward pass."""
    last, last_forward = {}, {}
    for position, node in enumerate(plan.nodes):
        names = dict.fromkeys([read.name for read in node.reads if read] + node.names, position)
        last.update(names if node.role != Response.REPLAY else {})
        last_forward.update(names if node.role == Response.FORWARD else {})
    awaited = given_outputs(plan) | plan.stage.sent.keys()
    for index, output in enumerate(plan.response.outputs):
        stated = output.after_node if output.HasField("after_node") else None
        is_early = index in awaited and not output.gradient_of
        wanted = (last_forward if is_early else last).get(output.name)
        expect(stated == wanted, f"{output.name!r} has after_node {stated}, expected {wanted}")


def check_roles(plan: Plan) -> dict[str, str]:
    """Returns each tensor's kind: "weights", "gradients" or "activations"."""
    gradients = _Gradients(plan)
    for position, node in enumerate(plan.nodes):
        with blaming(f"nodes[{position}], {node.op}"):
            gradients.check(position)
    _check_segments(plan)
    _check_after_nodes(plan)
    for name, read in plan.gradients().items():
        is_tied = gradients.is_whole(read.name, name)
        expect(is_tied, f"the ties do not lead from {read.name!r} to {name!r}")
    accumulates = plan.microbatches > 1 or plan.request.training.conventions.flat_buffers
    wanted = set(plan.trained()) if accumulates else set()
    expect(gradients.accumulated == wanted, f"{gradients.accumulated ^ wanted} accumulate wrongly")
    givens = [
        message.given_for
        for message, node in zip(plan.response.nodes, plan.nodes, strict=True)
        if node.role == Response.GIVEN and node.names[0] not in plan.stage.received
    ]
    expect(sorted(givens) == sorted(given_outputs(plan)), "nothing sends what a GIVEN node makes")
    return gradients.kinds
