"""The flags of a real server, before the real Megatron-LM."""

import re

import pytest
import torch

from tests.trainers import megatron_on_cpu as megatron
from tests.trainers.jobs import (
    MODELS,
    SEARCHES,
    SEQUENCE,
    Job,
    as_transformers_builds,
    count_parameters,
    layers_of_rank,
    search,
    small,
)

JOBS = [
    Job("llama", {"data": 4, "zero": 0}),
    Job("llama", {"data": 2, "tensor": 2, "context": 2, "micro_batch": 2, "zero": 1}),
    Job("llama", {"tensor": 8, "zero": 1, "sequence_parallel": False, "recompute": "selective"}),
    Job("llama", {"data": 4, "tensor": 2, "zero": 2, "recompute": "full"}),
    Job("llama", {"data": 2, "pipeline": 2}, {"gradient_dtype": "bfloat16"}),
    Job("llama", {"pipeline": 2, "virtual_stages": 3, "zero": 1}),
    Job("llama", {"pipeline": 4, "stage_layers": [0, 3, 2, 1], "zero": 1, "recompute": "full"}),
    Job("llama", {"pipeline": 4, "virtual_stages": 2, "stage_layers": [0, *[1] * 6, 0], "zero": 1}),
    Job("llama", {"data": 2, "pipeline": 3, "micro_batch": 8, "zero": 1}),
    Job(
        small("llama", num_hidden_layers=40),
        {"pipeline": 4, "virtual_stages": 5, "stage_layers": [2, *[2] * 9, 3, 3, *[2] * 7, 0]},
    ),
    Job(
        "llama",
        {"data": 2, "tensor": 2, "zero": 1},
        {"fused": False, "overlap_data_parallel": False, "overlap_tensor_parallel": False},
    ),
    Job("llama", {"pipeline": 2, "virtual_stages": 2}, {"overlap_data_parallel": False}),
    Job("llama", {"pipeline": 4, "virtual_stages": 2}, {"overlap_data_parallel": False}),
    Job("gpt2", {"tensor": 4, "pipeline": 2, "zero": 0}, {"gradient_dtype": "bfloat16"}),
    Job(MODELS["gpt2"] | {"vocab_size": 1001, "attn_implementation": "eager"}, {"tensor": 2}),
    Job("gemma2", {"context": 2, "pipeline": 2, "zero": 1}),
    Job("nemotron", {"tensor": 2, "zero": 1}),
    Job("mixtral", {"data": 8, "expert": 8, "pipeline": 2, "zero": 1}),
    Job("mixtral", {"data": 4, "tensor": 2, "expert": 4, "expert_tensor": 2, "zero": 0}),
    Job("half dense qwen3_moe", {"data": 2, "context": 2, "expert": 4}),
    Job("deepseek_v3", {"data": 4, "tensor": 2, "context": 2, "pipeline": 2, "expert": 16}),
    Job("deepseek_v3", {"data": 4, "expert_tensor": 4, "zero": 1}, {"fused": False}),
]


def _zero(ddp):
    if ddp.use_megatron_fsdp:
        return {"optim_grads": 2, "optim_grads_params": 3}[ddp.data_parallel_sharding_strategy]
    return int(ddp.use_distributed_optimizer)


def _check_layout(candidate, trainer, devices, sequence, batch):
    layout = candidate.layout
    args = megatron.parse(candidate.config, devices)
    config = megatron.configure(args)
    layers = config.model.transformer
    assert {
        "data": args.data_parallel_size,
        "tensor": layers.tensor_model_parallel_size,
        "context": layers.context_parallel_size,
        "pipeline": layers.pipeline_model_parallel_size,
        "virtual_stages": layers.virtual_pipeline_model_parallel_size or 1,
        "stage_layers": layout.stage_layers,  # The built stages show these.
        "expert": layers.expert_model_parallel_size,
        "expert_tensor": layers.expert_tensor_parallel_size if layers.num_moe_experts else 1,
        "micro_batch": config.train.micro_batch_size,
        "zero": _zero(config.ddp),
        "sequence_parallel": layers.sequence_parallel,
        "recompute": layers.recompute_granularity or "none",
    } == vars(layout)
    assert (config.train.global_batch_size, args.seq_length) == (batch, sequence)
    assert layers.params_dtype == torch.bfloat16
    assert config.ddp.grad_reduce_in_fp32 == (trainer.gradient_dtype == "float32")
    assert config.ddp.overlap_grad_reduce == trainer.overlap_data_parallel
    assert layers.tp_comm_overlap == (trainer.overlap_tensor_parallel and layout.sequence_parallel)
    assert layers.bias_dropout_fusion == layers.cross_entropy_loss_fusion == trainer.fused
    for rank in range(layout.pipeline):
        with megatron.built_stages(args, rank) as stages:
            held = [[layer.layer_number - 1 for layer in x.decoder.layers] for x in stages]
            assert held == layers_of_rank(layout, rank)


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_takes_the_layout(client, job):
    plan = job.plan(client, "megatron")
    _check_layout(plan.candidates[0], plan.trainer, job.devices, SEQUENCE, job.batch)


