"""The config for the trainer "shardplan", before the PyTorch bridge."""

import torch
import transformers

import shardplan.torch
from tests.trainers.jobs import SEQUENCE, Job, fake_world, small


def test_plans_and_parallelizes_a_model(client):
    job = Job(small("llama", num_hidden_layers=1, use_cache=False), {"micro_batch": 2}, batch=2)
    answer = job.plan(client, "shardplan")
    config = answer.candidates[0].config
    tokens = torch.zeros(job.batch, SEQUENCE, dtype=torch.int64)
    names = {
        "torch": torch,
        "shardplan": shardplan,
        "client": client,
        "model": transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(job.config)),
        "batch": {"input_ids": tokens, "labels": tokens},
    }
    with fake_world(devices=1, rank=0):
        exec(config.replace('"cuda"', '"cpu"'), names)
        loss = names["model"](**names["batch"]).loss
        loss.backward()
    assert loss.isfinite()
    assert "h100" in str(names["plan"])
    assert names["plan"].memory_budget_bytes == answer.memory_budget_bytes
