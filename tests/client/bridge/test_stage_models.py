"""An ordinary script trains a pipelined Hugging Face model as one process does."""

import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from transformers import GPT2Config, GPT2LMHeadModel

from shardplan.torch import parallelize
from tests.client.bridge import zoo
from tests.client.bridge.meshes import device_mesh
from tests.client.bridge.training import adamw, assert_close, loss_of, plan_of

# Saving a checkpoint from pytest's own process draws these.
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")


def gpt2():
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 16, "vocab_size": 64}
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, **tokens, use_cache=False))


GPT2 = zoo.Case(gpt2, zoo.text)
LLAMA = zoo.Case(functools.partial(zoo.llama, num_hidden_layers=2), zoo.text)


def train(model, case):
    optimizer, logged = adamw(model, foreach=True), []
    scaler = torch.amp.GradScaler(next(model.parameters()).device.type, init_scale=4.0)
    for step in range(2):
        optimizer.zero_grad(set_to_none=False)
        loss = loss_of(model, case, step)
        loss = loss + 1e-2 * sum(weight.square().sum() for weight in model.parameters())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        logged += [loss.item(), norm.item()]
    return logged, get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def train_from_meta(case, plan, folder):
    with torch.device("meta"):
        model = case.model()
    compiled = torch.compile(model, backend="eager")
    assert parallelize(compiled, plan, device_mesh(plan.mesh.shape), checkpoint=folder) is compiled
    held = [name for name, weight in model.named_parameters() if weight.to_local().numel()]
    return held, train(model, case)


@pytest.mark.parametrize(("case", "mesh_shape", "dim"), [(GPT2, (4,), 0), (LLAMA, (2, 2), 1)])
def test_a_script_that_starts_from_meta_scales_and_clips(
    client, pool, tmp_path, case, mesh_shape, dim
):
    dcp.save(case.model().state_dict(), checkpoint_id=tmp_path)
    plan = plan_of(client, case, mesh_shape, pipeline=dim)
    held, runs = zip(*pool.run(train_from_meta, case, plan, tmp_path), strict=True)
    assert set(held[0]) & set(held[3]) == ({"transformer.wte.weight"} if case is GPT2 else set())
    assert_close(list(runs), [train(case.model(), case)] * 4, tolerance=1e-3)
