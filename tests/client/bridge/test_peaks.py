"""The memory that a step's tensors really take, beside the plan's peak."""

import functools

import pytest
import torch.distributed as dist

from tests.client.bridge import zoo
from tests.client.bridge.memory import Memory
from tests.client.bridge.test_precision import AutocastLlama
from tests.client.bridge.training import loss_of, parallel_model, plan_of

SIZES = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 768, "vocab_size": 1024}
TEXT = functools.partial(zoo.text, 8, 64, 1024)


def peak_of_a_step(case, plan):
    model = parallel_model(case, plan)
    dist.barrier()
    with Memory() as memory:
        loss_of(model, case).backward()
    return memory.peak


@pytest.mark.parametrize("llama", [zoo.llama, AutocastLlama])
def test_a_llama_takes_what_was_planned(client, pool, llama):
    case = zoo.Case(functools.partial(llama, **SIZES), TEXT)
    plan = plan_of(client, case, (2, 2), optimizer_bytes_per_element=0)
    # The ranks hold equal shards, but gloo's threads let go of some ranks' buffers late.
    peak = min(pool.run(peak_of_a_step, case, plan))
    assert peak == pytest.approx(plan.peak_memory_bytes, rel=0.02)
