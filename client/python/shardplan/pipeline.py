"""The stages of a pipeline: how to ask for them, and how a plan joins them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import SupportsIndex

from shardplan import _checks
from shardplan.placement import MeshDim, checked_mesh_dim


@dataclass(frozen=True, init=False)
class Pipeline:
    """Divides a model's segments among stages, which run under the 1F1B schedule.

    Args:
        mesh_dim: There is a stage for each index along it. It then cuts no tensor.
        virtual_stages: How many chunks each stage runs. Chunk k is on stage k modulo their number.
        chunk_segments: How many segments each chunk has. By default the planner finds the split.
    """

    mesh_dim: MeshDim
    virtual_stages: int
    chunk_segments: tuple[int, ...]

    def __init__(
        self,
        mesh_dim: MeshDim,
        *,
        virtual_stages: SupportsIndex = 1,
        chunk_segments: Iterable[SupportsIndex] = (),
    ) -> None:
        vars(self).update(
            mesh_dim=checked_mesh_dim("mesh_dim", mesh_dim),
            virtual_stages=_checks.count("virtual_stages", virtual_stages),
            chunk_segments=_checks.each("chunk_segments", chunk_segments, _checks.count),
        )


@dataclass(frozen=True)
class Chunk:
    """A run of segments on one stage. The times are of one microbatch's passes, with sends."""

    stage: int
    segments: range
    forward_seconds: float
    backward_seconds: float


@dataclass(frozen=True)
class Transfer:
    """A tensor that each microbatch sends at the end of a chunk's pass.

    `output` is its index among the outputs of the sender's stage, and `name` is its name in the
    receiver's. A gradient goes to an earlier chunk.
    """

    from_chunk: int
    to_chunk: int
    output: int
    name: str
