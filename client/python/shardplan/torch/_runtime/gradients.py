"""Makes a step's gradients those of the model's parameters."""

from collections.abc import Mapping, Sequence

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec

from shardplan.torch._matching import Match
from shardplan.torch._runtime.dtensors import as_dtensor
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.model_tensor import adopted
from shardplan.torch._sharding import Sharding, Stages, own_copy
from shardplan.torch._stages import kept_outputs, stages_of


class Gradients:
    """All processes must make one together.

    Attributes:
        names: The parameters that get one, in any stage.
    """

    def __init__(self, grid: Grid, matched: Match, stored: Mapping[str, Sharding]) -> None:
        plan, self._grid, self._stored = matched.plan, grid, stored
        found = (x.gradient_of for _, _, x in kept_outputs(plan))
        self.names = list(dict.fromkeys(matched.names[name] for name in found if name))
        tied = plan.pipeline.tied_parameters if plan.pipeline else {}
        self._ties = {}
        self._specs: dict[str, DTensorSpec] = {}
        for name, chunks in tied.items():
            indices = tuple(sorted({chunk % len(stages_of(plan)) for chunk in chunks}))
            stages = Stages(plan.response.pipeline.mesh_dim, indices)
            if stages.include(grid.coordinate):
                self._ties[matched.names[name]] = grid.across(stages)

    def of_parameters(
        self, names: Sequence[str], shards: list[torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Sums the chunks' shares of each. It empties the list, so that none is held twice."""
        sums: dict[str, torch.Tensor] = {}
        for name in reversed(names):
            sums[name] = sums[name].add_(shards.pop()) if name in sums else shards.pop()
        for name, group in self._ties.items():
            sums[name] = group.all_reduce(sums[name], "sum")
        for name in self.names:
            sharding = self._stored[name]
            shard = sums[name] if name in sums else torch.empty(0, device=self._grid.device)
            sums[name] = self._placed(name, shard.to(sharding.dtype))
        return sums

    def _placed(self, name: str, shard: torch.Tensor) -> DTensor:
        """Describing a placement takes longer than wrapping a shard, so it is done once."""
        if name in self._specs:
            return adopted(DTensor(shard.contiguous(), self._specs[name], requires_grad=False))
        gradient = as_dtensor(self._grid, self._stored[name], shard)
        if self._stored[name].is_held(self._grid.coordinate):
            self._specs[name] = gradient._spec
        return gradient


def make_writable(shards: list[torch.Tensor]) -> None:
    """Optimizers and clipping write to gradients, so each needs memory of its own."""
    seen: set[int] = set()
    for index, shard in enumerate(shards):
        storage = shard.untyped_storage()
        if storage._cdata in seen or storage.nbytes() != shard.nbytes or not shard.is_contiguous():
            shards[index] = own_copy(shard)
        seen.add(shards[index].untyped_storage()._cdata)
