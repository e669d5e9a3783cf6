"""From costs alone, the search finds the known kinds of parallelism, and does no worse."""

import pytest

from tests.plans import comparison
from tests.plans.features import regathered_parameters
from tests.plans.planning import checked_plan, with_budget, workload
from tests.workloads import MODELS

DEFAULT_GAP = 0.01
FAST_LINK, SLOW_LINK = 450e9, 10e9


def searched(server, model, batch, link, budget=0):
    """A training step on 8 processes, with nothing pinned."""
    request = workload(model, mesh=(8,), training=True, batch=batch)
    request.cluster.links[0].bytes_per_second = link
    return checked_plan(server, with_budget(request, budget))


def cut_dim(tensor):
    return next((dim for dim, cuts in enumerate(tensor.placement.cuts) if cuts), None)


def forward_nodes(plan, op):
    return [node for node in plan.nodes if node.op == op and node.backward_of is None]


def operand_cuts(plan, op):
    return [tuple(cut_dim(t) for t in node.answer.inputs) for node in forward_nodes(plan, op)]


def collectives(reads):
    return {step.kind for read in reads if read for step in read.steps if step.kind != "SLICE"}


def test_a_large_batch_is_data_parallel(server):
    plan = searched(server, "mlp", batch=512, link=FAST_LINK)
    assert operand_cuts(plan, "matmul") == [(0, None)] * 4
    assert not collectives(
        read
        for node in plan.nodes
        for read in node.reads
        if read.name != "loss" and "layer" not in read.name
    )
    assert all(read.produced.placement.partial for read in plan.gradients().values())


def test_a_large_batch_under_a_budget_is_fully_sharded(server):
    free = searched(server, "llama", batch=64, link=SLOW_LINK)
    budget = int(free.response.peak_memory_bytes * 0.9)
    plan = searched(server, "llama", batch=64, link=SLOW_LINK, budget=budget)
    assert set(operand_cuts(plan, "matmul")) == {(0, None)}
    assert regathered_parameters(plan)


def test_a_small_batch_is_tensor_parallel(server):
    plan = searched(server, "mlp", batch=1, link=FAST_LINK)
    # Columns and then rows, so that nothing moves between a block's two products.
    assert operand_cuts(plan, "matmul") == [(None, 1), (1, 0)] * 2
    assert not collectives(plan.gradients().values())


def test_one_long_sequence_is_sequence_parallel(server):
    plan = searched(server, "llama", batch=1, link=FAST_LINK)
    assert set(operand_cuts(plan, "rms_norm")) == {(1, None)}
    assert {cut_dim(node.answer.outputs[0]) for node in forward_nodes(plan, "flash_attn")} == {2}


def test_a_large_vocabulary_is_cut(server):
    plan = searched(server, "llama", batch=1, link=FAST_LINK)
    (lookup,) = forward_nodes(plan, "embedding")
    (loss,) = forward_nodes(plan, "cross_entropy_with_softmax")
    assert lookup.answer.obligations == {"MASK_LOOKUP": (0,)}
    assert loss.answer.obligations == {"KERNEL_COMMUNICATES": (0,)}
    assert cut_dim(plan.tensors["head.weight"]) == 1


def test_experts_stay_put_and_tokens_travel(server):
    plan = searched(server, "moe", batch=8, link=FAST_LINK)
    for node in forward_nodes(plan, "einsum"):
        if node.attrs["equation"] == "egcm,emh->egch":
            tokens, weight = node.reads
            assert collectives([tokens]) == {"ALL_TO_ALL"}
            assert not weight.steps
    experts = [name for name in plan.gradients() if name.endswith((".up", ".down"))]
    assert [cut_dim(plan.tensors[name]) for name in experts] == [0] * 4


@pytest.mark.parametrize("budget", [0, None, 4 * 10**9], ids=["free", "its own", "4 GB"])
@pytest.mark.parametrize("mesh", [(8,), (4, 8)], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_is_never_worse_than_a_layout_by_hand(server, model, mesh, budget):
    plans = comparison.plans_by_layout(server, model, 2, mesh, budget)
    best = plans.pop("none")
    assert best or not any(plans.values())
    for pins, by_hand in plans.items():
        if by_hand:
            assert best.response.cost.seconds <= by_hand.response.cost.seconds * (
                1 + DEFAULT_GAP
            ), pins


def test_prints_the_comparison(capsys):
    comparison.main(["--models=mlp", "--layers=1", "--mesh", "8", "--budgets", "80", "4"])
    header, _, roomy, tight = (line.split(" | ") for line in capsys.readouterr().out.splitlines())
    assert header[2] == "Data parallel"
    assert " ms, " in roomy[2]
    assert tight[2] == "does not fit"
    assert " ms, " in tight[-1]
