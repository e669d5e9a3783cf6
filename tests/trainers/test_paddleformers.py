"""The YAML files of a real server, before the real PaddleFormers."""

import collections
import dataclasses
import math

import paddle
import pytest
import yaml

from tests.trainers import paddleformers_on_cpu as formers
from tests.trainers.jobs import MODELS, SEARCHES, SEQUENCE, Job, layers_of_rank, search, small

NODE = 8
NO_OVERLAP = {"overlap_data_parallel": False}
INTERLEAVED = {"pipeline": 4, "virtual_stages": 2}

JOBS = [
    Job("llama"),
    Job("llama", {"data": 4, "zero": 0}, NO_OVERLAP),
    Job("llama", {"data": 2, "tensor": 2, "zero": 0}, NO_OVERLAP),
    Job("llama", {"data": 4, "tensor": 2, "micro_batch": 2}, {"fused": True}),
    Job("llama", {"data": 4, "recompute": "full"}, NO_OVERLAP),
    Job("llama", {"data": 4, "zero": 3}),
    Job("llama", {"data": 4, "zero": 3}, {"gradient_dtype": "bfloat16"}),
    Job("llama", {"data": 2, "tensor": 2, "pipeline": 3, "virtual_stages": 2}, batch=12),
    Job("llama", {"data": 2, "pipeline": 4, "stage_layers": [0, 3, 2, 1]}, NO_OVERLAP),
    Job("tied llama", {"pipeline": 3, "stage_layers": [2, 4, 0], "micro_batch": 8}),
    Job(small("llama", num_hidden_layers=15), INTERLEAVED),
    Job(small("llama", num_hidden_layers=7), INTERLEAVED | {"data": 2}),
    Job(small("llama", attn_implementation="eager"), {"tensor": 4, "zero": 0}),
    Job("deepseek_v3", {"data": 2}),
    Job("deepseek_v3", {"data": 4, "tensor": 2, "expert": 4, "recompute": "full"}),
    Job("deepseek_v3", {"data": 4, "tensor": 2, "pipeline": 2, "expert": 8}),
    Job("deepseek_v3", {"data": 8, "tensor": 2, "pipeline": 2, "expert": 8}),
    Job("deepseek_v3", {"data": 4, "pipeline": 2, "expert": 2, "stage_layers": [4, 2]}),
]


def _config(client, job):
    return job.plan(client, "paddleformers").candidates[0].config


def _priced_group(rank, size, stride):
    first = rank - rank // stride % size * stride
    return [first + i * stride for i in range(size)]


