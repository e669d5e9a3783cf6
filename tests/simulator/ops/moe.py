"""Mixture-of-experts routing."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tests.simulator.draw import Draw
from tests.simulator.layout import Shape
from tests.simulator.op import Drawn, Gradient, Op
from tests.simulator.rules import Attrs
from tests.simulator.values import PROBABILITIES, indices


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


def _before_dispatch(shapes: Mapping[str, Any], _: Attrs) -> dict[str, Shape]:
    tokens, (experts, _, hidden) = shapes["combine_weights"][0], shapes["y_grad"]
    return {"x": (tokens, hidden), "gate_logits": (tokens, experts)}


def _draw_dispatch(d: Draw) -> Drawn:
    tokens, experts = d.size(8), d.size(4)
    shapes = [(tokens, d.size(6)), (tokens, experts), d.optional("corr_bias", (experts,))]
    # Without padding, no operand of the gradient op tells the number of experts.
    use_pad = d.is_gradient or d.flag(0.7)
    return shapes, {"k": d.size(experts), "capacity": d.size(6), "use_pad": use_pad}


OPS = {
    "moe_combine_auto": Op(
        _combine, _draw_combine, {"scatter_index": indices(lambda c: c.shapes["x"][0])}
    ),
    "moe_gate_dispatch_auto": Op(
        _dispatch,
        _draw_dispatch,
        {"gate_logits": PROBABILITIES},
        output_dtypes=dict.fromkeys(("scatter_index", "expert_offset", "expert_id"), "int64"),
        gradient=Gradient(_dispatch_grad, recover=_before_dispatch),
    ),
}
