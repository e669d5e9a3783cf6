"""Backward passes that read other tensors than the forward pass left, and what they cost."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.client.bridge import zoo
from tests.client.bridge.memory import Memory
from tests.client.bridge.traces import trace
from tests.client.bridge.traffic import bytes_written
from tests.client.bridge.training import (
    assert_close,
    check_training,
    loss_of,
    parallel_model,
    plan_of,
    whole,
)

WIDTH, DEPTH = 256, 16
WEIGHT_BYTES = WIDTH * WIDTH * 4


class Tangle(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8) / 3)
        self.twins = nn.ParameterList(torch.randn(8, 8) / 3 for _ in range(2))
        self.frozen = nn.Parameter(torch.randn(8), requires_grad=False)
        self.unused = nn.Parameter(torch.randn(4))
        self.register_buffer("calls", torch.ones(8))
        self.noise = torch.randn(8)

    def forward(self, x):
        hidden = (x @ self.weight) * self.frozen
        square = hidden @ hidden
        used, _ = (square * self.calls.clone()).chunk(2)
        self.calls += 1
        twins = (self.twins[0] + self.twins[1]).tanh() * self.noise
        return {"loss": used.amax(1).sum() + (twins * hidden.detach()).mean(), "hidden": hidden}


def square():
    return (torch.randn(8, 8),), {}


TANGLE = zoo.Case(Tangle, square, divides=False)


def replanned(client, plan, case, inner_pins):
    """With pins on nodes' results too, which only a graph can state."""
    traced = trace(*case.build(), training=True)
    for name, placement in inner_pins(plan).items():
        traced.graph.pin(name, **placement)
    cluster = zoo.slow_cluster(plan.mesh.shape)
    request = traced.graph.request(plan.mesh, cluster=cluster, loss=traced.loss)
    return dataclasses.replace(plan, response=client.plan_graph(request).response)


def result_of(plan, op):
    return next(node.outputs[0] for node in plan.nodes if node.op == op)


def operands_in_both_passes(plan, op):
    index = next(i for i, node in enumerate(plan.nodes) if node.op == op)
    gradient = next(n for n in plan.nodes if n.backward_of == index and n.op == f"{op}_grad")
    return plan.nodes[index].strategy.inputs[0], gradient.strategy.inputs[0]


def hidden_of(plan):
    args, _ = TANGLE.batch()
    return whole(parallel_model(TANGLE, plan)(*args)["hidden"])


def test_a_gradient_whose_operand_is_reduced_or_gathered_first(client, pool):
    def pins(plan):
        return {
            result_of(plan, "matmul"): {"cuts": [0, None], "partial": {1: "sum"}},
            result_of(plan, "multiply"): {"cuts": [0, None], "partial": {1: "sum"}},
            result_of(plan, "amax"): {"partial": {0: "max"}, "open_mesh_dims": [1]},
        }

    plan = replanned(client, plan_of(client, TANGLE, (2, 2)), TANGLE, pins)
    for op in ("multiply", "amax"):
        forward, backward = operands_in_both_passes(plan, op)
        assert forward != backward
    check_training(pool, TANGLE, plan)

    # The backward pass reads this output, so the plan reduces it only then.
    hidden = next(output for output in plan.outputs if output.name == result_of(plan, "multiply"))
    assert hidden.reshard.steps or hidden.reshard.reused
    model, args, _ = TANGLE.build()
    assert_close(pool.run(hidden_of, plan), [model(*args)["hidden"].detach()] * 4)


def clip_twins(plan):
    model = parallel_model(TANGLE, plan)
    loss_of(model, TANGLE).backward()
    first, second = (twin.grad.to_local() for twin in model.twins)
    before = second.clone()
    first.zero_()
    return before.any() and second.equal(before)


def test_equal_gradients_share_no_memory(client, pool):
    plan = plan_of(client, TANGLE, (2, 2), pins={"twins.*": [0, 1]})
    assert all(pool.run(clip_twins, plan))
    check_training(pool, TANGLE, plan)


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH)))

    def forward(self, x):
        return self.layers(x).sum()


def rows():
    return (torch.randn(WIDTH // 4, WIDTH),), {}


DEEP = zoo.Case(Deep, rows)


@pytest.fixture(scope="module")
def fsdp_plan(client):
    """Weights are cut in storage and whole in use, and the budget has no room to keep them so."""
    plan = plan_of(client, DEEP, (4,), pins={"*.weight": [0, None]})
    traced = trace(*DEEP.build(), training=True)
    for given in plan.inputs:
        traced.graph.pin(given.name, [0, None])
    for node in plan.nodes[:DEPTH]:
        traced.graph.pin(node.outputs[0], [0, None])
    request = traced.graph.request(
        plan.mesh,
        cluster=zoo.slow_cluster((4,), memory_bytes=(DEPTH // 2 + 3) * WEIGHT_BYTES),
        loss=traced.loss,
        optimizer_bytes_per_element=0,
    )
    return dataclasses.replace(plan, response=client.plan_graph(request).response)


def measure_step(plan):
    model = parallel_model(DEEP, plan)
    dist.barrier()
    written = bytes_written()
    with Memory() as memory:
        loss = loss_of(model, DEEP)
        loss.backward()
    dist.barrier()
    return memory.peak, bytes_written() - written


def test_gathered_weights_are_freed_and_gathered_again(pool, fsdp_plan):
    gathers = [
        step
        for node in fsdp_plan.nodes
        for reshard in node.strategy.reshards
        for step in reshard.steps
        if step.kind == "all_gather" and step.result.shape == (WIDTH, WIDTH)
    ]
    assert len(gathers) > 1.5 * DEPTH
    peaks, written = zip(*pool.run(measure_step, fsdp_plan), strict=True)
    # A plan counts one buffer for a collective. Gloo needs two, and its two threads may each still
    # hold those of an earlier one. Keeping every gathered weight would take more even so.
    allowed = fsdp_plan.peak_memory_bytes + 5 * WEIGHT_BYTES
    assert max(peaks) <= allowed < (DEPTH + DEPTH / 4) * WEIGHT_BYTES
    assert max(written) == pytest.approx(fsdp_plan.cost.bytes_sent, rel=0.05)
