"""The steps of a reshard. Each moves data only within its groups, and only as its kind can."""

import collections
import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tests.soundness.simulator import partials
from tests.soundness.simulator.answer import Placed
from tests.soundness.simulator.layout import (
    Coords,
    Mesh,
    MeshDims,
    Placement,
    WrongAnswerError,
    blocks,
    processes,
    span,
)

Shards = list[np.ndarray]

_IDENTITIES = {"SUM": np.zeros_like, "PROD": np.ones_like}


class Step(NamedTuple):
    kind: str
    mesh_dims: MeshDims
    result: Placement
    gathered_dim: int | None = None
    scattered_dim: int | None = None


@functools.cache
def _groups(mesh: Mesh, mesh_dims: MeshDims) -> list[list[int]]:
    """The ranks that differ only along `mesh_dims`, the first of those dims varying slowest."""
    groups = collections.defaultdict(list)
    coords = processes(mesh)
    for rank in sorted(range(len(coords)), key=lambda r: [coords[r][d] for d in mesh_dims]):
        groups[tuple(c for d, c in enumerate(coords[rank]) if d not in mesh_dims)].append(rank)
    return list(groups.values())


def _kinds(step: Step, placement: Placement) -> Mapping[int, str]:
    """A step takes the kinds that it reduces or makes from the placement that has them."""
    kinds = dict(placement.partial)
    if not kinds.keys() >= set(step.mesh_dims):
        raise WrongAnswerError(f"mesh dims {step.mesh_dims} are not all partial")
    return kinds


def _piece(shard: np.ndarray, step: Step, mesh: Mesh, coords: Coords) -> np.ndarray:
    part = span(shard.shape[step.scattered_dim], step.mesh_dims, mesh, coords)
    return shard[(*[slice(None)] * step.scattered_dim, part)]


def _reduced(members: Shards, step: Step, before: Placement, mesh: Mesh) -> np.ndarray:
    kinds = _kinds(step, before)
    terms = np.stack(members).reshape(*[mesh[d] for d in step.mesh_dims], *members[0].shape)
    for mesh_dim in step.mesh_dims:
        terms = partials.combine(terms, kinds[mesh_dim])
    return terms


def _made_partial(shard: np.ndarray, step: Step, coords: Coords) -> np.ndarray:
    kinds = _kinds(step, step.result)
    for mesh_dim in step.mesh_dims:
        if coords[mesh_dim] and kinds[mesh_dim] in _IDENTITIES:
            return _IDENTITIES[kinds[mesh_dim]](shard)
    return shard


def _permuted(members: Shards, group: list[int], step: Step, before: Placed, mesh: Mesh) -> Shards:
    """Each member sends its shard to exactly one member."""
    had, wanted = (blocks(before.shape, p, mesh) for p in (before.placement, step.result))
    unsent = [(had[rank], shard) for rank, shard in zip(group, members, strict=True)]
    received = []
    for rank in group:
        senders = [n for n, (block, _) in enumerate(unsent) if _same_elements(block, wanted[rank])]
        if not senders:
            raise WrongAnswerError(f"no shard of its group is left for process {rank}")
        received.append(unsent.pop(senders[0])[1])
    return received


def _same_elements(a: tuple[slice, ...], b: tuple[slice, ...]) -> bool:
    return all(range(x.start, x.stop) == range(y.start, y.stop) for x, y in zip(a, b, strict=True))


def _run_in_group(
    members: Shards, group: list[int], step: Step, before: Placed, mesh: Mesh
) -> Shards:
    coords = [processes(mesh)[rank] for rank in group]
    match step.kind:
        case "ALL_REDUCE":
            return [_reduced(members, step, before.placement, mesh)] * len(group)
        case "ALL_GATHER":
            return [np.concatenate(members, step.gathered_dim)] * len(group)
        case "REDUCE_SCATTER":
            reduced = _reduced(members, step, before.placement, mesh)
            return [_piece(reduced, step, mesh, own) for own in coords]
        case "ALL_TO_ALL":
            return [
                np.concatenate([_piece(m, step, mesh, own) for m in members], step.gathered_dim)
                for own in coords
            ]
        case "PERMUTE":
            return _permuted(members, group, step, before, mesh)
        case "SLICE":
            return [_piece(m, step, mesh, own) for m, own in zip(members, coords, strict=True)]
        case "MAKE_PARTIAL":
            return [_made_partial(m, step, own) for m, own in zip(members, coords, strict=True)]
    raise WrongAnswerError(f"{step.kind} is no kind of step")


def run_step(shards: Shards, step: Step, before: Placed, mesh: Mesh) -> Shards:
    """Every process's shard after the step."""
    after = list(shards)
    for group in _groups(mesh, step.mesh_dims):
        try:
            results = _run_in_group([shards[rank] for rank in group], group, step, before, mesh)
        except ValueError as error:
            raise WrongAnswerError(f"the shards of a group do not fit: {error}") from error
        for rank, result in zip(group, results, strict=True):
            after[rank] = result
    return after
