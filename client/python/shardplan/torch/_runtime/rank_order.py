"""Makes DTensors right on a mesh whose ranks do not ascend.

PyTorch sorts the ranks of a mesh dim's process group. DTensor then takes a shard's place from the
group when it gathers or scatters, but from the mesh when it slices or saves.
"""

import gc
from typing import TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardplan.errors import InvalidArgumentError
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.process_groups import members_only, ranks_along
from shardplan.torch._runtime.stage_meshes import is_member

_T = TypeVar("_T")


def put_in_order(grid: Grid) -> None:
    """Gives the mesh groups in its own order. All of its processes must call this.

    A mesh of our own would not do, since DTensor's caches mix up meshes that are equal. For that
    reason its submeshes, its parent and its equals change with it.
    """
    mesh = grid.device_mesh
    root = mesh._get_root_mesh()
    ordered = {
        line: members_only(line, like=mesh.get_group(dim))
        for dim, line in _misordered(mesh).items()
    }
    with grid.together():
        family = [m for m in _alive(DeviceMesh) if m._get_root_mesh() == root] if ordered else []
        for tensor in _alive(DTensor) if ordered else ():
            if tensor.device_mesh in family:
                check_order("device_mesh: a DTensor made before parallelize", tensor)
    for member in family:
        for dim, line in _misordered(member).items():
            if line in ordered:
                name = member._dim_group_names[dim] = ordered[line].group_name
                # Where torch.compile looks, in later versions of PyTorch.
                getattr(member._get_root_mesh(), "_pg_registry", {})[name] = ordered[line]


def check_order(field: str, tensor: DTensor) -> None:
    """Refuses a DTensor of which nobody can tell in which of the two orders it was cut."""
    for dim, line in _misordered(tensor.device_mesh).items():
        if not (tensor.placements[dim].is_replicate() or tensor.placements[dim].is_partial()):
            raise InvalidArgumentError(
                f"{field}: is cut over ranks {list(line)}, whose process group has another order, "
                "so its shards have no certain order; make it after parallelize, on the mesh given "
                "to that, or use a mesh whose ranks ascend"
            )


def _misordered(mesh: DeviceMesh) -> dict[int, tuple[int, ...]]:
    """By dim, the ranks along it, if its group has them in another order."""
    lines = {dim: ranks_along(mesh, [dim]) for dim in range(mesh.ndim) if is_member(mesh)}
    return {
        dim: tuple(line)
        for dim, line in lines.items()
        if line != dist.get_process_group_ranks(mesh.get_group(dim))
    }


def _alive(kind: type[_T]) -> list[_T]:
    gc.collect()
    # `isinstance` would wake lazy proxies.
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]
