"""A trace's graph, taken apart so that a pass can change it."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardplan._attrs import decode_attrs
from shardplan.graph import Graph
from shardplan.placement import Mesh, Tensor
from shardplan.torch._lowering.kernel import Kernel
from shardplan.torch._lowering.values import Spec, dtype_name
from shardplan.torch._tracing.trace import Trace
from shardplan.v1.graph_pb2 import Graph as GraphMessage

_RECOMPUTE = {GraphMessage.Node.ALWAYS: True, GraphMessage.Node.NEVER: False}


@dataclass(frozen=True)
class Input:
    parameter: bool = False
    frozen: bool = False


@dataclass(frozen=True)
class Node:
    """An absent operand, or a result that has no name, is "".

    Attributes:
        states_results: Whether its rule must be told the results' shapes and dtypes.
        may_draw: Whether it is among the trace's `random_nodes`.
    """

    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attrs: Mapping[str, Any]
    kernel: Kernel
    scope: str
    recompute: bool | None = None
    states_results: bool = False
    may_draw: bool = False


@dataclass
class Draft:
    """`outputs` says of each whether the caller must get it whole."""

    name: str
    inputs: dict[str, Input]
    nodes: list[Node]
    outputs: dict[str, bool]
    specs: dict[str, Spec]

    @classmethod
    def of(cls, traced: Trace) -> "Draft":
        graph = traced.graph.request(Mesh([1])).graph
        nodes = [
            Node(
                node.op,
                tuple(node.inputs),
                tuple(node.outputs),
                decode_attrs(node.attrs),
                kernel,
                node.scope,
                _RECOMPUTE.get(node.recompute),
                states_results=bool(node.output_specs),
                may_draw=index in traced.random_nodes,
            )
            for index, (node, kernel) in enumerate(zip(graph.nodes, traced.kernels, strict=True))
        ]
        inputs = {x.name: Input(x.parameter, x.frozen) for x in graph.inputs}
        outputs = {x.name: x.HasField("dist_attr") for x in graph.outputs}
        return cls(graph.name, inputs, nodes, outputs, dict(traced.specs))

    def tensors(self, names: Sequence[str]) -> list[Tensor | None]:
        """As the server is told of them."""
        specs = (self.specs.get(name) for name in names)
        return [None if x is None else Tensor(x.shape, dtype=dtype_name(x.dtype)) for x in specs]

    def replacing(self, traced: Trace, how: object, **changes: Any) -> Trace:
        """`traced` with this graph. The text of `how` must settle all that the pass did."""
        graph = Graph(self.name)
        for name, given in self.inputs.items():
            shape, dtype = self.specs[name].shape, dtype_name(self.specs[name].dtype)
            graph.input(name, shape, dtype=dtype, parameter=given.parameter, frozen=given.frozen)
        for node in self.nodes:
            graph.node(
                node.op,
                node.inputs,
                node.outputs,
                node.attrs,
                output_specs=self.tensors(node.outputs) if node.states_results else (),
                scope=node.scope,
                recompute=node.recompute,
            )
        for name, is_whole in self.outputs.items():
            graph.output(name, cuts=[None] * len(self.specs[name].shape) if is_whole else None)
        return dataclasses.replace(
            traced,
            graph=graph,
            kernels=[node.kernel for node in self.nodes],
            specs=self.specs,
            random_nodes=frozenset(i for i, node in enumerate(self.nodes) if node.may_draw),
            constants={name: x for name, x in traced.constants.items() if name in self.inputs},
            digest=hashlib.sha256(f"{traced.digest} {how}".encode()).hexdigest(),
            **changes,
        )
