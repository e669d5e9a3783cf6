"""When collectives start and end among the kernels, and how many there are."""

import functools
import itertools
import re

import pytest
import torch
from torch import nn

from shardplan.torch._runtime import buckets, collectives
from tests.client.bridge import zoo
from tests.client.bridge.test_features import check, reshards_of, tightest_plan
from tests.client.bridge.traffic import Traffic
from tests.client.bridge.training import loss_of, parallel_model, plan_of

LAYERS = 6


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(LAYERS))
        )

    def forward(self, x):
        return self.layers(x).square().mean()


def rows(count=512):
    return (torch.randn(count, 8),), {}


STACK = zoo.Case(Stack, rows)
FSDP = {"x": [0, None], "*.weight": [0, None], "*.bias": [0]}
DDP = {"x": [0, None], "*": None}
SLOW_LINKS = {"flops_per_second": 1e6, "links": [{"bytes_per_second": 1e6}]}


class Log(Traffic):
    """A letter for each event: g, r or a starts a collective, w waits, and a dot is a matmul."""

    LETTERS = {"_allgather_base_": "g", "allreduce_": "a", "mm": ".", "addmm": "."} | dict.fromkeys(
        ("alltoall_base_", "_reduce_scatter_base_"), "r"
    )

    def __init__(self):
        super().__init__()
        self.text = ""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.text += self.LETTERS.get(func.__name__.partition(".")[0], "")
        return super().__torch_dispatch__(func, types, args, kwargs)

    def after(self, original, work, result):
        wait = original(work, result)

        def logged():
            self.text += "w"
            return wait()

        return logged


def events(case, plan, most_bytes=None):
    """Of the forward pass, without the exchange before it, and of the backward pass."""
    model, log = parallel_model(case, plan), Log()
    with pytest.MonkeyPatch.context() as patch, log:
        patch.setattr(collectives, "_after", functools.partial(log.after, collectives._after))
        if most_bytes:
            patch.setattr(buckets, "_MOST_BYTES", most_bytes)
        loss = loss_of(model, case)
        forward, log.text = re.sub("^(r|gw)", "", log.text), ""
        loss.backward()
    return forward, log.text


def in_flight(text):
    """At each matmul."""
    counts = itertools.accumulate((x in "gra") - (x == "w") for x in text)
    return [count for count, letter in zip(counts, text, strict=True) if letter == "."]


def test_large_tensors_travel_alone_and_one_layer_away(client, pool):
    plan = plan_of(client, STACK, (4,), pins=FSDP)
    forward, backward = pool.run(events, STACK, plan, 1)[0]
    assert (forward.count("g"), backward.count("r")) == (4 * LAYERS, 4 * LAYERS)
    # While a layer computes, the four tensors of the next are on their way, but none beyond.
    assert set(in_flight(forward)[: 2 * (LAYERS - 1)]) == {4}, forward
    assert set(in_flight(backward)[4:]) == {4}, backward


@pytest.mark.parametrize("pins", [FSDP, DDP], ids=["cut", "whole"])
def test_small_tensors_travel_together_and_still_beside_kernels(client, pool, pins):
    plan = plan_of(client, STACK, (4,), pins=pins)
    assert plan.cost.collectives > 4 * LAYERS
    forward, backward = pool.run(events, STACK, plan)[0]
    assert (forward + backward).count("w") <= (9 if pins is FSDP else 5), (forward, backward)
    assert sum(map(bool, in_flight(backward))) >= 8, backward


def test_without_overlap_nothing_is_in_flight_beside_a_kernel(client, pool):
    plan = plan_of(client, STACK, (4,), pins=FSDP, overlap=False)
    forward, backward = pool.run(events, STACK, plan)[0]
    assert not any(in_flight(forward + backward))
    assert (forward + backward).count("w") < 2 * LAYERS


@pytest.mark.parametrize("overlap", [True, False])
def test_gathers_in_several_steps_match_one_process_with_no_room(client, pool, overlap):
    pins = {"x": [(0, 1), None], "*.weight": [0, 1], "*.bias": [(0, 1)]}
    plan = tightest_plan(client, STACK, (2, 2), pins=pins, overlap=overlap, microbatches=2)
    assert any(len(x.steps) > 1 and x.overlapped == overlap for x in reshards_of(plan))
    check(pool, STACK, plan)


def reductions(plan):
    model = parallel_model(STACK, plan)
    with Traffic() as traffic:
        loss_of(model, STACK).backward()
    return traffic.bytes_sent


def test_microbatches_reduce_the_gradients_once(client, pool):
    plan = plan_of(client, STACK, (4,), pins=DDP, cluster=SLOW_LINKS, microbatches=4)
    gradient_bytes = sum(parameter.nbytes for parameter in STACK.model().parameters())
    assert pool.run(reductions, plan)[0] == pytest.approx(1.5 * gradient_bytes, rel=0.02)
