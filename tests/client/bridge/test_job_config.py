"""A job's config for the trainer "shardplan" runs as it is written."""

import pytest
import torch
import transformers

import shardplan.torch
from shardplan import Hardware, Layout
from tests.client.bridge.meshes import device_type

BATCH, LENGTH = 4, 16
MIXTRAL = {
    "model_type": "mixtral",
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "vocab_size": 64,
    "use_cache": False,
}


def _run(config, address):
    torch.manual_seed(0)
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig.from_dict(MIXTRAL))
    tokens = torch.randint(MIXTRAL["vocab_size"], (BATCH, LENGTH))
    batch = {"input_ids": tokens, "labels": tokens}
    expected = model(**batch).loss.item()
    with shardplan.Client(address) as client:
        names = {"torch": torch, "shardplan": shardplan, "client": client}
        names |= {"model": model, "batch": batch}
        exec(config.replace("cuda", device_type()), names)
    with torch.autocast(device_type(), torch.bfloat16):
        loss = names["model"](**batch).loss
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=0.01)
    return names["plan"]


def test_the_config_runs_stages_microbatches_context_and_experts(pool, client, server_address):
    answer = client.plan_job(
        MIXTRAL,
        hardware=Hardware("h100", 4, network_bytes_per_second=1e9),
        sequence_length=LENGTH,
        global_batch=BATCH,
        trainer="shardplan",
        layout=Layout(
            pipeline=2, virtual_stages=2, context=2, expert=2, micro_batch=1, recompute="full"
        ),
        limit=1,
    )
    assert answer.best.runnable
    assert '"network_bytes_per_second": 1000000000,' in answer.best.config
    plan = pool.run(_run, answer.best.config, server_address)[0]
    assert (plan.mesh.dim_names, plan.microbatches) == (("pp", "cp_ep"), BATCH)
    assert (len(plan.pipeline.chunks), plan.memory_budget_bytes) == (4, answer.memory_budget_bytes)
