"""The lowerings of attention, norms, losses, images and experts."""

import collections
import copy
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from transformers import Qwen2MoeConfig, Qwen2MoeForCausalLM

import shardplan.torch
from shardplan.torch._lowering.kernel import Block
from tests.client.bridge import layers, zoo
from tests.client.bridge.kernels import WholeRun
from tests.client.bridge.meshes import device_type
from tests.client.bridge.traces import trace
from tests.client.bridge.training import check_training, plan_of


def trace_of(model):
    return trace(model, (), {}, training=None)


def nodes_of(traced):
    return traced.graph.request(shardplan.Mesh([1])).graph.nodes


def ops_of(traced):
    return collections.Counter(node.op for node in nodes_of(traced))


def gradients(results, model):
    torch.manual_seed(1)
    seeds = [torch.randn(result.shape, dtype=result.dtype) for result in results]
    return torch.autograd.grad(results, list(model.parameters()), seeds)


def check_whole(client, model, **tolerances):
    """Results, gradients and buffers must be the model's own."""
    traced, original = trace_of(model), copy.deepcopy(model)
    with torch.random.fork_rng():
        run = WholeRun(client, traced, model, (), {})
    expected = original()
    torch.testing.assert_close(run.returned(), expected, **tolerances)
    torch.testing.assert_close(
        gradients(run.returned(), model), gradients(expected, original), **tolerances
    )
    for name, buffer in original.named_buffers():
        updated = run.values[traced.updated.get(name, name)]
        torch.testing.assert_close(updated, buffer, **tolerances)
    return run


@pytest.mark.filterwarnings("ignore:Using padding=.same.")
@pytest.mark.parametrize("family", layers.FAMILIES, ids=lambda family: family.__name__)
def test_is_right_under_every_strategy(client, family):
    torch.manual_seed(0)
    assert check_whole(client, family(), rtol=1e-4, atol=1e-4).check_every_strategy() > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_rms_norms_round_as_their_models_do(client, dtype):
    model = layers.rms_norms().to(dtype)
    traced = trace_of(model)
    assert ops_of(traced)["rms_norm"] == len(model.layers)
    returned = WholeRun(client, traced, model, (), {}).returned()
    torch.testing.assert_close(returned, model(), rtol=0, atol=0)


@pytest.mark.parametrize("family", [layers.norms, layers.losses, layers.experts])
def test_is_about_right_in_bfloat16(client, family):
    torch.manual_seed(0)
    check_whole(client, family().bfloat16(), rtol=0.05, atol=0.1)


@pytest.mark.parametrize("family", [layers.rms_norms, layers.experts])
def test_saves_no_more_than_the_plan_counts(client, family):
    model, saved = family(), []
    traced = trace_of(model)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        values = WholeRun(client, traced, model, (), {}).values
    named = {x.untyped_storage().data_ptr() for x in values.values() if x is not None}
    unnamed = sum(x.numel() for x in saved if x.untyped_storage().data_ptr() not in named)
    results = [values[name] for node in nodes_of(traced) for name in node.outputs[1:]]
    assert saved and unnamed <= sum(x.numel() for x in results)


def test_leaves_the_experts_modules_as_they_were():
    model = layers.experts()
    attributes, results = [set(vars(block)) for block in model.blocks], model()
    assert ops_of(trace_of(model))["moe_experts"] == len(model.blocks)
    assert [set(vars(block)) for block in model.blocks] == attributes
    torch.testing.assert_close(model(), results)


