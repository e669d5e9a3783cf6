"""Each lowering must compute what PyTorch does, whole and on any shards."""

import pytest
import torch
import transformers
from torch import nn

import shardplan.torch
from tests.client.bridge import operators, zoo
from tests.client.bridge.kernels import WholeRun, assert_traced_faithfully
from tests.client.bridge.meshes import device_mesh
from tests.client.bridge.traces import trace
from tests.client.bridge.training import gradients_of


@pytest.mark.parametrize("family", operators.FAMILIES)
def test_kernels_and_their_gradients_are_right_under_every_strategy(client, family):
    run = assert_traced_faithfully(client, operators.Calls(operators.FAMILIES[family]))
    assert run.check_every_strategy() > len(operators.FAMILIES[family])


def test_random_ops_draw_anew_and_owe_distinct_seeds(client):
    model = operators.Calls(operators.RANDOM)
    traced = trace(model, (), {}, training=True)
    run = WholeRun(client, traced, model, (), {})
    assert run.check_every_strategy() > 0

    drawn = run.returned()
    first, second, none_kept = drawn["dropout_"]
    assert not torch.equal(first, second) and not none_kept.any()
    assert torch.equal(first, (first != 0) * 2 * model.calls.dropout_.x_)
    assert all(x.unique().numel() == x.numel() for x in (*drawn["uniform_"][:2], *drawn["normal_"]))
    assert 3 <= drawn["integers_"][0].min() < drawn["integers_"][0].max() < 9

    plan = client.plan_graph(traced.graph.request(shardplan.Mesh([4])))
    for node in plan.nodes:
        if node.outputs[0].endswith((".native_dropout", ".rand", ".randn", ".randint")):
            assert "distinct_seeds" in [owed.kind for owed in node.strategy.obligations]


def _mixed_calls():
    names = {
        "pointwise": ["sign", "divide", "detached", "complex"],
        "views": ["expand"],
        "slicing": ["in_place"],
        "reductions": ["extremes", "extremes_and_indices"],
        "contractions": ["linear"],
        "indexing": ["embedding", "accumulate"],
    }
    families = operators.FAMILIES
    return operators.Calls({x: families[family][x] for family in names for x in names[family]})


def _loss_and_gradients(model):
    loss = model()["loss"]
    loss.backward()
    return loss.detach(), gradients_of(model)


def _in_parallel(plan):
    model = shardplan.torch.parallelize(_mixed_calls(), plan, device_mesh(plan.mesh.shape))
    return _loss_and_gradients(model)


def test_lowerings_train_on_real_processes_with_every_matrix_cut(client, pool):
    model = _mixed_calls()
    pins = {"*.x_": [0, 1], "*.y_": [None, (0, 1)], "*.w_": [1, 0], "*.cube_": [1, 0, None]}
    cluster = zoo.slow_cluster((2, 2))
    plan = shardplan.torch.plan(
        client, model, mesh=(2, 2), training=True, cluster=cluster, pins=pins
    )
    expected = _loss_and_gradients(model)
    for outcome in pool.run(_in_parallel, plan):
        torch.testing.assert_close(outcome, expected, rtol=1e-4, atol=1e-4)


class _Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = nn.Transformer(8, 2, 1, 1, 12, dropout=0.0, batch_first=True)
        self.attention = nn.MultiheadAttention(8, 2, add_bias_kv=True)
        self.recurrent = nn.GRU(8, 4, batch_first=True)
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(4, 1))

    def forward(self, x, padded):
        x = self.transformer(x, x, src_key_padding_mask=padded, memory_key_padding_mask=padded)
        x, weights = self.attention(x, x, x)
        return self.head(self.lstm(self.recurrent(x)[0])[0]).mean() + weights.square().mean()


def test_layers_of_torch_nn_are_traced_faithfully(client):
    torch.manual_seed(0)
    padded = torch.arange(3) >= torch.tensor([[3], [2]])
    assert_traced_faithfully(client, _Layers(), (torch.randn(2, 3, 8), padded))


_SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 20}
_CAUSAL = transformers.AutoModelForCausalLM
_FAMILIES = {
    # Its activation is an autograd function.
    "bloom": (_CAUSAL, {}),
    # It asks a random number whether to skip each layer.
    "opt": (_CAUSAL, {"ffn_dim": 8, "word_embed_proj_dim": 16, "dropout": 0.0}),
    # Its scores are capped, and its window slides.
    "gemma2": (_CAUSAL, {"intermediate_size": 8, "num_key_value_heads": 1, "sliding_window": 3}),
    # It shifts labels in place, and trains a bias of attention.
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {
            "d_kv": 4,
            "d_ff": 8,
            "num_decoder_layers": 1,
            "dropout_rate": 0.0,
            "decoder_start_token_id": 0,
        },
    ),
}


@pytest.mark.parametrize("family", _FAMILIES)
def test_transformers_with_masks_and_default_caches_are_traced_faithfully(client, family):
    torch.manual_seed(0)
    factory, sizes = _FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **_SIZES, **sizes)
    model = factory.from_config(config, attn_implementation="eager")
    tokens, mask = torch.randint(20, (2, 5)), (torch.arange(5) < torch.tensor([[5], [3]])).long()
    kwargs = {"input_ids": tokens, "attention_mask": mask, "labels": tokens}
    kwargs["output_hidden_states"] = True  # For which some install hooks when first called.
    assert_traced_faithfully(client, model, kwargs=kwargs)
    assert model.config.use_cache
