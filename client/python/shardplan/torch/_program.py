"""A traced model: the graph that the server plans, and a local kernel for each of its nodes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch.utils._pytree import TreeSpec

from shardplan.graph import Graph
from shardplan.inference import CustomRule
from shardplan.torch._assignments import Assignment


@dataclass(frozen=True)
class Block:
    """The part of a tensor that one process holds. It may be empty."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]
    global_shape: tuple[int, ...]


class Local(Protocol):
    """What a kernel knows of the process that runs it, and needs to meet its obligations."""

    @property
    def device(self) -> torch.device: ...

    @property
    def inputs(self) -> Sequence[Block | None]: ...

    @property
    def outputs(self) -> Sequence[Block | None]: ...

    def all_reduce(self, tensor: torch.Tensor, reduce: Literal["sum", "max"]) -> torch.Tensor:
        """Over the mesh dims of KERNEL_COMMUNICATES, if any. Autograd does not see it."""
        ...


Kernel = Callable[..., torch.Tensor | Sequence[torch.Tensor | None]]
"""Takes a `Local` and one shard per operand of the node, None if absent, and gives its results.

It leaves its operands unchanged, and draws random numbers from the device's default generator.
Its autograd formula, applied to shards, is the kernel of the node's gradient op.
"""


@dataclass(frozen=True)
class Program:
    """One mode of a model, training or evaluation, for inputs of fixed shapes.

    A parameter or buffer is the graph input of the same name. Tied ones go by their first name.

    Attributes:
        graph: Without pins. Equal models and input shapes give equal graphs.
        kernels: One per node of the graph.
        custom_rules: Those that the graph needs.
        random_nodes: Those that may draw random numbers, though they owe no DISTINCT_SEEDS.
        arguments: The graph input for each tensor among the flattened `(args, kwargs)`, and
            None for each leaf that is not a tensor.
        constants: The values of graph inputs that are not arguments, parameters or buffers. One
            is on the meta device if it is a module's plain attribute that is there.
        updated: By buffer or argument, the graph output that is its value after the call.
        assignments: What a call leaves in attributes.
        reads: By class, the attributes that the call read.
        reads_grad_mode: Whether the model asked if gradients are enabled.
        results: For each leaf of what the model returns, a graph output's name or a `Fixed`.
        result_tree: How those leaves nest.
        loss: The graph output that is the scalar loss, if there is one.
        digest: Equal for programs that compute the same, whichever parameters are frozen.
    """

    graph: Graph
    kernels: Sequence[Kernel]
    custom_rules: Sequence[CustomRule]
    random_nodes: frozenset[int]
    arguments: Sequence[str | None]
    constants: Mapping[str, torch.Tensor]
    updated: Mapping[str, str]
    assignments: Sequence[Assignment]
    reads: dict[type, set[str]]
    reads_grad_mode: bool
    results: Sequence["str | Fixed"]
    result_tree: TreeSpec
    loss: str | None
    digest: str


@dataclass(frozen=True)
class Fixed:
    """A result that is not a tensor."""

    value: object
