"""Arithmetic that skips DTensor's dispatcher gives what one process would."""

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

from shardplan.torch._runtime.model_tensor import ModelTensor, adopted
from tests.client.bridge.meshes import device_mesh

CALLS = [
    lambda x, y: x.lerp_(y, 0.25),
    lambda x, y: x.mul_(0.5).addcmul_(y, y, value=2),
    lambda x, y: x.addcdiv_(y, (y.sqrt() / 3).add_(1), value=-1),
    lambda x, y: x.add(y, alpha=2),
    lambda x, y: x.add_(y.sum(0)),
    lambda x, y: x.half().div(y),
    lambda x, y: x.mul(9).long() / 2,
    lambda x, y: (x[1:3].mul_(2), x)[1],  # A view across shards.
]


@torch.no_grad()
def compare(*placements):
    torch.manual_seed(0)
    mesh, wholes = device_mesh((4,)), torch.rand(2, 5, 6) + 1
    for call in CALLS:
        pairs = zip(wholes.clone(), placements, strict=True)
        got = call(*(adopted(distribute_tensor(x.clone(), mesh, [how])) for x, how in pairs))
        expected = call(*wholes.clone())
        assert (type(got), got.dtype) == (ModelTensor, expected.dtype)
        torch.testing.assert_close(got.full_tensor().cpu(), expected)


@pytest.mark.parametrize("other", [Shard(0), Shard(1), Replicate()], ids=str)
def test_matches_one_process(pool, other):
    pool.run(compare, Shard(0), other)


def root_of_partial_sums():
    terms = adopted(ModelTensor.from_local(torch.ones(2), device_mesh((4,)), [Partial()]))
    with torch.no_grad():
        return terms.sqrt().full_tensor()


def test_a_pending_sum_is_reduced_first(pool):
    assert pool.run(root_of_partial_sums)[0].tolist() == [2, 2]


def write_before_backward():
    weight = adopted(distribute_tensor(torch.ones(8), device_mesh((4,)), [Shard(0)]))
    loss = weight.requires_grad_().square().sum()
    with torch.no_grad():
        weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autograd_notices_a_write(pool):
    pool.run(write_before_backward)
