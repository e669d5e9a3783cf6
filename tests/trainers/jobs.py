"""Models and layouts whose configs go to the real trainers."""

import contextlib
import copy
import math
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardplan import Layout

SEQUENCE = 256

_SMALL = {
    "num_hidden_layers": 6,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 1024,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_YARN = {
    "type": "yarn",
    "factor": 40,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 4096,
}


def small(model_type, **keys):
    return {"model_type": model_type, **_SMALL, **keys}


def _deepseek(**keys):
    sizes = {"q_lora_rank": 48, "kv_lora_rank": 32, "moe_intermediate_size": 64}
    heads = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
    experts = {"n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2}
    rest = {"num_key_value_heads": 8, "first_k_dense_replace": 2}
    return small("deepseek_v3", **(sizes | heads | experts | rest | keys))


_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}

MODELS = {
    "llama": small("llama", rope_theta=5e5, rope_scaling=_LLAMA3_ROPE, rms_norm_eps=1e-5),
    "tied llama": small("llama", tie_word_embeddings=True),
    "llama with biases": small("llama", attention_bias=True, mlp_bias=True),
    "mistral": small("mistral", head_dim=32),
    "sliding mistral": small("mistral", sliding_window=16),
    "qwen2": small("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6}),
    "sliding qwen2": small(
        "qwen2", use_sliding_window=True, sliding_window=16, max_window_layers=4
    ),
    "qwen3": small("qwen3", head_dim=32, tie_word_embeddings=True),
    "gemma2": small("gemma2", head_dim=32, sliding_window=16),
    "nemotron": small("nemotron", head_dim=24, partial_rotary_factor=1 / 3),
    "gpt2": {"model_type": "gpt2", "n_layer": 6, "n_embd": 128, "n_head": 8, "vocab_size": 1024},
    "mixtral": small("mixtral"),
    "qwen3_moe": small("qwen3_moe", **_QWEN_EXPERTS),
    "half dense qwen3_moe": small(
        "qwen3_moe", **_QWEN_EXPERTS, decoder_sparse_step=2, norm_topk_prob=True
    ),
    "deepseek_v3": _deepseek(rope_scaling=_YARN),
    "plain deepseek_v3": _deepseek(n_group=1, topk_group=1),
    "deepseek_v3 with whole queries": _deepseek(q_lora_rank=None),
}

LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "rope_theta": 500000,
}

# Jobs of real sizes whose layouts are searched: a config, devices, a sequence and a batch.
SEARCHES = {
    "Llama-3-70B": (LLAMA_70B, 64, 8192, 512),
    "Mixtral-8x7B": ({"model_type": "mixtral"}, 64, 4096, 256),
    "DeepSeek-V3": ({"model_type": "deepseek_v3", "rope_scaling": _YARN}, 1024, 4096, 8192),
}

_PLAINEST = {
    "data": 1,
    "tensor": 1,
    "context": 1,
    "pipeline": 1,
    "virtual_stages": 1,
    "expert": 1,
    "expert_tensor": 1,
    "micro_batch": 1,
    "zero": 3,
    "recompute": "none",
}


@dataclass(frozen=True)
class Job:
    """A job whose layout is fixed, and plain in all that it does not name."""

    model: str | dict
    layout: dict = field(default_factory=dict)
    switches: dict = field(default_factory=dict)
    batch: int = 16

    def __str__(self):
        name = self.model if isinstance(self.model, str) else self.model["model_type"]
        return ",".join([name, *(f"{k}={v}" for k, v in (self.layout | self.switches).items())])

    @property
    def config(self):
        return MODELS[self.model] if isinstance(self.model, str) else self.model

    @property
    def devices(self):
        return math.prod(self.layout.get(x, 1) for x in ("data", "tensor", "context", "pipeline"))

    def plan(self, client, trainer):
        usual = {"sequence_parallel": self.layout.get("tensor", 1) > 1}
        if trainer == "torchtitan" and self.layout.get("pipeline", 1) > 1:
            usual["zero"] = 2
        if trainer == "paddleformers":
            usual["zero"] = 1
        return client.plan_job(
            self.config,
            hardware={"device": "h100", "devices": self.devices},
            sequence_length=SEQUENCE,
            global_batch=self.batch,
            trainer={"name": trainer, **self.switches},
            layout=Layout(**(_PLAINEST | usual | self.layout)),
            limit=1,
        )


def search(client, name, trainer):
    config, devices, sequence, batch = SEARCHES[name]
    hardware = {"device": "h100", "devices": devices}
    return client.plan_job(
        config, hardware=hardware, sequence_length=sequence, global_batch=batch, trainer=trainer
    )


def as_transformers_builds(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**copy.deepcopy(config))
        )


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def layers_of_rank(layout, rank):
    """The numbers of the layers in each stage of one rank of the pipeline."""
    numbers = iter(range(sum(layout.stage_layers)))
    stages = [[next(numbers) for _ in range(count)] for count in layout.stage_layers]
    return stages[rank :: layout.pipeline]


@contextlib.contextmanager
def fake_world(devices, rank):
    """Makes this process one of many, whose collectives send nothing."""
    dist.init_process_group("fake", rank=rank, world_size=devices, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()
