"""Finds the part of each result that belongs to one rank's rows.

Sizes alone do not tell, since a length may happen to equal a width. So the call is traced once more
with twice the rows, and once with each padded length at its shortest, to see which dims follow.
"""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from shardplan.errors import InvalidArgumentError
from shardplan.torch._arguments import Arguments, Shape
from shardplan.torch._lowering.kernel import Block
from shardplan.torch._rewriting.draft import Draft
from shardplan.torch._rewriting.results import NotKept, result_name
from shardplan.torch._rows import Joined
from shardplan.torch._tracing.trace import Capture

_Axis = frozenset[tuple[str, int]]
"""The dims of arguments, by field, that have the same size as each other on every rank."""


class _Dim(NamedTuple):
    """Its size is that of the axis that it follows, if any, plus `extra`."""

    axis: _Axis | None
    extra: int


_Layout = Mapping[int, Sequence[_Dim] | None]
"""By leaf. None for a result whose size follows the batch's in some other way."""


class ResultRows:
    """What it learns of a call holds for all that differ only in their sizes. It sends nothing."""

    def __init__(self) -> None:
        self._layouts: dict[Hashable, _Layout] = {}

    def blocks(
        self, joined: Joined, captured: Capture, capture: Callable[[Arguments], Capture]
    ) -> dict[int, Sequence[Block] | NotKept]:
        """By leaf, each rank's. A result that has no rows goes whole to every rank."""
        shapes, (rows, axes) = captured.result_shapes, _axes(joined)
        key = frozenset(joined.whole.plain.items()), frozenset(axes), tuple(shapes)
        layout = self._layouts.get(key)
        if layout is None or not _fits(layout, shapes, rows, axes):
            layout = self._layouts[key] = _learn(joined, captured, rows, axes, capture)
        blocks: dict[int, Sequence[Block] | NotKept] = {}
        for index, shape in shapes.items():
            dims = layout[index]
            if dims is None:
                blocks[index] = NotKept(
                    result_name(captured.trace(()), index),
                    f"With a batch per rank, nothing tells which part of its {list(shape)} is one "
                    "rank's. Return it with one dim for the rows",
                )
            else:
                blocks[index] = _blocks(shape, dims, rows, axes)
        return blocks


def _axes(joined: Joined) -> tuple[_Axis, dict[_Axis, Sequence[int]]]:
    """That of the rows, and each with its size on each rank."""
    padded: dict[tuple[int, ...], set[tuple[str, int]]] = {}
    for field, blocks in joined.blocks.items():
        for dim, sizes in enumerate(zip(*(block.shape for block in blocks), strict=True)):
            if dim and len(set(sizes)) > 1:
                padded.setdefault(sizes, set()).add((field, dim))
    rows = frozenset((field, 0) for field in joined.blocks)
    return rows, {rows: joined.counts} | {frozenset(x): sizes for sizes, x in padded.items()}


def _size(axis: _Axis | None, rows: _Axis, axes: Mapping[_Axis, Sequence[int]]) -> int:
    return 0 if axis is None else sum(axes[axis]) if axis == rows else max(axes[axis])


def _fits(
    layout: _Layout, shapes: Mapping[int, Shape], rows: _Axis, axes: Mapping[_Axis, Sequence[int]]
) -> bool:
    """Beside the rows, a dim that follows no axis may follow a length that all ranks share."""
    return all(
        len(dims) == len(shapes[index])
        and all(
            size == _size(axis, rows, axes) + extra
            or (axis is None and any(dim.axis == rows for dim in dims))
            for size, (axis, extra) in zip(shapes[index], dims, strict=True)
        )
        for index, dims in layout.items()
        if dims is not None
    )


def _learn(
    joined: Joined,
    captured: Capture,
    rows: _Axis,
    axes: Mapping[_Axis, Sequence[int]],
    capture: Callable[[Arguments], Capture],
) -> _Layout:
    shapes = captured.result_shapes
    layout = {index: [_Dim(None, size) for size in shape] for index, shape in shapes.items()}
    for axis, sizes in axes.items():
        if axis == rows and not (shapes and len(sizes) > 1):
            continue
        given = {field: list(x.shape) for field, x in joined.whole.tensors.items()}
        for field, dim in axis:
            given[field][dim] = 2 * given[field][dim] if axis == rows else min(sizes)
        size = _size(axis, rows, axes)
        change, probed = size if axis == rows else min(sizes) - size, None
        with contextlib.suppress(Exception):  # The model may take only one size.
            call = joined.whole.outline({field: tuple(x) for field, x in given.items()})
            probed = capture(call)
        if probed is not None and axis != rows:
            _check_counts_from_start(captured, probed, min(axis)[0])
        for index, dims in list(layout.items()):
            before, after = shapes[index], probed.result_shapes.get(index, ()) if probed else ()
            moved = [dim for dim, (x, y) in enumerate(zip(before, after, strict=False)) if x != y]
            is_plain = len(before) == len(after) and all(
                after[dim] - before[dim] == change and dims[dim].axis is None for dim in moved
            )
            if not is_plain or (
                axis == rows and [before[dim] for dim in moved] not in ([], [size])
            ):
                del layout[index]
            for dim in moved:
                dims[dim] = _Dim(axis, before[dim] - size)
    return {index: layout.get(index) for index in shapes}


def _check_counts_from_start(padded: Capture, shortest: Capture, field: str) -> None:
    """What is taken from the end, as by `hidden[:, -1]`, would be a shorter rank's padding."""
    traced, probed = padded.trace(()), shortest.trace(())
    twins = {node.outputs[0]: node for node in Draft.of(probed).nodes}
    given = set(traced.arguments)
    for node in Draft.of(traced).nodes:
        if given.isdisjoint(node.inputs):
            continue
        given.update(filter(None, node.outputs))
        operand, twin = node.inputs[0], twins.get(node.outputs[0])
        if node.op not in ("slice", "strided_slice") or operand not in probed.specs:
            continue
        for at, (dim, start) in enumerate(
            zip(node.attrs["axes"], node.attrs["starts"], strict=True)
        ):
            dim = int(dim)
            size, other = traced.specs[operand].shape[dim], probed.specs[operand].shape
            starts = twin.attrs.get("starts", ()) if twin else ()
            stays = start >= 0 and starts[at : at + 1] == (
                min((int(start), *other[dim : dim + 1])),
            )
            if start and other[dim : dim + 1] != (size,) and not stays:
                raise InvalidArgumentError(
                    f"{field}: differs in length between the ranks, but the model counts from the "
                    f"end of it in {node.outputs[0]!r}, and would find padding there. Pad it to "
                    "one length yourself"
                )


def _blocks(
    shape: Shape, dims: Sequence[_Dim], rows: _Axis, axes: Mapping[_Axis, Sequence[int]]
) -> list[Block]:
    if all(dim.axis != rows for dim in dims):
        return [Block((0,) * len(shape), shape, shape)] * len(axes[rows])
    starts = list(itertools.accumulate(axes[rows], initial=0))
    return [
        Block(
            tuple(starts[rank] if axis == rows else 0 for axis, _ in dims),
            tuple(
                size if axis is None else max(axes[axis][rank] + extra, 0)
                for size, (axis, extra) in zip(shape, dims, strict=True)
            ),
            shape,
        )
        for rank in range(len(axes[rows]))
    ]
