"""A job's model is the one that transformers builds from the same config.json."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from tests.server.jobs.configs import TYPES, estimate, small

LENGTH = 256
FULL, SLIDING = "full_attention", "sliding_attention"

# Each type gets all of these. It must honour those that it reads, and ignore the rest.
COMMON = [
    {},
    {"head_dim": 20, "attention_bias": True, "tie_word_embeddings": True, "sliding_window": 40},
    {"mlp_bias": True, "tie_word_embeddings": False, "hidden_act": "relu", "n_inner": 56},
]
PARTICULAR = [
    ("llama", {"num_key_value_heads": None, "head_dim": None, "pretraining_tp": 2}),
    ("llama", {"partial_rotary_factor": 0.5, "num_local_experts": 4, "bias": True}),
    ("llama", {"layer_types": [SLIDING] * 4, "sliding_window": 40, "add_cross_attention": True}),
    ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    ("mistral", {"hidden_size": 50}),
    ("mistral", {"head_dim": 8, "sliding_window": 40, "layer_types": [FULL, SLIDING, FULL, FULL]}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "num_key_value_heads": None}),
    ("qwen3", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 0}),
    (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 9, "layer_types": [SLIDING] * 3 + [FULL]},
    ),
    ("gemma2", {"head_dim": 8, "sliding_window": 40, "num_hidden_layers": 3}),
    ("gemma2", {"head_dim": 8, "sliding_window": 40, "layer_types": [SLIDING] * 4}),
    ("gemma2", {"final_logit_softcapping": None, "attn_logit_softcapping": None}),
    ("gemma2", {"hidden_activation": "relu", "hidden_act": "prelu"}),
    ("nemotron", {"partial_rotary_factor": 1.0, "num_key_value_heads": 4}),
    ("nemotron", {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25}}),
    ("gpt2", {"n_inner": None, "n_positions": 300, "intermediate_size": 7}),
    ("gpt2", {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}),
    ("gpt2", {"max_position_embeddings": 256, "n_positions": 999, "num_key_value_heads": 1}),
    ("gpt2", {"activation_function": "silu", "attention_bias": False, "resid_pdrop": 0}),
    ("mixtral", {"num_local_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 8}),
    ("mixtral", {"num_experts": 3, "num_local_experts": 5, "num_experts_per_tok": 1}),
    ("mixtral", {"sliding_window": 40, "layer_types": [FULL] * 4}),
    ("qwen3_moe", {"decoder_sparse_step": 2, "num_hidden_layers": 5}),
    ("qwen3_moe", {"mlp_only_layers": [0, 2, 9], "num_local_experts": 4}),
    ("qwen3_moe", {"num_experts": 0}),
    ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 3}),
    ("deepseek_v3", {"q_lora_rank": None, "attention_bias": True}),
    ("deepseek_v3", {"first_k_dense_replace": 0, "n_shared_experts": 3, "moe_layer_freq": 2}),
    ("deepseek_v3", {"first_k_dense_replace": 9, "v_head_dim": 40}),
    ("deepseek_v3", {"num_local_experts": 32, "num_nextn_predict_layers": 2}),
    ("deepseek_v3", {"n_shared_experts": 0, "num_experts_per_tok": 5}),
]
# In DeepSeek, head_dim only breaks the rotary embedding, so that the model cannot run.
CASES = [
    (name, {k: v for k, v in changes.items() if (name, k) != ("deepseek_v3", "head_dim")})
    for name in TYPES
    for changes in COMMON
] + PARTICULAR


def build(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(folder),
        attn_implementation="eager",
        experts_implementation="eager",
    )


def traced_flops_per_token(model):
    """Of the matmuls with weights, and of attention without the scores that its masks hide."""
    tokens = torch.randint(model.config.vocab_size, (1, LENGTH))
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        scores = model.eval()(tokens, output_attentions=True, use_cache=False).attentions
    seen = sum(layer.count_nonzero().item() for layer in scores) / sum(map(torch.numel, scores))
    attention = counter.get_flop_counts()["Global"][torch.ops.aten.bmm]
    return (counter.get_total_flops() - attention) / LENGTH, attention * seen / LENGTH


@pytest.mark.parametrize("model_type", TYPES)
def test_missing_keys_have_their_defaults(client, tmp_path, model_type):
    config = {"model_type": model_type}
    if model_type == "nemotron":
        config["num_key_value_heads"] = 8  # Transformers cannot build its own default.
    with torch.device("meta"):
        model = build(config, tmp_path)
    assert estimate(client, config).model.parameters == model.num_parameters()


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize(("model_type", "changes"), CASES, ids=str)
def test_parameters_and_flops_are_those_of_the_traced_model(client, tmp_path, model_type, changes):
    config = small(model_type, **changes)
    model = build(config, tmp_path)
    matmuls, attention = traced_flops_per_token(model)
    for kernel in ("sdpa", "eager"):
        counted = estimate(client, {**config, "attn_implementation": kernel}, LENGTH).model
        assert counted.parameters == model.num_parameters()
        assert counted.matmul_flops_per_token == pytest.approx(matmuls, rel=0.01)
        assert counted.attention_flops_per_token == pytest.approx(attention, rel=0.01)
