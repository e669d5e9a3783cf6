"""Executes a plan's whole step on a simulated mesh, and compares with the unsharded run."""

import collections
from collections.abc import Mapping

import numpy as np

from tests.soundness.plans.plan import Node, Plan, Read, Response, blaming, expect
from tests.soundness.plans.reference import Microbatch, Reference, run_reference, seed_of
from tests.soundness.plans.roles import given_outputs
from tests.soundness.plans.schedule import Pass, in_running_order
from tests.soundness.plans.stages import chunk_of_output
from tests.soundness.plans.timeline import moments_of
from tests.soundness.simulator.answer import Placed
from tests.soundness.simulator.collectives import Shards
from tests.soundness.simulator.execution import run_on_mesh
from tests.soundness.simulator.gradients import differentiated, gradient_kernel
from tests.soundness.simulator.layout import Mesh, Placement, WrongAnswerError, blocks
from tests.soundness.simulator.process import Launch
from tests.soundness.simulator.reshards import run_steps
from tests.soundness.simulator.rules import Rule, by_name, each, flatten
from tests.soundness.simulator.shards import gather, same_values, scatter
from tests.soundness.simulator.trial import Value, forward_kernel


def _compare(shards: Shards, tensor: Placed | None, expected: Value | None, mesh: Mesh) -> None:
    if (tensor and (tensor.shape, tensor.dtype)) != (expected and (expected.shape, expected.dtype)):
        raise WrongAnswerError(f"{tensor} has not the unsharded run's shape and dtype")
    if tensor and not same_values(
        gather(shards, tensor.shape, tensor.placement, mesh), expected.array
    ):
        raise WrongAnswerError("values differ from the unsharded run's")


def _added(*terms: Shards) -> Shards:
    """Each process adds up its own."""
    return [np.asarray(sum(shards)) for shards in zip(*terms, strict=True)]


class _Stage:
    """What a stage keeps from one microbatch to the next."""

    def __init__(self, plan: Plan, reference: Reference, rng: np.random.Generator) -> None:
        self.plan, self.moments = plan, moments_of(plan)
        self.lasting_copies: dict[tuple[str, Placement], Shards] = {}
        self.accumulators: dict[str, Shards] = {}
        # By the index of its output, a parameter's gradient.
        self.gradients: dict[int, Shards] = {}
        self.microbatches = [
            _Machine(self, number, run, rng) for number, run in enumerate(reference.microbatches)
        ]


