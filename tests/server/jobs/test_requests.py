"""PlanGraph answers a candidate's request with the candidate's time and memory."""

import pytest

from tests.server.jobs.configs import small

DENSE = small("llama", hidden_size=512, intermediate_size=2048, tie_word_embeddings=True)
WINDOWED = small("gemma2", sliding_window=64)
MIXTRAL = small("mixtral", hidden_size=512, intermediate_size=1024)
DEEPSEEK = small("deepseek_v3", first_k_dense_replace=1)
# Each override must travel with the request.
HARDWARE = {
    "device": "a100-80gb",
    "devices": 8,
    "devices_per_node": 4,
    "memory_bytes": 10**10,
    "memory_bytes_per_second": 1e10,
    "flops_per_second": 1e12,
    "node_bytes_per_second": 2e9,
    "network_bytes_per_second": 1e8,
}
SUSTAINED = {"matmul_share": 0.5, "attention_share": 0.3, "memory_share": 0.6, "node_share": 0.4}


@pytest.mark.parametrize(
    ("config", "trainer", "layout"),
    [
        (DENSE, "megatron", {}),
        (DENSE, "megatron", {"tensor": 2, "pipeline": 2, "virtual_stages": 2}),
        (DENSE, "megatron", {"pipeline": 4, "stage_layers": [0, 3, 1, 0], "recompute": "FULL"}),
        (DENSE, {"overlap_tensor_parallel": True}, {"tensor": 2, "sequence_parallel": True}),
        (DENSE, "torchtitan", {"zero": 3, "recompute": "SELECTIVE"}),
        (WINDOWED, "megatron", {"context": 2}),
        (small("gpt2", attn_implementation="eager"), "megatron", {"tensor": 4}),
        (MIXTRAL, "megatron", {"expert": 4, "pipeline": 1}),
        (MIXTRAL, "torchtitan", {"expert": 2, "pipeline": 2}),
        (DEEPSEEK, "megatron", {"expert": 2, "expert_tensor": 2, "tensor": 2, "pipeline": 2}),
        (DENSE, "shardplan", {"pipeline": 1}),
    ],
    ids=lambda value: value["model_type"] if "model_type" in value else str(value),
)
def test_a_request_gives_its_time_and_memory(client, config, trainer, layout):
    job = client.plan_job(
        config,
        hardware=HARDWARE,
        sequence_length=256,
        global_batch=32,
        trainer=trainer,
        layout=layout,
        limit=3,
        with_requests=True,
        sustained=SUSTAINED,
    )
    assert job.candidates
    for answer in filter(None, [*job.candidates, job.free_plan]):
        plan = client.plan_graph(answer.request)
        assert plan.cost.seconds == pytest.approx(answer.step_seconds, rel=0.01)
        assert plan.peak_memory_bytes == pytest.approx(answer.peak_memory_bytes, rel=0.01)
