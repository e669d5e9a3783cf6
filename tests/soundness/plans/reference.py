"""The unsharded run of a request's graph, differentiated by autograd. It never sees a plan."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from shardplan.v1 import graph_pb2
from tests.soundness.plans.plan import Request, attrs_of
from tests.soundness.plans.precision import read_dtype
from tests.soundness.simulator.calls import Target, resolve
from tests.soundness.simulator.op import bind
from tests.soundness.simulator.partials import is_floating
from tests.soundness.simulator.rules import Attrs, Rule, by_name, each, flatten
from tests.soundness.simulator.trial import Value, output_values, shapes_of, sole_process
from tests.soundness.simulator.values import REALS, Context, Values


class Microbatch(NamedTuple):
    values: dict[str, Value]
    # Per node, its flat results, named or not.
    results: list[list[Value | None]]
    # By output, the gradient that the caller hands back.
    given: dict[str, np.ndarray]
    # By each input that is trained or needs one. It is zero if nothing depends on the input.
    gradients: dict[str, np.ndarray]


class Reference(NamedTuple):
    microbatches: list[Microbatch]
    # Summed over the microbatches.
    gradients: dict[str, np.ndarray]


def seed_of(request: Request, microbatch: int, position: int) -> int:
    """Each of the graph's nodes draws other random numbers in each microbatch."""
    return microbatch * len(request.graph.nodes) + position


class _Run:
    def __init__(
        self, request: Request, rng: np.random.Generator, parameters: dict[str, np.ndarray]
    ) -> None:
        """`parameters` has the contents that all microbatches share."""
        self._request, self._parameters = request, parameters
        self._inputs = {given.name: given for given in request.graph.inputs}
        self._trains, self._rng = request.HasField("training"), rng
        self.values: dict[str, Value] = {}
        self.tensors: dict[str, torch.Tensor] = {}

    def fill(self, name: str, values: Values, context: Context) -> None:
        """Gives an input its contents, unless it has them."""
        if name in self.values or name not in self._inputs:
            return
        given = self._inputs[name]
        shape, dtype = tuple(given.tensor.shape), read_dtype(self._request, given)
        array = values.fill(self._rng, shape, dtype, context)
        if given.parameter and values is REALS and len(shape) > 1 and array.size:
            # Larger weights would saturate a deep model, and leave no gradient to compare.
            array = array / (2 * np.sqrt(shape[-2]))
        if given.parameter:
            array = self._parameters.setdefault(name, array)
        self.values[name] = Value(array, dtype)
        wants = given.needs_gradient or (given.parameter and not given.frozen)
        trains = self._trains and wants and is_floating(dtype)
        self.tensors[name] = torch.from_numpy(array).requires_grad_(trains)

    def _fill_operands(self, target: Target, names: Mapping[str, Any], attrs: Attrs) -> None:
        """An input lies in the domain of the first op to read it."""

        def shape_of(name: str) -> tuple[int, ...]:
            is_input = name in self._inputs
            return tuple(self._inputs[name].tensor.shape) if is_input else self.values[name].shape

        shapes = {operand: each(shape_of, entry) for operand, entry in names.items()}
        for operand, entry in names.items():
            for item, name in enumerate(flatten([entry])):
                self.fill(name, target.op.values_of(operand), Context(shapes, attrs, item))

    def node(self, target: Target, node: graph_pb2.Graph.Node, seed: int) -> list[Value | None]:
        attrs = target.complete(attrs_of(node))
        names = by_name(target.rule.inputs, [name or None for name in node.inputs])
        self._fill_operands(target, names, attrs)
        inputs = {operand: each(self.values.get, entry) for operand, entry in names.items()}
        run = bind(target.op.kernel, attrs | {"input_shapes": shapes_of(inputs)})
        operands = [each(self.tensors.get, entry) for entry in names.values()]
        results = run(sole_process(inputs, seed), operands)
        outputs = output_values(target.op, target.rule.outputs, results, inputs, attrs)
        flat = flatten(outputs.values())
        for name, tensor, value in zip(node.outputs, flatten(results), flat, strict=False):
            if name:
                self.tensors[name], self.values[name] = tensor, value
        return flat


def _run_microbatch(
    request: Request, rules: Mapping[str, Rule], run: _Run, number: int, rng: np.random.Generator
) -> Microbatch:
    results = [
        run.node(resolve(node.op, rules, request.custom_rules), node, seed_of(request, number, at))
        for at, node in enumerate(request.graph.nodes)
    ]
    for given in request.graph.inputs:
        run.fill(given.name, REALS, Context({}, {}, 0))
    training = request.training
    handed = {
        name: rng.uniform(-2, 2, run.values[name].shape) for name in training.output_gradients
    }
    terms = [run.tensors[name] * torch.from_numpy(array) for name, array in handed.items()]
    terms += [run.tensors[training.loss]] if training.loss else []
    if any(term.requires_grad for term in terms):
        sum(term.sum() for term in terms).backward()
    leaves = {given.name: run.tensors[given.name] for given in request.graph.inputs}
    gradients = {
        name: np.zeros(leaf.shape) if leaf.grad is None else leaf.grad.numpy()
        for name, leaf in leaves.items()
        if leaf.requires_grad
    }
    return Microbatch(run.values, results, handed, gradients)


def run_reference(
    request: Request, rules: Mapping[str, Rule], rng: np.random.Generator
) -> Reference:
    """Every microbatch has the same parameters, and data of its own."""
    parameters: dict[str, np.ndarray] = {}
    runs = [
        _run_microbatch(request, rules, _Run(request, rng, parameters), number, rng)
        for number in range(request.training.microbatches or 1)
    ]
    sums = {
        name: np.asarray(sum(run.gradients[name] for run in runs)) for name in runs[0].gradients
    }
    return Reference(runs, sums)
