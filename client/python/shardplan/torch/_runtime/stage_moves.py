"""Copies DTensors between some of a pipeline's stages and the whole mesh."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from shardplan.torch._runtime.absent import wrapped
from shardplan.torch._runtime.stage_meshes import Origin, is_member, origin, whole_mesh


def moved(tensors: Sequence[DTensor], mesh: DeviceMesh) -> list[DTensor]:
    """The same values on a mesh, or on stages of it. All processes of the whole must call this.

    A tensor of an unrelated mesh is left as it is, for DTensor to refuse.
    """
    whole, results = whole_mesh(mesh), list(tensors)
    together = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        source = tensor.device_mesh
        if source == mesh or whole_mesh(source) != whole:
            continue
        if tensor.requires_grad and torch.is_grad_enabled():
            results[index] = _Move.apply(tensor, mesh)
        elif found := origin(source):
            together[found.mesh_dim, tensor.dtype].append(index)
        else:
            results[index] = _kept_by(mesh, tensor)
    for indices in together.values():
        for index, copy in zip(indices, _spread([tensors[i] for i in indices]), strict=True):
            results[index] = _kept_by(mesh, copy)
    return results


def gathered(tensor: DTensor) -> torch.Tensor:
    """The whole tensor on the processes of its own mesh, which alone take part."""
    placements = [Replicate()] * tensor.device_mesh.ndim
    return DTensor.redistribute(tensor, placements=placements).to_local()


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, mesh: DeviceMesh) -> DTensor:
        ctx.mesh = tensor.device_mesh
        ctx.placements = [Replicate() if x.is_partial() else x for x in tensor.placements]
        return moved([tensor], mesh)[0]

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[DTensor, None]:
        return DTensor.redistribute(moved([gradient], ctx.mesh)[0], placements=ctx.placements), None


def _kept_by(mesh: DeviceMesh, tensor: DTensor) -> DTensor:
    """What the processes of a mesh have of a tensor of the whole."""
    found = origin(mesh)
    if found is None:
        return tensor
    placements = list(tensor.placements)
    if not placements[found.mesh_dim].is_replicate():
        placements[found.mesh_dim] = Replicate()
        tensor = DTensor.redistribute(tensor, placements=placements)
    return wrapped(tensor._local_tensor.detach(), tensor, mesh, placements)


@torch.no_grad()
def _spread(tensors: Sequence[DTensor]) -> list[DTensor]:
    """Gives every process all of these, which have one dtype, in one collective across stages.

    They travel whole: outside a mesh, DTensor does not work out the placements that it does inside.
    """
    origins: list[Origin] = [found for x in tensors if (found := origin(x.device_mesh))]
    whole, dim, _ = origins[0]
    own, group = (whole.get_coordinate() or ())[dim], whole.get_group(dim)
    lengths = [tensor.numel() for tensor in tensors]
    flat = torch.zeros(sum(lengths), dtype=tensors[0].dtype, device=whole.device_type)
    parts = [x.view(t.shape) for x, t in zip(flat.split_with_sizes(lengths), tensors, strict=True)]
    for tensor, found, part in zip(tensors, origins, parts, strict=True):
        if is_member(tensor.device_mesh):
            value = gathered(tensor)
            if own == found.indices[0]:
                part.copy_(value)
    sender, *others = {found.indices[0] for found in origins}
    if len(flat) and others:  # Each byte is zero on all stages but one, so the sum is exact.
        dist.all_reduce(flat.view(torch.uint8), group=group)
    elif len(flat):
        dist.broadcast(flat.view(torch.uint8), group=group, group_src=sender)
    return [wrapped(part, part, whole) for part in parts]
