"""Ops that read or write at indices."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from shardplan._unsupported import replicated_rule
from shardplan.inference import CustomRule
from shardplan.torch._lowering.builder import Builder, Unsupported
from shardplan.torch._lowering.kernel import Local
from shardplan.torch._lowering.operators import opaque_kernel, short_name_of
from shardplan.torch._lowering.registry import lowers
from shardplan.torch._lowering.slicing import narrow
from shardplan.torch._lowering.values import Spec, Value, broadcast_shape

aten = torch.ops.aten

Indices = Sequence[Value | None]


@lowers(aten.embedding.default)
def _embedding(
    b: Builder, table: Value, ids: Value, padding_idx: int, by_frequency: bool, _sparse: bool
) -> Value:
    if by_frequency:
        raise Unsupported("with scale_grad_by_freq")

    def kernel(local: Local, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        block = local.inputs[1]
        first, count = block.offset[0], block.shape[0]
        padding = padding_idx - first if 0 <= padding_idx - first < count else -1
        if count == block.global_shape[0]:
            return torch.embedding(rows, ids, padding)
        # Otherwise every shard would take such an id for another's.
        is_valid = (ids >= 0) & (ids < block.global_shape[0])
        torch._assert_async(is_valid.all(), "embedding: an id is out of range")
        if count == 0:
            return rows.sum(0).expand(*ids.shape, -1)  # Zeros, which autograd can follow.
        ids = ids - first
        elsewhere = (ids < 0) | (ids >= count)
        found = torch.embedding(rows, ids.masked_fill(elsewhere, 0), padding)
        return found.masked_fill(elsewhere.unsqueeze(-1), 0)

    return b.emit("embedding", [ids, table], kernel, {"padding_idx": padding_idx})


@lowers(aten.one_hot.default)
def _one_hot(b: Builder, ids: Value, _classes: int) -> Value:
    classes = b.call(aten.arange.default, b.result.shape[-1])
    return b.cast(b.call(aten.eq.Tensor, b.reshape(ids, (*ids.shape, 1)), classes), b.result.dtype)


@lowers(aten.index_select.default)
def _index_select(b: Builder, x: Value, dim: int, index: Value) -> Value:
    if x.ndim == 0:
        return x
    index = b.reshape(index, index.shape or (1,))
    return b.emit("index_select", [x, index], b.kernel, {"axis": dim})


@lowers(aten.gather.default)
def _gather(b: Builder, x: Value, dim: int, index: Value, **_: Any) -> Value:
    if x.ndim == 0 or index.ndim == 0:
        raise Unsupported("of a tensor without dims")
    return b.emit("take_along_axis", [x, index], lambda _, x, at: x.gather(dim, at), {"axis": dim})


@lowers(aten.scatter.value)
def _scatter_value(b: Builder, x: Value, dim: int, index: Value, value: float) -> Any:
    values = b.call(aten.full.default, index.shape, value, dtype=x.dtype)
    return b.call(aten.scatter.src, x, dim, index, values)


@lowers(aten.scatter.src, aten.scatter_add.default, aten.scatter_reduce.two)
def _scatter(
    b: Builder,
    x: Value,
    dim: int,
    index: Value,
    values: Value,
    reduce: str = "sum",
    *,
    include_self: bool = True,
) -> Value:
    if x.ndim == 0 or index.ndim == 0:
        raise Unsupported("of a tensor without dims")
    for axis, size in enumerate(index.shape):
        values = narrow(b, values, axis, 0, size)
    mode = "assign" if b.target is aten.scatter.src else {"sum": "add", "prod": "mul"}.get(reduce)
    attrs = {"axis": dim, "reduce": mode or reduce, "include_self": include_self}
    return b.emit("put_along_axis", [x, index, values], b.kernel, attrs)


def _given(indices: Indices) -> tuple[list[int], list[Value]]:
    """The axes that are indexed, and their indices."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported("with a mask that picks a varying number of values")
    return list(given), list(given.values())


def _are_adjacent(axes: Sequence[int]) -> bool:
    """If so, the indices' dims take the place of these axes. Otherwise they come first."""
    return axes[-1] - axes[0] == len(axes) - 1


