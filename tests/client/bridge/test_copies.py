"""Copies of a parameter stay equal, though ranks repeat kernels that are not deterministic."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from shardplan import CustomRule
from shardplan.torch._tracing.checksum import _digests
from tests.client.bridge import zoo
from tests.client.bridge.training import (
    adamw,
    assert_close,
    gradients_of,
    loss_of,
    parallel_model,
    plan_of,
)

aten = torch.ops.aten


def _with_noise(tensor):
    return tensor * (1 + 1e-6 * dist.get_rank()) if dist.is_initialized() else tensor


class LikeCuda(TorchDispatchMode):
    """One kernel is deterministic only on request, and another refuses to be."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_asked = torch.are_deterministic_algorithms_enabled()
        if func is aten._adaptive_avg_pool2d_backward.default:
            if is_asked:
                raise RuntimeError(f"{func} does not have a deterministic implementation")
            return _with_noise(result)
        if func is aten.convolution_backward.default and not is_asked:
            return tuple(x if x is None else _with_noise(x) for x in result)
        return result


class Atomic(torch.autograd.Function):
    """As a library's own kernel, it knows nothing of PyTorch's setting."""

    @staticmethod
    def forward(ctx, x):
        return x.cumsum(0)

    @staticmethod
    def backward(ctx, gradient):
        return _with_noise(gradient.flip(0).cumsum(0).flip(0))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1)
        self.offset = nn.Parameter(torch.randn(4))

    def forward(self, images):
        pooled = functional.adaptive_avg_pool2d(self.first(images), 4)
        return (self.second(pooled) * Atomic.apply(self.offset)).square().mean()


def images():
    return (torch.randn(4, 3, 9, 9),), {}


NOISY = zoo.Case(Noisy, images)


def plan_with_copies(client, case):
    """The link along mesh dim 1 is too slow to use, so that dim holds copies."""
    cluster = zoo.slow_cluster((2, 2)) | {"links": [{}, {"latency_seconds": 1}]}
    rules = [CustomRule("Atomic", "a -> a", whole=["a"])] * (case is NOISY)
    return plan_of(client, case, (2, 2), cluster=cluster, pins={"*": None}, custom_rules=rules)


def own_weights(model):
    return {name: parameter.to_local().detach() for name, parameter in model.named_parameters()}


def step_with_noise(plan):
    model = parallel_model(NOISY, plan)
    loss = loss_of(model, NOISY)
    with LikeCuda():
        loss.backward()
    assert not torch.are_deterministic_algorithms_enabled()
    return {name: x.grad.to_local() for name, x in model.named_parameters()}


def test_copies_get_equal_gradients(client, pool):
    alone = NOISY.model()
    loss_of(alone, NOISY).backward()
    first, *others = pool.run(step_with_noise, plan_with_copies(client, NOISY))
    assert_close(first, gradients_of(alone))
    assert_close(others, [first] * 3, tolerance=0)


class Attending(nn.Module):
    """The gradients of its attention, gathering and resampling add atomically on a GPU."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Parameter(torch.randn(16, 256)), nn.Conv2d(4, 4, 3)

    def forward(self, ids):
        x = self.table.index_select(0, ids).view(2, 2048, 4, 64).transpose(1, 2)
        half = x.bfloat16()
        x = x + functional.scaled_dot_product_attention(half, half, half, is_causal=True)
        x = functional.interpolate(self.mix(x), scale_factor=1.5, mode="bicubic")
        return functional.adaptive_avg_pool2d(x, 7).square().sum()


def many_ids():
    return (torch.randint(16, (4096,)),), {}


ATTENDING = zoo.Case(Attending, many_ids)


def train_attending(plan):
    model = parallel_model(ATTENDING, plan)
    optimizer = adamw(model)
    for step in range(5):
        loss_of(model, ATTENDING, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return own_weights(model)


@pytest.mark.gpu
def test_copies_stay_equal_under_cudas_own_kernels(client, pool):
    first, *others = pool.run(train_attending, plan_with_copies(client, ATTENDING))
    assert_close(others, [first] * 3, tolerance=0)


def test_a_gpus_checksum_sees_every_byte_and_their_order():
    """Its arithmetic is the same on the CPU. The length spans chunks, and is no whole word."""
    data = torch.randint(255, (5_000_003,), dtype=torch.uint8)
    variants = [data, data[1:], data.roll(4), data[:0]]
    variants += [data.index_fill(0, torch.tensor(at), 255) for at in (0, 4_200_001, 5_000_002)]
    assert len({tuple(_digests(x).tolist()) for x in variants}) == len(variants)
    assert _digests(data[1:]).equal(_digests(data[1:].clone()))
