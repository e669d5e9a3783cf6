"""One kernel's autograd graph, which holds no operand that the plan hands over again."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from shardplan.torch._lowering.kernel import Remake, origin_of

Shards = Sequence[torch.Tensor | None]


class Tape:
    """Runs a kernel, and later its gradient. Slots count the operands, and then the results.

    Attributes:
        kept: What autograd saved, other than the values that are handed back.
        is_reusable: Whether nothing in the tape is particular to the tensors that it was recorded
            on. Unless the kernel branches on their values, it then serves every later call too.
        formula: What the tapes that come from one by `keeping` have in common. Else it is None.
    """

    def __init__(self) -> None:
        self.kept: list[torch.Tensor] = []
        self.formula: object = None
        self.is_reusable = False
        self._edges: dict[int, GradientEdge] = {}
        self._saved: list[_Saved] = []
        self._lent: list[torch.Tensor] = []  # To the graph, while the gradient's kernel runs.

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
        # The graph holds the hooks, so they must not hold the tape.
        packed: list[tuple[torch.Tensor, Remake | None]] = []
        lent = self._lent

        def pack(tensor: torch.Tensor) -> tuple[int, Remake | None]:
            packed.append(origin_of(tensor))
            return len(packed) - 1, packed[-1][1]

        def unpack(handle: tuple[int, Remake | None]) -> torch.Tensor:
            at, remake = handle
            return remake(lent[at]) if remake else lent[at]

        with torch.enable_grad(), saved_tensors_hooks(pack, unpack):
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
        self.is_reusable = True
        given = [(at, x, x.untyped_storage()) for at, x in enumerate(slots) if x is not None]
        for tensor, _ in packed:
            storage = tensor.untyped_storage()
            bases = {at: x for at, x, its in given if its is storage and _lies_in(tensor, x)}
            self._save(tensor, bases, handed_back)
        packed.clear()
        return [None if result is None else result.detach() for result in results]

    def gradients(
        self,
        values: Mapping[int, torch.Tensor | None],
        result_gradients: Mapping[int, torch.Tensor],
        wanted: Sequence[int],
    ) -> Shards:
        """Those of the `wanted` operands, or None where none flows."""
        edges = self._edges
        flowing = [slot for slot in result_gradients if slot in edges]
        if not flowing:
            return [None] * len(wanted)
        try:
            for slot, at, view in self._saved:
                tensor: Any = self.kept[at] if slot is None else values[slot]
                self._lent.append(view(tensor) if view else tensor)
            return _differentiate(
                tuple([edges[slot] for slot in flowing]),
                tuple([edges[slot] for slot in wanted]),
                tuple([result_gradients[slot] for slot in flowing]),
            )
        finally:
            self._lent.clear()

    def keeping(self, kept: list[torch.Tensor]) -> "Tape":
        """The tape of another call of the kernel, which took the same path and saved these."""
        self.formula = self.formula or object()
        other = copy.copy(self)
        other.kept = kept
        return other

    def _save(
        self, tensor: torch.Tensor, bases: Mapping[int, torch.Tensor], handed_back: Collection[int]
    ) -> None:
        for slot, base in bases.items():
            is_whole = _layout(tensor) == _layout(base)
            if slot in handed_back and (is_whole or base.is_contiguous()):
                self._saved.append(_Saved(slot, 0, None if is_whole else _view_of(base, tensor)))
                # Operands that overlap, each other or themselves, may not do so in the next call.
                if self.is_reusable:
                    self.is_reusable = len(bases) == 1 and _has_distinct_strides(base)
                return
        self._saved.append(_Saved(None, len(self.kept), None))
        self.kept.append(tensor)
        self.is_reusable = False


class _Saved(NamedTuple):
    """Where a tensor that autograd saved is found: in a slot's value, or else among the kept."""

    slot: int | None
    at: int
    view: Remake | None


class _Entry(torch.autograd.Function):
    """Where a gradient is caught. Unlike a leaf's node, this one does not hold the tensor."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
        return shard.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, None]:
        return None, None


def _differentiate(
    results: tuple[GradientEdge, ...],
    operands: tuple[GradientEdge, ...],
    gradients: tuple[torch.Tensor, ...],
) -> Shards:
    """`torch.autograd.grad` without its checks in Python, which take longer than a small kernel."""
    engine: Any = torch.autograd.Variable._execution_engine
    retain_graph, create_graph, allow_unused = True, False, True
    found: Shards = engine.run_backward(
        results, gradients, retain_graph, create_graph, operands, allow_unused, False
    )
    return found


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _last_offset(tensor: torch.Tensor) -> int:
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return int(tensor.storage_offset()) + sum((size - 1) * stride for size, stride in dims)


def _lies_in(tensor: torch.Tensor, base: torch.Tensor) -> bool:
    """Given that they have one storage."""
    if (tensor.dtype, tensor.is_conj()) != (base.dtype, base.is_conj()) or not tensor.numel():
        return False
    return _layout(tensor) == _layout(base) or (
        base.numel() > 0
        and int(base.storage_offset()) <= int(tensor.storage_offset())
        and _last_offset(tensor) <= _last_offset(base)
    )


def _has_distinct_strides(tensor: torch.Tensor) -> bool:
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [0, *(stride for size, stride in dims if size > 1)]
    return len(set(strides)) == len(strides)


def _view_of(base: torch.Tensor, tensor: torch.Tensor) -> Remake:
    """How to see `tensor` in any tensor that has the values of `base`, which is contiguous."""
    shape, stride = tensor.shape, tensor.stride()
    start = int(tensor.storage_offset() - base.storage_offset())
    order = sorted(range(tensor.ndim), key=lambda dim: -stride[dim])
    sizes = [shape[dim] if stride[dim] else 1 for dim in order]
    strides = [stride[dim] for dim in order]
    dense = torch.Size(sizes).numel() == base.numel() and all(
        size == 1 or strides[at] == torch.Size(sizes[at + 1 :]).numel()
        for at, size in enumerate(sizes)
    )
    if not dense:
        return functools.partial(_strided, shape, stride, start)
    # Unlike `as_strided`, these mean the same whatever layout a compiler gives to the base.
    back = [order.index(dim) for dim in range(tensor.ndim)]
    if tensor.numel() != base.numel():
        return lambda x: x.reshape(sizes).permute(back).expand(shape)
    if back == sorted(back):
        return lambda x: x.reshape(sizes)
    return lambda x: x.reshape(sizes).permute(back)


def _strided(
    shape: Sequence[int], stride: Sequence[int], start: int, base: torch.Tensor
) -> torch.Tensor:
    base = base.contiguous()
    return base.as_strided(shape, stride, base.storage_offset() + start)
