"""The rates to plan with, for a user who states none."""

import dataclasses

from shardplan.cost import Cluster, Link, Overheads
from shardplan.v1.cost_pb2 import Cluster as ClusterMessage

# One core of a server in float32, and gloo between the processes of one machine.
_CPU_LINK = Link(2e9, 300e-6)
_CPU = Cluster(
    flops_per_second=60e9,
    memory_bytes_per_second=10e9,
    overheads=Overheads(
        attention_share=0.3,
        optimizer_share=0.5,
        launch_seconds=50e-6,
        update_seconds=500e-6,
    ),
)


def has_rates(cluster: ClusterMessage) -> bool:
    return any(field.name not in ("memory_bytes", "sustained") for field, _ in cluster.ListFields())


def cpu_rates(mesh_dims: int) -> ClusterMessage:
    return raw_rates(_CPU, [_CPU_LINK] * mesh_dims)


def raw_rates(rates: Cluster, links: list[Link]) -> ClusterMessage:
    return ClusterMessage(**dataclasses.asdict(dataclasses.replace(rates, links=tuple(links))))
