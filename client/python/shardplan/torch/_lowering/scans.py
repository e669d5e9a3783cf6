"""Ops in which each result depends on all of one axis."""

from collections.abc import Sequence
from typing import Any

import torch

from shardplan.inference import CustomRule
from shardplan.torch._lowering.builder import Builder, Unsupported
from shardplan.torch._lowering.operators import short_name_of
from shardplan.torch._lowering.registry import lowers
from shardplan.torch._lowering.values import Value

aten = torch.ops.aten


@lowers(aten.softmax.int, aten._softmax.default, aten.log_softmax.int, aten._log_softmax.default)
def _softmax(b: Builder, x: Value, dim: int, *_: Any) -> Value:
    op, x = short_name_of(b.target), b.cast(x, b.result.dtype)
    return b.emit(op, [x], lambda _, x: getattr(x, op)(dim), {"axis": dim})


@lowers(aten.cumsum.default)
def _cumsum(b: Builder, x: Value, dim: int, **_: Any) -> Value:
    x = b.cast(x, b.result.dtype)
    return b.emit("cumsum", [x], lambda _, x: x.cumsum(dim, dtype=x.dtype), {"axis": dim})


@lowers(aten.cumprod.default, aten.logcumsumexp.default)
def _scan(b: Builder, x: Value, dim: int, **_: Any) -> Any:
    if x.ndim == 0:
        if b.target is aten.cumprod.default:
            return b.decompose()
        raise Unsupported("of a tensor without dims")
    following = x.ndim - 1 - dim % x.ndim
    dims = " ".join(["...", "scanned", *(f"d{i}" for i in range(following))])
    name = f"{short_name_of(b.target)}[{-1 - following}]"
    rule = CustomRule(name, f"{dims} -> {dims}", whole=["scanned"])
    return b.emit(rule, [b.cast(x, b.result.dtype)], b.kernel)


@lowers(aten.cummax.default, aten.cummin.default)
def _running_extreme(b: Builder, x: Value, dim: int) -> Sequence[Value | None]:
    return b.emit_many(short_name_of(b.target), [x], b.kernel, {"axis": dim}, b.results)


@lowers(aten.sort.default, aten.sort.stable)
def _sort(
    b: Builder, x: Value, dim: int, descending: bool, stable: bool | None = None
) -> Sequence[Value | None]:
    # Always stable, so that ties do not depend on the shape of a shard.
    return b.emit_many(
        "argsort",
        [x],
        lambda _, x: x.sort(stable=True, dim=dim, descending=descending),
        {"axis": dim, "descending": descending, "stable": True},
        b.results,
    )


@lowers(aten.topk.default)
def _topk(
    b: Builder, x: Value, k: int, dim: int, largest: bool, ordered: bool
) -> Sequence[Value | None]:
    if k == 0:
        raise Unsupported("with k=0")
    # Always sorted, so that processes with the same row agree on the order.
    attrs = {"k": k, "axis": dim, "largest": largest}
    return b.emit_many("topk", [x], lambda _, x: x.topk(k, dim, largest), attrs, b.results)
