"""A model type of transformers for each kind of code that takes more than rules for its ops."""

import pytest
import torch
import transformers
from torch import nn

from shardplan import InvalidArgumentError
from shardplan.torch._tracing.options import ImportOptions
from tests.client.bridge import zoo
from tests.client.bridge.architectures.models import tiny_model, working_batch
from tests.client.bridge.architectures.verdicts import Verdict, judge
from tests.client.bridge.kernels import assert_traced_faithfully
from tests.client.bridge.operators import Around
from tests.client.bridge.traces import trace
from tests.client.bridge.training import check_training, plan_of


@pytest.mark.parametrize("model_type", ["llava", "qwen2_vl", "phimoe"])
def test_a_step_on_cut_tensors_matches_one_process(server_address, pool, model_type):
    assert pool.run(judge, model_type, server_address) == [Verdict("right")] * 4


def test_experts_at_their_capacity_drop_the_tokens_that_the_model_drops(client):
    model = tiny_model("switch_transformers")
    batch = working_batch("switch_transformers", model)
    roomy = model(**batch).loss
    for module in model.modules():
        if hasattr(module, "expert_capacity"):
            module.expert_capacity = 2
    assert model(**batch).loss != roomy
    assert_traced_faithfully(client, model, (), batch | {"use_cache": False})


def test_linear_attention_solves_each_chunk_in_one_op(client):
    model = tiny_model("qwen3_5_text")
    batch = working_batch("qwen3_5_text", model) | {"use_cache": False}
    assert len(assert_traced_faithfully(client, model, (), batch).nodes) < 500


def test_experts_keep_the_norm_that_follows_each(client):
    model = tiny_model("ergo")
    assert_traced_faithfully(client, model, (), working_batch("ergo", model) | {"use_cache": False})


def _added_to_detached(self, x, reads_source=False):
    source = x * 2
    positions = source.detach()
    positions[1:].add_(self.linear(x)[1:])
    return (source if reads_source else positions).sin().sum()


def test_a_gradient_flows_into_a_tensor_that_was_detached_before(client):
    x = torch.randn(3, 4)
    assert_traced_faithfully(client, Around(_added_to_detached), (x,))
    with pytest.raises(InvalidArgumentError, match="uses the tensor that it was detached from"):
        trace(Around(lambda self, x: _added_to_detached(self, x, True)), (x,), {}, training=True)


def _phi3():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 4}
    config = transformers.Phi3Config(
        **sizes,
        vocab_size=64,
        num_hidden_layers=1,
        initializer_range=0.3,
        pad_token_id=0,
        eos_token_id=2,
        original_max_position_embeddings=16,
        rope_parameters=rope | factors,
        use_cache=False,
    )
    return transformers.Phi3ForCausalLM(config)


@pytest.mark.parametrize("length", [8, 24])
def test_long_rotary_scaling_follows_the_length(client, length):
    assert_traced_faithfully(client, _phi3(), *zoo.text(length=length))


def _in_float32(self, x):
    self.linear = self.linear.to(x.device, torch.float32)
    return self.linear(x.float()).sum()


def test_a_submodule_may_be_cast_to_the_dtype_that_it_has(client):
    model = Around(_in_float32)
    assert_traced_faithfully(client, model, (torch.randn(2, 4),))
    options = ImportOptions(param_dtype="bfloat16")
    traced = trace(model, (torch.randn(2, 4),), {}, options, training=True)
    assert traced.specs[traced.loss].dtype == torch.float32


def test_a_cast_that_would_change_a_parameter_for_good_is_refused():
    model = Around(_in_float32).bfloat16()
    with pytest.raises(InvalidArgumentError, match=r"casts linear.weight from torch.bfloat16 to"):
        trace(model, (torch.randn(2, 4),), {}, training=True)
    assert model.linear.weight.dtype == torch.bfloat16


class _Centered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dim):
        ctx.dim = dim
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(ctx.dim, keepdim=True), None


class Centering(nn.Linear):
    def __init__(self, dim=-1):
        super().__init__(8, 8)
        self.dim = dim

    def forward(self, x, _):
        return _Centered.apply(super().forward(x), self.dim).sin().sum()


def _rows():
    return zoo.labelled(8, 8)


def test_an_autograd_function_that_keeps_to_its_rows_needs_no_rule(client, pool):
    case = zoo.Case(Centering, _rows, divides=False)
    check_training(pool, case, plan_of(client, case, (2, 2), pins={"weight": [1, None]}))
    with pytest.raises(InvalidArgumentError, match="no rule:\n  _Centered"):
        trace(Centering(dim=0), *_rows(), training=True)