@pytest.mark.parametrize("name", SEARCHES)
def test_takes_what_the_search_finds(client, name):
    plan = search(client, name, "megatron")
    _check_layout(plan.candidates[0], plan.trainer, *SEARCHES[name][1:])


# Only Transformer Engine's layers take latent attention with whole queries.
@pytest.mark.parametrize("name", [x for x in MODELS if "whole queries" not in x])
def test_builds_the_model_that_transformers_does(client, name):
    plan = Job(name, {"zero": 0}).plan(client, "megatron")
    config = plan.candidates[0].config
    reference = as_transformers_builds(MODELS[name])
    wanted = reference.config
    args = megatron.parse(config, devices=1)
    with megatron.built_stages(args, 0) as (model,):
        missing = plan.model.parameters - count_parameters(model)
    # Gemma has two more norms in each layer.
    assert missing == (2 * args.num_layers * args.hidden_size if name == "gemma2" else 0)
    assert ("WARNING" in config) == (name == "gemma2")

    epsilons = [v for k, v in wanted.to_dict().items() if re.search("norm_eps(ilon)?$", k)]
    assert [args.layernorm_epsilon] == epsilons
    if name != "gpt2" and not args.multi_latent_attention:
        expected = type(reference.model.rotary_emb)(wanted).inv_freq
        torch.testing.assert_close(megatron.rotary_frequencies(args), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("name", "sliding"),
    [
        ("mistral", []),
        ("sliding mistral", [0, 1, 2, 3, 4, 5]),
        ("sliding qwen2", [4, 5]),
        ("gemma2", [0, 2, 4]),
    ],
)
def test_slides_the_same_layers(client, name, sliding):
    args = megatron.parse(Job(name).plan(client, "megatron").candidates[0].config, devices=1)
    assert megatron.sliding_layers(args) == sliding
    assert args.window_size == ((15, 0) if sliding else None)


# The flags of a layout that runs are edited into those of one that is said not to.
@pytest.mark.parametrize(
    ("job", "change", "old", "new", "error"),
    [
        (
            Job("mixtral", {"tensor": 2, "zero": 1}, {"overlap_tensor_parallel": False}),
            {"sequence_parallel": False},
            "--sequence-parallel",
            "",
            "without also enabling sequence parallelism",
        ),
        (
            Job(small("llama", intermediate_size=198), {"data": 2, "tensor": 2, "zero": 1}),
            {"data": 1, "tensor": 4},
            "--tensor-model-parallel-size 2",
            "--tensor-model-parallel-size 4",
            "198 is not divisible by 4",
        ),
        (
            Job(small("llama", num_key_value_heads=1, head_dim=6), {"data": 2, "tensor": 4}),
            {"data": 1, "tensor": 8},
            "--tensor-model-parallel-size 4",
            "--tensor-model-parallel-size 8",
            "60 is not divisible by 8",
        ),
    ],
    ids=["experts without sequence parallelism", "uneven MLP", "uneven projection"],
)
def test_refuses_what_is_said_not_to_run(client, job, change, old, new, error):
    changed = Job(job.model, job.layout | change, job.switches)
    assert not changed.plan(client, "megatron").candidates[0].runnable
    config = job.plan(client, "megatron").candidates[0].config
    assert old in config
    args = megatron.parse(config.replace(old, new), changed.devices)
    with (
        pytest.raises((AssertionError, ValueError), match=error),
        megatron.built_stages(args, 0) as (model,),
    ):
        model.decoder.layers[0].mlp(torch.empty(SEQUENCE, 1, args.hidden_size, device="meta"))
