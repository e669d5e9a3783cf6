"""A random op inside a graph, which draws what it would draw in an eager step.

A compiler's own random numbers depend on the graph around the op, so a replay would get others.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from shardplan.torch._runtime.launch import seeded


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


# By description, which says all about a call, as a compiler's cache on disk needs.
_CALLS: dict[str, tuple[Callable[..., Any], list[Layout]]] = {}


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def describe(op: Callable[..., Any], arguments: object, results: object) -> str:
    """What tells `draw` to call `op` with these args and kwargs, on other tensors."""
    blanked = pytree.tree_map_only(torch.Tensor, lambda _: ..., arguments)
    layouts = list(map(Layout.of, tensors_in(results)))

    def call(*operands: torch.Tensor) -> Any:
        given = iter(operands)
        args, kwargs = pytree.tree_map(lambda x: next(given) if x is ... else x, blanked)
        return op(*args, **kwargs)

    description = f"{op}{blanked} -> {[tuple(layout) for layout in layouts]}"
    _CALLS[description] = call, layouts
    return description


@torch.library.custom_op("shardplan::draw", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def draw(call: str, seed: torch.Tensor, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    run, layouts = _CALLS[call]
    with seeded(layouts[0].device, int(seed)):
        results = tensors_in(run(*operands))
    # The graph was traced with these strides, and the real kernel may choose others.
    pairs = zip(results, layouts, strict=True)
    return [x if x.stride() == layout.stride else layout.empty().copy_(x) for x, layout in pairs]


@draw.register_fake
def _(call: str, seed: torch.Tensor, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [layout.empty() for layout in _CALLS[call][1]]
