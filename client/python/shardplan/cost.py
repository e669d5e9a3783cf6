"""The machines that a mesh runs on, and what work costs there."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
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


def _bytes(field: str, value: SupportsIndex | float) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # As in 80e9.
    return _checks.integer(field, value)


@dataclass(frozen=True, init=False)
class Hardware:
    """Real devices, in nodes. What is left at None is the preset's.

    Rates are those of the data sheet, for one device and one direction.

    Args:
        device: A preset: "a100-40gb", "a100-80gb", "h100", "h200", "b200", "gb200" or "mi300x".
        devices: How many there are; 0 for as many as the mesh needs.
        devices_per_node: How many share a node's fast links.
        memory_bytes: All of one device's memory, with the reserve.
        memory_bytes_per_second: Of that memory.
        flops_per_second: Of dense bfloat16 matmuls.
        node_bytes_per_second: To the other devices of its node.
        network_bytes_per_second: To other nodes.
    """

    device: str
    devices: int
    devices_per_node: int | None
    memory_bytes: int | None
    memory_bytes_per_second: float | None
    flops_per_second: float | None
    node_bytes_per_second: float | None
    network_bytes_per_second: float | None

    def __init__(
        self,
        device: str,
        devices: SupportsIndex = 0,
        *,
        devices_per_node: SupportsIndex | None = None,
        memory_bytes: SupportsIndex | float | None = None,
        memory_bytes_per_second: SupportsFloat | None = None,
        flops_per_second: SupportsFloat | None = None,
        node_bytes_per_second: SupportsFloat | None = None,
        network_bytes_per_second: SupportsFloat | None = None,
    ) -> None:
        vars(self).update(
            device=_checks.text("device", device), devices=_checks.integer("devices", devices)
        )
        overrides: list[tuple[str, object, Callable[[str, Any], float]]] = [
            ("devices_per_node", devices_per_node, partial(_checks.integer, bits=32)),
            ("memory_bytes", memory_bytes, _bytes),
            ("memory_bytes_per_second", memory_bytes_per_second, _checks.real),
            ("flops_per_second", flops_per_second, _checks.real),
            ("node_bytes_per_second", node_bytes_per_second, _checks.real),
            ("network_bytes_per_second", network_bytes_per_second, _checks.real),
        ]
        for field, value, check in overrides:
            vars(self)[field] = None if value is None else check(field, value)


@dataclass(frozen=True, kw_only=True)
class Sustained:
    """How a whole run falls short of kernels and collectives that are timed alone.

    A field left at 0 changes nothing.

    Args:
        matmul_share: The share of their arithmetic rate that matmuls keep.
        attention_share: Likewise for fused attention.
        memory_share: The share of their memory rate that all other kernels keep.
        node_share: The share of their rate that the links within a node keep.
        network_share: Likewise for the links between nodes.
        launch_seconds: No kernel takes less than the host does to launch it.
    """

    matmul_share: float = 0.0
    attention_share: float = 0.0
    memory_share: float = 0.0
    node_share: float = 0.0
    network_share: float = 0.0
    launch_seconds: float = 0.0

    def __post_init__(self) -> None:
        vars(self).update({name: _checks.real(name, value) for name, value in vars(self).items()})


@dataclass(frozen=True, kw_only=True)
class Overheads:
    """How a machine that was timed falls short of its raw rates. A 0 changes nothing.

    Args:
        attention_share: The share of `flops_per_second` that fused attention reaches.
        optimizer_share: The share of `memory_bytes_per_second` that the optimizer's step reaches.
        launch_seconds: What each launch adds to its kernel's time.
        update_seconds: What each trained parameter adds to the optimizer's step.
        contention: The time that kernels lose for each second of a collective beside them. At 1,
            overlap hides nothing.
        bucket_share: The share of a link's latency that each collective of a weight or of its
            gradient takes, as several of those travel in one bucket.
    """

    attention_share: float = 0.0
    optimizer_share: float = 0.0
    launch_seconds: float = 0.0
    update_seconds: float = 0.0
    contention: float = 0.0
    bucket_share: float = 0.0

    def __post_init__(self) -> None:
        vars(self).update({name: _checks.real(name, value) for name, value in vars(self).items()})


@dataclass(frozen=True, init=False)
class Cluster:
    """What prices a placement: hardware, or else raw rates. A rate of 0 is the server's default.

    Args:
        links: One per mesh dim, or none for the defaults.
        flops_per_second: Of one process.
        memory_bytes_per_second: Of one process.
        memory_bytes: What a plan may hold on one process. With 0, that is the hardware's memory
            less a reserve, and without hardware there is no budget.
        hardware: It takes the place of the links and both rates.
        sustained: What a whole run keeps of the hardware's rates.
        overheads: What a real machine adds to raw rates.
    """

    links: tuple[Link, ...]
    flops_per_second: float
    memory_bytes_per_second: float
    memory_bytes: int
    hardware: Hardware | None = None
    sustained: Sustained | None = None
    overheads: Overheads | None = None

    def __init__(
        self,
        links: Iterable[Link] = (),
        *,
        flops_per_second: SupportsFloat = 0,
        memory_bytes_per_second: SupportsFloat = 0,
        memory_bytes: SupportsIndex | float = 0,
        hardware: Hardware | None = None,
        sustained: Sustained | None = None,
        overheads: Overheads | None = None,
    ) -> None:
        vars(self).update(
            links=_checks.each("links", links, lambda at, link: _checks.instance(at, link, Link)),
            flops_per_second=_checks.real("flops_per_second", flops_per_second),
            memory_bytes_per_second=_checks.real(
                "memory_bytes_per_second", memory_bytes_per_second
            ),
            memory_bytes=_bytes("memory_bytes", memory_bytes),
            hardware=None if hardware is None else _checks.instance("hardware", hardware, Hardware),
            sustained=(
                None if sustained is None else _checks.instance("sustained", sustained, Sustained)
            ),
            overheads=(
                None if overheads is None else _checks.instance("overheads", overheads, Overheads)
            ),
        )


ClusterLike = Cluster | Mapping[str, Any] | ClusterMessage
"""A Cluster, or the schema's message of that name, as itself or as a dict."""


@dataclass(frozen=True)
class Cost:
    """The price on the busiest process.

    `seconds` is communication, compute and idle time, less what is hidden. Only a whole plan hides
    any, by overlap, or has idle time, in which it waits for other stages or for the host.
    """

    seconds: float
    bytes_sent: float
    collectives: int
    communication_seconds: float
    compute_seconds: float
    hidden_seconds: float = 0.0
    idle_seconds: float = 0.0
