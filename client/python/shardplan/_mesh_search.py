"""Chooses the mesh for some hardware, by planning on a few."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shardplan import _checks
from shardplan.cost import ClusterLike
from shardplan.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from shardplan.pipeline import Pipeline
from shardplan.placement import Mesh
from shardplan.plan import Plan
from shardplan.v1.cost_pb2 import Cluster as ClusterMessage

# From the outside in, after any dim of stages. They are only names: any dim may cut any tensor.
_NAMES = {2: ("dp", "tp"), 3: ("dp", "mp", "tp")}
# A later mesh has more stages or more cuts, so it must gain more than a search's usual gap.
_LEAST_GAIN = 0.01
# In a rack that is one node, few models have the heads for more.
_MOST_INNER = 16


@dataclass(frozen=True)
class Target:
    """Where a model runs."""

    mesh: Mesh
    cluster: ClusterLike | None
    pipeline: Pipeline | None


def as_mesh(mesh: Any) -> Mesh:
    if isinstance(mesh, Mesh):
        return mesh
    if isinstance(mesh, Mapping):
        return Mesh(_checks.each("mesh", mesh.values(), _checks.integer), list(mesh))
    return Mesh(_checks.each("mesh", [mesh] if isinstance(mesh, int) else mesh, _checks.integer))


def check_choice(cluster: ClusterMessage, pipeline: Pipeline | None) -> None:
    """Whether a mesh can be chosen, which is worth knowing before the model is traced."""
    if not cluster.HasField("hardware"):
        raise InvalidArgumentError(
            "mesh: got None, expected a mesh, or hardware to choose one for, as in "
            'cluster={"hardware": {"device": "h100", "devices": 64}}'
        )
    hardware = cluster.hardware
    if hardware.devices < 1:
        expected = "1 or more, since there is no mesh"
        raise _checks.mismatch("cluster.hardware.devices", hardware.devices, expected)
    if hardware.HasField("devices_per_node"):
        _checks.count("cluster.hardware.devices_per_node", hardware.devices_per_node)
    if pipeline is None:
        return
    if not isinstance(pipeline.mesh_dim, str) or pipeline.mesh_dim in _NAMES[3]:
        expected = f"a name other than {', '.join(_NAMES[3])}, since there is no mesh"
        raise _checks.mismatch("pipeline", pipeline.mesh_dim, expected)
    stages, left = divmod(len(pipeline.chunk_segments), pipeline.virtual_stages)
    if left or (stages and hardware.devices % stages):
        expected = f"{pipeline.virtual_stages} for each of some stages that divide the devices"
        raise _checks.mismatch("pipeline.chunk_segments", pipeline.chunk_segments, expected)


class MeshSearch:
    """Settles the stages, and then the innermost dim. Without stages it tries a third dim.

    Each walk ends once meshes get slower, since a poor mesh also takes the longest to search. For
    64 devices in nodes of 8 it might try pp x dp x tp = 1x8x8, 2x4x8, 4x2x8 and 8x1x8, then 2x8x4
    and 2x16x2.
    """

    def __init__(
        self, solve: Callable[[Target], Plan], cluster: ClusterMessage, pipeline: Pipeline | None
    ) -> None:
        self._solve, self._cluster, self._pipeline = solve, cluster, pipeline
        hardware = cluster.hardware
        self._devices: int = hardware.devices
        node = hardware.devices_per_node or (72 if hardware.device.lower() == "gb200" else 8)
        self._node = self._devices if self._devices <= node else math.gcd(self._devices, node)
        self._tried = 0
        self._best: tuple[Target, Plan] | None = None
        self._least: tuple[int, Mesh, str] | None = None  # Of the meshes that are over the budget.
        self._errors: list[Exception] = []
        self._lead: tuple[int, ...] = ()  # The quickest shape, or else the nearest to fitting.

    def run(self, rows: int, pinned: bool) -> tuple[Target, Plan]:
        """`rows` is the size of a microbatch. Pins tell the dims apart, and know only two."""
        misses = 0
        for stages in self._stage_counts():
            first = self._shapes(stages, pinned)[0]
            misses = 0 if self._try(*first) or self._best is None else misses + 1
            if misses == 2:
                break
        stages = self._lead[0] if self._lead else self._stage_counts()[0]
        for shape in self._shapes(stages, pinned)[1:]:
            # Pins may suit any one shape alone.
            if not self._try(*shape) and self._best and not pinned:
                break
        if self._lead and not pinned and self._pipeline is None:
            _, outer, inner = self._lead
            nodes = outer * inner // math.gcd(outer * inner, self._node)
            # At the node's boundary, or else where the batch has no more rows to divide.
            parts = (x for x in (nodes, math.gcd(outer, rows)) if 1 < x < outer)
            if (part := next(parts, 0)) and inner > 1:
                self._try(stages, part, outer // part, inner)
        if self._best is not None:
            return self._best
        if self._least is None:
            raise self._errors[0]
        _, mesh, message = self._least
        sizes = ", ".join(map("{}={}".format, mesh.dim_names, mesh.shape))
        raise FailedPreconditionError(
            f"{message}. Of the {self._tried} meshes that were tried, {sizes} came nearest"
            + ("" if self._pipeline else '. With pipeline="pp", stages are tried too')
        )

    def _stage_counts(self) -> list[int]:
        """A stage is whole nodes, or an equal part of one."""
        pipeline, nodes = self._pipeline, self._devices // self._node
        if pipeline is None:
            return [1]
        if pipeline.chunk_segments:
            return [len(pipeline.chunk_segments) // pipeline.virtual_stages]
        return sorted({*_divisors(nodes), *(nodes * part for part in _divisors(self._node))})

    def _shapes(self, stages: int, pinned: bool) -> list[tuple[int, int, int]]:
        """The likeliest first: a dim for each kind of link, or one dim if there is one kind."""
        count = self._devices // stages
        in_node = math.gcd(count, self._node)
        inners = [size for size in _divisors(in_node) if size <= _MOST_INNER]
        if count == inners[-1] and not pinned:
            inners = [size for size in inners if size * size <= count]  # 2x4 is as good as 4x2.
        else:
            inners.reverse()
        return [(stages, count // inner, inner) for inner in inners]

    def _try(self, stages: int, *sizes: int) -> bool:
        """Whether that mesh is now the best."""
        shape, names = (stages, *sizes), _NAMES[len(sizes)]
        self._tried += 1
        pipeline = self._pipeline
        mesh = Mesh(shape, (str(pipeline.mesh_dim), *names)) if pipeline else Mesh(sizes, names)
        target = Target(mesh, self._cluster, pipeline)
        try:
            plan = self._solve(target)
        # These are the same on every rank, unlike a timeout. Too many stages are one example.
        except (FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError) as error:
            self._errors.append(error)
            reached = re.search(r"least memory reached is (\d+) bytes", error.message)
            if reached and not self._best and (not self._least or int(reached[1]) < self._least[0]):
                self._least, self._lead = (int(reached[1]), mesh, error.message), shape
            return False
        if self._best and plan.cost.seconds > (1 - _LEAST_GAIN) * self._best[1].cost.seconds:
            return False
        self._best, self._lead = (target, plan), shape
        return True


def _divisors(number: int) -> list[int]:
    small = [x for x in range(1, math.isqrt(number) + 1) if number % x == 0]
    return sorted({*small, *(number // x for x in small)})
