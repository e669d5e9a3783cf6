"""Two layers of the full-size models. `./dev bench bridge` plans all 32."""

import collections

import pytest

from tests.client.bridge import full_size
from tests.workloads import plan_request

LAYERS = 2


def forward_ops(plan):
    return collections.Counter(node.op for node in plan.nodes if node.backward_of is None)


@pytest.fixture(scope="module")
def llama(client):
    return full_size.plan_training(client, full_size.model_on_meta(full_size.LLAMA, LAYERS))


def test_llama_is_imported_in_whole_layers(llama):
    ops = forward_ops(llama)
    assert ops["rms_norm"] == 2 * LAYERS + 1
    assert ops["rotary_embedding"] == 2 * LAYERS
    attentions = [node for node in llama.nodes if node.op == "scaled_dot_product_attention"]
    assert len(attentions) == LAYERS
    for node in attentions:
        q, k, v, *mask = node.strategy.inputs
        assert (q.shape[1], k.shape[1], v.shape[1]) == (32, 8, 8)
        assert node.attrs["causal"]
        assert not any(mask)


def test_llama_is_planned_about_as_its_handwritten_graph(client, llama):
    written = client.plan_graph(plan_request("llama", layers=LAYERS, training=True))
    assert len(llama.nodes) < 2 * len(written.nodes)
    assert llama.cost.seconds == pytest.approx(written.cost.seconds, rel=0.15)
    assert llama.gap <= 0.01


def test_mixtral_cuts_the_tokens_of_its_experts(client):
    model = full_size.model_on_meta(full_size.MIXTRAL, LAYERS)
    # The two layers' share of the budget, and room for the embeddings and the loss.
    budget = full_size.BUDGET_BYTES * LAYERS // full_size.LAYERS + 10**9
    plan = full_size.plan_training(client, model, budget)
    assert forward_ops(plan)["moe_experts"] == LAYERS
    assert full_size.share_of_tokens(plan) <= 1 / 4
    assert plan.peak_memory_bytes <= budget

    # Each token meets 2 of the 8 experts, each of three matrices.
    flops = 2 * full_size.BATCH * full_size.LENGTH * 2 * 3 * 4096 * 14336
    experts = next(node for node in plan.nodes if node.op == "moe_experts")
    assert experts.strategy.cost.compute_seconds == pytest.approx(flops / 32 / 700e12)
