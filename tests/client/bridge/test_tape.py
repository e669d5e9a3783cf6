"""A tape serves later calls only if nothing in it is particular to the first one."""

import pytest
import torch

from shardplan.torch._runtime.tape import Tape

X, Y = torch.randn(2, 3, 3), torch.randn(3, 3)


def product(x, y):
    return x @ y.mT


def record(kernel, x, y):
    tape = Tape()
    tape.record(lambda given: [kernel(*given)], [x, y], differentiated=[0, 1], handed_back=[0, 1])
    return tape


@pytest.mark.parametrize(
    "kernel",
    [product, torch.mul, lambda x, y: x[1] @ y, lambda x, y: x * y.expand(2, 3, 3).mT],
    ids=["folded and transposed", "whole", "sliced", "expanded"],
)
def test_a_tape_gives_the_gradients_of_other_operands(kernel):
    tape = record(kernel, X, Y)
    assert tape.is_reusable
    x, y = torch.randn(3, 3, 2).permute(2, 0, 1), torch.randn(3, 3).mT
    leaves = [x.clone().requires_grad_(), y.clone().requires_grad_()]
    result = kernel(*leaves)
    seed = torch.randn_like(result)
    found = tape.gradients({0: x, 1: y}, {2: seed}, [0, 1])
    torch.testing.assert_close(found, torch.autograd.grad(result, leaves, seed))


@pytest.mark.parametrize(
    ("kernel", "x", "y"),
    [
        pytest.param(lambda x, y: (x * y).exp(), X, Y, id="it keeps a tensor of its own"),
        pytest.param(torch.mul, Y, Y, id="either operand could be the saved one"),
        pytest.param(product, X, torch.ones(()).expand(3, 3), id="a transpose looks like none"),
    ],
)
def test_a_tape_is_not_reusable_if(kernel, x, y):
    assert not record(kernel, x, y).is_reusable
