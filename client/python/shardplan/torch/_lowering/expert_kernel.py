"""Runs some of a mixture's experts on some of the tokens, forward and backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplan.torch._lowering.expert_routes import Routes
from shardplan.torch._lowering.kernel import widened

Activation = Callable[[Tensor], Tensor]


def run_experts(activate: Activation, routes: Routes, *operands: Tensor | None) -> Tensor:
    """What the experts that the routes reach add to each token.

    Args:
        operands: The tokens; the two stacks of matrices, each [experts, in, out]; the routes'
            weights; and the two stacks of biases, or None.
    """
    y: Tensor = _Experts.apply(activate, routes, torch.is_grad_enabled(), *operands)
    return y


def _affine(rows: Tensor, matrices: Tensor, biases: Tensor | None, expert: int) -> Tensor:
    product = rows @ matrices[expert]
    return product if biases is None else product.add_(biases[expert])


def _accumulator(x: Tensor) -> Tensor:
    return x.new_zeros(x.shape, dtype=widened(x.dtype))


class _Experts(torch.autograd.Function):
    """Of all intermediate results, it saves only the first products, as many as the plan counts.

    If more routes come, the gradient makes their products again.
    """

    @staticmethod
    def forward(
        ctx: Any, activate: Activation, routes: Routes, saves: bool, *operands: Any
    ) -> Tensor:
        x, up, down, weights, up_bias, down_bias = operands
        ctx.activate, ctx.routes = activate, routes
        products: list[Tensor | None] = []
        room = routes.planned if saves else 0

        def compute(expert: int, rows: Tensor) -> list[Tensor]:
            nonlocal room
            product = _affine(rows, up, up_bias, expert)
            fits = len(rows) <= room
            room -= len(rows) if fits else 0
            products.append(product if fits else None)
            return [_affine(activate(product).to(down.dtype), down, down_bias, expert)]

        y = _accumulator(x)

        def combine(at: Tensor, rows: Tensor) -> None:
            y.index_add_(0, at // weights.shape[1], (rows * weights.take(at)[:, None]).to(y.dtype))

        routes.visit([x], compute, [combine])
        ctx.save_for_backward(*operands, *products)
        return y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        x, up, down, weights, up_bias, down_bias, *saved = ctx.saved_tensors
        needs, products = ctx.needs_input_grad[3:], iter(saved)
        stacks = ((up, needs[1]), (down, needs[2]), (up_bias, needs[4]), (down_bias, needs[5]))
        up_grad, down_grad, up_bias_grad, down_bias_grad = (
            torch.zeros_like(stack) if needed else None for stack, needed in stacks
        )

        def compute(expert: int, rows: Tensor, shares: Tensor, y_grad: Tensor) -> list[Tensor]:
            if (product := next(products)) is None:
                product = _affine(rows, up, up_bias, expert)
            with torch.enable_grad():
                raised = product.detach().requires_grad_()
                activated = ctx.activate(raised).to(down.dtype)
            # Weighted only afterwards, so that it also gives the weights' gradient.
            activated_grad = y_grad @ down[expert].T
            shares_grad = (activated_grad * activated).sum(1)
            if down_bias is not None:
                shares_grad += y_grad @ down_bias[expert]
            (raised_grad,) = torch.autograd.grad(
                activated, raised, activated_grad.mul_(shares[:, None])
            )
            for given, result_grad, matrices_grad, biases_grad in (
                (rows, raised_grad, up_grad, up_bias_grad),
                (activated, y_grad.mul_(shares[:, None]), down_grad, down_bias_grad),
            ):
                if matrices_grad is not None:
                    matrices_grad[expert].addmm_(given.T, result_grad)
                if biases_grad is not None:
                    biases_grad[expert] += result_grad.sum(0)
            return [raised_grad @ up[expert].T, shares_grad.to(shares.dtype)]

        x_grad, weights_grad = _accumulator(x), weights.new_zeros(weights.shape)

        def add_to_x(at: Tensor, rows: Tensor) -> None:
            x_grad.index_add_(0, at // weights.shape[1], rows.to(x_grad.dtype))

        def set_weights(at: Tensor, values: Tensor) -> None:
            weights_grad.view(-1).index_copy_(0, at, values)

        takers = add_to_x if needs[0] else None, set_weights if needs[3] else None
        ctx.routes.visit([x, weights.flatten(), gradients[0]], compute, takers)
        found = x_grad.to(x.dtype), up_grad, down_grad, weights_grad, up_bias_grad, down_bias_grad
        return None, None, None, *found
