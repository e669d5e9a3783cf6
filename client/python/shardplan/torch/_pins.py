"""The placements that a user insists on."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import Placement, Replicate, Shard

from shardplan import _checks, _encode
from shardplan._pins import cut_as, resolve_pins
from shardplan.placement import Cuts, Mesh, Tensor
from shardplan.torch._sharding import Sharding
from shardplan.torch._tracing.stand_ins import first_names
from shardplan.torch._tracing.trace import Trace
from shardplan.v1.graph_pb2 import Graph
from shardplan.v1.placement_pb2 import TensorDistAttr

Pins = Mapping[str, Cuts | Sequence[Placement] | None]
"""By name or glob: cuts per tensor dim, DTensor's placements per mesh dim, or None for whole."""


def resolve(
    pins: Pins, model: torch.nn.Module, inputs: Sequence[Graph.Input], mesh: Mesh
) -> dict[str, Tensor]:
    """By graph input. A glob covers parameters, and a plain name overrides it."""
    shapes = {entry.name: tuple(entry.tensor.shape) for entry in inputs}
    first = first_names(model)
    parameters = {name: first[name] for name, _ in model.named_parameters(remove_duplicate=False)}
    return resolve_pins(
        pins, list(shapes), parameters, lambda at, x, name: _placed(at, x, name, shapes[name], mesh)
    )


def pin_inputs(graph: Graph, pinned: Mapping[str, Tensor], mesh: Mesh) -> None:
    for entry in graph.inputs:
        if entry.name in pinned:
            pin(entry.tensor.dist_attr, pinned[entry.name], mesh)


def pin_rows(graph: Graph, traced: Trace, rows: int, mesh: Mesh) -> None:
    """Has the plan take and give a batch as the ranks hold it, so that it pays for any move."""
    ends: list[tuple[str, Any]] = [(x.name, x) for x in graph.outputs if x.name in traced.results]
    ends += [(x.name, x.tensor) for x in graph.inputs if x.name in traced.arguments]
    for name, end in ends:
        shape = traced.specs[name].shape
        if shape[:1] == (rows,) and not end.HasField("dist_attr"):
            cuts = [range(len(mesh.shape)), *[()] * len(shape[1:])]
            pin(end.dist_attr, Tensor(shape, cuts), mesh)


def pin(dist_attr: TensorDistAttr, placed: Tensor, mesh: Mesh) -> None:
    dist_attr.SetInParent()  # Even an empty one pins.
    dist_attr.CopyFrom(_encode.dist_attr("pins", placed, mesh))


def _placed(field: str, placement: Any, name: str, shape: Sequence[int], mesh: Mesh) -> Tensor:
    entries = _checks.each(field, [] if placement is None else placement, lambda _, entry: entry)
    cuts: Sequence[Any] = entries
    if any(isinstance(entry, Placement) for entry in entries):
        cuts = _cuts_of(field, entries, name, len(shape), mesh)
    tensor = cut_as(field, cuts, name, shape, mesh)
    if not Sharding.of(tensor, mesh).fits_dtensor:
        expected = f"mesh dims in ascending order: no DTensor can cut {name} so unevenly otherwise"
        raise _checks.mismatch(field, placement, expected)
    return tensor


def _cuts_of(
    field: str, placements: Sequence[Any], name: str, rank: int, mesh: Mesh
) -> list[list[int]]:
    if len(placements) != len(mesh.shape):
        raise _checks.mismatch(field, placements, f"{len(mesh.shape)} placements, one per mesh dim")
    cuts: list[list[int]] = [[] for _ in range(rank)]
    for mesh_dim, placement in enumerate(placements):
        if type(placement) is Shard and -rank <= placement.dim < rank:
            cuts[placement.dim].append(mesh_dim)
        elif type(placement) is not Replicate:
            expected = f"Replicate(), or Shard(dim) for one of the {rank} dims of {name}"
            raise _checks.mismatch(f"{field}[{mesh_dim}]", placement, expected)
    return cuts
