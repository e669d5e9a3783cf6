"""A PlanGraph response as plain values, priced again from its steps."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from google.protobuf import json_format

from shardplan.v1 import graph_pb2
from tests.soundness.simulator.answer import Answer, Placed, decode_answer, decode_tensor
from tests.soundness.simulator.calls import Target, resolve
from tests.soundness.simulator.collectives import Step
from tests.soundness.simulator.costs import Cost, check_cost, total
from tests.soundness.simulator.kernel_costs import check_strategy_cost, kernel_cost
from tests.soundness.simulator.layout import Mesh, WrongAnswerError
from tests.soundness.simulator.reshards import Reshard, read_reshard
from tests.soundness.simulator.rules import Attrs, Rule

Request = graph_pb2.PlanGraphRequest
Response = graph_pb2.PlanGraphResponse


class Read(NamedTuple):
    """How an operand or an output gets from its tensor as produced to the placement needed."""

    name: str
    produced: Placed
    needed: Placed
    steps: list[Step]
    cost: Cost
    reused: bool
    shape_only: bool


class Node(NamedTuple):
    target: Target
    attrs: Attrs
    reads: list[Read | None]
    # One per output of the answer; "" where there is none.
    names: list[str]
    answer: Answer
    backward_of: int | None
    # Without its reshards.
    kernel_cost: Cost

    @property
    def op(self) -> str:
        return self.target.rule.op


class Plan(NamedTuple):
    request: Request
    response: Response
    mesh: Mesh
    # Every named tensor, as it is produced.
    tensors: dict[str, Placed]
    nodes: list[Node]
    outputs: list[Read]

    def reads(self) -> list[Read]:
        return [read for node in self.nodes for read in node.reads if read] + self.outputs

    def last_nodes(self) -> dict[str, int]:
        """By tensor, the last node that names it."""
        last = {}
        for position, node in enumerate(self.nodes):
            names = [read.name for read in node.reads if read] + node.names
            last.update(dict.fromkeys(names, position))
        return last

    def gradients(self) -> dict[str, Read]:
        """By parameter."""
        pairs = zip(self.response.outputs, self.outputs, strict=True)
        return {output.gradient_of: read for output, read in pairs if output.gradient_of}


def expect(holds: bool, fault: str) -> None:
    if not holds:
        raise WrongAnswerError(fault)


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except WrongAnswerError as error:
        raise WrongAnswerError(f"{place}: {error}") from None


def attrs_of(node: graph_pb2.Graph.Node) -> Attrs:
    shapes = [tuple(spec.shape) for spec in node.output_specs]
    return json_format.MessageToDict(node.attrs) | {"output_shapes": shapes}


class _Reader:
    def __init__(self, request: Request, rules: Mapping[str, Rule]) -> None:
        self._request, self._rules = request, rules
        self.mesh = tuple(request.process_mesh.shape)
        self.tensors: dict[str, Placed] = {}
        self.costs: list[Cost] = []

    def define(self, name: str, tensor: Placed | None) -> None:
        if tensor is None or name in self.tensors:
            raise WrongAnswerError(f"{name!r} is absent, or defined twice")
        self.tensors[name] = tensor

    def read(self, name: str, needed: Placed | None, reshard: Reshard) -> Read:
        produced = self.tensors.get(name)
        if not (produced and needed and produced == needed._replace(placement=produced.placement)):
            raise WrongAnswerError(f"{name!r} is read as {needed}, but produced as {produced}")
        if reshard.reused + reshard.shape_only + bool(reshard.steps) > 1:
            raise WrongAnswerError(f"{name!r} has more than one of steps, reused and shape_only")
        given = needed if reshard.reused or reshard.shape_only else produced
        steps, cost = read_reshard(
            reshard, given, needed.placement, self.mesh, self._request.cluster
        )
        return Read(name, produced, needed, steps, cost, reshard.reused, reshard.shape_only)

    def node(self, message: Response.Node) -> Node:
        node, strategy = message.node, message.strategy
        target, attrs = resolve(node.op, self._rules, self._request.custom_rules), attrs_of(node)
        answer = decode_answer(strategy, self.mesh)
        if not len(node.inputs) == len(answer.inputs) == len(strategy.reshards):
            raise WrongAnswerError("its inputs, their placements and reshards differ in number")
        reads = [
            self.read(name, needed, reshard) if name or needed else None
            for name, needed, reshard in zip(
                node.inputs, answer.inputs, strategy.reshards, strict=True
            )
        ]
        marks = [bool(read and read.shape_only) for read in reads]
        if marks != target.are_shape_only(answer.inputs):
            raise WrongAnswerError(f"shape_only is {marks}, which is not how the kernel reads")
        names = [*node.outputs, *[""] * (len(answer.outputs) - len(node.outputs))]
        for name, tensor in zip(names, answer.outputs, strict=True):
            if name:
                self.define(name, tensor)
        kernel = kernel_cost(target, attrs, answer, self.mesh, self._request.cluster, in_graph=True)
        moves = total(read.cost for read in reads if read)
        self.costs.append(check_strategy_cost(strategy, kernel, moves))
        backward_of = message.backward_of if message.HasField("backward_of") else None
        return Node(target, attrs, reads, names, answer, backward_of, kernel)


def read_plan(request: Request, response: Response, rules: Mapping[str, Rule]) -> Plan:
    """Raises WrongAnswerError unless its parts join up, and every stated cost is right."""
    reader, nodes, outputs = _Reader(request, rules), [], []
    for message in response.inputs:
        reader.define(message.name, decode_tensor(message.tensor, reader.mesh))
    for position, message in enumerate(response.nodes):
        with blaming(f"nodes[{position}], {message.node.op}"):
            nodes.append(reader.node(message))
    for position, message in enumerate(response.outputs):
        with blaming(f"outputs[{position}]"):
            needed = decode_tensor(message.tensor, reader.mesh)
            outputs.append(reader.read(message.name, needed, message.reshard))
    check_cost("the plan", response.cost, total([*reader.costs, *(read.cost for read in outputs)]))
    return Plan(request, response, reader.mesh, reader.tensors, nodes, outputs)