def test_leaves_near_misses_of_an_rms_norm_unfused(client):
    def calls(m):
        return [
            m.x * (m.x.pow(2).mean(0, keepdim=True) + 0.1).rsqrt(),
            m.x * (m.x.pow(2).mean(-1) + 0.1).rsqrt(),
            m.x * (m.x.pow(4).mean(-1, keepdim=True) + 0.1).rsqrt(),
            m.y * (m.x.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt(),
            m.x * (m.x.bfloat16().pow(2).mean(-1, keepdim=True) + 0.1).rsqrt(),
        ]

    model = layers.Calls(calls, x=(4, 4), y=(4, 4))
    assert ops_of(trace_of(model))["rms_norm"] == 0


def test_fuses_only_a_true_rotation_by_fixed_angles():
    assert ops_of(trace_of(layers.rotary()))["rotary_embedding"] == 1


def test_drops_only_masks_that_are_proven_causal_or_open():
    def calls(m):
        length = m.x.shape[2]
        distance = torch.arange(length)[:, None] - torch.arange(length)
        causal = distance >= 0
        masks = [
            causal.expand(2, 1, -1, -1),
            torch.full((length, length), -torch.inf).triu(1),
            torch.ones(2, 1, 1, length, dtype=torch.bool),
            causal & (distance < length - 1),  # Differs only in the last row.
            torch.stack([causal, causal.T])[:, None],
            torch.where(causal, 0.0, -9.0),
            causal & m.attended,
            causal & (torch.rand(length) < 2),
        ]
        return [functional.scaled_dot_product_attention(m.x, m.x, m.x, mask) for mask in masks]

    # Long enough for a mask to be computed in several bands.
    model = layers.Calls(calls, x=(2, 1, 2100, 2), attended=torch.ones(2100, dtype=torch.bool))
    nodes = [node for node in nodes_of(trace_of(model)) if node.op.endswith("attention")]
    found = ["mask" if any(node.inputs[3:]) else node.attrs["causal"] for node in nodes]
    assert found == [True, True, False, *["mask"] * 5]


def test_refuses_a_count_whose_size_is_not_known():
    def calls(m):
        return torch.bincount(m.x.topk(2).indices.flatten(), minlength=5)

    with pytest.raises(shardplan.torch.UnsupportedOpsError, match="bincount"):
        trace_of(layers.Calls(calls, x=(4, 6)))


def test_refuses_a_norm_whose_buffers_a_trace_would_not_update():
    model = layers.each_on((2, 4, 3), nn.InstanceNorm1d(4, track_running_stats=True))
    with pytest.raises(shardplan.InvalidArgumentError, match="track_running_stats"):
        trace_of(model)


def _cut_losses(labels):
    """Five classes are 2, 2, 1 and 0 on four processes."""
    torch.manual_seed(0)
    model = layers.Calls(
        lambda m: functional.cross_entropy(m.x, m.labels, reduction="none"), x=(4, 5), labels=labels
    )
    traced, exchanges = trace_of(model), []
    (kernel,) = (
        kernel
        for node, kernel in zip(nodes_of(traced), traced.kernels, strict=True)
        if node.op == "cross_entropy_with_softmax"
    )

    def all_reduce(tensor, reduce):
        exchanges.append(tensor.to(device_type(), copy=True))
        dist.all_reduce(exchanges[-1], getattr(dist.ReduceOp, reduce.upper()))
        return exchanges[-1].cpu()

    first = min(2 * dist.get_rank(), 5)
    logits = (model.x * 200)[:, first : first + 2]
    block = Block((0, first), logits.shape, (4, 5))
    local = types.SimpleNamespace(
        device=logits.device, inputs=[block], outputs=[block], all_reduce=all_reduce
    )
    if labels.max() >= 5:
        with pytest.raises(RuntimeError, match="out of bounds for 5 classes"):
            kernel(local, logits, labels[:, None])
        return
    actual = kernel(local, logits, labels[:, None])[1][:, 0]
    expected = functional.cross_entropy(model.x * 200, labels, reduction="none")
    torch.testing.assert_close(actual, expected)
    seed = torch.randn(4)
    (own,), (whole,) = (torch.autograd.grad(loss, model.x, seed) for loss in (actual, expected))
    torch.testing.assert_close(own[:, first : first + 2], whole[:, first : first + 2])
    assert [exchange.shape for exchange in exchanges] == [(4, 1)] * 3


@pytest.mark.parametrize("labels", [[4, -100, 0, 3], [4, 5, 0, 3]], ids=["valid", "out of bounds"])
def test_cross_entropy_over_uneven_and_empty_shards_of_classes(pool, labels):
    pool.run(_cut_losses, torch.tensor(labels))


def cuts_of(plan, op, operand):
    (node,) = (node for node in plan.nodes if node.op == op)
    return node.strategy.inputs[operand].cuts


def _wide_classifier():
    return zoo.Mlp(4, 4, classes=256)


def _few_rows():
    return (torch.randn(4, 4), torch.tensor([255, -100, 3, 130])), {}


def test_trains_with_its_classes_cut(client, pool):
    case = zoo.Case(_wide_classifier, _few_rows)
    plan = plan_of(client, case, (4,))
    assert cuts_of(plan, "cross_entropy_with_softmax", 0) == ((), (0,))
    check_training(pool, case, plan)


class _NormedConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(4, 4, 3, bias=False), nn.SyncBatchNorm(4)

    def forward(self, x):
        return self.norm(self.convolution(x)).sin().mean()


def _shifted_rows():
    """Each row has a mean of its own, so no shard's statistics are the batch's."""
    return (torch.randn(8, 4, 32) + torch.arange(8).view(8, 1, 1),), {}


def test_batch_norm_trains_with_its_batch_cut(client, pool):
    case = zoo.Case(_NormedConvolution, _shifted_rows)
    plan = plan_of(client, case, (4,), pins={"x": [0, None, None], "*.weight": None})
    normalized = next(node for node in plan.nodes if node.attrs.get("name") == "normalize")
    assert normalized.strategy.inputs[0].cuts == ((0,), (), ())
    check_training(pool, case, plan)


def _qwen_experts():
    sizes = {"hidden_size": 16, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 16}
    counts = {"num_experts": 6, "num_experts_per_tok": 3, "num_hidden_layers": 1, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    balancing = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    config = Qwen2MoeConfig(**sizes, **counts, **heads, **balancing, use_cache=False)
    return Qwen2MoeForCausalLM(config)


def _long_text():
    tokens = torch.randint(64, (8, 64))
    return (), {"input_ids": tokens, "labels": tokens}


def test_experts_train_with_tokens_and_experts_cut(client, pool):
    case = zoo.Case(_qwen_experts, _long_text)
    plan = plan_of(client, case, (2, 2), pins={"*.experts.*": [1, None, None]})
    assert cuts_of(plan, "moe_experts", 0) == ((0,), ())
    assert cuts_of(plan, "moe_experts", 1) == ((1,), (), ())
    check_training(pool, case, plan)
