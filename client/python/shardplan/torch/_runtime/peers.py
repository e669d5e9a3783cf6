"""The processes that a kernel trades queries or tokens with."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from shardplan.plan import PlannedNode
from shardplan.torch._lowering.kernel import Block
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._sharding import MeshDims, Sharding


def trading_dims(node: PlannedNode, shardings: Sequence[Sharding | None]) -> MeshDims:
    """The mesh dims of BALANCE_QUERIES or ROUTE_TOKENS, if the operands are placed like this.

    The node's own obligations do not hold when it runs again as its gradient is cut.
    """
    cuts = [sharding.cuts if sharding else () for sharding in shardings]
    if node.op == "moe_experts":
        return tuple(dim for dim in cuts[0][0] if dim in cuts[1][0])
    if node.op == "scaled_dot_product_attention" and node.attrs.get("causal"):
        return cuts[0][2]
    return ()


class GroupPeers:
    """A kernel's `Peers`, along some mesh dims."""

    def __init__(self, grid: Grid, dims: MeshDims, shardings: Sequence[Sharding | None]) -> None:
        self._group, self._shardings = grid.group(dims), shardings
        self.index = self._group.index
        opposite = tuple(
            grid.shape[dim] - 1 - at if dim in dims else at
            for dim, at in enumerate(grid.coordinate)
        )
        self.mirror = self._group.members.index(opposite)

    def blocks(self, slot: int) -> list[Block]:
        sharding = self._shardings[slot]
        assert sharding is not None
        return [sharding.block(member) for member in self._group.members]

    def swap(self, tensor: torch.Tensor) -> torch.Tensor:
        pieces = [tensor.new_empty(0)] * len(self._group.members)
        pieces[self.mirror] = tensor
        return self._group.all_to_all(pieces, [x.numel() for x in pieces]).view(tensor.shape)

    def all_gather(self, vector: torch.Tensor) -> torch.Tensor:
        return self._group.all_gather(vector, len(vector))

    def all_to_all(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        # The group's own would first copy the rows, which plans leave no room for.
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        width = rows.shape[1:].numel()
        coming, going = ([count * width for count in counts] for counts in (received, sent))
        dist.all_to_all_single(arrived.view(-1), rows.view(-1), coming, going, self._group.handle)
        return arrived