def _to_front(axes: Sequence[int], rank: int) -> list[int]:
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(b: Builder, x: Value, indices: Indices) -> Value:
    axes, given = _given(indices)
    first = axes[0]
    if not _are_adjacent(axes):
        x, first = b.permute(x, _to_front(axes, x.ndim)), 0
    return b.emit(
        "index",
        [x, *given],
        lambda _, x, *given: aten.index.Tensor(x, [None] * first + list(given)),
        {"axis": first},
    )


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def _index_put(b: Builder, x: Value, indices: Indices, values: Value, accumulate: bool) -> Any:
    values = b.cast(values, x.dtype)
    masks = [index for index in indices if index is not None]
    if len(masks) == 1 and masks[0].dtype == torch.bool:
        return _put_where(b, x, list(indices).index(masks[0]), masks[0], values, accumulate)
    axes, given = _given(indices)
    lookups = len(broadcast_shape(given))
    rank = lookups + x.ndim - len(axes)
    values = b.reshape(values, ((1,) * rank + values.shape)[values.ndim :])
    if _are_adjacent(axes):
        values = b.permute(values, _to_front(range(axes[0], axes[0] + lookups), rank))
    perm = _to_front(axes, x.ndim)
    x = b.permute(x, perm)
    result = b.emit(
        "index_put",
        [x, *given, values],
        lambda _, x, *rest: x.index_put(rest[:-1], rest[-1], accumulate),
        {"accumulate": accumulate},
        result=Spec(x.shape, x.dtype),
    )
    return b.permute(result, [perm.index(axis) for axis in range(x.ndim)])


def _put_where(b: Builder, x: Value, axis: int, mask: Value, values: Value, adds: bool) -> Any:
    """`x[mask] = values`, which needs no count of the positions that the mask picks."""
    trailing = x.ndim - axis - mask.ndim
    rank = axis + 1 + trailing
    sizes = ((1,) * rank + values.shape)[values.ndim :]
    if sizes[axis] == 1:
        values = b.reshape(values, sizes[:axis] + (1,) * mask.ndim + sizes[axis + 1 :])
    elif sizes[axis] == 0:
        return x
    else:
        values = _dealt(b, b.reshape(values, sizes), mask, axis, uses_all=True)
    if adds:
        values = b.call(aten.add.Tensor, x, values)
    return b.call(aten.where.self, b.reshape(mask, mask.shape + (1,) * trailing), values, x)


@lowers(aten.masked_scatter.default)
def _masked_scatter(b: Builder, x: Value, mask: Value, source: Value) -> Any:
    """A mask that picks whole rows, as of an image's tokens, moves the source row by row."""
    shape, count = b.result.shape, math.prod(source.shape)
    if count == 0:
        return b.expand(x, shape)
    mask, _ = mask.made_by("expand") or (mask, None)
    mask = b.reshape(mask, (1,) * (len(shape) - mask.ndim) + mask.shape)
    axis = len(shape)
    while axis and mask.shape[axis - 1] == 1 and count % math.prod(shape[axis - 1 :]) == 0:
        axis -= 1
    picks = b.expand(b.reshape(mask, mask.shape[:axis]), shape[:axis])
    rows = b.reshape(source, (count // math.prod(shape[axis:]), *shape[axis:]))
    return b.call(aten.where.self, mask, _dealt(b, rows, picks), x)


def _dealt(b: Builder, rows: Value, picks: Value, axis: int = 0, uses_all: bool = False) -> Any:
    """The next of the rows along `axis` at each position that is picked, and any at the others."""
    so_far = b.call(aten.cumsum.default, b.reshape(picks, (math.prod(picks.shape),)), 0)
    index = b.call(aten.clamp_min.default, b.call(aten.sub.Tensor, so_far, 1), 0)
    if uses_all:
        count = rows.shape[axis]

        def checked(_: Local, index: torch.Tensor, picked: torch.Tensor) -> torch.Tensor:
            torch._assert_async(
                picked == count, "x[mask] = values needs as many rows as the mask picks"
            )
            return index.clone()

        picked = b.call(aten.select.int, so_far, 0, -1)
        index = b.emit(
            "elementwise", [index, picked], checked, {"dtype": "int64"}, result=index.spec
        )
    return b.call(aten.index.Tensor, rows, [None] * axis + [b.reshape(index, picks.shape)])


@lowers(aten.searchsorted.Tensor)
def _search(b: Builder, edges: Value, x: Value, *, sorter: Value | None, **_: Any) -> Value:
    if sorter is not None or x.ndim == 0:
        raise Unsupported("with a sorter, or of a tensor without dims")
    shared = edges.ndim == 1
    signature = "edge, ... -> ..." if shared else "... edge, ... n -> ... n"
    rule = CustomRule(f"searchsorted[{'shared' if shared else 'rows'}]", signature, whole=["edge"])
    operands = [b.call(aten.detach.default, operand) for operand in (edges, x)]
    return b.emit(rule, operands, opaque_kernel(b.target, b.arguments))


@lowers(aten.nonzero_static.default, aten.repeat_interleave.Tensor)
def _positions(b: Builder, x: Value, **_: Any) -> Value:
    """Any element may move every position, so nothing is cut."""
    name = f"{short_name_of(b.target)}{list(x.shape)}{list(b.result.shape)}".replace(" ", "")
    return b.emit(
        replicated_rule(name, [x.spec], [b.result]), [b.call(aten.detach.default, x)], b.kernel
    )
