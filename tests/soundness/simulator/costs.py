"""The model of docs/reference/cost-model.md, less kernels. It needs a cluster with every rate."""

import functools
import math
import random
from collections.abc import Iterable
from typing import NamedTuple

from shardplan.v1 import cost_pb2
from tests.soundness.simulator.answer import Placed
from tests.soundness.simulator.layout import Mesh, MeshDims, Shape, WrongAnswerError, span

Cluster = cost_pb2.Cluster

# The share of its own bytes that a process sends, in a group of n.
_SHARE_SENT = {
    "ALL_GATHER": lambda n: n - 1,
    "REDUCE_SCATTER": lambda n: (n - 1) / n,
    "ALL_TO_ALL": lambda n: (n - 1) / n,
    "ALL_REDUCE": lambda n: 2 * (n - 1) / n,
    "PERMUTE": lambda n: 1,
}
_ELEMENT_BYTES = {
    **dict.fromkeys(("bool", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"), 1),
    **dict.fromkeys(("int16", "uint16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("int32", "uint32", "float32"), 4),
    **dict.fromkeys(("int64", "uint64", "float64", "complex64"), 8),
    "complex128": 16,
}
# Sums may be taken in another order.
RELATIVE_TOLERANCE = 1e-9


class Cost(NamedTuple):
    bytes_sent: float = 0
    collectives: int = 0
    communication_seconds: float = 0
    compute_seconds: float = 0

    @property
    def seconds(self) -> float:
        return self.communication_seconds + self.compute_seconds


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def check_cost(what: str, stated: cost_pb2.Cost, expected: Cost) -> None:
    for field in (*Cost._fields, "seconds"):
        got, want = getattr(stated, field), getattr(expected, field)
        if not math.isclose(got, want, rel_tol=RELATIVE_TOLERANCE):
            raise WrongAnswerError(f"{what} has cost.{field} {got}, expected {want}")


def at_most(seconds: float, limit: float) -> bool:
    return seconds <= limit * (1 + RELATIVE_TOLERANCE)


def busiest_shape(tensor: Placed, mesh: Mesh) -> Shape:
    """The shape of the first process's shard, which no other exceeds."""
    first = (0,) * len(mesh)
    return tuple(
        span(size, cuts, mesh, first).stop if cuts else size
        for size, cuts in zip(tensor.shape, tensor.placement.cuts, strict=True)
    )


@functools.lru_cache(maxsize=4096)
def busiest_bytes(tensor: Placed, mesh: Mesh) -> int:
    return math.prod(busiest_shape(tensor, mesh)) * _ELEMENT_BYTES[tensor.dtype]


def step_cost(kind: str, mesh_dims: MeshDims, before: Placed, mesh: Mesh, cluster: Cluster) -> Cost:
    group = math.prod(mesh[d] for d in mesh_dims)
    if kind not in _SHARE_SENT or group == 1:
        return Cost()
    sent = busiest_bytes(before, mesh) * _SHARE_SENT[kind](group)
    links = [cluster.links[d] for d in mesh_dims]
    latency = max(link.latency_seconds for link in links)
    return Cost(sent, 1, latency + sent / min(link.bytes_per_second for link in links))


def price_step(
    stated: cost_pb2.Cost, kind: str, dims: MeshDims, before: Placed, mesh: Mesh, cluster: Cluster
) -> Cost:
    """The simulator has no copy of the hardware presets, so on those it takes the stated time."""
    if not cluster.HasField("hardware"):
        return step_cost(kind, dims, before, mesh, cluster)
    plain = Cluster(links=[{"bytes_per_second": 1}] * len(mesh))
    cost = step_cost(kind, dims, before, mesh, plain)
    return cost._replace(communication_seconds=stated.communication_seconds * cost.collectives)


def random_cluster(mesh: Mesh, rng: random.Random) -> Cluster:
    """Rates at which, on tiny tensors, any of latency, traffic, flops and memory may dominate."""
    links = [
        {"bytes_per_second": rng.choice((10, 30, 1000)), "latency_seconds": rng.choice((0, 0.1, 4))}
        for _ in mesh
    ]
    return Cluster(
        links=links,
        flops_per_second=rng.choice((1, 20, 1000)),
        memory_bytes_per_second=rng.choice((5, 100, 10_000)),
    )
