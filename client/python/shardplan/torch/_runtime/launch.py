"""Calls one node's kernel on this process, and meets the obligations that are not the kernel's."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple

import torch

from shardplan.errors import FailedPreconditionError
from shardplan.placement import Mesh
from shardplan.plan import PlannedNode
from shardplan.torch._lowering.kernel import Block, Kernel, Peers, drawing_from
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.peers import GroupPeers, trading_dims
from shardplan.torch._runtime.tape import Shards
from shardplan.torch._sharding import Sharding


class Turn(NamedTuple):
    """One run of a graph. All the random streams of a call derive from its `seed`."""

    seed: int
    microbatch: int

    def drawing(self, launch: "Launch") -> AbstractContextManager[None]:
        """Around a kernel that draws random numbers."""
        return seeded(launch.device, launch.seed(self))


class Launch:
    """A kernel with its operands and results placed. It is that kernel's `Local`."""

    def __init__(
        self,
        grid: Grid,
        mesh: Mesh,
        node: PlannedNode,
        kernel: Kernel,
        shardings: Sequence[Sharding | None],
        may_draw: bool,
        varies: bool = False,
    ) -> None:
        """`shardings` has the operands', and then the results'.

        No rule knows that a custom or replicated op `may_draw`. Its streams differ where it is cut.
        One that `varies` is another in each microbatch.
        """
        self._node, self._kernel = node, kernel
        self._results = shardings[len(node.inputs) :]
        self.device, self.microbatch, self._varies = grid.device, 0, varies
        self.inputs = _blocks(grid, shardings[: len(node.inputs)])
        self.outputs = _blocks(grid, self._results)
        owed = {
            obligation.kind: [mesh.dim_index(dim) for dim in obligation.mesh_dims]
            for obligation in node.strategy.obligations
        }
        if may_draw:
            cut = {dim for sharding in shardings if sharding for dim in sharding.cutting_dims}
            owed.setdefault("distinct_seeds", sorted(cut))
        self._group = grid.group(owed.get("kernel_communicates", ()))
        dims = tuple(dim for dim in trading_dims(node, shardings) if grid.shape[dim] > 1)
        self.peers: Peers | None = GroupPeers(grid, dims, shardings) if dims else None
        communicates = self._group.handle is not None or self.peers is not None
        self.is_random = "distinct_seeds" in owed
        self._stream = node.outputs, [grid.coordinate[d] for d in owed.get("distinct_seeds", ())]
        # Many of PyTorch's kernels refuse empty tensors.
        self._is_idle = not communicates and all(
            0 in block.shape for block in self.outputs.values()
        )
        # Whether it only computes, by the same ops in each turn and on any values. Experts read
        # their counts on the host, and nothing is known of a kernel that is not PyTorch's.
        branches = may_draw or node.op == "moe_experts" or (varies and not self.is_random)
        self.is_pure = not (communicates or branches)

    def all_reduce(self, tensor: torch.Tensor, reduce: Literal["sum", "max"]) -> torch.Tensor:
        return self._group.all_reduce(tensor.detach(), reduce)

    def seed(self, turn: Turn) -> int:
        """That of this kernel's random stream."""
        stream = repr((turn if self._varies else turn.seed, self._stream))
        return int.from_bytes(hashlib.blake2b(stream.encode(), digest_size=7).digest(), "little")

    def __call__(self, turn: Turn, operands: Shards) -> Shards:
        """One result for each of the strategy's. `turn` is the same on every process."""
        self.microbatch = turn.microbatch
        if self._is_idle:
            return [
                torch.empty(self.outputs[slot].shape, dtype=sharding.dtype, device=self.device)
                if sharding
                else None
                for slot, sharding in enumerate(self._results)
            ]
        if self.is_random:
            with turn.drawing(self):
                returned = self._kernel(self, *operands)
        else:
            returned = self._kernel(self, *operands)
        results = [returned] if isinstance(returned, torch.Tensor) else list(returned)
        return results + [None] * (len(self._results) - len(results))

    def check(self, results: Shards, slots: Sequence[int]) -> None:
        """A custom rule may misdescribe its op, and a collective would then misread the bytes."""
        for slot in slots:
            result, block, sharding = results[slot], self.outputs[slot], self._results[slot]
            assert sharding is not None
            got = None if result is None else (result.dtype, tuple(result.shape))
            if got != (sharding.dtype, block.shape):
                raise FailedPreconditionError(
                    f"{self._node.outputs[slot]}: the kernel of {self._node.op} gave {got}, "
                    f"but by its rule this process's shard is {(sharding.dtype, block.shape)}"
                )


def _blocks(grid: Grid, shardings: Sequence[Sharding | None]) -> Mapping[int, Block]:
    return {slot: x.block(grid.coordinate) for slot, x in enumerate(shardings) if x}


def seeded(device: torch.device, seed: int) -> AbstractContextManager[None]:
    return drawing_from(device, torch.Generator(device).manual_seed(seed).get_state())
