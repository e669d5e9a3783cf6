"""What a job is told to doubt, and what is refused as impossible."""

import pytest

from shardplan import Hardware, InvalidArgumentError, Layout, Measurement
from tests.client.python.test_jobs import LLAMA, estimate

CAVEATS = {
    "No published run": {"hardware": Hardware("mi300x", 8)},
    "DeepEP": {"model": LLAMA | {"model_type": "mixtral"}},
    "do not choose a trainer": {"trainer": "torchtitan"},
    "max_position_embeddings of 2047": {"model": LLAMA | {"max_position_embeddings": 2047}},
    "WARNING": {
        "model": LLAMA | {"rope_scaling": {"rope_type": "dynamic", "factor": 2}},
        "layout": Layout(data=8),
    },
    "64 of a node's 72": {
        "hardware": Hardware("gb200", 128),
        "global_batch": 128,
        "layout": Layout(data=128),
    },
    "if you meant 262144 tokens, give 128": {"global_batch": 1 << 18},
    "so it would run out": {"hardware": Hardware("h100", 8, memory_bytes=1 << 20)},
}


def caveats(answer):
    return [words for words in CAVEATS if words in " ".join(answer.assumptions)]


@pytest.mark.parametrize("words", CAVEATS)
def test_a_caveat_comes_alone_and_first(client, words):
    answer = estimate(client, **CAVEATS[words])
    assert caveats(answer) == [words]
    assert words in answer.assumptions[0]


def test_a_usual_job_has_none(client):
    assert caveats(estimate(client, LLAMA | {"max_position_embeddings": 2048})) == []


def test_a_refused_batch_of_tokens_gets_the_quotient(client):
    with pytest.raises(InvalidArgumentError, match=r"^global_batch: .* tokens, give 2048"):
        estimate(client, global_batch=1 << 22)


def with_memory(client, share, **options):
    """The estimate on devices that have this share of its peak."""
    memory = int(share * estimate(client).best.peak_memory_bytes)
    return estimate(client, hardware=Hardware("h100", 8, memory_bytes=memory), **options)


def test_a_fixed_layout_within_the_reserve_is_told_so(client):
    answer = with_memory(client, 1.05)
    assert not answer.best.fits
    text = " ".join(str(answer).split())
    assert "95% of a device's whole memory, so it only reaches into the reserve" in text
    assert "Leaving some of the fixed fields open" in text
    assert "No layout with the fixed fields fits." in text
    assert "more devices" not in text


def test_a_measured_layout_must_be_near_to_fitting(client):
    assert with_memory(client, 0.9, measured=Measurement(1)).calibration > 1
    with pytest.raises(InvalidArgumentError, match=r"^measured.layout: got data 2.* 2.0 times"):
        with_memory(client, 0.5, measured=Measurement(1))


def test_a_measured_step_cannot_beat_the_data_sheet(client):
    best = estimate(client).best
    ideal = best.step_seconds * best.mfu
    assert estimate(client, measured=Measurement(ideal / 0.99)).best.mfu == pytest.approx(0.99)
    with pytest.raises(InvalidArgumentError, match=r"^measured.step_seconds: .*whole optimizer"):
        estimate(client, measured=Measurement(ideal / 1.01))


@pytest.mark.parametrize(("micro_batch", "microbatches"), [(4, 1), (2, 2)])
def test_the_bridge_runs_a_layout_with_its_microbatches(client, micro_batch, microbatches):
    layout = Layout(data=8, micro_batch=micro_batch, zero=0, recompute="none")
    best = estimate(client, trainer="shardplan", layout=layout).best
    assert best.runnable
    assert f"microbatches={microbatches}," in best.config
