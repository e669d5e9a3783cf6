"""One kernel's autograd graph, which holds no operand that the plan hands over again."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from shardplan.torch._lowering.kernel import origin_of

Shards = Sequence[torch.Tensor | None]


class Tape:
    """Runs a kernel, and later its gradient. Slots count the operands, and then the results."""

    def __init__(self) -> None:
        self._edges: dict[int, GradientEdge] = {}
        self._saved: list[_Saved] = []

    def record(
        self,
        kernel: Callable[[Shards], Shards],
        operands: Shards,
        differentiated: Collection[int],
        handed_back: Collection[int],
    ) -> Shards:
        """Returns the kernel's results.

        Args:
            differentiated: The slots of the operands whose gradients will be asked for.
            handed_back: The slots whose values `gradients` will be given.
        """
        saved = self._saved  # The graph holds the hooks, so they must not hold the tape.

        def pack(tensor: torch.Tensor) -> _Saved:
            saved.append(_Saved(tensor))
            return saved[-1]

        with torch.enable_grad(), saved_tensors_hooks(pack, _Saved.unpack):
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            tracked = [
                _Entry.apply(anchor, shard) if slot in differentiated else shard
                for slot, shard in enumerate(operands)
            ]
            results = kernel(tracked)
            slots = [*tracked, *results]
            for slot, shard in enumerate(slots):
                if shard is not None and shard.requires_grad:
                    self._edges[slot] = get_gradient_edge(shard)
        for entry in saved:
            entry.let_go({slot: slots[slot] for slot in handed_back})
        return [None if result is None else result.detach() for result in results]

    def gradients(
        self,
        values: Mapping[int, torch.Tensor | None],
        result_gradients: Mapping[int, torch.Tensor],
        wanted: Sequence[int],
    ) -> Shards:
        """Those of the `wanted` operands, or None where none flows."""
        for entry in self._saved:
            entry.take_back(values)
        flowing = [slot for slot in result_gradients if slot in self._edges]
        if not flowing:
            return [None] * len(wanted)
        return torch.autograd.grad(
            [self._edges[slot] for slot in flowing],
            [self._edges[slot] for slot in wanted],
            [result_gradients[slot] for slot in flowing],
            retain_graph=True,  # A kernel that refuses to be deterministic runs again.
            allow_unused=True,
        )


class _Entry(torch.autograd.Function):
    """Where a gradient is caught. Unlike a leaf's node, this one does not hold the tensor."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
        return shard.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, None]:
        return None, None


class _Saved:
    """A tensor that autograd saved, or the way to see it in an operand or a result."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor: torch.Tensor | None
        self._tensor, self._remake = origin_of(tensor)
        self._slot: int | None = None
        self._view: tuple[torch.Size, tuple[int, ...], int] | None = None

    def let_go(self, candidates: Mapping[int, torch.Tensor | None]) -> None:
        tensor = self._tensor
        assert tensor is not None
        for slot, base in candidates.items():
            if base is None or not _share_memory(tensor, base):
                continue
            start = int(tensor.storage_offset() - base.storage_offset())
            if (start, tensor.shape, tensor.stride()) != (0, base.shape, base.stride()):
                dims = zip(tensor.shape, tensor.stride(), strict=True)
                last = start + sum((size - 1) * stride for size, stride in dims)
                if not base.is_contiguous() or start < 0 or last >= base.numel():
                    continue
                self._view = tensor.shape, tensor.stride(), start
            self._tensor, self._slot = None, slot
            return

    def take_back(self, values: Mapping[int, torch.Tensor | None]) -> None:
        if self._slot is None:
            return
        self._tensor = values[self._slot]
        if self._tensor is not None and self._view is not None:
            base, (shape, stride, start) = self._tensor.contiguous(), self._view
            self._tensor = base.as_strided(shape, stride, base.storage_offset() + start)

    def unpack(self) -> torch.Tensor:
        assert self._tensor is not None
        return self._remake(self._tensor) if self._remake else self._tensor


def _share_memory(tensor: torch.Tensor, base: torch.Tensor) -> bool:
    return (
        tensor.numel() > 0
        and (tensor.dtype, tensor.is_conj()) == (base.dtype, base.is_conj())
        and tensor.untyped_storage() is base.untyped_storage()
    )
