"""From costs alone, the search finds the known kinds of parallelism, and does no worse."""

import pytest

from tests.soundness.plans import comparison
from tests.soundness.plans.features import regathered_parameters
from tests.soundness.plans.planning import checked_plan, tightest_plan, with_budget, workload
from tests.workloads import MODELS

DEFAULT_GAP = 0.01
NVLINK, NETWORK = 450e9, 50e9


def step(model, batch, link, layers=2):
    """A training step on 8 processes, with no pins and no budget."""
    request = workload(model, layers=layers, mesh=(8,), training=True, batch=batch)
    request.cluster.links[0].bytes_per_second = link
    return with_budget(request, 0)


def cut_dim(tensor):
    return next((dim for dim, cuts in enumerate(tensor.placement.cuts) if cuts), None)


def forward_nodes(plan, op):
    return [node for node in plan.nodes if node.op == op and node.backward_of is None]


def operand_cuts(plan, op):
    return [tuple(cut_dim(t) for t in node.answer.inputs) for node in forward_nodes(plan, op)]


def collectives(reads):
    return {step.kind for read in reads if read for step in read.steps if step.kind != "SLICE"}


def test_a_large_batch_is_data_parallel(server):
    plan = checked_plan(server, step("mlp", batch=128, link=NETWORK))
    assert operand_cuts(plan, "matmul") == [(0, None)] * 4
    reads = [read for node in plan.nodes for read in node.reads if read]
    assert not collectives(read for read in reads if read.name not in plan.gradients())
    # The two halves of an all-reduce cost no more than it, and divide the optimizer's work.
    assert collectives(plan.gradients().values()) == {"REDUCE_SCATTER"}
    assert collectives(reads) == {"ALL_GATHER"}
    assert not regathered_parameters(plan)


def test_a_large_batch_under_a_budget_is_fully_sharded(server):
    plan = tightest_plan(server, step("mlp", batch=128, link=NETWORK, layers=8))
    assert set(operand_cuts(plan, "matmul")) == {(0, None)}
    assert collectives(plan.gradients().values()) == {"REDUCE_SCATTER"}
    assert len(regathered_parameters(plan)) > len(plan.gradients()) / 2


def test_a_small_batch_is_tensor_parallel(server):
    plan = checked_plan(server, step("mlp", batch=1, link=NVLINK))
    # Columns and then rows, so that nothing moves between a block's two products.
    assert operand_cuts(plan, "matmul") == [(None, 1), (1, 0)] * 2
    assert not collectives(plan.gradients().values())


def test_one_long_sequence_is_sequence_parallel(server):
    plan = checked_plan(server, step("llama", batch=1, link=NVLINK))
    assert set(operand_cuts(plan, "rms_norm")) == {(1, None)}
    assert {cut_dim(node.answer.outputs[0]) for node in forward_nodes(plan, "flash_attn")} == {2}


def test_a_large_vocabulary_is_cut(server):
    plan = checked_plan(server, step("gpt", batch=1, link=NVLINK))
    (lookup,) = forward_nodes(plan, "embedding")
    (loss,) = forward_nodes(plan, "cross_entropy_with_softmax")
    assert lookup.answer.obligations == {"MASK_LOOKUP": (0,)}
    assert loss.answer.obligations == {"KERNEL_COMMUNICATES": (0,)}
    assert cut_dim(plan.tensors["embedding"]) == 0


def test_experts_stay_put_and_tokens_travel(server):
    plan = checked_plan(server, step("moe", batch=8, link=NVLINK))
    for node in forward_nodes(plan, "einsum"):
        if node.attrs["equation"] == "egcm,emh->egch":
            tokens, weight = node.reads
            assert collectives([tokens]) == {"ALL_TO_ALL"}
            assert not weight.steps
    experts = [name for name in plan.gradients() if name.endswith((".up", ".down"))]
    assert [cut_dim(plan.tensors[name]) for name in experts] == [0] * 4


@pytest.mark.parametrize(
    ("layers", "mesh", "budget"),
    [
        (2, (8,), 0),
        (2, (8,), None),
        (2, (4, 8), 0),
        (2, (4, 8), 4 * 10**9),
        (2, (2, 2, 8), None),
        (8, (4, 8), None),
    ],
    ids=str,
)
@pytest.mark.parametrize("model", MODELS)
def test_is_never_worse_than_a_layout_by_hand(server, model, layers, mesh, budget):
    plans = comparison.plans_by_layout(server, model, layers, mesh, budget)
    best = plans.pop("none")
    assert best and any(plans.values())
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
