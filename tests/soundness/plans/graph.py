"""Builds small requests. Tensors are written as in simulator/notation.py."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from tests.soundness.plans.plan import Request
from tests.soundness.simulator import notation
from tests.soundness.simulator.answer import encode_placement
from tests.soundness.simulator.calls import resolve
from tests.soundness.simulator.costs import random_cluster
from tests.soundness.simulator.layout import Mesh, Shape
from tests.soundness.simulator.rules import Rule
from tests.soundness.simulator.trial import TensorType


class Graph:
    """Methods return the names of the tensors that they add."""

    def __init__(self, rules: Mapping[str, Rule], mesh: Mesh, rng: random.Random) -> None:
        self._rules = rules
        self.mesh = mesh
        self.request = Request(process_mesh={"shape": mesh}, cluster=random_cluster(mesh, rng))
        self.types: dict[str, TensorType] = {}
        self.scope = ""  # Of the nodes that are added next.

    def _name(self, stem: str, tensor: TensorType) -> str:
        name = f"{stem}_{len(self.types)}"
        self.types[name] = tensor
        return name

    def shape(self, name: str) -> Shape:
        return self.types[name].shape

    def data(self, tensor: str | TensorType, **flags: bool) -> str:
        """A text that states cuts pins the input."""
        pin = None
        if isinstance(tensor, str):
            placed = notation.placed(tensor)
            pin = encode_placement(placed.placement) if "[" in tensor else None
            tensor = TensorType(placed.shape, placed.dtype)
        name = self._name("input", tensor)
        spec = {"shape": tensor.shape, "dtype": tensor.dtype, "dist_attr": pin}
        self.request.graph.inputs.add(name=name, tensor=spec, **flags)
        return name

    def parameter(self, tensor: str | TensorType, frozen: bool = False) -> str:
        return self.data(tensor, parameter=True, frozen=frozen)

    def node(
        self, op: str, *inputs: str, output_shapes: Sequence[Shape] = (), **attrs: Any
    ) -> list[str]:
        """Names every result that is present."""
        target = resolve(op, self._rules, self.request.custom_rules)
        types = [self.types.get(name) for name in inputs]
        results = target.trial(types, attrs | {"output_shapes": output_shapes}, seed=0).outputs
        names = [self._name(op, TensorType(r.shape, r.dtype)) if r else "" for r in results]
        node = self.request.graph.nodes.add(op=op, inputs=inputs, outputs=names, scope=self.scope)
        node.attrs.update(attrs)
        if target.op.reads_output_shapes:
            for result in results:
                node.output_specs.add(shape=result.shape, dtype=result.dtype)
        return names

    def op(self, op: str, *inputs: str, **attrs: Any) -> str:
        return self.node(op, *inputs, **attrs)[0]

    def _dist_attr(self, name: str, placement: str) -> Any:
        shape = "x".join(map(str, self.shape(name))) or "()"
        return encode_placement(notation.placed(f"{shape} {placement}").placement)

    def pin(self, name: str, placement: str, open_mesh_dims: Sequence[int] = ()) -> str:
        dist_attr = self._dist_attr(name, placement)
        self.request.graph.pins.add(tensor=name, dist_attr=dist_attr, open_mesh_dims=open_mesh_dims)
        return name

    def output(self, name: str, placement: str | None = None) -> str:
        dist_attr = None if placement is None else self._dist_attr(name, placement)
        self.request.graph.outputs.add(name=name, dist_attr=dist_attr)
        return name

    def train(self, *names: str) -> None:
        """The loss weighs each element of these tensors differently."""
        terms = [self.op("sum", self.op("multiply", n, self.data(self.types[n]))) for n in names]
        terms = [self.op("cast", term, dtype="float32") for term in terms]
        loss = self.op("add_n", *terms) if len(terms) > 1 else terms[0]
        self.request.training.loss = self.output(loss)

    def finish(self) -> Request:
        """Takes the names from the results that nothing reads."""
        graph = self.request.graph
        read = {name for node in graph.nodes for name in node.inputs}
        read |= {output.name for output in graph.outputs} | {pin.tensor for pin in graph.pins}
        for node in graph.nodes:
            node.outputs[:] = [name if name in read else "" for name in node.outputs]
        return self.request
