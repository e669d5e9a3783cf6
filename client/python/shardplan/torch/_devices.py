"""What the devices of a real mesh say about the cluster to plan for."""

import hashlib
import json
import os
import re
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from shardplan._rates import cpu_rates, has_rates, raw_rates
from shardplan.cost import Cluster, Link
from shardplan.placement import Mesh
from shardplan.torch._meshes import mesh_in_nodes, replicas_of
from shardplan.v1.cost_pb2 import Cluster as ClusterMessage

# A workstation's card, on PCIe and on Ethernet.
_OTHER_GPU = Cluster(flops_per_second=100e12, memory_bytes_per_second=700e9)
_NODE_LINK, _NETWORK_LINK = Link(20e9, 20e-6), Link(10e9, 50e-6)

# The rate of a preset's device if it comes as a card, with no switch between it and the others.
_PCIE_BYTES_PER_SECOND = {"a100": 32e9, "h100": 64e9, "h200": 64e9}
# Those of torchrun, Slurm and Open MPI.
_LOCAL_SIZES = "LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE"


class Node(NamedTuple):
    """The device with the least memory in a node, and how many ranks the node has."""

    device: str
    memory_bytes: int
    ranks: int

    @property
    def budget_bytes(self) -> int:
        """With the reserve that the server leaves of a preset's memory."""
        return self.memory_bytes - self.memory_bytes // 10


def with_defaults(mesh: DeviceMesh, given: ClusterMessage) -> tuple[Mesh, ClusterMessage]:
    """The mesh to plan for, and `given` with what the devices say of all that it leaves out."""
    # Without its ranks, so that each replica of a submesh gets the same plan.
    planned = Mesh(mesh.shape, mesh.mesh_dim_names or ())
    cluster = ClusterMessage()
    if mesh.device_type == "cpu":
        if not has_rates(given):
            cluster = cpu_rates(mesh.ndim)
    elif not given.HasField("hardware") and (own := own_node(mesh.device_type)):
        node = _agreed(mesh, own)
        if not has_rates(given):
            planned, cluster = _priced(mesh, node)
        cluster.memory_bytes = node.budget_bytes
        if own.memory_bytes < node.budget_bytes and not given.memory_bytes:
            warnings.warn(
                f"The plan is for a {node.device}, but this rank's node has a {own.device} with "
                f"only {own.memory_bytes} bytes. Pass cluster=shardplan.torch.measure(mesh), which "
                "asks every rank, or give the cluster's memory_bytes",
                stacklevel=3,
            )
    cluster.MergeFrom(given)
    return planned, cluster


def own_node(device_type: str) -> Node | None:
    """None if there is no device to ask, as when a mesh is played on fake tensors."""
    module = getattr(torch, device_type, None)
    if module is None or not hasattr(module, "get_device_properties"):
        return None
    count = max(module.device_count(), 1)
    sizes = (os.environ.get(name, "") for name in _LOCAL_SIZES)
    ranks = next((int(size) for size in sizes if size.isdecimal() and int(size)), count)
    try:
        # A job with fewer ranks than devices may leave out one that only drives a display.
        used = {*range(min(ranks, count)), *([module.current_device()] if ranks < count else [])}
        devices = [module.get_device_properties(index) for index in used]
    except (AssertionError, RuntimeError):  # PyTorch was built without it, or finds no driver.
        return None
    memory_bytes, name = min((device.total_memory, device.name) for device in devices)
    return Node(name, memory_bytes, ranks)


def _agreed(mesh: DeviceMesh, own: Node) -> Node:
    """The node of the first rank that asks. It waits for no other rank, which may never plan."""
    if dist.get_backend() == "fake":
        return own
    ranks = sorted(replicas_of(mesh).flatten().tolist())
    key = "shardplan/node/" + hashlib.sha256(str(ranks).encode()).hexdigest()
    offer = json.dumps([dist.get_rank(), *own])
    first, *node = json.loads(c10d._get_default_store().compare_set(key, "", offer))
    return own if first == dist.get_rank() else Node(*node)


def _priced(mesh: DeviceMesh, node: Node) -> tuple[Mesh, ClusterMessage]:
    planned, per_node = mesh_in_nodes(mesh, node.ranks)
    words = re.findall(r"[a-z0-9]+", node.device.lower())
    chip = next((x for x in ("a100", "h100", "h200", "b200", "gb200", "mi300x") if x in words), "")
    if chip and "mig" not in words:
        cluster = ClusterMessage()
        hardware = cluster.hardware
        size = "" if chip != "a100" else "-80gb" if node.memory_bytes > 60e9 else "-40gb"
        hardware.device, hardware.memory_bytes = chip + size, node.memory_bytes
        hardware.devices_per_node = per_node
        if chip in _PCIE_BYTES_PER_SECOND and {"pcie", "nvl"} & set(words):
            hardware.node_bytes_per_second = _PCIE_BYTES_PER_SECOND[chip]
        return planned, cluster
    warnings.warn(
        f"There is no preset for the {node.device}, so the plan's rates are a guess. "
        "Pass cluster=shardplan.torch.measure(mesh) to plan with the real ones",
        stacklevel=4,
    )
    nodes = replicas_of(mesh) // node.ranks
    crosses = [bool(nodes.diff(dim=dim + 1).any()) for dim in range(mesh.ndim)]
    return planned, raw_rates(_OTHER_GPU, [_NETWORK_LINK if x else _NODE_LINK for x in crosses])
