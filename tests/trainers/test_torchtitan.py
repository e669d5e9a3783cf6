"""The recipes of a real server, before the real torchtitan."""

import re

import pytest
import torch

from tests.trainers import torchtitan_on_cpu as torchtitan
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

LACKING = {
    "llama with biases",
    "sliding mistral",
    "sliding qwen2",
    "gemma2",
    "nemotron",
    "gpt2",
    "half dense qwen3_moe",
}

JOBS = [
    Job("llama", {"data": 4, "zero": 0}),
    Job("llama", {"data": 4, "micro_batch": 2, "zero": 2, "recompute": "selective"}),
    Job("llama", {"data": 2, "tensor": 2, "context": 2, "recompute": "full"}),
    Job("llama", {"tensor": 4, "sequence_parallel": False}, {"gradient_dtype": "bfloat16"}),
    Job("llama", {"data": 2, "tensor": 2}, {"overlap_tensor_parallel": True, "fused": False}),
    Job("llama", {"data": 5, "tensor": 2}, batch=10),
    Job("llama", {"data": 2, "pipeline": 2, "zero": 0}),
    Job("llama", {"pipeline": 4, "stage_layers": [0, 3, 2, 1]}),
    Job("llama", {"data": 2, "pipeline": 4, "virtual_stages": 2, "stage_layers": [0, *[1] * 6, 0]}),
    Job("tied llama", {"data": 2, "tensor": 2}),
    Job("qwen2", {"data": 2, "tensor": 2, "pipeline": 2, "virtual_stages": 3, "zero": 2}),
    Job("qwen3", {"context": 4, "micro_batch": 2, "zero": 2}),
    Job("mixtral", {"data": 16, "expert": 4, "recompute": "selective"}),
    Job("mixtral", {"data": 2, "tensor": 2, "expert": 2, "zero": 0, "sequence_parallel": False}),
    Job("qwen3_moe", {"data": 2, "pipeline": 2, "recompute": "full"}, batch=4),
    Job("deepseek_v3", {"data": 4, "tensor": 2, "context": 2, "pipeline": 2, "expert": 16}),
    Job(
        "plain deepseek_v3",
        {"data": 2, "tensor": 2, "expert": 4},
        {"overlap_tensor_parallel": True},
    ),
]


def _zero(parallelism):
    if parallelism.data_parallel_replicate_degree > 1:
        return 0
    return {"never": 2, "always": 3}[parallelism.fsdp_reshard_after_forward]


def _recompute(engine):
    """Read from a layer, since torchtitan ignores a pattern that matches nothing."""
    if engine.config.activation_remat is None:
        return "none"
    layer = next(x for part in engine.model_parts for x in part.layers.values())
    experts = getattr(layer.feed_forward, "routed_experts", None)
    matmul = "grouped_mm" if experts else "linear"
    assert (experts or layer.feed_forward).w13.remat_should_recompute(matmul)
    assert layer.attention.wo.remat_should_recompute("linear")
    return "full" if layer.attention.remat_should_recompute("inner_attention") else "selective"


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_takes_the_layout(client, job, tmp_path):
    plan = job.plan(client, "torchtitan")
    (candidate,), trainer = plan.candidates, plan.trainer
    layout = candidate.layout
    for rank in range(layout.pipeline):
        config = torchtitan.load(candidate.config)
        training = config.training
        with torchtitan.engine_of_rank(config, job.devices, rank, tmp_path) as engine:
            context = engine.parallelism_context
            assert {
                "data": context.dp_replicate * context.dp_shard,
                "tensor": context.tp,
                "context": context.cp,
                "pipeline": context.pp,
                "virtual_stages": len(engine.model_parts),
                "stage_layers": layout.stage_layers,  # The built stages show these.
                "expert": context.ep,
                "expert_tensor": 1,
                "micro_batch": training.num_tokens_per_microbatch_per_dp_rank / SEQUENCE,
                "zero": _zero(config.parallelism),
                "sequence_parallel": context.enable_sequence_parallel,
                "recompute": _recompute(engine),
            } == vars(layout)
            held = [[int(name) for name in part.layers] for part in engine.model_parts]
            assert held == layers_of_rank(layout, rank)
            # Its asynchronous matmuls need a GPU's symmetric memory.
            if not trainer.overlap_tensor_parallel:
                torchtitan.train_one_step(engine)
                weights = [x for part in engine.model_parts for x in part.parameters()]
                assert all(weight.grad is not None for weight in weights)
    if layout.pipeline > 1:
        assert config.parallelism.num_pp_microbatches == candidate.microbatches
    assert training.num_tokens_per_train_step == job.batch * SEQUENCE
    assert training.mixed_precision_reduce == trainer.gradient_dtype
    assert bool(config.model.local_compile_regions) == trainer.fused
    assert hasattr(config.loss, "num_chunks") == trainer.fused
    output = config.model.layers[0].attention.wo
    assert type(output).__qualname__.startswith("Async") == trainer.overlap_tensor_parallel


