"""Roles, ties and after_node, held against the tensors that a plan's nodes read and make."""

from collections.abc import Mapping, Sequence

from tests.soundness.plans.plan import Node, Plan, Response, blaming, expect

Tie = Response.Tie


def _at(names: Sequence[str], index: int) -> str:
    """Empty for an operand that is absent, or left off the end."""
    return names[index] if 0 <= index < len(names) else ""


class _Gradients:
    """Follows the backward pass. It reads no meaning into any name."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # By gradient or share of one, the forward tensor that it is of.
        self.of: dict[str, str] = {}
        # By forward tensor, the shares of its gradient that no sum has taken yet.
        self._shares: dict[str, list[str]] = {}
        # By forward tensor, its producer, or an input's first reader.
        self._origins: dict[str, int] = {}

    def is_whole(self, gradient: str, tensor: str) -> bool:
        return self._shares.get(tensor) == [gradient]

    def check(self, position: int) -> None:
        message, node = self._plan.response.nodes[position], self._plan.nodes[position]
        role, reads = message.role, list(message.node.inputs)
        is_forward = position < len(self._plan.request.graph.nodes)
        expect((role == Response.FORWARD) == is_forward, "only the graph's nodes are FORWARD")
        if role == Response.GRADIENT:
            self._check_ties(message, node)
        else:
            expect(not (message.input_ties or message.output_ties), "only a GRADIENT has ties")
        if is_forward:
            for name in reads + node.names:
                self._origins.setdefault(name, position)
            return
        expect(not message.node.scope, "a backward node has a scope")
        if role == Response.GRADIENT:
            return
        if role == Response.SUM:
            tensor = self.of.get(_at(reads, 0), "")
            is_sum = node.op == "add_n" and reads == self._shares.pop(tensor, None)
            expect(is_sum, "it is no SUM of the shares of one gradient")
        else:
            tensor = _at(reads, 0)
            is_loss = tensor == self._plan.request.training.loss
            wanted = Response.SEED if is_loss else Response.ZEROS
            fills = node.op == "full_like" and node.attrs.get("value") == is_loss
            expect(role == wanted and fills and tensor not in self._shares, "it has another role")
        expect(node.backward_of == self._origins[tensor], f"it does not serve {tensor!r}")
        self._add(node.names[0], tensor)

    def _add(self, share: str, tensor: str) -> None:
        made, of = self._plan.tensors[share], self._plan.tensors.get(tensor)
        is_alike = of is not None and (made.shape, made.dtype) == (of.shape, of.dtype)
        expect(is_alike, f"{share!r} is tied to {tensor!r}, which is of another type")
        self.of[share] = tensor
        self._shares.setdefault(tensor, []).append(share)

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


def check_roles(plan: Plan) -> dict[str, str]:
    """Returns, for each tensor of the backward pass, the tensor that it is a gradient of."""
    gradients = _Gradients(plan)
    for position, node in enumerate(plan.nodes):
        with blaming(f"nodes[{position}], {node.op}"):
            gradients.check(position)
    last_nodes = plan.last_nodes()
    for output in plan.response.outputs:
        name, parameter = output.name, output.gradient_of
        stated, last = (
            output.after_node if output.HasField("after_node") else None,
            last_nodes.get(name),
        )
        expect(stated == last, f"{name!r} has after_node {stated}, expected {last}")
        is_tied = not parameter or gradients.is_whole(name, parameter)
        expect(is_tied, f"the ties do not lead from {name!r} to {parameter!r}")
    return gradients.of


def kind_of_results(forward: Node, kinds: Mapping[str, str]) -> str:
    read = {kinds[read.name] for read in forward.reads if read and not read.shape_only}
    return "weights" if read == {"weights"} else "activations"


def tensor_kinds(plan: Plan, gradient_of: Mapping[str, str]) -> dict[str, str]:
    """By name: "weights", "gradients" or "activations", as in PlanSummary.Time."""
    kinds = {i.name: "weights" if i.parameter else "activations" for i in plan.response.inputs}
    for node in plan.nodes[: len(plan.request.graph.nodes)]:
        kinds.update(dict.fromkeys(filter(None, node.names), kind_of_results(node, kinds)))
    for name, tensor in gradient_of.items():
        kinds[name] = "gradients" if kinds[tensor] == "weights" else "activations"
    return kinds
