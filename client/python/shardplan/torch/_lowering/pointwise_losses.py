"""Losses with a term per element.

Their decompositions have other gradients at the edges: NaN, for a probability that rounds to 1.
"""

from typing import Any

import torch

from shardplan.torch._lowering.builder import Builder
from shardplan.torch._lowering.registry import lowers
from shardplan.torch._lowering.values import Call, Spec, Value, broadcast_shape, dtype_name

aten = torch.ops.aten

_UNREDUCED = 0
_REDUCTIONS = {1: aten.mean.default, 2: aten.sum.default}


@lowers(
    *(aten.binary_cross_entropy.default, aten.binary_cross_entropy_with_logits.default),
    *(aten.mse_loss.default, aten.smooth_l1_loss.default, aten.huber_loss.default),
    aten.soft_margin_loss.default,
)
def _loss(b: Builder, x: Value, *rest: Any) -> Any:
    target: Any = b.target
    args: list[Any] = [x, *rest]
    position = [argument.name for argument in target._schema.arguments].index("reduction")
    reduction, args[position] = args[position], _UNREDUCED
    call = Call(args, {})
    attrs = {"dtype": dtype_name(b.result.dtype)}
    result = Spec(broadcast_shape(call.operands), b.result.dtype)
    terms = b.emit("elementwise", call.operands, call.kernel(target), attrs, result=result)
    return terms if reduction == _UNREDUCED else b.call(_REDUCTIONS[reduction], terms)