def _check_groups(run, layout, rank):
    """From the outside, the priced mesh is the pipeline, data and tensor devices."""
    stage = layout.data * layout.tensor
    shards = run.args.sharding_parallel_size > 1
    priced = {
        "pipe": (layout.pipeline, stage),
        "sharding" if shards else "data": (layout.data, layout.tensor),
        "model": (layout.tensor, 1),
    }
    if layout.expert > 1:
        priced["expert"] = (layout.expert, 1)
        priced["moe_sharding"] = (stage // layout.expert, layout.expert)
    for name, (size, stride) in priced.items():
        wanted = _priced_group(rank, size, stride)
        got = list(getattr(run.groups, f"get_{name}_parallel_group")().ranks)
        if layout.pipeline > 1 and 1 < layout.expert < stage:
            # The order is another, in which a group has as many devices in each of its nodes.
            got, wanted = (
                sorted(collections.Counter(x // NODE for x in group).values())
                for group in (got, wanted)
            )
        assert got == wanted, name


def _check_arguments(run, layout, sequence, batch):
    args, config = run.args, run.config
    recompute = (config.recompute_granularity, config.recompute_method, config.recompute_num_layers)
    assert vars(layout) == vars(layout) | {
        "data": args.dataset_world_size,
        "tensor": max(config.tensor_model_parallel_size, 1),
        "context": max(config.context_parallel_size, 1),
        "pipeline": max(config.pipeline_model_parallel_size, 1),
        "virtual_stages": config.virtual_pipeline_model_parallel_size,
        "expert": max(config.expert_model_parallel_size, 1),
        "expert_tensor": max(args.expert_tensor_model_parallel_size, 1),
        "micro_batch": args.per_device_train_batch_size,
        "sequence_parallel": config.sequence_parallel,
        # Its layers take no other values for full recomputation.
        "recompute": {("full", "uniform", 1): "full", (None, None, None): "none"}[recompute],
    }
    assert (args.global_batch_size, config.max_sequence_length) == (batch, sequence)
    assert (run.dtype, run.model_args.lora, config.num_nextn_predict_layers) == (
        "bfloat16",
        False,
        0,
    )


def _check_layout(text, layout, model_config, devices, sequence, batch, weights="lazy"):
    """Plays one process of each rank of the pipeline."""
    stages = set()
    stride = layout.expert if "sharding_first" in text else layout.data * layout.tensor
    for rank in range(devices - 1, -1, -stride)[: layout.pipeline]:
        with formers.started(text, model_config, devices, rank, weights=weights) as run:
            _check_arguments(run, layout, sequence, batch)
            if devices > 1:
                _check_groups(run, layout, rank)
            stage = max(run.args.pipeline_parallel_rank, 0)
            stages.add(stage)
            if weights:
                assert formers.layers_of_stages(run.model) == layers_of_rank(layout, stage)
    assert stages == set(range(layout.pipeline))


def _check_wrappers(text, job, layout, trainer):
    with formers.started(text, job.config, job.devices) as run:
        model, optimizer = formers.wrapped(run)
    inner = getattr(optimizer, "_inner_opt", None)
    zero = 1 if type(inner).__name__ == "DygraphShardingOptimizerV2" else 0
    zero = {"p_g_os": 3, None: zero}[vars(optimizer).get("level")]
    assert zero == (layout.zero if layout.data > 1 else 0)
    if zero == 1:
        overlaps = inner.pp_overlap if layout.pipeline > 1 else inner.comm_overlap
        assert overlaps == inner._all_gather_overlap_forward == trainer.overlap_data_parallel
    if layout.pipeline > 1:
        interleaved = "WithInterleave" if layout.virtual_stages > 1 else ""
        assert type(model).__name__ == "PipelineParallel" + interleaved
        assert model.accumulate_steps == job.batch // layout.data // layout.micro_batch
    weight = run.model.parameters()[0]
    assert weight.dtype == paddle.bfloat16
    assert hasattr(weight, "main_grad") == (trainer.gradient_dtype == "float32")
    assert run.config.fuse_swiglu == trainer.fused
    assert run.config._attn_implementation == job.config.get("attn_implementation", "flashmask")


def _check_job(job, plan, text):
    layout = plan.candidates[0].layout
    _check_layout(text, layout, job.config, job.devices, SEQUENCE, job.batch)
    _check_wrappers(text, job, layout, plan.trainer)


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_takes_the_layout(client, job):
    plan = job.plan(client, "paddleformers")
    _check_job(job, plan, plan.candidates[0].config)


@pytest.mark.parametrize("name", ["Llama-3-70B", "DeepSeek-V3"])
def test_takes_what_the_search_finds(client, name):
    candidates = search(client, name, "paddleformers").candidates
    assert len(candidates) > 1
    for candidate in candidates:
        weights = "lazy" if candidate is candidates[0] else None
        _check_layout(candidate.config, candidate.layout, *SEARCHES[name], weights=weights)


# PaddleFleet builds their layers, and it is not installed.
@pytest.mark.parametrize(
    "job",
    [
        Job("qwen2", {"data": 2, "tensor": 2, "recompute": "full"}),
        Job("qwen3", {"data": 2, "pipeline": 3, "virtual_stages": 2}, batch=12),
        Job("qwen3_moe", {"data": 2, "tensor": 2, "pipeline": 2, "expert": 4}),
    ],
    ids=str,
)
def test_takes_the_arguments_for_qwen(client, job):
    (best,) = job.plan(client, "paddleformers").candidates
    _check_layout(best.config, best.layout, job.config, job.devices, SEQUENCE, job.batch, None)


@pytest.mark.parametrize("name", [x for x in MODELS if "qwen" not in x])
def test_builds_the_model_unless_it_warns(client, name):
    plan = Job(name).plan(client, "paddleformers")
    text = plan.candidates[0].config
    if "WARNING" in text:
        with (
            pytest.raises((AttributeError, KeyError, ValueError)),
            formers.started(text, MODELS[name], 1),
        ):
            pass
        return
    with formers.started(text, MODELS[name], 1) as run:
        trained = [x for x in run.model.parameters() if not x.stop_gradient]
    assert sum(math.prod(x.shape) for x in trained) == plan.model.parameters


def test_an_unknown_key_is_refused(client):
    text = _config(client, Job("llama")) + "tensor_parallel_degree: 1\n"
    with (
        pytest.raises(ValueError, match=r"not used .*tensor_parallel_degree"),
        formers.started(text, MODELS["llama"], 1),
    ):
        pass


# A key that was accepted but ignored could be left out, and these checks would still pass.
@pytest.mark.parametrize(
    ("job", "keys"),
    [
        (
            Job("llama", {"data": 2, "tensor": 2, "recompute": "full"}, {"fused": True}),
            "tensor_model_parallel_size sequence_parallel fp16_opt_level stage1_overlap "
            "stage1_allgather_overlap recompute_granularity recompute_method recompute_num_layers "
            "max_seq_len per_device_train_batch_size gradient_accumulation_steps fuse_swiglu",
        ),
        (
            Job(small("llama", num_hidden_layers=7), INTERLEAVED | {"data": 2}),
            "hybrid_parallel_topo_order pipeline_model_parallel_size pp_sharding_comm_overlap "
            "virtual_pipeline_model_parallel_size num_empty_layers_add_in_tail",
        ),
        (Job("llama", {"pipeline": 2, "stage_layers": [4, 2]}), "pp_seg_method"),
        (
            Job("llama", {"data": 2, "zero": 3}, {"gradient_dtype": "bfloat16"}),
            "sharding amp_master_grad split_param",
        ),
        (Job(small("llama", attn_implementation="eager")), "_attn_implementation"),
        (
            Job("deepseek_v3", {"data": 2, "expert": 2}),
            "expert_model_parallel_size use_expert_parallel",
        ),
    ],
    ids=lambda x: str(x) if isinstance(x, Job) else "",
)
def test_no_key_is_ignored(client, job, keys):
    plan = job.plan(client, "paddleformers")
    config = yaml.safe_load(plan.candidates[0].config)
    _check_job(job, plan, yaml.safe_dump(config))
    for key in keys.split():
        without = {k: v for k, v in config.items() if k != key}
        assert without != config, key
        with pytest.raises((AssertionError, AttributeError, KeyError)):
            _check_job(job, plan, yaml.safe_dump(without))
            pytest.fail(f"{key} changes nothing")


# The keys of a layout that runs are edited into those of one that is said not to.
@pytest.mark.parametrize(
    ("job", "change", "keys", "error"),
    [
        (
            Job("llama", {"data": 2, "pipeline": 2}),
            {"zero": 3},
            {"sharding": "stage3"},
            "not compatible for sharding stage2 or stage3",
        ),
        (
            Job("llama", {"data": 2, "tensor": 2}, NO_OVERLAP),
            {"zero": 3},
            {"sharding": "stage3"},
            r"Only support tensor parallel \+ sharding stage1/stage2",
        ),
        (
            Job("llama", {"data": 2}),
            {"gradient_dtype": "bfloat16"},
            {"amp_master_grad": False},
            "only support amp_master_grad",
        ),
        (
            Job("llama", {"tensor": 2}),
            {"gradient_dtype": "bfloat16"},
            {"amp_master_grad": False},
            "no attribute '_inner_opt'",
        ),
        (
            Job("llama", {"pipeline": 2}),
            {"virtual_stages": 3},
            {"virtual_pipeline_model_parallel_size": 3},
            "must run under pp degree > 2",
        ),
        (
            Job("llama", {"pipeline": 3, "virtual_stages": 2}, batch=12),
            {"stage_layers": [0, 2, 1, 1, 1, 1]},
            {"pp_seg_method": "[0, 1, 3, 4, 5, 6]"},
            "seg_method should be a str for interleave",
        ),
        (
            Job("llama", {"tensor": 4}),
            {"tensor": 8},
            {"tensor_model_parallel_size": 8},
            "num_heads: 4, tensor_model_parallel_size: 8",
        ),
        (
            Job("deepseek_v3", {"data": 2}),
            {"expert_tensor": 2},
            {"expert_tensor_model_parallel_size": 2},
            "only support expert_tensor_model_parallel_size=1",
        ),
        (
            Job("deepseek_v3", {"data": 2, "expert": 2}),
            {"zero": 0},
            {"sharding": "", "sharding_parallel_size": 1},
            "but not with data_parallel strategy",
        ),
        (
            Job("deepseek_v3", {"data": 2, "tensor": 4, "expert": 4}),
            {"expert": 2},
            {"expert_model_parallel_size": 2},
            "should be divided by moe_sharding_parallel_size",
        ),
        (
            Job(MODELS["deepseek_v3"] | {"q_lora_rank": None}, {"data": 2, "expert": 2}),
            {"tensor": 2},
            {"tensor_model_parallel_size": 2, "sequence_parallel": True},
            "q_a_proj",
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_refuses_what_is_said_not_to_run(client, job, change, keys, error):
    part = "switches" if "gradient_dtype" in change else "layout"
    changed = dataclasses.replace(job, **{part: getattr(job, part) | change})
    assert not changed.plan(client, "paddleformers").candidates[0].runnable
    text = yaml.safe_dump(yaml.safe_load(_config(client, job)) | keys)
    with (
        pytest.raises((AssertionError, AttributeError, ValueError), match=error),
        formers.started(text, job.config, changed.devices) as run,
    ):
        formers.wrapped(run)


def test_copies_of_experts_cannot_have_the_priced_order(client):
    job = Job("deepseek_v3", {"data": 4, "pipeline": 2, "expert": 2})
    text = _config(client, job).replace("sharding_first", "pp_first")
    with (
        pytest.raises(AssertionError) as raised,
        formers.started(text, job.config, job.devices, rank=job.devices - 1),
    ):
        pass
    assert raised.traceback[-1].name == "_get_sharding_parallel_id"
