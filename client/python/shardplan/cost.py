"""The machines that a mesh runs on, and what work costs there."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, SupportsFloat, SupportsIndex

from shardplan import _checks
from shardplan.v1.cost_pb2 import Cluster as ClusterMessage


@dataclass(frozen=True, init=False)
class Link:
    """The network along one mesh dim. A rate of 0 is the server's default; a latency of 0, none."""

    bytes_per_second: float
    latency_seconds: float

    def __init__(
        self, bytes_per_second: SupportsFloat = 0, latency_seconds: SupportsFloat = 0
    ) -> None:
        vars(self).update(
            bytes_per_second=_checks.real("bytes_per_second", bytes_per_second),
            latency_seconds=_checks.real("latency_seconds", latency_seconds),
        )


@dataclass(frozen=True, init=False)
class Cluster:
    """What prices a placement. A rate left at 0 takes the server's default.

    Args:
        links: One per mesh dim, or none for the defaults.
        flops_per_second: Of one process.
        memory_bytes_per_second: Of one process.
        memory_bytes: What a plan may hold on one process; 0 for no budget.
    """

    links: tuple[Link, ...]
    flops_per_second: float
    memory_bytes_per_second: float
    memory_bytes: int

    def __init__(
        self,
        links: Iterable[Link] = (),
        *,
        flops_per_second: SupportsFloat = 0,
        memory_bytes_per_second: SupportsFloat = 0,
        memory_bytes: SupportsIndex | float = 0,
    ) -> None:
        if isinstance(memory_bytes, float) and memory_bytes.is_integer():
            memory_bytes = int(memory_bytes)  # As in 80e9.
        vars(self).update(
            links=_checks.each("links", links, lambda at, link: _checks.instance(at, link, Link)),
            flops_per_second=_checks.real("flops_per_second", flops_per_second),
            memory_bytes_per_second=_checks.real(
                "memory_bytes_per_second", memory_bytes_per_second
            ),
            memory_bytes=_checks.integer("memory_bytes", memory_bytes),
        )


ClusterLike = Cluster | Mapping[str, Any] | ClusterMessage
"""A Cluster, or the schema's message of that name, as itself or as a dict."""


@dataclass(frozen=True)
class Cost:
    """The price on the busiest process.

    `seconds` is communication, compute and idle time, less what is hidden. Only a whole plan hides
    any, by overlap, and only a whole pipeline has any idle time.
    """

    seconds: float
    bytes_sent: float
    collectives: int
    communication_seconds: float
    compute_seconds: float
    hidden_seconds: float = 0.0
    idle_seconds: float = 0.0
