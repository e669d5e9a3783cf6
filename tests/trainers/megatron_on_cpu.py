"""Takes flags through Megatron-LM's own code, as far as that goes without a GPU."""

import contextlib
import copy
import os
import re
import shlex
import sys
import types
import typing
from unittest import mock

import torch
import typing_extensions

from tests.trainers.jobs import fake_world

# Megatron-LM is written for Python 3.12, whose typing module has this.
typing.override = typing_extensions.override

from megatron.core import parallel_state  # noqa: E402
from megatron.core.models.common.embeddings import rotary_pos_embedding  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.core.transformer.dot_product_attention import DotProductAttention  # noqa: E402
from megatron.core.transformer.utils import is_layer_window_attention  # noqa: E402
from megatron.training import argument_utils, arguments  # noqa: E402
from megatron.training.models.gpt import GPTModelBuilder  # noqa: E402

_LEFT_TO_THE_USER = "--mock-data --tokenizer-type NullTokenizer --lr 1e-4 --train-iters 10"


@contextlib.contextmanager
def _an_h100():
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("torch.cuda.get_device_properties", return_value=types.SimpleNamespace(major=9)),
        mock.patch("torch.cuda.current_device", return_value="meta"),
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=False),
        mock.patch("torch.cuda.Stream"),
        mock.patch.object(rotary_pos_embedding, "get_pos_emb_on_this_cp_rank", lambda x, *_: x),
        mock.patch("torch.Tensor.cuda", lambda tensor: tensor),
    ):
        yield


def parse(config, devices):
    """The validated arguments, in the environment that the config's comment asks for."""
    environment = {"WORLD_SIZE": str(devices), **dict(re.findall(r"(CUDA_\w+)=(\d+)", config))}
    flags = shlex.split(config, comments=True) + _LEFT_TO_THE_USER.split()
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(sys, "argv", ["pretrain_gpt.py", *flags]),
        _an_h100(),
    ):
        return arguments.validate_args(arguments.parse_args())


def configure(args):
    """The validated config of the whole run, less the kernels of Transformer Engine."""
    args = copy.copy(args)
    args.apply_rope_fusion = args.moe_permute_fusion = False
    with _an_h100():
        config = argument_utils.pretrain_cfg_container_from_args(args)
        config.validate()
    return config


def _as_plain_module(self, *args, **kwargs):
    torch.nn.Module.__init__(self)


@contextlib.contextmanager
def built_stages(args, pipeline_rank):
    """One process's stages on the meta device, made of Megatron-LM's own PyTorch layers."""
    model = configure(args).model
    layers = model.transformer
    with fake_world(
        args.world_size, pipeline_rank * args.world_size // args.pipeline_model_parallel_size
    ):
        parallel_state.initialize_model_parallel(
            layers.tensor_model_parallel_size,
            layers.pipeline_model_parallel_size,
            layers.virtual_pipeline_model_parallel_size,
            context_parallel_size=layers.context_parallel_size,
            expert_model_parallel_size=layers.expert_model_parallel_size,
            expert_tensor_parallel_size=layers.expert_tensor_parallel_size,
            create_gloo_process_groups=False,
        )
        # Those layers lack these features, none of which has parameters.
        layers.transformer_impl = "local"
        layers.sequence_parallel = layers.tp_comm_overlap = layers.moe_grouped_gemm = False
        layers.persist_layer_norm = layers.layernorm_zero_centered_gamma = False
        layers.gradient_accumulation_fusion = layers.perform_initialization = False
        virtual_stages = layers.virtual_pipeline_model_parallel_size
        groups = ProcessGroupCollection.use_mpu_process_groups()
        try:
            # Its own attention has no parameters, and lacks latent heads' widths.
            no_attention = mock.patch.object(DotProductAttention, "__init__", _as_plain_module)
            with mock.patch.dict(os.environ), _an_h100(), no_attention, torch.device("meta"):
                stages = [
                    GPTModelBuilder(model).build_model(groups, vp_stage=stage)
                    for stage in (range(virtual_stages) if virtual_stages else [None])
                ]
            yield stages
        finally:
            parallel_state.destroy_model_parallel()


def rotary_frequencies(args):
    return rotary_pos_embedding.RotaryEmbedding(
        args.kv_channels,
        args.rotary_percent,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        use_cpu_initialization=True,
        cp_group=mock.sentinel.no_group,
    ).inv_freq


def sliding_layers(args):
    return [
        i
        for i in range(args.num_layers)
        if is_layer_window_attention(args.window_size, args.window_attn_skip_freq, i + 1)
    ]
