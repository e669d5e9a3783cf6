"""Executes a plan on a simulated mesh, and compares with the unsharded run."""

from collections.abc import Mapping

import numpy as np

from tests.soundness.plans.plan import Node, Plan, Read, blaming
from tests.soundness.plans.reference import Reference, run_reference
from tests.soundness.simulator.answer import Placed
from tests.soundness.simulator.collectives import Shards
from tests.soundness.simulator.execution import run_on_mesh
from tests.soundness.simulator.gradients import differentiated, gradient_kernel
from tests.soundness.simulator.layout import Placement, WrongAnswerError, blocks
from tests.soundness.simulator.process import Launch
from tests.soundness.simulator.reshards import run_steps
from tests.soundness.simulator.rules import Rule, by_name, each, flatten
from tests.soundness.simulator.shards import gather, same_values, scatter
from tests.soundness.simulator.trial import Value, forward_kernel


class _Machine:
    """What all processes hold. After the inputs, only kernels and collectives add to it."""

    def __init__(self, plan: Plan, reference: Reference, rng: np.random.Generator) -> None:
        self._plan, self._mesh, self._reference = plan, plan.mesh, reference
        self._produced = {
            name: scatter(
                reference.values[name].array, plan.tensors[name].placement, plan.mesh, rng
            )
            for name in (given.name for given in plan.response.inputs)
        }
        self._copies: dict[tuple[str, Placement], Shards] = {}

    def read(self, read: Read) -> Shards:
        key = (read.name, read.needed.placement)
        if read.reused:
            return self._copies[key]
        source = self._produced[read.name]
        if read.shape_only:
            ones = np.ones(read.needed.shape, source[0].dtype)
            return [ones[(*b, ...)] for b in blocks(ones.shape, read.needed.placement, self._mesh)]
        if not read.steps:
            return source
        self._copies[key] = run_steps(source, read.steps, read.produced, self._mesh)
        return self._copies[key]

    def run(self, node: Node, position: int) -> None:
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
        shards = [read and self.read(read) for read in node.reads]
        shards += [None] * (len(tensors) - len(shards))
        seed = position if node.backward_of is None else node.backward_of
        owed, exchanges = node.answer.obligations, node.answer.exchanges
        launch = Launch(self._mesh, tensors + outputs, positions, owed, shards, seed, exchanges)
        produced = run_on_mesh(kernel, launch)
        self._produced.update(zip(node.names, produced, strict=True))
        if node.backward_of is None:
            expected = self._reference.results[position]
            for item, triple in enumerate(zip(produced, outputs, expected, strict=True)):
                with blaming(f"result {item}"):
                    self.compare(*triple)

    def _forward_value(self, read: Read) -> Value:
        return self._reference.values[read.name]

    def compare(self, shards: Shards, tensor: Placed | None, expected: Value | None) -> None:
        if (tensor and (tensor.shape, tensor.dtype)) != (
            expected and (expected.shape, expected.dtype)
        ):
            raise WrongAnswerError(f"{tensor} has not the unsharded run's shape and dtype")
        if tensor:
            actual = gather(shards, tensor.shape, tensor.placement, self._mesh)
            if not same_values(actual, expected.array):
                raise WrongAnswerError("values differ from the unsharded run's")


def execute(plan: Plan, rules: Mapping[str, Rule], seed: int = 0) -> Reference:
    """Raises WrongAnswerError unless every result, output and gradient is the unsharded run's."""
    rng = np.random.default_rng(seed)
    reference = run_reference(plan.request, rules, rng)
    for name, gradient in reference.gradients.items():
        if name not in plan.gradients() and gradient is not None and gradient.any():
            raise WrongAnswerError(f"{name!r} has no gradient")

    machine = _Machine(plan, reference, rng)
    # A wrong plan may well divide by zero; the comparison reports that.
    with np.errstate(all="ignore"):
        for position, node in enumerate(plan.nodes):
            with blaming(f"nodes[{position}], {node.op}"):
                machine.run(node, position)
        for output, read in zip(plan.response.outputs, plan.outputs, strict=True):
            expected = reference.values[output.gradient_of or output.name]
            if output.gradient_of:
                gradient = reference.gradients.get(output.gradient_of)
                array = np.zeros(expected.shape) if gradient is None else gradient
                expected = expected._replace(array=array)
            with blaming(f"output {output.name!r}"):
                machine.compare(machine.read(read), read.needed, expected)
    return reference
