"""The part of a mesh that some of a pipeline's stages make up."""

import hashlib
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import _disable_current_modes

from shardplan.torch._runtime.process_groups import members_only, ranks_along
from shardplan.torch._sharding import Stages

# The mesh carries this itself, so that it lasts through copies, pickles and DTensor's caches.
_ORIGIN = "_shardplan_origin"


class Origin(NamedTuple):
    """What a mesh of stages is a part of."""

    whole: DeviceMesh
    mesh_dim: int
    indices: tuple[int, ...]


def stage_mesh(whole: DeviceMesh, stages: Stages) -> DeviceMesh:
    """It has all the dims of `whole`. Only the processes in it wait for each other."""
    dim, indices = stages.mesh_dim, stages.indices
    with _disable_current_modes():
        # DTensor's caches mix up equal meshes, so the name tells apart those of another origin.
        names = list(whole.mesh_dim_names or (f"dim_{d}" for d in range(whole.ndim)))
        digest = hashlib.sha256(f"{whole.mesh.tolist()} {whole.mesh_dim_names}".encode())
        names[dim] += f"{list(indices)} of {digest.hexdigest()[:8]}"
        ranks = whole.mesh.index_select(dim, torch.tensor(indices, device="cpu"))
        mesh = DeviceMesh(
            whole.device_type, ranks, mesh_dim_names=tuple(names), _init_backend=False
        )
        groups = []
        if is_member(mesh):
            groups = whole.get_all_groups()
            groups[dim] = members_only(ranks_along(mesh, [dim]), like=groups[dim])
    mesh._dim_group_names = [group.group_name for group in groups]
    # Where torch.compile looks, in later versions of PyTorch.
    getattr(mesh, "_pg_registry", {}).update({group.group_name: group for group in groups})
    setattr(mesh, _ORIGIN, (whole, dim, indices))  # A pickle must not need this package.
    return mesh


def origin(mesh: DeviceMesh) -> Origin | None:
    """None for any mesh that `stage_mesh` did not make."""
    found = vars(mesh).get(_ORIGIN)
    return found and Origin(*found)


def whole_mesh(mesh: DeviceMesh) -> DeviceMesh:
    found = origin(mesh)
    return found.whole if found else mesh


def is_member(mesh: DeviceMesh) -> bool:
    return mesh.get_coordinate() is not None
