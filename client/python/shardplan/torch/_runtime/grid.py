"""A device mesh as one process sees it: its device, its place, and its process groups."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardplan.errors import FailedPreconditionError, InvalidArgumentError
from shardplan.torch._runtime.collectives import Group
from shardplan.torch._runtime.process_groups import (
    limit_timeouts,
    members_only,
    punctual,
    ranks_along,
)
from shardplan.torch._runtime.stage_meshes import stage_mesh
from shardplan.torch._sharding import Coordinate, MeshDims, Stages

_T = TypeVar("_T")


class Grid:
    """All processes of the mesh must make one, and ask it for the same groups in the same order."""

    def __init__(self, device_mesh: DeviceMesh) -> None:
        self.device_mesh = device_mesh
        self.shape = tuple(device_mesh.shape)
        self.ranks = ranks = [int(rank) for rank in device_mesh.mesh.flatten().tolist()]
        places = itertools.product(*map(range, self.shape))
        self._coordinates: dict[int, Coordinate] = dict(zip(ranks, places, strict=True))
        if dist.get_rank() not in self._coordinates:
            raise InvalidArgumentError(
                f"device_mesh: has ranks {ranks}, but this process is rank {dist.get_rank()}"
            )
        self.coordinate = self._coordinates[dist.get_rank()]
        self.device = _current_device(device_mesh.device_type)
        limit_timeouts(device_mesh)
        self._groups: dict[MeshDims, Group] = {}
        self._meshes: dict[Stages | None, DeviceMesh] = {None: device_mesh}
        self.everyone = self.group(range(len(self.shape)))
        for dim in range(len(self.shape)):  # While all are here, in case they must be made.
            self.group([dim])

    def __deepcopy__(self, memo: object) -> "Grid":
        return self

    def group(self, mesh_dims: Iterable[int]) -> Group:
        """The processes that differ from this one only along these mesh dims."""
        dims = tuple(sorted(dim for dim in mesh_dims if self.shape[dim] > 1))
        if dims not in self._groups:
            handle = self._process_group(dims)
            ranks = [dist.get_rank()] if handle is None else dist.get_process_group_ranks(handle)
            members = [self._coordinates[rank] for rank in ranks]
            self._groups[dims] = Group(handle, members, self.coordinate, self.device)
        return self._groups[dims]

    @functools.cached_property
    def meeting(self) -> Group:
        """Everyone, for the exchange before a call. NCCL would pair that with any collective."""
        everyone, handle = self.everyone, self.everyone.handle
        if handle is None or not everyone.scatters_natively:
            return everyone
        own = members_only(dist.get_process_group_ranks(handle), handle, purpose="meeting")
        return Group(own, everyone.members, self.coordinate, self.device)

    def across(self, stages: Stages) -> Group:
        """This process and those at its place in the other given stages. Only they need ask."""
        dim = stages.mesh_dim
        if len(stages.indices) in (1, self.shape[dim]):
            return self.group([dim] if len(stages.indices) > 1 else [])
        line = ranks_along(self.device_mesh, [dim])
        ranks = [line[index] for index in stages.indices]
        handle = members_only(ranks, like=self.device_mesh.get_group(dim))
        return Group(handle, [self._coordinates[r] for r in ranks], self.coordinate, self.device)

    def mesh_of(self, stages: Stages | None) -> DeviceMesh:
        """Of these stages, or of all. Their processes must first ask for it at the same point."""
        if stages is not None and stages not in self._meshes:
            self._meshes[stages] = stage_mesh(self.device_mesh, stages)
        return self._meshes[stages]

    def collect(self, value: _T) -> dict[int, _T]:
        """Every process's value, by rank, lowest first."""
        handle = self.everyone.handle
        if handle is None:
            return {dist.get_rank(): value}
        values: list[Any] = [None] * len(self._coordinates)
        dist.all_gather_object(values, value, group=handle)
        return dict(sorted(zip(dist.get_process_group_ranks(handle), values, strict=True)))

    def check_agreement(self, what: str, value: object) -> None:
        (first, expected), *others = self.collect(value).items()
        for rank, other in others:
            if other != expected:
                raise FailedPreconditionError(
                    f"the ranks differ in their {what}: "
                    f"rank {first} has {expected!r}, but rank {rank} has {other!r}"
                )

    def from_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """The lowest rank's value, on the device. Of the others' only shape and dtype are read."""
        first = min(self._coordinates)
        shared = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        if dist.get_rank() == first:
            shared.copy_(tensor.detach())
        self.everyone.broadcast(shared, first)
        return shared

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on any process it fails on all, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            self.collect((None, f"{type(error).__name__}: {error}"))
            raise
        self.collect_unless_failed(None)

    def collect_unless_failed(self, value: _T) -> dict[int, _T]:
        """As `collect`, but it raises if another process is leaving `together` by an error."""
        outcomes: dict[int, tuple[_T, str | None]] = self.collect((value, None))
        for rank, (_, failure) in outcomes.items():
            if failure is not None:
                raise FailedPreconditionError(f"rank {rank} failed with {failure}")
        return {rank: value for rank, (value, _) in outcomes.items()}

    def _process_group(self, dims: MeshDims) -> dist.ProcessGroup | None:
        if not dims:
            return None
        own = self.device_mesh.get_group(dims[0])
        if len(dims) == 1:
            return punctual(own)
        return members_only(sorted(ranks_along(self.device_mesh, dims)), like=own)


def _current_device(device_type: str) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    return torch.device(device_type, torch.get_device_module(device_type).current_device())
