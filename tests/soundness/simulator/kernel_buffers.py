"""What kernels send and hold beside their operands, as docs/reference/op-notes.md states it."""

import math
from collections.abc import Mapping
from typing import Any

from tests.soundness.simulator.answer import Answer, Exchange, Placed
from tests.soundness.simulator.calls import Target
from tests.soundness.simulator.costs import busiest_bytes, busiest_shape
from tests.soundness.simulator.layout import Mesh, Placement
from tests.soundness.simulator.rules import Attrs, by_name

# By op, the dim of q that has the heads.
_ATTENTION = {"flash_attn": 2, "flashmask_attention": 2, "scaled_dot_product_attention": 1}


def _operands(target: Target, answer: Answer) -> dict[str, Any]:
    return by_name(target.rule.inputs, answer.inputs) | by_name(target.rule.outputs, answer.outputs)


def _bytes(elements: float, dtype: str) -> int:
    return math.ceil(elements) * busiest_bytes(Placed((), dtype, Placement(())), ())


def _routes(named: Mapping[str, Any], mesh: Mesh) -> tuple[int, int, float]:
    """A process's experts, the tokens that may choose them, and the share that one expert gets."""
    experts, tokens, _ = busiest_shape(named["reserve_space"], mesh)
    return experts, tokens, named["expert_id"].shape[1] / named["up"].shape[0]


def exchanges(target: Target, answer: Answer, mesh: Mesh) -> list[Exchange]:
    """The collectives that the kernel runs itself, in order."""
    if "KERNEL_COMMUNICATES" in answer.obligations and not target.is_gradient:
        sent = busiest_bytes(_operands(target, answer)["loss"], mesh)
        names = ("maximum", "sum", "picked")
        return [Exchange("KERNEL_COMMUNICATES", "ALL_REDUCE", name, sent) for name in names]
    if "BALANCE_QUERIES" in answer.obligations:
        named = _operands(target, answer)
        return [
            Exchange("BALANCE_QUERIES", "PERMUTE", name, busiest_bytes(named[name], mesh) / 2)
            for name in ("q", "out", "softmax_lse", "out_grad", "q_grad")
            if named.get(name)
        ]
    if "ROUTE_TOKENS" not in answer.obligations:
        return []
    named = _operands(target, answer)
    experts, tokens, share = _routes(named, mesh)
    listed = [Exchange("ROUTE_TOKENS", "ALL_GATHER", "counts", 8 * named["up"].shape[0])]
    backward = ("x", "combine_weights", "y_grad", "x_grad", "combine_weights_grad")
    for name in backward if target.is_gradient else ("x", "y"):
        if named[name]:
            is_weight = name.startswith("combine_weights")
            like = named["combine_weights" if is_weight else "x"]
            width = 1 if is_weight else like.shape[1]
            sent = _bytes(experts * tokens * width * share, like.dtype)
            listed.append(Exchange("ROUTE_TOKENS", "ALL_TO_ALL", name, sent))
    return listed


def _attention_scratch(target: Target, named: Mapping[str, Any], mesh: Mesh) -> int:
    head_dim, q = _ATTENTION[target.kernel_rule.op], named["q"]
    held = 4 * math.prod(busiest_shape(q, mesh)) if target.is_gradient else 0
    if q.shape[head_dim] == named["k"].shape[head_dim]:
        return held
    repeats = head_dim == 1 and (named["attn_mask"] is not None or _bytes(1, q.dtype) > 2)
    for tensor in (named["k"], named["v"]):
        shape = list(busiest_shape(tensor, mesh))
        shape[head_dim] = busiest_shape(q, mesh)[head_dim]
        held += (repeats + target.is_gradient) * _bytes(math.prod(shape), tensor.dtype)
    return held


def _expert_scratch(target: Target, answer: Answer, mesh: Mesh) -> int:
    named = _operands(target, answer)
    x, (experts, tokens, share) = named["x"], _routes(named, mesh)
    features = x.shape[1]
    activated = math.prod(named["down"].shape[1:]) // max(features, 1)
    wide_rows, activated_rows, travelling = (3, 6, 3) if target.is_gradient else (2, 2, 2)
    held = 16 * tokens * named["expert_id"].shape[1]
    held += _bytes(tokens * features * (wide_rows * share), x.dtype)
    held += _bytes(tokens * activated * (activated_rows * share), x.dtype)
    held += _bytes(tokens * features * share, "float32")
    if _bytes(1, x.dtype) < 4:
        held += 4 * math.prod(busiest_shape(x, mesh))
    if "ROUTE_TOKENS" in answer.obligations:
        held += _bytes(experts * tokens * features * (travelling * share), x.dtype)
    return held


def scratch_bytes(target: Target, attrs: Attrs, answer: Answer, mesh: Mesh) -> int:
    """What the first process's kernel holds only while it runs."""
    if target.kernel_rule.op == "moe_experts":
        return _expert_scratch(target, answer, mesh)
    if target.kernel_rule.op == "linear_cross_entropy":
        x, weight = (busiest_shape(tensor, mesh) for tensor in answer.inputs[:2])
        share = 2 / target.complete(attrs)["chunks"]
        return _bytes(math.prod(x[:-1]) * weight[0] * share, "float32")
    if target.kernel_rule.op not in _ATTENTION:
        return 0
    swapped = sum(exchange.bytes for exchange in exchanges(target, answer, mesh))
    return _attention_scratch(target, _operands(target, answer), mesh) + int(2 * swapped)
