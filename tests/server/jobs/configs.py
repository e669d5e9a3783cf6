"""Small configs of each model type, and the quickest way to have the server read one."""

from typing import Any

from shardplan import Client, JobPlan

Config = dict[str, Any]

_DENSE = {
    "vocab_size": 160,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_EXPERTS = {**_DENSE, "moe_intermediate_size": 24, "num_experts_per_tok": 2}
_SMALL: dict[str, Config] = {
    "llama": _DENSE,
    "mistral": _DENSE,
    "qwen2": _DENSE,
    "qwen3": _DENSE,
    "gemma2": _DENSE,
    "nemotron": _DENSE,
    "gpt2": {"vocab_size": 160, "n_embd": 48, "n_layer": 4, "n_head": 4},
    "mixtral": _DENSE,
    "qwen3_moe": {**_EXPERTS, "num_experts": 6},
    "deepseek_v3": {
        **_EXPERTS,
        "num_key_value_heads": 4,
        "n_routed_experts": 16,
        "q_lora_rank": 20,
        "kv_lora_rank": 12,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 10,
    },
}
TYPES = list(_SMALL)


def small(model_type: str, **changes: Any) -> Config:
    return {"model_type": model_type, **_SMALL[model_type], **changes}


def estimate(
    client: Client, config: Config, sequence_length: int = 256, fused: bool = True
) -> JobPlan:
    """The answer for one sequence on one device."""
    return client.plan_job(
        config,
        hardware={"device": "h100", "devices": 1},
        sequence_length=sequence_length,
        global_batch=1,
        trainer={"fused": fused},
        layout={"zero": 0, "recompute": "NONE"},
    )
