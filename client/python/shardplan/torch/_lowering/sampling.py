"""Ops that draw a random number per element."""

from collections.abc import Sequence
from typing import Any

import torch

from shardplan.torch._lowering.builder import Builder, Unsupported
from shardplan.torch._lowering.factories import filled
from shardplan.torch._lowering.kernel import Kernel, Local
from shardplan.torch._lowering.registry import lowers
from shardplan.torch._lowering.values import Spec, Value

aten = torch.ops.aten


@lowers(aten.native_dropout.default)
def _dropout(b: Builder, x: Value, p: float, train: bool | None) -> Sequence[Value]:
    if p == 0 or train is False:
        return x, b.call(aten.ones.default, x.shape, dtype=torch.bool)

    def kernel(_: Local, x: torch.Tensor) -> Sequence[torch.Tensor]:
        out, mask = torch.native_dropout(x, p, True)
        return out, mask.view(torch.uint8) if mask.dtype == torch.bool else mask.to(torch.uint8)

    attrs = {"p": p, "mode": "upscale_in_train"}
    out, mask = b.emit_many("dropout", [x], kernel, attrs, [x.spec, Spec(x.shape, torch.uint8)])
    assert out is not None and mask is not None
    return out, b.cast(mask, torch.bool)


def _sample(b: Builder, operands: Sequence[Value], kernel: Kernel, generator: object) -> Value:
    if generator is not None:
        raise Unsupported("with a generator of its own")
    return b.emit_elementwise(operands, kernel, random=True)


@lowers(aten.rand.default, aten.rand_like.default)
def _uniform(b: Builder, *_: Any, **__: Any) -> Any:
    return b.call(aten.uniform.default, filled(b, 0))


@lowers(aten.randn.default, aten.randn_like.default)
def _normal(b: Builder, *_: Any, **__: Any) -> Any:
    return b.call(aten.normal_functional.default, filled(b, 0))


@lowers(
    *(aten.randint.default, aten.randint.low),
    *(aten.randint_like.default, aten.randint_like.low_dtype),
)
def _integers(b: Builder, *args: Any, **_: Any) -> Value:
    bounds = [arg for arg in args if isinstance(arg, int)]
    low, high = [0, *bounds][-2:]
    return _sample(b, [filled(b, 0)], lambda _, x: torch.randint_like(x, low, high), None)


@lowers(
    *(aten.uniform.default, aten.normal_functional.default, aten.bernoulli.p),
    *(aten.exponential.default, aten.cauchy.default, aten.log_normal.default),
)
def _overwrite(b: Builder, _shaped_like: Value, *args: Any, generator: object) -> Value:
    target = b.target
    return _sample(b, [filled(b, 0)], lambda _, x: target(x.contiguous(), *args), generator)


@lowers(aten.bernoulli.default, aten.poisson.default)
def _draw_at_rates(b: Builder, rates: Value, generator: object) -> Value:
    rates = b.call(aten.detach.default, rates)
    return _sample(b, [rates], b.kernel, generator)
