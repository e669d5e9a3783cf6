"""Where every tensor of a model lives, and what must move."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

from shardplan import _checks, _decode, _report, _text
from shardplan._attrs import decode_attrs
from shardplan.cost import Cost
from shardplan.inference import Strategy
from shardplan.pipeline import Chunk, Transfer
from shardplan.placement import Mesh, MeshDim, Tensor
from shardplan.reshard import Reshard
from shardplan.v1.graph_pb2 import Graph, PlanGraphResponse
from shardplan.v1.summary_pb2 import PlanSummary

_T = TypeVar("_T")

Role = Literal["forward", "seed", "zeros", "gradient", "sum", "replay", "accumulate", "given"]
"""What a node does in the step. proto/shardplan/v1/graph.proto defines each."""


@dataclass(frozen=True)
class Tie:
    """What a tensor of a gradient node is to its forward node: which input or output of it."""

    kind: Literal["input", "output", "output_gradient", "input_gradient"]
    index: int


@dataclass(frozen=True)
class PlannedInput:
    """An input of the graph, placed as it must be when the step starts."""

    name: str
    tensor: Tensor
    parameter: bool
    frozen: bool
    needs_gradient: bool = False


@dataclass(frozen=True)
class PlannedNode:
    """One kernel. Its strategy's reshards come first, each from a tensor as it was produced.

    An absent input, or an output that nothing reads, has None for its name. In the backward pass,
    `backward_of` is the index of the forward node that this one serves. A node whose role is
    "gradient" has a tie for each of its inputs and outputs. One whose role is "given" runs no
    kernel, and stands for the gradient of the output at the index `given_for`. `segment` is the
    one in whose pass the node runs, and its kernel holds `scratch_bytes` while it does.
    """

    op: str
    inputs: tuple[str | None, ...]
    outputs: tuple[str | None, ...]
    attrs: Mapping[str, object]
    strategy: Strategy
    backward_of: int | None
    scope: str
    role: Role
    input_ties: tuple[Tie, ...]
    output_ties: tuple[Tie, ...]
    segment: int = 0
    scratch_bytes: int = 0
    given_for: int | None = None


@dataclass(frozen=True)
class PlannedOutput:
    """A tensor as it is held at the end. `gradient_of` is an input's name, if it is a gradient.

    Its reshard runs straight after the node `after_node`, or before any node if that is None.
    `optimizer_seconds` is the time of the optimizer's step on a parameter's gradient. In a stage,
    `send` is the cost of sending the tensor on, or of summing a tied parameter's gradient.
    """

    name: str
    tensor: Tensor
    reshard: Reshard
    gradient_of: str | None
    after_node: int | None
    optimizer_seconds: float = 0.0
    send: Cost | None = None


@dataclass(frozen=True)
class Stage:
    """What the processes at one index of a pipeline's mesh dim run.

    Attributes:
        plan: Its inputs include what the stage receives, and its outputs what it sends.
        warmup: How many forward passes run before they start to alternate with backward passes.
        aliases: The graph's name for each input that has another one in this stage.
    """

    plan: "Plan"
    warmup: int
    aliases: Mapping[str, str]


@dataclass(frozen=True)
class PlannedPipeline:
    """How the stages work together.

    Attributes:
        chunks: In the model's order.
        tied_parameters: For each trained parameter that several chunks store, those chunks.
        bubble: The share of the step in which the busiest stage is idle.
    """

    mesh_dim: MeshDim
    stages: tuple[Stage, ...]
    chunks: tuple[Chunk, ...]
    transfers: tuple[Transfer, ...]
    tied_parameters: Mapping[str, tuple[int, ...]]
    bubble: float


@dataclass(frozen=True)
class Description:
    """A plan in words. `parallelism` has a sentence for each mesh dim."""

    model: str
    hardware: str
    parallelism: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Plan:
    """The server's response for a mesh, which must be left as it is.

    A large plan would take gigabytes as Python objects, so an input, node or output is decoded
    each time that it is read. `memory_budget_bytes` is what it was held to, and 0 for none.

    With a pipeline, the inputs, nodes, outputs and summary are empty here: each stage has its own.
    """

    mesh: Mesh
    response: PlanGraphResponse
    memory_budget_bytes: int = field(default=0, kw_only=True, compare=False)

    @property
    def description(self) -> Description | None:
        """None for a stage's plan, and for one that an older server made."""
        if not self.response.HasField("description"):
            return None
        words = self.response.description
        return Description(words.model, words.hardware, tuple(words.parallelism))

    @property
    def inputs(self) -> Sequence[PlannedInput]:
        """The graph's inputs."""
        return _Decoded(self.response.inputs, self._input)

    @property
    def nodes(self) -> Sequence[PlannedNode]:
        """The graph's nodes, then any backward nodes, in execution order."""
        return _Decoded(self.response.nodes, self._node)

    @property
    def outputs(self) -> Sequence[PlannedOutput]:
        """The graph's outputs, then any inputs' gradients."""
        return _Decoded(self.response.outputs, self._output)

    @property
    def microbatches(self) -> int:
        """How many times a step runs the nodes."""
        return self.response.microbatches or 1

    @functools.cached_property
    def pipeline(self) -> PlannedPipeline | None:
        """None if every process runs every node."""
        if not self.response.HasField("pipeline"):
            return None
        given = self.response.pipeline
        return PlannedPipeline(
            mesh_dim=self.mesh.dim_label(given.mesh_dim),
            stages=tuple(map(self._stage, given.stages)),
            chunks=tuple(map(_decode.chunk, given.chunks)),
            transfers=tuple(
                Transfer(sent.from_chunk, sent.to_chunk, sent.output, sent.name)
                for sent in given.transfers
            ),
            tied_parameters={tied.name: tuple(tied.chunks) for tied in given.tied_parameters},
            bubble=given.bubble,
        )

    @property
    def cost(self) -> Cost:
        """Of one step, with all its microbatches and the optimizer."""
        return _decode.cost(self.response.cost)

    @property
    def peak_memory_bytes(self) -> int:
        """The most that the busiest process holds at any time."""
        return self.response.peak_memory_bytes

    @property
    def summary(self) -> PlanSummary:
        """Traffic, time and memory by kind, and time by scope, as summary.proto states them."""
        return self.response.summary

    @property
    def lower_bound_seconds(self) -> float | None:
        """No plan in the search space costs less. None if there was no search."""
        bound: float | None = _decode.optional(self.response, "lower_bound_seconds")
        return bound

    @property
    def gap(self) -> float | None:
        """By how much the cost exceeds the lower bound, as a fraction of that bound."""
        bound, seconds = self.lower_bound_seconds, self.response.cost.seconds
        if bound is None:
            return None
        if seconds <= bound:
            return 0.0
        return seconds / bound - 1 if bound > 0 else math.inf

    @property
    def gap_missed(self) -> bool:
        """Whether the search ended with a larger gap than the request asked for."""
        return self.response.gap_missed

    @property
    def fingerprint(self) -> str:
        """Equal for equal plans, so ranks can check that they agree."""
        return self.response.fingerprint

    def tensor(self, name: str) -> Tensor:
        """An input as it is given, or a node's result as it is produced. Raises KeyError."""
        return _decode.tensor(self._specs[name], self.mesh)

    def to_html(self) -> str:
        """A report on the plan, as one page that needs no other file and no network."""
        return _report.render(self.mesh, self.memory_budget_bytes, self.response)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_html()` to a file, replacing any that is there. Raises OSError."""
        Path(path).write_bytes(self.to_html().encode())

    def __hash__(self) -> int:
        return hash((self.mesh, self.fingerprint))

    def __getstate__(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self)}  # Without the index of names.

    def __str__(self) -> str:
        words = self.response.description
        has_budget = 0 < self.memory_budget_bytes < _checks.INT64_MAX
        budget = f" of {_text.size(self.memory_budget_bytes)}" if has_budget else ""
        rows = [
            ("model", words.model),
            ("hardware", words.hardware),
            ("step time", _text.seconds(self.cost.seconds)),
            ("peak memory", _text.size(self.peak_memory_bytes) + budget),
            ("fingerprint", self.fingerprint),
        ]
        lines = ["Plan", *_text.table([row for row in rows if row[1]])]
        sentences = [f"{self.mesh.dim_label(i)}: {s}" for i, s in enumerate(words.parallelism)]
        if sentences:
            lines += ["", "Parallelism by mesh dim", *_text.paragraphs(sentences)]
        return "\n".join(lines)

    def __repr__(self) -> str:
        size = (
            f"{len(self.pipeline.stages)} stages" if self.pipeline else f"{len(self.nodes)} nodes"
        )
        return (
            f"<Plan of {size}: {self.cost.seconds:.3g} seconds, "
            f"{self.peak_memory_bytes} bytes, fingerprint {self.fingerprint!r}>"
        )

    @functools.cached_property
    def _specs(self) -> dict[str, Any]:
        plans = [stage.plan for stage in self.response.pipeline.stages] or [self.response]
        specs = {entry.name: entry.tensor for plan in plans for entry in plan.inputs}
        nodes = [planned for plan in plans for planned in plan.nodes]
        # What one stage is given, another produces, and that is what counts.
        for planned in sorted(nodes, key=lambda node: node.role != PlanGraphResponse.GIVEN):
            # A node may leave its last results unnamed.
            results = zip(planned.node.outputs, planned.strategy.outputs, strict=False)
            specs.update((name, spec) for name, spec in results if name and not spec.absent)
        return specs

    @functools.cached_property
    def _dims(self) -> Mesh:
        """Without the ids of the processes, of which there may be too many to hash."""
        return Mesh(self.mesh.shape, self.mesh.dim_names)

    def _stage(self, stage: PlanGraphResponse.Pipeline.Stage) -> Stage:
        plan = Plan(self.mesh, stage.plan, memory_budget_bytes=self.memory_budget_bytes)
        return Stage(plan, stage.warmup, {alias.name: alias.of for alias in stage.aliases})

    def _input(self, entry: Graph.Input) -> PlannedInput:
        tensor = _decode.tensor(entry.tensor, self.mesh)
        return PlannedInput(entry.name, tensor, entry.parameter, entry.frozen, entry.needs_gradient)

    def _node(self, planned: PlanGraphResponse.Node) -> PlannedNode:
        return PlannedNode(
            op=planned.node.op,
            inputs=tuple(name or None for name in planned.node.inputs),
            outputs=tuple(name or None for name in planned.node.outputs),
            attrs=decode_attrs(planned.node.attrs),
            strategy=_decode.repeated_strategy(planned.strategy.SerializeToString(), self._dims),
            backward_of=_decode.optional(planned, "backward_of"),
            scope=planned.node.scope,
            role=_decode.enum_name(planned, "role"),
            input_ties=tuple(map(_tie, planned.input_ties)),
            output_ties=tuple(map(_tie, planned.output_ties)),
            segment=planned.segment,
            scratch_bytes=planned.scratch_bytes,
            given_for=_decode.optional(planned, "given_for"),
        )

    def _output(self, output: PlanGraphResponse.Output) -> PlannedOutput:
        parts = output.tensor.SerializeToString(), output.reshard.SerializeToString()
        tensor, reshard = _decode.repeated_output(*parts, self._dims)
        return PlannedOutput(
            name=output.name,
            tensor=tensor,
            reshard=reshard,
            gradient_of=output.gradient_of or None,
            after_node=_decode.optional(output, "after_node"),
            optimizer_seconds=output.optimizer_seconds,
            send=_decode.cost(output.send) if output.HasField("send") else None,
        )


def _tie(tie: PlanGraphResponse.Tie) -> Tie:
    return Tie(_decode.enum_name(tie, "kind"), tie.index)


class _Decoded(Sequence[_T]):
    """A view of repeated messages as values."""

    def __init__(self, messages: Sequence[Any], decode: Callable[[Any], _T]) -> None:
        self._messages = messages
        self._decode = decode

    def __len__(self) -> int:
        return len(self._messages)

    @overload
    def __getitem__(self, index: int) -> _T: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[_T, ...]: ...
    def __getitem__(self, index: int | slice) -> _T | tuple[_T, ...]:
        if isinstance(index, slice):
            return tuple(map(self._decode, self._messages[index]))
        return self._decode(self._messages[index])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Decoded | tuple) and tuple(self) == tuple(other)

    def __repr__(self) -> str:
        return f"<{len(self)} items, decoded when read>"