@pytest.mark.parametrize("name", SEARCHES)
def test_takes_what_the_search_finds(client, name, tmp_path):
    plan = search(client, name, "torchtitan")
    _model_of(plan)
    best = plan.candidates[0]
    config = torchtitan.load(best.config)
    with torchtitan.engine_of_rank(config, SEARCHES[name][1], 0, tmp_path, weights=False) as engine:
        held = [[int(name) for name in part.layers] for part in engine.model_parts]
        assert held == layers_of_rank(best.layout, 0)


def _model_of(plan):
    recipe = plan.candidates[0].config
    assert "WARNING" not in recipe
    config = torchtitan.load(recipe)
    assert count_parameters(torchtitan.whole_model(config)) == plan.model.parameters
    return config.model


@pytest.mark.parametrize("name", sorted(MODELS.keys() - LACKING))
def test_builds_the_model_that_transformers_does(client, name):
    model = _model_of(Job(name).plan(client, "torchtitan"))
    wanted = as_transformers_builds(MODELS[name])
    layer, wanted_layer = model.layers[-1], wanted.model.layers[-1]
    assert model.norm.eps == layer.ffn_norm.eps == wanted.config.rms_norm_eps
    torch.testing.assert_close(
        torchtitan.rotary_frequencies(layer.attention.rope),
        type(wanted.model.rotary_emb)(wanted.config).inv_freq,
        rtol=1e-4,
        atol=0,
    )
    if "deepseek" in name:
        assert layer.attention.softmax_scale == pytest.approx(wanted_layer.self_attn.scaling)
        assert layer.feed_forward.router.route_scale == wanted.config.routed_scaling_factor
    if router := getattr(layer.feed_forward, "router", None):
        assert router.top_k == wanted.config.num_experts_per_tok
        assert router.route_norm == getattr(wanted.config, "norm_topk_prob", True)


@pytest.mark.parametrize("name", sorted(LACKING))
def test_trains_nothing_in_place_of_a_model_that_it_lacks(client, name):
    recipe = Job(name).plan(client, "torchtitan").candidates[0].config
    assert "WARNING: torchtitan has no model" in recipe
    with pytest.raises(NameError, match="your_model_config"):
        torchtitan.load(recipe)


@pytest.mark.parametrize(("family", "flavor"), list(torchtitan.released_flavors()))
def test_names_the_flavor_that_has_the_sizes(client, family, flavor):
    plan = Job(torchtitan.as_hf_config(family, flavor)).plan(client, "torchtitan")
    assert f'"{flavor}", parallelism=parallelism, seq_len' in plan.candidates[0].config
    _model_of(plan)


# The recipe of a layout that runs is edited into that of one that is said not to.
@pytest.mark.parametrize(
    ("job", "change", "edits", "error"),
    [
        (Job("llama", {"tensor": 4}), {"tensor": 8}, {}, "must divide n_kv_heads"),
        (Job(small("llama", vocab_size=1001)), {"tensor": 2}, {}, "uneven"),
        (Job(small("llama", intermediate_size=198)), {"tensor": 4}, {}, "uneven"),
        (Job("tied llama"), {"pipeline": 2}, {}, "Weight tying is not supported"),
        (Job("mixtral"), {"tensor": 2}, {}, "greater than or equal to tensor_parallel_degree"),
        (Job("mixtral", {"data": 4, "zero": 0}), {"expert": 4}, {}, "must divide dp_shard"),
        (Job("llama", {"context": 2}), {"context": 4}, {}, "Q block size"),
        (
            Job("llama", {"pipeline": 3}),
            {"micro_batch": 8},
            {"num_pp_microbatches": 2},
            "Number of microbatches",
        ),
    ],
    ids=lambda x: str(x) if isinstance(x, Job) else "",
)
def test_refuses_what_is_said_not_to_run(client, job, change, edits, error, tmp_path):
    changed = Job(job.model, job.layout | change)
    assert not changed.plan(client, "torchtitan").candidates[0].runnable
    recipe = job.plan(client, "torchtitan").candidates[0].config
    for name, value in ({f"{k}_parallel_degree": v for k, v in change.items()} | edits).items():
        recipe = re.sub(rf"\b{name}=\d+", f"{name}={value}", recipe)
    with (
        pytest.raises((ValueError, NotImplementedError), match=error),
        torchtitan.engine_of_rank(torchtitan.load(recipe), changed.devices, 0, tmp_path) as engine,
    ):
        torchtitan.train_one_step(engine)
