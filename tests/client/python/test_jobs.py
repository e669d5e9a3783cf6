"""`plan_job` against the real server."""

import dataclasses
import json
import math
import pickle
import re

import numpy as np
import pytest

from shardplan import (
    Hardware,
    InvalidArgumentError,
    Layout,
    Measurement,
    Sustained,
    Trainer,
)
from shardplan.v1 import job_pb2

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 8,
    "vocab_size": 8000,
}
JOB = {"hardware": Hardware("h100", 8), "sequence_length": 2048, "global_batch": 32}
LAYOUT = Layout(
    data=2,
    tensor=2,
    context=1,
    pipeline=2,
    virtual_stages=1,
    stage_layers=[3, 1],
    expert=1,
    expert_tensor=1,
    micro_batch=4,
    zero=0,
    sequence_parallel=False,
    recompute="full",
)


def estimate(client, model=LLAMA, **options):
    return client.plan_job(model, **JOB | {"layout": LAYOUT} | options)


@pytest.mark.parametrize(
    ("value_type", "message"),
    [(Layout, job_pb2.Layout), (Trainer, job_pb2.Trainer)],
)
def test_values_have_the_schemas_fields(value_type, message):
    names = [field.name for field in dataclasses.fields(value_type)]
    assert names == [field.name for field in message.DESCRIPTOR.fields]


def test_a_fixed_layout_comes_back_priced(client):
    trainer = Trainer("megatron", False, False, "bfloat16", False)
    answer = estimate(client, trainer=trainer, sustained=Sustained(matmul_share=0.5))
    (best,) = answer.candidates
    assert (best.layout, answer.trainer, answer.sustained.matmul_share) == (LAYOUT, trainer, 0.5)
    layer = 4 * 1024 * 1024 + 3 * 1024 * 4096 + 2 * 1024
    assert answer.model.parameters == 4 * layer + 2 * 8000 * 1024 + 1024
    assert best.tokens_per_second * best.step_seconds == pytest.approx(32 * 2048)
    assert (best.microbatches, best.fits, best.request) == (4, True, None)
    assert best.time.recomputation.seconds > 0
    assert [chunk.stage for chunk in best.chunks] == [0, 1]
    assert max(stage.peak_memory_bytes for stage in best.stages) == best.peak_memory_bytes
    assert best.stages[0].memory in best.stages[0].memory_curve
    assert (answer.devices_needed, answer.free_plan, answer.calibration) == (None, None, 1)


def test_a_search_keeps_what_is_fixed(client):
    answer = client.plan_job(LLAMA, **JOB, layout=Layout(micro_batch=2), limit=3)
    assert [candidate.layout.micro_batch for candidate in answer.candidates] == [2, 2, 2]
    assert answer.best == min(answer.candidates, key=lambda candidate: candidate.step_seconds)
    assert estimate(client, layout=answer.best.layout).best == answer.best


def test_plan_graph_takes_a_candidates_request(client):
    best = estimate(client, with_requests=True).best
    plan = client.plan_graph(best.request)
    assert plan.cost.seconds == pytest.approx(best.step_seconds)
    assert plan.peak_memory_bytes == best.peak_memory_bytes


def test_plan_graph_takes_the_free_plans_request(client):
    answer = client.plan_job(LLAMA, **JOB, trainer="shardplan", limit=1, with_requests=True)
    free = answer.free_plan
    assert client.plan_graph(free.request).cost.seconds == pytest.approx(free.step_seconds)
    assert f"saves {free.gain:.1%}" in " ".join(str(answer).split())


def test_a_measured_step_calibrates(client):
    answer = estimate(client, measured=Measurement(2.5, Layout(recompute="none")))
    plain = estimate(client, layout=dataclasses.replace(LAYOUT, recompute="none")).best
    assert answer.calibration == pytest.approx(2.5 / plain.step_seconds)
    assert "measured at 2.5 s" in " ".join(str(answer).split())


def test_says_how_many_devices_would_do(client):
    large = LLAMA | {"hidden_size": 16384, "intermediate_size": 1 << 18}
    answer = estimate(client, large, layout=None)
    assert not answer.best.fits
    assert f"One would on {answer.devices_needed} devices." in str(answer)
    assert estimate(
        client, large, hardware=Hardware("h100", answer.devices_needed), layout=None
    ).best.fits


def test_dicts_stand_for_values(client):
    as_dicts = estimate(
        client,
        hardware={"device": "h100", "devices": 8},
        trainer={"name": "torchtitan"},
        layout=dataclasses.asdict(LAYOUT) | {"recompute": "FULL"},
        measured={"step_seconds": 3},
    )
    assert as_dicts == estimate(client, trainer="torchtitan", measured=Measurement(3))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reads_a_file_or_its_folder(client, tmp_path, encoding):
    extras = {"time_step_limit": [0, math.inf], "unused": math.nan}
    path = tmp_path / "config.json"
    path.write_text(json.dumps(LLAMA | extras, indent=2), encoding, newline="\r\n")
    for given in path, str(path), tmp_path:
        assert estimate(client, given).response == estimate(client).response


def test_reads_numpys_numbers(client):
    assert estimate(client, LLAMA | {"hidden_size": np.int64(1024)}) == estimate(client)


@pytest.mark.parametrize("attention", [{}, {"attn_implementation": "eager"}])
def test_reads_a_config_object(client, attention):
    from transformers import AutoConfig

    config = AutoConfig.for_model(**LLAMA, **attention)
    assert estimate(client, config).best == estimate(client, LLAMA | attention).best


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "config.json: No such file"),
        ('{\n"a": 1,,}', "config.json: Expecting property name .*line 2"),
        ('{"a": 1, "a": 2}', "got 'a' twice"),
        ("[]", "expected a JSON object"),
        ('{"a":' * 50 + "1" + "}" * 50, "model.a.a.* nests more than"),
    ],
)
def test_names_what_is_wrong_with_a_file(client, tmp_path, text, message):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(InvalidArgumentError, match=message):
        estimate(client, tmp_path)


@pytest.mark.parametrize(
    ("call", "start"),
    [
        (lambda c: estimate(c, 7), "model: got 7"),
        (lambda c: estimate(c, LLAMA | {"x": [object()]}), "model.x[0]: got"),
        (lambda c: estimate(c, LLAMA | {"hidden_size": math.inf}), "model.hidden_size: got"),
        (lambda c: estimate(c, hardware="h100"), "hardware: got 'h100', expected a Hardware"),
        (lambda c: estimate(c, limit=0), "limit: got 0"),
        (lambda c: estimate(c, trainer="deepspeed"), "trainer.name: got"),
        (lambda c: estimate(c, layout=Layout(tensor=3)), "layout.tensor: got 3"),
        (lambda _: Layout(tensor=2.0), "tensor: got 2.0"),
        (lambda _: Layout(recompute=True), "recompute: got True, expected one of none,"),
        (lambda _: Trainer(fused="no"), "fused: got 'no'"),
        (lambda _: Measurement("2s"), "step_seconds: got '2s'"),
    ],
)
def test_an_error_names_its_field(client, call, start):
    with pytest.raises(InvalidArgumentError, match=f"^{re.escape(start)}"):
        call(client)


def test_an_answer_pickles_and_writes_its_report(client, tmp_path):
    answer = estimate(client)
    again = pickle.loads(pickle.dumps(answer))
    assert (again, hash(again)) == (answer, hash(answer))
    again.write_html(tmp_path / "job.html")
    page = (tmp_path / "job.html").read_text()
    assert page == answer.to_html() != estimate(client, global_batch=64).to_html()
