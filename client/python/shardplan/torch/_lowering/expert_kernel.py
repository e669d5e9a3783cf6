"""Runs some of a mixture's experts on some of the tokens, forward and backward."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplan.torch._lowering.kernel import widened

Activation = Callable[[Tensor], Tensor]


def run_experts(activate: Activation, expert_ids: Tensor, *operands: Tensor | None) -> Tensor:
    """What these experts add to each token. Routes to ids outside of them are skipped.

    Args:
        expert_ids: [tokens, k], counted from the first of these experts.
        operands: The tokens; the two stacks of matrices, each [experts, in, out]; the routes'
            weights; and the two stacks of biases, or None.
    """
    y: Tensor = _Experts.apply(activate, expert_ids, *operands)
    return y


def _routes_by_expert(expert_ids: Tensor, experts: int) -> list[tuple[int, Tensor]]:
    """Each expert that has routes, and their positions among the flattened ids."""
    ids, order = expert_ids.flatten().sort(stable=True)
    bounds = torch.searchsorted(ids, torch.arange(experts + 1, device=ids.device)).tolist()
    spans = enumerate(itertools.pairwise(bounds))
    return [(expert, order[start:end]) for expert, (start, end) in spans if start < end]


def _affine(rows: Tensor, matrices: Tensor, biases: Tensor | None, expert: int) -> Tensor:
    product = rows @ matrices[expert]
    return product if biases is None else product + biases[expert]


def _accumulator(x: Tensor) -> Tensor:
    return torch.zeros_like(x, dtype=widened(x.dtype))


class _Experts(torch.autograd.Function):
    """Of all intermediate results, it saves only what the plan counts: the first products."""

    @staticmethod
    def forward(ctx: Any, activate: Activation, expert_ids: Tensor, *operands: Any) -> Tensor:
        x, up, down, weights, up_bias, down_bias = operands
        ctx.activate, ctx.routes = activate, _routes_by_expert(expert_ids, len(up))
        y, products = _accumulator(x), []
        for expert, routes in ctx.routes:
            tokens = routes // expert_ids.shape[1]
            products.append(_affine(x[tokens], up, up_bias, expert))
            rows = _affine(activate(products[-1]).to(down.dtype), down, down_bias, expert)
            y.index_add_(0, tokens, (rows * weights.take(routes)[:, None]).to(y.dtype))
        ctx.save_for_backward(*operands, *products)
        return y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        x, up, down, weights, up_bias, down_bias, *products = ctx.saved_tensors
        x_grad, weights_grad = _accumulator(x), weights.new_zeros(weights.shape)
        needs = ctx.needs_input_grad
        stacks = ((up, needs[3]), (down, needs[4]), (up_bias, needs[6]), (down_bias, needs[7]))
        up_grad, down_grad, up_bias_grad, down_bias_grad = (
            torch.zeros_like(stack) if needed else None for stack, needed in stacks
        )
        for (expert, routes), product in zip(ctx.routes, products, strict=True):
            tokens, shares = routes // weights.shape[1], weights.take(routes)[:, None]
            with torch.enable_grad():
                raised = product.detach().requires_grad_()
                activated = ctx.activate(raised).to(down.dtype)
            y_grad = gradients[0][tokens]
            # Weighted only afterwards, so that it also gives the weights' gradient.
            activated_grad = y_grad @ down[expert].T
            shares_grad = (activated_grad * activated).sum(1)
            if down_bias is not None:
                shares_grad += y_grad @ down_bias[expert]
            weights_grad.view(-1)[routes] = shares_grad.to(weights.dtype)
            (raised_grad,) = torch.autograd.grad(
                activated, raised, (activated_grad * shares).to(activated.dtype)
            )
            x_grad.index_add_(0, tokens, (raised_grad @ up[expert].T).to(x_grad.dtype))
            for rows, rows_grad, matrices_grad, biases_grad in (
                (x[tokens], raised_grad, up_grad, up_bias_grad),
                (activated, (y_grad * shares).to(down.dtype), down_grad, down_bias_grad),
            ):
                if matrices_grad is not None:
                    torch.mm(rows.T, rows_grad, out=matrices_grad[expert])
                if biases_grad is not None:
                    biases_grad[expert] = rows_grad.sum(0)
        x_grad = x_grad.to(x.dtype)
        return None, None, x_grad, up_grad, down_grad, weights_grad, up_bias_grad, down_bias_grad
