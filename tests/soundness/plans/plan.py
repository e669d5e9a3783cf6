"""A PlanGraph response as plain values, with each kernel and reshard priced again."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from google.protobuf import json_format

from shardplan.v1 import cost_pb2, graph_pb2
from tests.soundness.simulator.answer import Answer, Placed, decode_answer, decode_tensor
from tests.soundness.simulator.calls import Target, resolve
from tests.soundness.simulator.collectives import Step
from tests.soundness.simulator.costs import Cost, busiest_bytes, total
from tests.soundness.simulator.kernel_buffers import scratch_bytes
from tests.soundness.simulator.kernel_costs import check_strategy_cost, kernel_cost
from tests.soundness.simulator.layout import Mesh, WrongAnswerError
from tests.soundness.simulator.reshards import Reshard, read_reshard
from tests.soundness.simulator.rules import Attrs, Rule

Request = graph_pb2.PlanGraphRequest
Response = graph_pb2.PlanGraphResponse
Transfer = Response.Pipeline.Transfer


class Read(NamedTuple):
    """How an operand or an output gets from its tensor as produced to the placement needed."""

    name: str
    produced: Placed
    needed: Placed
    steps: list[Step]
    step_costs: list[Cost]
    reused: bool
    shape_only: bool
    once: bool
    overlapped: bool

    @property
    def cost(self) -> Cost:
        return total(self.step_costs)


class Node(NamedTuple):
    target: Target
    attrs: Attrs
    reads: list[Read | None]
    # One per output of the answer; "" where there is none.
    names: list[str]
    answer: Answer
    role: int
    segment: int
    backward_of: int | None
    # Without its reshards.
    kernel_cost: Cost

    @property
    def op(self) -> str:
        return self.target.rule.op


class Stage(NamedTuple):
    """A plan's place in its pipeline. Without one, it is the only stage and has the only chunk."""

    index: int
    count: int
    # By the number of each of its chunks, the segments.
    chunks: dict[int, range]
    # Where its forward nodes are in the graph.
    positions: Sequence[int]
    aliases: dict[str, str]
    # By the index of an output, and by the name of an input or a GIVEN node's result.
    sent: dict[int, Transfer]
    received: dict[str, Transfer]

    def chunk_of(self, segment: int) -> int:
        chunks = [chunk for chunk, segments in self.chunks.items() if segment in segments]
        expect(len(chunks) == 1, f"segment {segment} is in none of the stage's chunks")
        return chunks[0]

    def in_graph(self, name: str) -> str:
        return self.aliases.get(name, name)


class Plan(NamedTuple):
    request: Request
    response: Response
    # A pipeline's mesh dim has the size 1 here.
    mesh: Mesh
    # Every named tensor, as it is produced.
    tensors: dict[str, Placed]
    nodes: list[Node]
    outputs: list[Read]
    # A whole pipeline has `stages`, and no `stage`, tensors, nodes or outputs of its own.
    stage: Stage | None
    stages: Sequence["Plan"] = ()

    @property
    def microbatches(self) -> int:
        return self.request.training.microbatches or 1

    def parts(self) -> Sequence["Plan"]:
        return self.stages or [self]

    def reads(self) -> list[Read]:
        return [read for node in self.nodes for read in node.reads if read] + self.outputs

    def repeats(self, read: Read) -> int:
        """How often a step runs the reshard."""
        return 1 if read.once else self.microbatches

    def gradients(self) -> dict[str, Read]:
        """By input."""
        pairs = zip(self.response.outputs, self.outputs, strict=True)
        return {output.gradient_of: read for output, read in pairs if output.gradient_of}

    def parameters(self) -> set[str]:
        return {given.name for given in self.response.inputs if given.parameter}

    def trained(self) -> dict[str, Read]:
        """The gradients of parameters."""
        parameters = self.parameters()
        return {name: read for name, read in self.gradients().items() if name in parameters}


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


def stated_cost(message: cost_pb2.Cost) -> Cost:
    return Cost(*(getattr(message, field) for field in Cost._fields))


def times(count: int, cost: Cost) -> Cost:
    return Cost(*(count * part for part in cost))


