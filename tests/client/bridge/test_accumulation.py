"""Gradients over several calls, and from a loss that was scaled."""

import pytest
import torch
from torch import nn

from shardplan import FailedPreconditionError
from tests.client.bridge import zoo
from tests.client.bridge.test_overlap import DDP, SLOW_LINKS, STACK
from tests.client.bridge.traffic import Traffic
from tests.client.bridge.training import (
    adamw,
    assert_close,
    case_of,
    gradients_of,
    loss_of,
    parallel_model,
    plan_of,
)

WEIGHTS = [0.5, 3, -1]


def accumulate(case, plan):
    model = parallel_model(case, plan)
    optimizer = adamw(model)
    for set_to_none in True, False:  # What is cleared must not come back.
        with model.no_sync():
            loss_of(model, case, 9).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        with pytest.raises(FailedPreconditionError, match="make a step's last call outside"):
            optimizer.step()
        optimizer.zero_grad(set_to_none)
    with Traffic() as quiet, model.no_sync():
        for step, weight in enumerate(WEIGHTS[:-1]):
            (weight * loss_of(model, case, step)).backward()
    (WEIGHTS[-1] * loss_of(model, case, len(WEIGHTS) - 1)).backward()
    gradients = gradients_of(model)
    optimizer.step()
    return gradients, quiet.bytes_sent


@pytest.mark.parametrize(
    ("case", "mesh_shape", "options"),
    [
        (STACK, (4,), {"pins": DDP}),
        (STACK, (4,), {"pins": DDP, "cluster": SLOW_LINKS, "microbatches": 2}),
        ("gpt2", (2, 2), {"pipeline": 0, "microbatches": 2}),
    ],
    ids=["plain", "microbatches", "tied stages"],
)
def test_no_sync_reduces_the_sum_of_several_calls_once(client, pool, case, mesh_shape, options):
    alone = case_of(case).model()
    for step, weight in enumerate(WEIGHTS):
        (weight * loss_of(alone, case, step)).backward()
    plan = plan_of(client, case, mesh_shape, **options)
    for gradients, reduced_bytes in pool.run(accumulate, case, plan):
        assert_close(gradients, gradients_of(alone))
        assert case is not STACK or reduced_bytes < 100  # The agreements and the losses.


def penalized(model, step):
    return loss_of(model, STACK, step) + sum(x.square().sum() for x in model.parameters())


def accumulate_with_a_penalty(plan):
    model = parallel_model(STACK, plan)
    with model.no_sync():
        penalized(model, 0).backward()
    penalized(model, 1).backward()
    return gradients_of(model)


def test_no_sync_keeps_its_gradients_when_autograd_adds_others(client, pool):
    alone = STACK.model()
    for step in range(2):
        penalized(alone, step).backward()
    for gradients in pool.run(accumulate_with_a_penalty, plan_of(client, STACK, (4,), pins=DDP)):
        assert_close(gradients, gradients_of(alone))


class Faint(nn.Module):
    """Without a scale, its float16 gradients are zero."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8, 8))

    def forward(self, x):
        return (x.half() @ self.weight.half()).float().sum() * 2**-30


def ones():
    return (torch.ones(16, 8),), {}


FAINT = zoo.Case(Faint, ones)


def scaled_gradient(plan):
    model = parallel_model(FAINT, plan)
    for _ in range(2):
        model.zero_grad()
        (loss_of(model, FAINT) * 3 * 2**20).backward()
    return gradients_of(model)["weight"]


def test_a_loss_scale_keeps_the_float16_gradients_of_microbatches(client, pool):
    for gradient in pool.run(scaled_gradient, plan_of(client, FAINT, (4,), microbatches=2)):
        assert gradient.unique().tolist() == [16 * 3 * 2**-10]
