"""A key that changes what transformers builds is honoured, refused, or said to be left out."""

import pytest

from shardplan import InvalidArgumentError
from tests.server.jobs.configs import TYPES, estimate, small

BRIDGE = "shardplan.torch.plan"
SLIDING = ["sliding_attention"] * 4


@pytest.mark.parametrize(
    ("model_type", "changes", "field", "detail"),
    [
        ("llama", {"hidden_size": "48"}, "hidden_size", "got '48', but it is an integer"),
        ("llama", {"hidden_size": 48.5}, "hidden_size", "got 48.5"),
        ("llama", {"hidden_size": None}, "hidden_size", "got null"),
        ("llama", {"hidden_size": {}}, "hidden_size", "got an object"),
        ("llama", {"vocab_size": 1e300}, "vocab_size", "from 1 to 16777216"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers", "got 0"),
        ("llama", {"num_attention_heads": 5}, "num_attention_heads", "divide the hidden size"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads", "the 4 attention heads"),
        ("llama", {"head_dim": 7}, "head_dim", "in pairs"),
        ("llama", {"mlp_bias": 1}, "mlp_bias", "true or false"),
        ("llama", {"attention_dropout": 1.5}, "attention_dropout", "from 0 to 1"),
        ("llama", {"attn_implementation": "eagre"}, "attn_implementation", "expected eager"),
        ("llama", {"hidden_act": "prelu"}, "hidden_act", BRIDGE),
        ("llama", {"is_causal": False}, "is_causal", BRIDGE),
        ("llama", {"per_layer_config": {"0": {"mlp_bias": True}}}, "per_layer_config", BRIDGE),
        ("llama", {"architectures": [7]}, "architectures[0]", "a string"),
        ("mistral", {"hidden_size": 3}, "num_attention_heads", "a head 0 elements"),
        ("qwen2", {"layer_types": SLIDING}, "layer_types[0]", "use_sliding_window is false"),
        ("qwen3", {"layer_types": SLIDING[:3]}, "layer_types", "there are 4 layers"),
        ("qwen3", {"layer_types": ["mamba"] * 4}, "layer_types[0]", "expected full_attention"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention", BRIDGE),
        ("gemma2", {"hidden_activation": "xielu"}, "hidden_activation", BRIDGE),
        (
            "nemotron",
            {"rope_parameters": {"partial_rotary_factor": 2}},
            "rope_parameters.partial_rotary_factor",
            "from 0 to 1",
        ),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention", BRIDGE),
        ("gpt2", {"n_layer": 513}, "n_layer", "max_job_layers"),
        ("mixtral", {"num_local_experts": 1}, "num_experts_per_tok", "nothing, which stands for 2"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step", "got 0"),
        ("llama", {"rope_theta": None}, "rope_theta", "got null"),
        ("llama", {"rms_norm_eps": None}, "rms_norm_eps", "got null"),
        ("deepseek_v3", {"routed_scaling_factor": None}, "routed_scaling_factor", "got null"),
        ("deepseek_v3", {"n_routed_experts": 0}, "n_routed_experts", "got 0"),
        ("deepseek_v3", {"qk_rope_head_dim": 7}, "qk_rope_head_dim", "in pairs"),
    ],
    ids=str,
)
def test_an_error_names_the_key(client, model_type, changes, field, detail):
    with pytest.raises(InvalidArgumentError) as error:
        estimate(client, small(model_type, **changes))
    assert str(error.value).startswith(f"model.{field}: ")
    assert detail in str(error.value)


@pytest.mark.parametrize("config", [{"model_type": "mamba"}, {"hidden_size": 8}], ids=str)
def test_an_unknown_type_gets_the_known_ones_and_the_way_out(client, config):
    with pytest.raises(InvalidArgumentError, match=f"model.model_type: .*{BRIDGE}") as error:
        estimate(client, config)
    assert ", ".join(TYPES) in str(error.value)


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"architectures": ["DeepseekV3ForCausalLM"]}, "; set it to deepseek_v3 if"),
        ({"architectures": ["Qwen3MoeForCausalLM"]}, "; set it to qwen3_moe if"),
        ({"text_config": {"model_type": "mistral"}}, "; give its text_config alone"),
        ({"architectures": ["Qwen2MoeForCausalLM"], "text_config": {"model_type": 3}}, "; plan"),
    ],
    ids=str,
)
def test_an_unknown_type_is_told_of_a_known_model_in_it(client, keys, advice):
    with pytest.raises(InvalidArgumentError, match=f"model.model_type: .*{advice}.*{BRIDGE}"):
        estimate(client, {"model_type": "other"} | keys)


