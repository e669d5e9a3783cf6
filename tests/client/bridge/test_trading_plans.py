"""Models whose plans cut causal queries, or send tokens to their experts."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers import MixtralConfig, MixtralForCausalLM

from tests.client.bridge import zoo
from tests.client.bridge.training import AGREEMENT_BYTES, check_training, plan_of


def owed(plan, op):
    """By each node of the op, the mesh dims of its obligations."""
    nodes = [node for node in plan.nodes if node.op == op]
    return [{x.kind: x.mesh_dims for x in node.strategy.obligations} for node in nodes]


def check_with_exact_bytes(pool, case, plan):
    most_sent = max(run.bytes_sent for run in check_training(pool, case, plan))
    assert most_sent - AGREEMENT_BYTES == pytest.approx(plan.cost.bytes_sent, rel=1e-3)


ATTENTION = "scaled_dot_product_attention"
# With heads that divide evenly, it would be cheaper to cut those.
THREE_HEADS = {"hidden_size": 24, "num_attention_heads": 3, "num_key_value_heads": 1}
ONE_LONG_ROW = zoo.Case(
    functools.partial(zoo.llama, **THREE_HEADS), functools.partial(zoo.text, 1, 256)
)


@pytest.mark.parametrize("shape, cuts", [((4,), (0,)), ((2, 2), (0, 1))])
def test_a_llama_trains_on_one_sequence_that_is_cut(client, pool, shape, cuts):
    plan = plan_of(client, ONE_LONG_ROW, shape, pins={"input_ids": [None, cuts]})
    assert owed(plan, ATTENTION) == [{"balance_queries": cuts}]
    for node in plan.nodes:
        if node.op in ("rotary_embedding", "cross_entropy_with_softmax"):
            assert node.strategy.inputs[0].cuts[-2]
    check_with_exact_bytes(pool, ONE_LONG_ROW, plan)


class _OneHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, x):
        q = self.project(x)
        return functional.scaled_dot_product_attention(q, x, x, is_causal=True).sin().mean()


@pytest.mark.parametrize("length, is_cut", [(64, True), (68, False)])
def test_queries_are_cut_only_into_equal_halves(client, length, is_cut):
    case = zoo.Case(_OneHead, lambda: ((torch.randn(1, 1, length, 8),), {}))
    plan = plan_of(client, case, (4,), pins={"x": [None, None, 0, None]})
    assert owed(plan, ATTENTION) == [{"balance_queries": (0,)} if is_cut else {}]


def _mixtral(num_attention_heads=2):
    sizes = {"hidden_size": 16, "intermediate_size": 64, "vocab_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": num_attention_heads, "num_key_value_heads": 1}
    experts = {"num_local_experts": 8, "num_experts_per_tok": 1}
    return MixtralForCausalLM(MixtralConfig(**sizes, **heads, **experts, use_cache=False))


def test_a_mixtral_trains_with_its_tokens_sent_to_their_experts(client, pool):
    case = zoo.Case(_mixtral, functools.partial(zoo.text, 8, 16), divides=False)
    plan = plan_of(client, case, (2, 2), pins={"*.experts.*": [(0, 1), None, None]})
    assert owed(plan, "moe_experts")[0]["route_tokens"] == (0, 1)
    check_training(pool, case, plan)


def _checkpointed_mixtral():
    model = _mixtral(num_attention_heads=1)
    model.gradient_checkpointing_enable()
    return model


def test_both_kernels_are_right_in_a_replay(client, pool):
    case = zoo.Case(_checkpointed_mixtral, functools.partial(zoo.text, 1, 128), divides=False)
    pins = {"input_ids": [None, 0], "*.experts.*": [0, None, None]}
    plan = plan_of(client, case, (4,), pins=pins)
    replays = (node for node in plan.nodes if node.role == "replay")
    kinds = {x.kind for node in replays for x in node.strategy.obligations}
    assert kinds >= {"balance_queries", "route_tokens"}
    check_training(pool, case, plan)


class _EvenlyRouted(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = _mixtral().model.layers[0].mlp.experts
        self.router, self.project = nn.Linear(16, 1), nn.Linear(16, 16)

    def forward(self, x, ids):
        return self.experts(self.project(x), ids, self.router(x)).sin().mean()


def _even_routes():
    return (torch.randn(64, 16), torch.arange(64)[:, None] % 8), {}


def test_even_routes_send_what_was_planned(client, pool):
    case = zoo.Case(_EvenlyRouted, _even_routes)
    plan = plan_of(client, case, (4,), pins={"x": [0, None], "experts.*": [0, None, None]})
    assert owed(plan, "moe_experts")[0]["route_tokens"] == (0,)
    check_with_exact_bytes(pool, case, plan)
