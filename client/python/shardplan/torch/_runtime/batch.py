"""How the caller holds a call's arguments and results."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from shardplan.errors import InvalidArgumentError
from shardplan.torch._arguments import Arguments
from shardplan.torch._runtime.dtensors import as_dtensor, is_placed, placements
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.model_tensor import adopted
from shardplan.torch._runtime.rank_order import check_order
from shardplan.torch._sharding import Sharding, own_copy


class Batch:
    """Every rank passes all of it, or DTensors, and gets its results as DTensors.

    Attributes:
        call: The call that is planned, whose tensors need have no values.
        tensors: By field, those that the caller passed.
        shared: Those of them that must be the same on every rank.
    """

    def __init__(self, grid: Grid, call: Arguments) -> None:
        self._grid, self.call = grid, call
        self.tensors = call.tensors
        self.shared: Mapping[str, torch.Tensor] = call.tensors

    def data(self, field: str, usable: Sharding | None) -> torch.Tensor:
        """An argument, whole or else as a DTensor that is placed in the way that is `usable`."""
        tensor = self.tensors[field].detach()
        if isinstance(tensor, DTensor) and not (usable and is_placed(tensor, self._grid, usable)):
            return adopted(tensor).full_tensor()
        return tensor

    def overwrite(self, field: str, whole: torch.Tensor) -> None:
        argument = self.tensors[field]
        if isinstance(argument, DTensor):
            mesh, placed = argument.device_mesh, argument.placements
            whole = distribute_tensor(whole, mesh, placed, src_data_rank=None)
        argument.copy_(whole)

    def result(self, index: int, sharding: Sharding, shard: torch.Tensor) -> Any:
        """What the caller gets for a leaf of the results that is neither a scalar nor the loss."""
        return as_dtensor(self._grid, sharding, shard)

    def gradient(self, index: int, sharding: Sharding, gradient: torch.Tensor) -> torch.Tensor:
        """This process's shard of what the caller hands back for such a result."""
        assert isinstance(gradient, DTensor)
        return adopted(gradient).redistribute(placements=placements(sharding)).to_local()

    def scalar_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        # The loss may have been added to a DTensor, such as a penalty on a weight.
        return own_copy(gradient.full_tensor() if isinstance(gradient, DTensor) else gradient)


def check_values(call: Arguments) -> None:
    for field, tensor in call.tensors.items():
        if tensor.is_meta:
            raise InvalidArgumentError(f"{field}: got a meta tensor, which has no values")
        if isinstance(tensor, DTensor):
            check_order(field, tensor)
        if tensor.requires_grad and torch.is_grad_enabled():
            raise InvalidArgumentError(
                f"{field}: requires a gradient, but a plan gives only parameters one; detach it"
            )