@pytest.mark.parametrize(
    ("model_type", "key", "plain", "other"),
    [
        ("llama", "architectures", ["LlamaForCausalLM"], ["LlamaForSequenceClassification"]),
        ("gpt2", "architectures", ["GPT2LMHeadModel"], ["GPT2DoubleHeadsModel"]),
        ("llama", "auto_map", None, {"AutoModel": "modeling.Model"}),
        ("llama", "quantization_config", None, {"quant_method": "fp8"}),
        ("llama", "gradient_checkpointing", False, True),
        ("llama", "output_attentions", False, True),
        ("llama", "_attn_implementation", "sdpa", "eager"),
        ("mixtral", "output_router_logits", False, True),
        ("mixtral", "router_jitter_noise", 0, 0.01),
        ("deepseek_v3", "num_nextn_predict_layers", 0, 1),
    ],
    ids=str,
)
def test_the_answer_names_a_key_that_it_leaves_out(client, model_type, key, plain, other):
    without, given = (estimate(client, small(model_type, **{key: x})) for x in (plain, other))
    added = set(given.assumptions) - set(without.assumptions)
    # The trainer's config may lack the key too, which has a sentence of its own.
    [sentence] = [text for text in added if "WARNING" not in text]
    assert key in sentence
    assert given.model == without.model


# These change neither the parameters nor the flops, which test_transformers.py compares.
@pytest.mark.parametrize(
    ("model_type", "key", "less", "more"),
    [
        ("llama", "attn_implementation", "flash_attention_2", "eager"),
        ("gemma2", "final_logit_softcapping", None, 30),
        ("nemotron", "partial_rotary_factor", 0, 0.5),
        ("gpt2", "resid_pdrop", 0, 0.1),
        ("gpt2", "embd_pdrop", 0, 0.1),
    ],
    ids=str,
)
def test_a_key_that_adds_work_adds_time(client, model_type, key, less, more):
    # In a small model, starting a kernel costs more than its work.
    length, sizes = 8192, {"n_positions": 8192, "hidden_size": 4096, "num_attention_heads": 32}
    quicker, slower = (
        estimate(client, small(model_type, **sizes, **{key: x}), length, fused=False)
        .candidates[0]
        .step_seconds
        for x in (less, more)
    )
    assert quicker < slower


def test_a_key_with_a_dot_is_not_one_within_an_object(client):
    dotted = small("nemotron", **{"rope_parameters.partial_rotary_factor": 2})
    assert estimate(client, dotted).model == estimate(client, small("nemotron")).model


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral", "deepseek_v3"])
def test_the_largest_sizes_do_not_overflow(client, model_type):
    widest = {
        "num_hidden_layers": 512,
        "hidden_size": 2**17,
        "vocab_size": 2**24,
        "intermediate_size": 2**20,
        "moe_intermediate_size": 2**20,
        "num_local_experts": 64,
        "n_inner": 2**20,
        "num_attention_heads": 2**12,
        "v_head_dim": 2**12,
    }
    job = estimate(client, small(model_type, **widest))
    # Each has two bytes, a gradient, a master weight and Adam's state.
    assert job.candidates[0].peak_memory_bytes > 16 * job.model.parameters > 2**50
