"""How a tensor gets from one placement to another."""

from dataclasses import dataclass
from typing import Literal

from shardplan.cost import Cost
from shardplan.placement import MeshDim, Tensor

StepKind = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute", "slice", "make_partial"
]
"""A collective, or one of the two local steps. proto/shardplan/v1/reshard.proto defines each."""


@dataclass(frozen=True)
class Step:
    """One step over `mesh_dims`, which leaves the tensor as `result`.

    `gathered_dim` is the tensor dim that loses those mesh dims, if any does, and `scattered_dim`
    the one that gains them.
    """

    kind: StepKind
    mesh_dims: tuple[MeshDim, ...]
    result: Tensor
    cost: Cost
    gathered_dim: int | None
    scattered_dim: int | None


@dataclass(frozen=True)
class Reshard:
    """The steps to take, in order. A tensor that is already in place has none.

    Only in a plan, there are two other reasons to have none. `reused`: the latest earlier reshard
    of this tensor to this placement is still held. `shape_only`: the kernel reads only the
    operand's local shape.

    A plan also says when steps run. `once`: not in each microbatch, but once in a step.
    `overlapped`: beside the kernels of the segment before, for a weight, or after, for a gradient.
    """

    steps: tuple[Step, ...]
    cost: Cost
    reused: bool
    shape_only: bool
    once: bool = False
    overlapped: bool = False