class _Machine:
    """What a stage's processes hold of one microbatch.

    After the inputs, only kernels, collectives and transfers add to it.
    """

    def __init__(
        self, stage: _Stage, number: int, reference: Microbatch, rng: np.random.Generator
    ) -> None:
        self._stage, self._number, self._reference, self._rng = stage, number, reference, rng
        self._plan, self._mesh = stage.plan, stage.plan.mesh
        asked, place = {given.name for given in stage.plan.request.graph.inputs}, stage.plan.stage
        self.produced = {
            name: self._scatter(reference.values[place.in_graph(name)].array, name)
            for name in (given.name for given in stage.plan.response.inputs)
            if place.in_graph(name) in asked and name not in place.received
        }
        self._copies: dict[tuple[str, Placement], Shards] = {}
        self.outputs: dict[int, Shards] = {}

    def _scatter(self, array: np.ndarray, name: str) -> Shards:
        return scatter(array, self._plan.tensors[name].placement, self._mesh, self._rng)

    def _read(self, read: Read) -> Shards:
        key = (read.name, read.needed.placement)
        if read.reused:
            return self._copies[key]
        expect(read.name in self.produced, f"nothing has sent {read.name!r}")
        source, lasting = self.produced[read.name], self._stage.lasting_copies
        if read.shape_only:
            ones = np.ones(read.needed.shape, source[0].dtype)
            return [ones[(*b, ...)] for b in blocks(ones.shape, read.needed.placement, self._mesh)]
        if not read.steps:
            return source
        if read.once and key in lasting:
            self._copies[key] = lasting[key]
        else:
            self._copies[key] = run_steps(source, read.steps, read.produced, self._mesh)
        if read.once:
            lasting[key] = self._copies[key]
        return self._copies[key]

    def _launch(self, node: Node, seed: int) -> list[Shards]:
        target, outputs = node.target, list(node.answer.outputs)
        attrs = target.complete(node.attrs)
        inputs = by_name(target.rule.inputs, node.answer.inputs)
        if target.is_gradient:
            forward = self._plan.nodes[node.backward_of]
            if forward.target.kernel_rule != target.kernel_rule:
                raise WrongAnswerError(f"it is said to serve a {forward.op}")
            reads = by_name(forward.target.rule.inputs, forward.reads)
            # A kernel that reruns the forward op is given the inputs that it is not handed.
            values = {name: each(self._forward_value, entry) for name, entry in reads.items()}
            positions, kernel = gradient_kernel(
                target.op, target.kernel_rule, target.rule, values, inputs, attrs
            )
            sources = differentiated(target.rule, reads)
            outputs = [t or (s and s.needed) for t, s in zip(outputs, sources, strict=True)]
        else:
            results = by_name(target.rule.outputs, outputs)
            positions, kernel = forward_kernel(target.op, target.rule, inputs, results, attrs)

        tensors = flatten(inputs.values())
        shards = [read and self._read(read) for read in node.reads]
        shards += [None] * (len(tensors) - len(shards))
        owed, exchanges = node.answer.obligations, node.answer.exchanges
        launch = Launch(self._mesh, tensors + outputs, positions, owed, shards, seed, exchanges)
        return run_on_mesh(kernel, launch)

    def _forward_value(self, read: Read) -> Value:
        return self._reference.values[self._plan.stage.in_graph(read.name)]

    def _run_node(self, position: int) -> None:
        plan, node = self._plan, self._plan.nodes[position]
        if node.role == Response.GIVEN:
            index, name = plan.response.nodes[position].given_for, node.names[0]
            if index in given_outputs(plan):
                given = self._reference.given[plan.outputs[index].name]
                self.produced[name] = self._scatter(given, name)
            return
        served = plan.stage.positions[position if node.backward_of is None else node.backward_of]
        produced = self._launch(node, seed_of(plan.request, self._number, served))
        if node.role == Response.ACCUMULATE:
            sums, name = self._stage.accumulators, node.names[0]
            produced = [_added(*produced, sums[name])] if name in sums else produced
            sums[name] = produced[0]
        self.produced.update(zip(node.names, produced, strict=True))
        if node.backward_of is None:
            triples = zip(
                produced, node.answer.outputs, self._reference.results[served], strict=True
            )
            for item, triple in enumerate(triples):
                with blaming(f"result {item}"):
                    _compare(*triple, self._mesh)

    def _finish_output(self, index: int) -> None:
        plan, output, read = (
            self._plan,
            self._plan.response.outputs[index],
            self._plan.outputs[index],
        )
        if output.gradient_of in plan.parameters():
            if not read.once or self._number == plan.microbatches - 1:
                self._stage.gradients[index] = self._read(read)
            return
        shards = self.outputs[index] = self._read(read)
        name = plan.stage.in_graph(output.gradient_of or output.name)
        if not output.gradient_of:
            _compare(shards, read.needed, self._reference.values[name], self._mesh)
        elif output.gradient_of not in plan.stage.received:
            expected = self._reference.values[name]._replace(array=self._reference.gradients[name])
            _compare(shards, read.needed, expected, self._mesh)

    def run(self, run: Pass) -> None:
        for phase, node, output in self._stage.moments:
            if phase[:2] != run[:2]:
                continue
            if node is None:
                with blaming(f"output {self._plan.outputs[output].name!r}"):
                    self._finish_output(output)
            else:
                with blaming(f"nodes[{node}], {self._plan.nodes[node].op}"):
                    self._run_node(node)


def _check_gradients(plan: Plan, stages: list[_Stage], reference: Reference) -> None:
    """Every copy of a parameter must end with the whole step's gradient."""
    ties = {tied.name: tied.chunks for tied in plan.response.pipeline.tied_parameters}
    copies = collections.defaultdict(list)
    for stage in stages:
        part = stage.plan
        for index, shards in stage.gradients.items():
            name = part.stage.in_graph(part.response.outputs[index].gradient_of)
            is_tied = chunk_of_output(part, index) in ties.get(name, ())
            copies[name].append((shards, part.outputs[index].needed, is_tied))
    for name, own in copies.items():
        summed = _added(*(shards for shards, _, is_tied in own if is_tied))
        for shards, tensor, is_tied in own:
            with blaming(f"the gradient of {name!r}"):
                expected = Value(reference.gradients[name], tensor.dtype)
                _compare(summed if is_tied else shards, tensor, expected, plan.mesh)


def execute(plan: Plan, rules: Mapping[str, Rule], seed: int = 0) -> Reference:
    """Raises WrongAnswerError unless every result, output and gradient is the unsharded run's."""
    rng = np.random.default_rng(seed)
    reference = run_reference(plan.request, rules, rng)
    made = {
        part.stage.in_graph(name)
        for part in plan.parts()
        for name in part.gradients().keys() - part.stage.received.keys()
    }
    for name, gradient in reference.gradients.items():
        expect(name in made or not gradient.any(), f"{name!r} has no gradient")

    stages, pipeline = (
        [_Stage(part, reference, rng) for part in plan.parts()],
        plan.response.pipeline,
    )
    # A wrong plan may well divide by zero; the comparison reports that.
    with np.errstate(all="ignore"):
        for part, run in in_running_order(plan):
            machine = stages[part.stage.index].microbatches[run.microbatch]
            with blaming(f"chunk {run.chunk}, microbatch {run.microbatch}"):
                machine.run(run)
            for transfer in part.stage.sent.values():
                if (transfer.from_chunk, transfer.to_chunk < transfer.from_chunk) == run[:2]:
                    receiver = stages[pipeline.chunks[transfer.to_chunk].stage]
                    shards = machine.outputs[transfer.output]
                    receiver.microbatches[run.microbatch].produced[transfer.name] = shards
        _check_gradients(plan, stages, reference)
    return reference
