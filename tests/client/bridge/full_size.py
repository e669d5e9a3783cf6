"""Hugging Face's large models without weights, and a training step of theirs on 4x8."""

import math
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

import shardplan.torch
from shardplan import Client, Plan
from tests.workloads import plan_request

LLAMA, LLAMA_70B, MIXTRAL = "Llama-3-8B", "Llama-3-70B", "Mixtral-8x7B"
LLAMA_1B = "Llama-3.2-1B"
LAYERS, BATCH, LENGTH, MESH = 32, 16, 2048, (4, 8)
BUDGET_BYTES = 80 * 10**9

_SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_LLAMA = {"vocab_size": 128256, "max_position_embeddings": 8192}
_SIZES_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
_SIZES_1B = {"hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True}
_CONFIGS: dict[str, tuple[Any, dict[str, int]]] = {
    LLAMA: (LlamaConfig, _LLAMA),
    LLAMA_1B: (LlamaConfig, _LLAMA | _SIZES_1B),
    LLAMA_70B: (LlamaConfig, _LLAMA | _SIZES_70B),
    MIXTRAL: (MixtralConfig, {"vocab_size": 32000, "num_local_experts": 8}),
}


def model_on_meta(
    name: str, layers: int = LAYERS, dtype: torch.dtype = torch.bfloat16
) -> torch.nn.Module:
    make_config, own_sizes = _CONFIGS[name]
    config = make_config(**_SIZES | own_sizes, num_hidden_layers=layers)
    with torch.device("meta"):
        model: torch.nn.Module = AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model


def plan_training(
    client: Client, model: torch.nn.Module, budget_bytes: int = BUDGET_BYTES, length: int = LENGTH
) -> Plan:
    """On the cluster of tests/workloads."""
    tokens = torch.empty(BATCH, length, dtype=torch.int64, device="meta")
    batch = {"input_ids": tokens, "labels": tokens}
    cluster = plan_request("llama", mesh=MESH)["cluster"] | {"memory_bytes": budget_bytes}
    return shardplan.torch.plan(client, model, (), batch, mesh=MESH, training=True, cluster=cluster)


def share_of_tokens(plan: Plan) -> float:
    """The largest share of the batch that a process brings to any block of experts."""
    tokens = [node.strategy.inputs[0] for node in plan.nodes if node.op == "moe_experts"]
    pieces = [[MESH[plan.mesh.dim_index(dim)] for dim in x.cuts[0]] for x in tokens if x]
    return 1 / min(map(math.prod, pieces))
