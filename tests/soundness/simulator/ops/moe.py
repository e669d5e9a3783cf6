"""Mixtures of experts."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tests.soundness.simulator.draw import Draw
from tests.soundness.simulator.layout import Shape
from tests.soundness.simulator.op import Arithmetic, Drawn, Gradient, Kernel, Op
from tests.soundness.simulator.process import Process
from tests.soundness.simulator.rules import Attrs
from tests.soundness.simulator.values import PROBABILITIES, indices


def _combine(x: Tensor, weights: Tensor, scatter_index: Tensor) -> Tensor:
    if weights.shape != scatter_index.shape:
        raise ValueError("the weights do not match the indices")
    return (x[scatter_index] * weights[..., None]).sum(1)


def _draw_combine(d: Draw) -> Drawn:
    routes = (d.size(8), d.size(4))
    return [(d.size(8), d.size(6)), routes, routes], {}


def _dispatch(
    x: Tensor, gates: Tensor, corr_bias: Tensor | None, *, k: int, capacity: int, use_pad: bool
) -> tuple[Tensor, ...]:
    """Experts fill with first choices, then second ones; a route past capacity has weight 0."""
    tokens, experts = gates.shape
    expert_id = (gates if corr_bias is None else gates + corr_bias).topk(k).indices
    routes = expert_id.T.flatten()
    arrivals = functional.one_hot(routes, experts)
    slot = (arrivals.cumsum(0) * arrivals).sum(1) - 1
    fits = slot < capacity
    # Padded, every expert has `capacity` rows; otherwise the rows in use are packed together.
    widths = torch.full((experts,), capacity) if use_pad else arrivals.sum(0).clamp(max=capacity)
    rows = ((widths.cumsum(0) - widths)[routes] + slot) * fits
    y = x.new_zeros(experts * capacity if use_pad else tokens * k, x.shape[1])
    y = y.index_add(0, rows, x.repeat(k, 1) * fits[:, None])
    return (
        y.unflatten(0, (experts, capacity)) if use_pad else y,
        gates.gather(1, expert_id) * fits.reshape(k, tokens).T,
        rows.reshape(k, tokens),
        arrivals.sum(0).cumsum(0),
        expert_id,
    )


def _dispatch_grad(
    weights: Tensor, scatter_index: Tensor, expert_id: Tensor, y_grad: Tensor, weights_grad: Tensor
) -> tuple[Tensor, Tensor]:
    fits = (weights > 0).double()
    gates_grad = weights.new_zeros(len(weights), len(y_grad))
    return (
        _combine(y_grad.flatten(0, 1), fits, scatter_index.T),
        gates_grad.scatter(1, expert_id, weights_grad * fits),
    )


def _flat_dispatch(
    x: Tensor, gates: Tensor, corr_bias: Tensor | None, *, k: int, capacity: int, use_pad: bool
) -> tuple[Tensor, ...]:
    y, *routes = _dispatch(x, gates, corr_bias, k=k, capacity=capacity, use_pad=use_pad)
    return y.flatten(0, -2), *routes


def _flat_dispatch_grad(*operands: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    weights, scatter_index, expert_id, y_grad, weights_grad = operands
    by_expert = y_grad.unflatten(0, (len(y_grad) // capacity, capacity))
    return _dispatch_grad(weights, scatter_index, expert_id, by_expert, weights_grad)


def _before_dispatch(shapes: Mapping[str, Any], attrs: Attrs) -> dict[str, Shape]:
    tokens, (*slots, hidden) = shapes["combine_weights"][0], shapes["y_grad"]
    return {"x": (tokens, hidden), "gate_logits": (tokens, math.prod(slots) // attrs["capacity"])}


def _draw_dispatch(d: Draw) -> Drawn:
    tokens, experts = d.size(8), d.size(4)
    shapes = [(tokens, d.size(6)), (tokens, experts), d.optional("corr_bias", (experts,))]
    # Without padding, no operand of the gradient op tells the number of experts.
    use_pad = d.is_gradient or d.flag(0.7)
    return shapes, {"k": d.size(experts), "capacity": d.size(6), "use_pad": use_pad}


def _per_expert(width: int, choices: int, experts: int) -> int:
    return math.ceil(width * choices / experts)


def _experts(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    expert_id: Tensor,
    weights: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    *,
    process: Process,
    transpose_weight: bool,
    input_shapes: list[Shape],
) -> tuple[Tensor, Tensor]:
    """Runs each expert on every token, and weighs the results."""
    if transpose_weight:
        up, down = up.mT, down.mT
    own_experts = torch.arange(len(up)) + (process.lookup_offset("up", 0) or 0)
    shares = (weights * (expert_id == own_experts[:, None, None])).sum(-1, keepdim=True)
    raised = x @ up + (0 if up_bias is None else up_bias[:, None])
    # A stand-in for the activation, which may mix a whole row.
    activated = raised[..., : down.shape[1]].sin() * raised.cos().sum(-1, keepdim=True)
    lowered = activated @ down + (0 if down_bias is None else down_bias[:, None])
    reserved = _per_expert(up.shape[2], expert_id.shape[1], experts=input_shapes[1][0])
    return (lowered * shares).sum(0), x.new_zeros(len(up), len(x), reserved)


def _draw_experts(d: Draw) -> Drawn:
    tokens, features, experts, activated = d.size(8), d.size(4), d.size(6), d.size(3)
    raised, routes = activated * d.pick(1, 2), (tokens, d.size(experts))
    up, down = (experts, features, raised), (experts, activated, features)
    if transposed := d.flag():
        up, down = (experts, raised, features), (experts, features, activated)
    biases = d.optional("up_bias", (experts, raised)), d.optional("down_bias", (experts, features))
    return [(tokens, features), up, down, routes, routes, *biases], {"transpose_weight": transposed}


def _experts_points(shapes: Mapping[str, Any], attrs: Attrs) -> int:
    """Each route meets both matrices of one expert, and all experts get as many routes."""
    features, (experts, tokens, _) = shapes["x"][1], shapes["reserve_space"]
    width = (math.prod(shapes["up"][1:]) + math.prod(shapes["down"][1:])) // features
    share = _per_expert(width, shapes["expert_id"][1], experts=attrs["input_shapes"][1][0])
    return experts * tokens * features * share


def _dispatching(kernel: Kernel, gradient: Kernel) -> Op:
    return Op(
        kernel,
        _draw_dispatch,
        {"gate_logits": PROBABILITIES},
        output_dtypes={"scatter_index": "int32", "expert_offset": "int64", "expert_id": "int32"},
        gradient=Gradient(gradient, recover=_before_dispatch),
    )


_COMBINE = Op(_combine, _draw_combine, {"scatter_index": indices(lambda c: c.shapes["x"][0])})

OPS = {
    "moe_combine": _COMBINE,
    "moe_combine_auto": _COMBINE,
    "moe_experts": Op(
        _experts,
        _draw_experts,
        {"expert_id": indices(lambda c: c.shapes["up"][0])},
        arithmetic=Arithmetic(_experts_points, ("x", "up")),
    ),
    "moe_gate_dispatch": _dispatching(_flat_dispatch, _flat_dispatch_grad),
    "moe_gate_dispatch_auto": _dispatching(_dispatch, _dispatch_grad),
}
