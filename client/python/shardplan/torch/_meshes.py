"""Between PyTorch's meshes and the server's."""

import math
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardplan import _checks
from shardplan.errors import FailedPreconditionError
from shardplan.placement import Mesh

_T = TypeVar("_T")


def make_device_mesh(mesh: Mesh, device_type: str | None) -> DeviceMesh:
    """Starts the default process group if there is none, as `init_device_mesh` does."""
    if device_type is not None:
        _checks.text("device_type", device_type)
    if not dist.is_initialized():
        dist.init_process_group("gloo" if device_type == "cpu" else None)
    ranks, world = mesh.process_ids or range(math.prod(mesh.shape)), dist.get_world_size()
    # Only a mesh that lists its ranks may leave some out.
    if max(ranks) >= world or (len(ranks) < world and not mesh.process_ids):
        raise FailedPreconditionError(
            f"world size: got {world}, expected {max(ranks) + 1} for the plan's mesh of shape "
            f"{list(mesh.shape)}. Start that many ranks, or plan again for those that you have"
        )
    return DeviceMesh(
        device_type or _served_device_type(),
        torch.tensor(ranks, device="cpu").view(mesh.shape),
        mesh_dim_names=mesh.dim_names or None,
    )


def _served_device_type() -> str:
    """The accelerator, unless there is none or the ranks talk through gloo."""
    backends = dict(entry.split(":") for entry in dist.get_backend_config().split(","))
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or backends.get(accelerator.type, "gloo") == "gloo":
        return "cpu"
    return accelerator.type


def gather_over(mesh: DeviceMesh, own: list[_T]) -> list[_T]:
    """The lists of all its ranks end to end, in the same order on each."""
    for dim in reversed(range(mesh.ndim)):
        lists: list[Any] = [None] * mesh.size(dim)
        dist.all_gather_object(lists, own, group=mesh.get_group(dim))
        own = [entry for entries in lists for entry in entries]
    return own


def replicas_of(mesh: DeviceMesh) -> torch.Tensor:
    """The ranks of each mesh that was sliced from one parent as this one was, stacked."""
    return mesh._layout.remap_to_tensor(mesh._rank_map)


def mesh_in_nodes(mesh: DeviceMesh, ranks_per_node: int) -> tuple[Mesh, int]:
    """A mesh numbered from 0 and a size of its nodes, with links no faster than the real ones.

    All the replicas of a submesh get the same answer, and so the same plan.
    """
    replicas, names = replicas_of(mesh), mesh.mesh_dim_names or ()
    in_order = list(range(mesh.size()))
    if replicas.flatten().tolist() == in_order:
        return Mesh(mesh.shape, names), ranks_per_node
    # Along each dim, the longest blocks that no node's boundary goes through.
    nodes, blocks = replicas // ranks_per_node, [1] * mesh.ndim
    for dim in range(mesh.ndim):
        lines = nodes.movedim(dim + 1, -1).flatten(0, -2)
        boundaries = (lines[:, 1:] != lines[:, :-1]).any(0).nonzero().flatten() + 1
        blocks[dim] = math.gcd(mesh.size(dim), *boundaries.tolist())
    counts = [size // block for size, block in zip(mesh.shape, blocks, strict=True)]
    interleaved = [at for dim in range(mesh.ndim) for at in (dim, mesh.ndim + dim)]
    numbered = torch.tensor(in_order, device="cpu").view(*counts, *blocks)
    ids = numbered.permute(interleaved).flatten().tolist()
    return Mesh(mesh.shape, names, () if ids == in_order else ids), math.prod(blocks)
