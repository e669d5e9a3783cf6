"""Takes a recipe through torchtitan's own code, as far as that goes without a GPU."""

import collections
import contextlib
import os
import sys
import types
from unittest import mock

import torch
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.tools import utils

from tests.trainers.jobs import fake_world

# Its other modules copy these two as they are imported.
utils.device_type = "cpu"
utils.device_module = types.SimpleNamespace(
    set_device=lambda device: None,
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=1 << 40),
    memory_stats=lambda device: collections.defaultdict(int),
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
    synchronize=lambda: None,
)

from torchtitan.components.data.types import TokenizedTrainingMicrobatch  # noqa: E402
from torchtitan.config import ConfigLoader  # noqa: E402
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.distributed.spmd_types import set_spmd_meshes  # noqa: E402
from torchtitan.models import llama3, qwen3  # noqa: E402
from torchtitan.models.base.model import BaseModel  # noqa: E402
from torchtitan.models.common import FlexInnerAttention, VarlenInnerAttention  # noqa: E402
from torchtitan.training_engine import TrainingEngine  # noqa: E402

# PyTorch has matmuls with wider results only for GPUs.
_KERNELS = torch.library.Library("aten", "IMPL")
_KERNELS.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
_KERNELS.impl(
    "addmm.dtype_out",
    lambda c, a, b, dtype, *, out: torch.addmm(c, a.to(dtype), b.to(dtype), out=out),
    "CPU",
)

_FAMILIES = {"llama": llama3.flavors, "qwen3": qwen3.flavors}


def load(recipe):
    """The validated config, as `--module job --config job` gives it."""
    module = types.ModuleType("job")
    exec(recipe, module.__dict__)
    with mock.patch.dict(sys.modules, job=module):
        return ConfigLoader().load(["--module", "job", "--config", "job"])


def whole_model(config):
    with torch.device("meta"):
        return config.model.build()


@contextlib.contextmanager
def engine_of_rank(config, devices, pipeline_rank, folder, weights=True):
    """One process's training engine, with its stages sharded. `weights` allocates them."""
    rank = pipeline_rank * devices // config.parallelism.pipeline_parallel_degree
    with (
        fake_world(devices, rank),
        mock.patch.dict(os.environ, LOCAL_RANK="0"),
        mock.patch.object(VarlenInnerAttention, "forward", _attend),
        mock.patch.object(FlexInnerAttention, "forward", _attend),
    ):
        try:
            engine = TrainingEngine(
                config, model_config=config.model, max_num_documents=None, output_dir=str(folder)
            )
            if weights:
                engine.initialize(hf_assets_path=None)
            else:
                with mock.patch.multiple(
                    BaseModel, to_empty=mock.DEFAULT, init_weights=mock.DEFAULT
                ):
                    engine._initialize_model(hf_assets_path=None)
            yield engine
        finally:
            # Both would keep this world's meshes for the next.
            set_spmd_meshes(dense_mesh=None, sparse_mesh=None, dense_sp_enabled=False)
            _clear_sharding_prop_cache()


def rotary_frequencies(rope):
    turns = rope.build().cache[1]
    if turns.is_complex():
        return turns.angle()
    cosines, _, sines, _ = turns.chunk(4)
    return torch.atan2(sines, cosines)


def _attend(self, q_THK, k_THK, v_THV, **options):
    """Stands in for attention's kernels, which need a GPU."""
    return q_THK[..., : v_THV.shape[-1]] + k_THK.mean() + v_THV.mean()


def train_one_step(engine):
    """Runs the forward and backward passes. Only the shapes of the results mean anything."""
    training, context = engine.config.training, engine.parallelism_context
    count = training.num_tokens_per_microbatch_per_dp_rank
    tokens = torch.arange(count) % training.max_context_length
    microbatch = TokenizedTrainingMicrobatch(
        input=tokens,
        labels=tokens,
        positions=tokens,
        padding_mask=torch.zeros(count, dtype=torch.bool),
        loss_token_counts=torch.tensor(count),
        routing_token_counts=torch.tensor([count]),
    )
    total = training.num_tokens_per_train_step
    group = [microbatch] * engine.config.parallelism.num_pp_microbatches
    groups = total // (count * len(group) * context.dp_replicate * context.dp_shard)
    with torch.compiler.set_stance("force_eager"):
        engine.forward_backward(
            microbatch_groups=[group] * groups,
            global_loss_token_counts=total,
            global_routing_token_counts=torch.tensor([total]),
        )


def released_flavors():
    for name, family in _FAMILIES.items():
        yield from ((name, x) for x in family.MODEL_FLAVORS if "debug" not in x)


def as_hf_config(family, flavor):
    model = _FAMILIES[family].build_model_config(flavor, parallelism=ParallelismConfig())
    heads, mlp = model.layers[0].attention.qkv_linear, model.layers[0].feed_forward
    config = {
        "model_type": family,
        "num_hidden_layers": len(model.layers),
        "hidden_size": model.dim,
        "vocab_size": model.vocab_size,
        "tie_word_embeddings": model.enable_weight_tying,
        "num_attention_heads": heads.n_heads,
        "num_key_value_heads": heads.n_kv_heads,
        "head_dim": heads.head_dim,
    }
    if not hasattr(mlp, "router"):
        return config | {"intermediate_size": mlp.w2.in_features}
    return config | {
        "model_type": "qwen3_moe",
        "num_experts": mlp.num_experts,
        "num_experts_per_tok": mlp.router.top_k,
        "moe_intermediate_size": mlp.routed_experts.w2.in_features,
    }
