"""Takes a YAML file through PaddleFormers' own code, as far as that goes without a GPU."""

import contextlib
import json
import os
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import paddle
from paddle.distributed import fleet, parallel
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.base import topology
from paddle.distributed.fleet.layers.mpu.random import get_rng_state_tracker
from paddle.distributed.fleet.utils import tensor_fusion_helper
from paddleformers.cli.train import tuner
from paddleformers.cli.train.sft import workflow
from paddleformers.trainer import Trainer
from transformers import DeepseekV3Config  # After PaddleFormers, which hides PyTorch from it.

# DeepSeek's layers import DeepEP's all-to-all from this compiled package.
sys.modules["paddlefleet_ops"] = sys.modules["paddlefleet_ops.deep_ep"] = mock.Mock(__spec__=None)


class _BuiltError(Exception):
    """Ends the workflow before it reads a tokenizer."""


def _as_published(config):
    """With the keys that a published config.json has, and that PaddleFormers cannot do without."""
    kind = config["model_type"]
    more = {"architectures": [kind.title().replace("_", "") + "ForCausalLM"]}
    if kind == "deepseek_v3":
        more = DeepseekV3Config().to_dict() | more | {"topk_method": "noaux_tc"}
        del more["rope_parameters"]
    return more | config


@contextlib.contextmanager
def _fake_world(devices, rank):
    """Makes this process one of many, whose collectives send nothing."""

    def new_group(ranks, **_):
        return Group(ranks.index(rank) if rank in ranks else -1, 1, ranks, mock.Mock())

    environment = {
        "PADDLE_TRAINERS_NUM": str(devices),
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_RANK_IN_NODE": str(rank % 8),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(f"localhost:{i}" for i in range(devices)),
    }
    silenced = dict.fromkeys(["init_parallel_env", "all_reduce", "broadcast"], mock.DEFAULT)
    get_rng_state_tracker().reset()
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.dict(vars(fleet.fleet)),
        mock.patch.object(parallel, "_global_parallel_env", None),
        mock.patch.object(parallel.ParallelEnv, "device_id", 0),
        mock.patch.object(topology, "_HYBRID_PARALLEL_GROUP", None),
        mock.patch.multiple(paddle.distributed, new_group=new_group, **silenced),
    ):
        yield


@contextlib.contextmanager
def started(text, model_config, devices, rank=0, *, weights="real"):
    """Runs `paddleformers-cli train` until it has the model.

    Its `weights` are "real", or "lazy" and take no memory. With None, there is only its config.
    """
    run = types.SimpleNamespace()

    def run_sft(model_args, data_args, generating_args, args):
        run.model_args, run.data_args, run.args = model_args, data_args, args
        workflow.run_sft(model_args, data_args, generating_args, args)

    def building(auto_class):
        def from_config(config, dtype):
            run.config, run.dtype = config, dtype
            if weights:
                with paddle.LazyGuard() if weights == "lazy" else contextlib.nullcontext():
                    run.model = auto_class.from_config(config, dtype=dtype)
            raise _BuiltError

        return types.SimpleNamespace(from_config=from_config)

    classes = ["AutoModelForCausalLM", "AutoModelForCausalLMPipe"]
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        _fake_world(devices, rank),
        mock.patch.object(sys, "argv", ["paddleformers-cli", "train", "job.yaml", "device=cpu"]),
        mock.patch.object(tuner, "run_sft", run_sft),
        mock.patch.multiple(workflow, **{x: building(getattr(workflow, x)) for x in classes}),
    ):
        Path("job.yaml").write_text(text)
        Path("model").mkdir()
        Path("model/config.json").write_text(json.dumps(_as_published(model_config)))
        with contextlib.suppress(_BuiltError):
            tuner.run_tuner()
        run.groups = getattr(fleet.fleet, "_hcg", None)
        run.strategy = getattr(fleet.fleet, "_user_defined_strategy", None)
        yield run


def wrapped(run):
    """The model and the optimizer, as the trainer wraps them before its first step."""

    # This wrapper refuses a CPU.
    def group_sharded_parallel(model, optimizer, level, **_):
        optimizer.level = level
        return model, optimizer, None

    trainer = Trainer(model=run.model, args=run.args)
    trainer.create_optimizer_and_scheduler(run.args.max_steps)
    with (
        mock.patch("paddle.distributed.sharding.group_sharded_parallel", group_sharded_parallel),
        # Its optimizer for experts asks whether it wraps this class, which Paddle 3.3.1 lacks.
        mock.patch(
            "paddleformers.utils.moe_hybrid_parallel_optimizer.MuonShardingOptimizer", mock.Mock
        ),
        mock.patch("paddle.DataParallel", lambda model, **_: model),
        mock.patch.object(tensor_fusion_helper, "get_current_device_type", return_value="gpu"),
    ):
        return trainer._wrap_model(run.model), trainer.optimizer


def layers_of_stages(model):
    """The numbers of the layers in each of this process's stages."""
    chunks = model.get_model_chunks() if hasattr(model, "get_model_chunks") else None
    return [
        [x.self_attn.layer_idx for x in chunk.sublayers() if hasattr(x, "self_attn")]
        for chunk in chunks or [model]
    ]
