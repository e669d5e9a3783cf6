"""A named layout holds and sends what the textbook says that it does."""

import pytest

from shardplan import ShardplanError

LENGTH, HIDDEN, HEADS = 2048, 4096, 32
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 8,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 1024,
}
MIXTRAL = {**LLAMA, "model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
GPT = {
    "model_type": "gpt2",
    "n_layer": 8,
    "n_embd": HIDDEN,
    "n_head": HEADS,
    "n_positions": LENGTH,
    "vocab_size": 1024,
    "attn_implementation": "eager",
}
PLAIN = {"tensor": 1, "context": 1, "pipeline": 1, "micro_batch": 1, "zero": 0, "recompute": "NONE"}
PLAIN |= {"sequence_parallel": False, "expert": 1, "expert_tensor": 1}
SEQUENCE = {"tensor": 4, "sequence_parallel": True}
ACTIVATION_BYTES = 2 * LENGTH * HIDDEN


def price(client, model, layout, devices=4, batch=8, trainer="megatron", length=LENGTH, **more):
    return client.plan_job(
        model,
        hardware={"device": "h200", "devices": devices},
        sequence_length=length,
        global_batch=batch,
        trainer=trainer,
        layout=PLAIN | layout,
        **more,
    )


def per_layer(client, model, layout, read, **more):
    key = "n_layer" if "n_layer" in model else "num_hidden_layers"
    few, many = (read(price(client, {**model, key: n}, layout, **more).best) for n in (8, 12))
    return (many - few) / 4


@pytest.mark.parametrize(
    ("trainer", "layout", "bytes_each"),
    [
        ("megatron", {"zero": 0}, 18),
        ("megatron", {"zero": 1}, 6 + 12 / 4),
        ("megatron", {"zero": 1, "context": 2}, 6 + 12 / 4),
        ("megatron", {"zero": 1, "tensor": 2}, (6 + 12 / 2) / 2),
        ({"gradient_dtype": "bfloat16"}, {"zero": 1}, 4 + 12 / 4),
        ("torchtitan", {"zero": 2}, 2 + 16 / 4),
        ("torchtitan", {"zero": 3}, 16 / 4),
        ("paddleformers", {"zero": 1}, 6 + 12 / 4),
        ("paddleformers", {"zero": 3}, 18 / 4),
    ],
)
def test_the_bytes_of_a_parameter(client, trainer, layout, bytes_each):
    parameters = HIDDEN * (2.5 * HIDDEN + 3 * LLAMA["intermediate_size"])
    held = per_layer(
        client, LLAMA, layout, lambda best: best.peak_memory_bytes, trainer=trainer, length=4
    )
    assert held / parameters == pytest.approx(bytes_each, rel=0.002)


# Korthikanti et al. 2022 count these bytes for each token and hidden unit of a GPT layer.
SCORES = 5 * HEADS * LENGTH / HIDDEN


@pytest.mark.parametrize(
    ("layout", "bytes_each"),
    [
        ({}, 34 + SCORES),
        ({"tensor": 4}, 10 + (24 + SCORES) / 4),
        (SEQUENCE, (34 + SCORES) / 4),
        ({**SEQUENCE, "recompute": "SELECTIVE"}, 34 / 4),
        ({"tensor": 4, "recompute": "FULL"}, 2),
    ],
)
def test_the_activations_of_a_layer(client, layout, bytes_each):
    def saved(best):
        memory = best.stages[0].memory
        return memory.activations_bytes + memory.copies_bytes

    held = per_layer(client, GPT, layout, saved)
    assert held / (LENGTH * HIDDEN) == pytest.approx(bytes_each, rel=0.01)


def test_paddleformers_keeps_five_gathered_inputs_where_torchtitan_keeps_two(client):
    def saved(best):
        memory = best.stages[0].memory
        return memory.activations_bytes + memory.copies_bytes

    paddle, titan = (
        per_layer(client, LLAMA, SEQUENCE, saved, trainer={"name": name, "fused": True})
        for name in ("paddleformers", "torchtitan")
    )
    assert (paddle - titan) / ACTIVATION_BYTES == pytest.approx(3, rel=0.01)


@pytest.mark.parametrize(
    ("model", "trainer", "layout", "activations"),
    [
        (LLAMA, "megatron", {"tensor": 4}, 4 * 2 * 3 / 4),
        (LLAMA, "megatron", {"tensor": 4, "recompute": "FULL"}, 6 * 2 * 3 / 4),
        (LLAMA, "megatron", SEQUENCE, 10 * 3 / 4),
        (LLAMA, "torchtitan", SEQUENCE, 8 * 3 / 4),
        # Each of the five matmuls that widen gathers for itself, and reduces its own gradient.
        (LLAMA, "paddleformers", SEQUENCE, 14 * 3 / 4),
        (LLAMA, "paddleformers", {**SEQUENCE, "recompute": "FULL"}, 21 * 3 / 4),
        # Keys and values are a quarter as wide. Each is gathered twice, and scattered once.
        (LLAMA, "megatron", {"context": 4}, 6 / 4 * 3 / 4),
        # Each token goes to two experts and back, in both passes.
        (MIXTRAL, "megatron", {"expert": 4}, 4 * 2 * 3 / 4),
        (MIXTRAL, "megatron", {"expert_tensor": 4}, 4 * 2 * 3),
    ],
)
def test_the_traffic_of_a_layer(client, model, trainer, layout, activations):
    def sent(best):
        return best.time.activations.bytes_sent / best.microbatches

    traffic = per_layer(client, model, layout, sent, trainer=trainer)
    assert traffic / ACTIVATION_BYTES == pytest.approx(activations, rel=0.002)


def test_full_recomputation_in_megatron_is_a_whole_forward_pass(client):
    forward, again = (
        per_layer(client, LLAMA, {"recompute": "FULL"}, read)
        for read in (lambda c: c.time.forward.seconds, lambda c: c.time.recomputation.seconds)
    )
    assert again == pytest.approx(forward, rel=0.02)


def test_small_kernels_wait_for_the_host(client):
    short, longer, full = (price(client, LLAMA, SEQUENCE, length=n).best for n in (64, 128, 32768))
    assert short.cost.idle_seconds > short.step_seconds / 4
    assert longer.step_seconds == pytest.approx(short.step_seconds, rel=0.05)
    assert full.cost.idle_seconds < full.step_seconds / 100


@pytest.mark.parametrize(
    ("switch", "layout"),
    [
        ("overlap_data_parallel", {"zero": 1}),
        ("overlap_data_parallel", {"pipeline": 4, "virtual_stages": 2}),
        ("overlap_tensor_parallel", SEQUENCE),
        ("fused", {}),
    ],
)
def test_each_switch_saves_time(client, switch, layout):
    off, on = (
        price(client, LLAMA, layout, trainer={switch: value}, length=8192).best
        for value in (False, True)
    )
    assert on.step_seconds < off.step_seconds
    for best in off, on:
        busy = sum(cost.seconds for _, cost in best.time.ListFields())
        waits = best.cost.idle_seconds - best.cost.hidden_seconds
        assert busy + waits == pytest.approx(best.step_seconds)


@pytest.mark.parametrize(
    ("model", "layout", "overlaps"),
    [
        (LLAMA, {**SEQUENCE, "tensor": 8}, True),
        (LLAMA, {**SEQUENCE, "tensor": 16}, False),
        (LLAMA, {"tensor": 8}, False),
        (MIXTRAL, {"expert_tensor": 8}, False),
    ],
)
def test_only_an_overlap_that_the_config_has_is_priced(client, model, layout, overlaps):
    off, on = (
        price(client, model, layout, 16, 16, {"overlap_tensor_parallel": value}, 16384).best
        for value in (False, True)
    )
    assert ("--tp-comm-overlap" in on.config) == (on.step_seconds < off.step_seconds) == overlaps


@pytest.mark.parametrize(("trainer", "zero"), [("megatron", 2), ("torchtitan", 3)])
def test_a_pipeline_that_the_trainer_runs_otherwise_has_no_config(client, trainer, zero):
    for level in zero, zero - 1:
        best = price(client, LLAMA, {"pipeline": 2, "zero": level}, trainer=trainer).best
        assert best.runnable == (level != zero)


@pytest.mark.parametrize(
    "field", ["matmul_share", "attention_share", "memory_share", "node_share", "network_share"]
)
def test_each_sustained_share_counts(client, field):
    half, whole = (
        price(client, LLAMA, SEQUENCE, devices=16, length=8192, sustained={field: share}).best
        for share in (0.5, 1)
    )
    assert whole.step_seconds < half.step_seconds < 2 * whole.step_seconds
    with pytest.raises(ShardplanError, match=f"sustained.{field}: got -1"):
        price(client, LLAMA, {}, sustained={field: -1})
