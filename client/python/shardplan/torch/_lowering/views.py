"""Ops that regroup, reorder or repeat a tensor's dims."""

from collections.abc import Sequence
from typing import Any

import torch

from shardplan.inference import CustomRule
from shardplan.torch._lowering.builder import Builder, Unsupported
from shardplan.torch._lowering.registry import lowers
from shardplan.torch._lowering.values import Value

aten = torch.ops.aten


@lowers(aten.view.default)
def _view(b: Builder, x: Value, shape: Sequence[int]) -> Value:
    if x.shape == b.result.shape:
        return x
    if earlier := x.made_by("reshape"):
        return b.reshape(earlier[0], b.result.shape)
    if -1 in shape:  # So that equal calls merge, however they are spelled.
        return b.reshape(x, b.result.shape)
    return b.emit(
        "reshape", [x], lambda local, x: x.reshape(local.outputs[0].shape), {"shape": shape}
    )


@lowers(
    *(aten._unsafe_view.default, aten._reshape_alias.default, aten.view_copy.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default),
)
def _regroup(b: Builder, x: Value, *_: Any) -> Value:
    return b.reshape(x, b.result.shape)


@lowers(aten.permute.default, aten.permute_copy.default)
def _permute(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    perm = [dim % x.ndim for dim in dims]
    if perm == sorted(perm):
        return x
    if earlier := x.made_by("transpose"):
        source, attrs = earlier
        return b.permute(source, [attrs["perm"][dim] for dim in perm])
    return b.emit("transpose", [x], lambda _, x: x.permute(perm), {"perm": perm})


@lowers(aten.transpose.int, aten.t.default)
def _transpose(b: Builder, x: Value, first: int = 0, second: int = -1) -> Value:
    perm = list(range(x.ndim))
    if perm:
        perm[first], perm[second] = perm[second], perm[first]
    return b.permute(x, perm)


@lowers(aten.expand.default)
def _expand(b: Builder, x: Value, *_: Any, **__: Any) -> Value:
    shape = b.result.shape
    if x.shape == shape:
        return x
    if earlier := x.made_by("expand"):
        return b.expand(earlier[0], shape)
    return b.emit(
        "expand", [x], lambda local, x: x.expand(local.outputs[0].shape), {"shape": shape}
    )


@lowers(aten.repeat.default)
def _repeat(b: Builder, x: Value, repeats: Sequence[int]) -> Value:
    # Repeating a dim of size 1 is expanding it, which leaves it free to be cut.
    sizes = (1,) * (len(repeats) - x.ndim) + x.shape
    tiles = [1 if size == 1 else times for size, times in zip(sizes, repeats, strict=True)]
    if max(tiles, default=1) > 1:
        x = b.call(aten.tile.default, x, tiles)
    return b.expand(x, b.result.shape)


@lowers(aten.tile.default)
def _tile(b: Builder, x: Value, repeats: Sequence[int]) -> Value:
    return b.emit("tile", [x], b.kernel, {"repeat_times": repeats})


@lowers(aten.view.dtype)
def _reinterpret(b: Builder, x: Value, dtype: torch.dtype) -> Value:
    if dtype.itemsize != x.dtype.itemsize:
        raise Unsupported("to a dtype of another size")
    x = b.call(aten.detach.default, x)
    return b.emit_elementwise([x], lambda _, x: x.view(dtype))


@lowers(aten.view_as_complex.default)
def _as_complex(b: Builder, pairs: Value) -> Value:
    rule = CustomRule("view_as_complex", "... pair -> ...")
    return b.emit(rule, [pairs], lambda _, x: torch.complex(*x.unbind(-1)))


@lowers(aten.view_as_real.default)
def _as_pairs(b: Builder, x: Value) -> Value:
    rule = CustomRule("view_as_real", "... -> ... pair", sizes={"pair": 2})
    return b.emit(rule, [x], lambda _, x: torch.view_as_real(x.resolve_conj()))