class _Reader:
    def __init__(self, request: Request, rules: Mapping[str, Rule], mesh: Mesh) -> None:
        self._request, self._rules, self._mesh = request, rules, mesh
        self.tensors: dict[str, Placed] = {}

    def define(self, name: str, tensor: Placed | None, is_replay: bool = False) -> None:
        if tensor is None or self.tensors.get(name) != (tensor if is_replay else None):
            raise WrongAnswerError(f"{name!r} is absent, defined twice, or replayed otherwise")
        self.tensors[name] = tensor

    def read(self, name: str, needed: Placed | None, reshard: Reshard) -> Read:
        produced = self.tensors.get(name)
        if not (produced and needed and produced == needed._replace(placement=produced.placement)):
            raise WrongAnswerError(f"{name!r} is read as {needed}, but produced as {produced}")
        if reshard.reused + reshard.shape_only + bool(reshard.steps) > 1:
            raise WrongAnswerError(f"{name!r} has more than one of steps, reused and shape_only")
        given = needed if reshard.reused or reshard.shape_only else produced
        steps, _ = read_reshard(reshard, given, needed.placement, self._mesh, self._request.cluster)
        costs = [stated_cost(step.cost) for step in reshard.steps]
        flags = reshard.reused, reshard.shape_only, reshard.once, reshard.overlapped
        return Read(name, produced, needed, steps, costs, *flags)

    def _kernel_cost(
        self, message: Response.Node, target: Target, attrs: Attrs, answer: Answer
    ) -> Cost:
        """The simulator knows no presets, and of fusion only that it slows nothing down."""
        cluster, stated = self._request.cluster, message.strategy.cost.compute_seconds
        if cluster.HasField("hardware"):
            owed = [stated_cost(obligation.cost) for obligation in message.strategy.obligations]
            return total([Cost(compute_seconds=stated), *owed])
        if message.role == Response.GIVEN and self._request.training.HasField("conventions"):
            return Cost()
        if message.role == Response.ACCUMULATE:
            touched = sum(busiest_bytes(t, self._mesh) for t in answer.inputs + answer.outputs * 2)
            cost = Cost(compute_seconds=touched / cluster.memory_bytes_per_second)
        else:
            cost = kernel_cost(target, attrs, answer, self._mesh, cluster, in_graph=True)
        is_fused = self._request.fused and stated < cost.compute_seconds
        return cost._replace(compute_seconds=stated) if is_fused else cost

    def node(self, message: Response.Node) -> Node:
        node, strategy, role = message.node, message.strategy, message.role
        target, attrs = resolve(node.op, self._rules, self._request.custom_rules), attrs_of(node)
        answer = decode_answer(strategy, self._mesh)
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
                self.define(name, tensor, is_replay=role == Response.REPLAY)
        kernel = self._kernel_cost(message, target, attrs, answer)
        check_strategy_cost(strategy, kernel, total(read.cost for read in reads if read))
        stated, scratch = message.scratch_bytes, scratch_bytes(target, attrs, answer, self._mesh)
        expect(stated == scratch, f"scratch_bytes is {stated}, expected {scratch}")
        backward_of = message.backward_of if message.HasField("backward_of") else None
        return Node(target, attrs, reads, names, answer, role, message.segment, backward_of, kernel)


def _read_stage(
    request: Request, response: Response, rules: Mapping[str, Rule], mesh: Mesh, stage: Stage
) -> Plan:
    reader, nodes, outputs = _Reader(request, rules, mesh), [], []
    for message in response.inputs:
        reader.define(message.name, decode_tensor(message.tensor, mesh))
    for position, message in enumerate(response.nodes):
        with blaming(f"nodes[{position}], {message.node.op}"):
            nodes.append(reader.node(message))
    for position, message in enumerate(response.outputs):
        with blaming(f"outputs[{position}]"):
            needed = decode_tensor(message.tensor, mesh)
            outputs.append(reader.read(message.name, needed, message.reshard))
    return Plan(request, response, mesh, reader.tensors, nodes, outputs, stage)


def _stages(pipeline: Response.Pipeline) -> list[Stage]:
    stages = [
        Stage(index, len(pipeline.stages), {}, [], {a.name: a.of for a in stage.aliases}, {}, {})
        for index, stage in enumerate(pipeline.stages)
    ]
    position = 0
    for number, chunk in enumerate(pipeline.chunks):
        stage, nodes = stages[chunk.stage], pipeline.stages[chunk.stage].plan.nodes
        segments = range(chunk.first_segment, chunk.first_segment + chunk.segment_count)
        count = sum(node.role == Response.FORWARD and node.segment in segments for node in nodes)
        stage.chunks[number] = segments
        stage.positions.extend(range(position, position + count))
        position += count
    for transfer in pipeline.transfers:
        stages[pipeline.chunks[transfer.from_chunk].stage].sent[transfer.output] = transfer
        stages[pipeline.chunks[transfer.to_chunk].stage].received[transfer.name] = transfer
    return stages


def read_plan(request: Request, response: Response, rules: Mapping[str, Rule]) -> Plan:
    """Raises WrongAnswerError unless its parts join up, and each has the right price."""
    mesh = tuple(request.process_mesh.shape)
    is_pipeline = request.training.HasField("pipeline")
    expect(response.HasField("pipeline") == is_pipeline, "it has stages only if it is asked to")
    if not is_pipeline:
        segments = range(1 + max((node.segment for node in response.nodes), default=0))
        stage = Stage(0, 1, {0: segments}, range(len(request.graph.nodes)), {}, {}, {})
        return _read_stage(request, response, rules, mesh, stage)
    mesh = tuple(1 if d == request.training.pipeline.mesh_dim else n for d, n in enumerate(mesh))
    stages = []
    for stage, message in zip(_stages(response.pipeline), response.pipeline.stages, strict=True):
        with blaming(f"stages[{stage.index}]"):
            stages.append(_read_stage(request, message.plan, rules, mesh, stage))
    return Plan(request, response, mesh, {}, [], [], None, stages)
