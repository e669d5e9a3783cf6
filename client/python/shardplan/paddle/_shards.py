"""One process's shards, and their moves, which Paddle's `reshard` makes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.api import dtensor_from_local

from shardplan.placement import Mesh, MeshDim, Tensor


class Shards:
    """Moves a tensor along one mesh dim at a time, and only to or from copies.

    Those are the reshards that Paddle has on every backend. On CPUs it has no all-to-all and no
    reduce-scatter, and on several mesh dims it may ignore the order of nested cuts.
    """

    def __init__(self, mesh: Mesh, process_mesh: dist.ProcessMesh) -> None:
        ids = np.reshape(process_mesh.process_ids, mesh.shape)
        own = np.argwhere(ids == dist.get_rank())[0].tolist()
        self.process_ids: list[int] = process_mesh.process_ids
        self._all = dist.ProcessMesh(self.process_ids)
        self._coordinates = {mesh.dim_label(d): index for d, index in enumerate(own)}
        self._sizes = dict(zip(self._coordinates, mesh.shape, strict=True))
        self._lines = {
            mesh.dim_label(d): dist.ProcessMesh(ids[(*own[:d], ..., *own[d + 1 :])].tolist())
            for d in range(len(own))
        }

    def count(self, mesh_dims: Sequence[MeshDim]) -> int:
        return math.prod(self._sizes[d] for d in mesh_dims)

    def index(self, mesh_dims: Sequence[MeshDim]) -> int:
        """Which of the pieces that these mesh dims make, outermost first, is this process's."""
        return sum(
            self._coordinates[d] * self.count(mesh_dims[i + 1 :]) for i, d in enumerate(mesh_dims)
        )

    def shape(self, tensor: Tensor) -> list[int]:
        return [size // self.count(x) for size, x in zip(tensor.shape, tensor.cuts, strict=True)]

    def is_even(self, tensor: Tensor) -> bool:
        return not any(n % self.count(x) for n, x in zip(tensor.shape, tensor.cuts, strict=True))

    def move(self, shard: paddle.Tensor, source: Tensor, target: Tensor) -> paddle.Tensor:
        """Both are cut evenly, and their partials are sums or averages."""
        for d, kind in source.partial:
            if (d, kind) not in target.partial:
                shard = _copied(shard, self._lines[d], dist.Partial())
                shard = shard / self._sizes[d] if kind == "avg" else shard
        added = []
        for axis, (had, wanted) in enumerate(zip(source.cuts, target.cuts, strict=True)):
            while had != wanted[: len(had)]:
                shard, had = _copied(shard, self._lines[had[-1]], dist.Shard(axis)), had[:-1]
            added.append(wanted[len(had) :])
        for axis, mesh_dims in enumerate(added):
            if mesh_dims:
                # A view would keep all the pieces alive.
                shard = shard.chunk(self.count(mesh_dims), axis)[self.index(mesh_dims)].clone()
        for d, kind in target.partial:
            if (d, kind) not in source.partial and kind == "sum" and self._coordinates[d]:
                shard = paddle.zeros_like(shard)
        return shard

    def of_first(self, tensor: paddle.Tensor) -> paddle.Tensor:
        """The value that the mesh's first process has."""
        share = paddle.zeros_like(tensor) if any(self._coordinates.values()) else tensor.detach()
        return _copied(share, self._all, dist.Partial())

    def of_all(self, number: int) -> list[int]:
        """Each process's number, in the mesh's order."""
        return list(_copied(paddle.to_tensor([number], "int64"), self._all, dist.Shard(0)).tolist())


def _copied(shard: paddle.Tensor, line: dist.ProcessMesh, placement: Any) -> paddle.Tensor:
    if line.shape == [1] or (shard.size == 0 and placement.is_partial()):
        return shard
    if shard.dtype in (paddle.float16, paddle.bfloat16) and shard.place.is_cpu_place():
        # Paddle has no collectives for these on CPUs.
        return _copied(shard.astype("float32"), line, placement).astype(shard.dtype)
    placed = dtensor_from_local(shard.contiguous(), line, [placement])
    return dist.reshard(placed, line, [dist.Replicate()])._local_value()
