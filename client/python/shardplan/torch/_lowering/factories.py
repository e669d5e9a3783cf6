"""Ops that make a tensor without reading one. A graph has no such nodes, only inputs."""

from typing import Any

import torch

from shardplan.torch._lowering.builder import Builder
from shardplan.torch._lowering.registry import lowers
from shardplan.torch._lowering.values import Value

aten = torch.ops.aten


def filled(b: Builder, value: complex) -> Value:
    """The result of the op that is being lowered, as a view of one number."""
    number = b.constant(torch.full((), value, dtype=b.result.dtype))
    return b.expand(number, b.result.shape)


# Processes must agree even on what is left uninitialized.
@lowers(
    *(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default),
    *(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default),
    *(aten.empty_strided.default, aten.new_empty_strided.default, aten.empty_permuted.default),
)
def _zeros(b: Builder, *_: Any, **__: Any) -> Value:
    return filled(b, 0)


@lowers(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def _ones(b: Builder, *_: Any, **__: Any) -> Value:
    return filled(b, 1)


@lowers(
    *(aten.full.default, aten.full_like.default, aten.new_full.default),
    *(aten.fill.Scalar, aten.scalar_tensor.default),
)
def _full(b: Builder, *args: Any, **_: Any) -> Value:
    return filled(b, args[-1])


@lowers(aten.fill.Tensor)
def _fill(b: Builder, x: Value, value: Value) -> Value:
    return b.expand(b.cast(value, x.dtype), x.shape)


@lowers(
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
    *(aten.linspace.default, aten.logspace.default, aten.hann_window.default),
    *(aten.hann_window.periodic, aten.tril_indices.default, aten.triu_indices.default),
)
def _sequence(b: Builder, *args: Any, **kwargs: Any) -> Value:
    return b.constant(b.target(*args, **kwargs | {"dtype": b.result.dtype}, device="cpu"))


@lowers(aten.eye.default, aten.eye.m)
def _eye(b: Builder, *_: Any, **__: Any) -> Value:
    rows, columns = (b.call(aten.arange.default, size) for size in b.result.shape)
    diagonal = b.call(aten.eq.Tensor, b.reshape(rows, (*rows.shape, 1)), columns)
    return b.cast(diagonal, b.result.dtype)
