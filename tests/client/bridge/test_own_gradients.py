"""Kernels with gradients of their own agree with autograd, and need no more memory than planned."""

import copy

import pytest
import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaRMSNorm, rotate_half

from tests.client.bridge import layers
from tests.client.bridge.kernels import WholeRun
from tests.client.bridge.memory import Memory
from tests.client.bridge.traces import trace

SHAPE = (64, 128)


def rms_norm():
    return layers.each_on(SHAPE, LlamaRMSNorm(SHAPE[1]))


def rotary():
    def calls(m):
        return [m.x * m.cos + rotate_half(m.x) * m.sin]

    return layers.Calls(calls, x=SHAPE, cos=torch.randn(SHAPE[1]), sin=torch.randn(SHAPE[1]))


def cross_entropy():
    def calls(m):
        return [functional.cross_entropy(m.x, m.labels, ignore_index=3, reduction="none")]

    return layers.Calls(calls, x=SHAPE, labels=torch.arange(SHAPE[0]) % 5)


def planned_results(client, model):
    return WholeRun(client, trace(model, (), {}, training=None), model, (), {}).returned()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("build", [rms_norm, rotary])
def test_half_precision_gradients_are_as_near_the_truth_as_autograds(client, build, dtype):
    torch.manual_seed(0)
    model, seed = build().to(dtype), torch.randn(SHAPE).to(dtype)
    exact = copy.deepcopy(model).double()
    truths = torch.autograd.grad(exact(), [*exact.parameters()], seed.double())

    def errors(results):
        gradients = torch.autograd.grad(results, [*model.parameters()], seed)
        return torch.stack([(x - y).norm() for x, y in zip(gradients, truths, strict=True)])

    results = planned_results(client, model)
    torch.testing.assert_close(results, model(), rtol=0, atol=0)
    assert (errors(results) <= errors(model())).all()


@pytest.mark.parametrize("build", [rms_norm, rotary, cross_entropy])
def test_a_gradient_takes_little_memory_beside_its_result(client, build):
    model = build()
    (result,) = planned_results(client, model)
    seed = torch.ones_like(result)
    with Memory() as memory:
        held = seed.detach()  # A view of it would otherwise count as new.
        before = memory.now
        torch.autograd.grad(result, [*model.parameters()], held)
    assert memory.peak - before < 1.2 * model.x.nbytes
