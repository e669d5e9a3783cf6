"""`shardplan plan` with the options of a training step."""

import json
import re
import subprocess

import pytest
from google.protobuf import json_format

from shardplan import Graph, Mesh
from tests.support.server_process import server_path
from tests.workloads import job_request, plan_request

TRAINING = plan_request("llama", layers=4, tiny=True, training=True, mesh=(2, 2)) | {
    "process_mesh": {"shape": [2, 2], "dim_names": ["dp", "pp"]}
}


@pytest.fixture
def plan(server_address):
    def run(request, *flags):
        command = [server_path().with_name("shardplan"), f"--server={server_address}", "plan", "-"]
        return subprocess.run(
            [*command, *flags], input=json.dumps(request), capture_output=True, text=True
        )

    return run


def output(done):
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def reply(done):
    return json.loads(output(done))


def table(text, title):
    """The cells of the rows under a title."""
    (rows,) = re.findall(rf"^{title}\n((?:  .*\n)+)", text, re.MULTILINE)
    return [re.split("  +", row.strip()) for row in rows.splitlines()]


def with_training(request, **fields):
    return request | {"training": request["training"] | fields}


PIPELINE = with_training(TRAINING, microbatches=4, pipeline={"mesh_dim": 1})
FSDP = plan_request("llama", layers=4, training=True, pins="fsdp") | {"policy": "PROPAGATE"}
TIGHT = job_request("llama-8b-long", layers=8)
TIGHT["cluster"]["memory_bytes"] = 25 * 10**9


@pytest.mark.parametrize(
    ("request_", "flags", "fields"),
    [
        (TRAINING, ["--microbatches", "3"], {"microbatches": 3}),
        (TRAINING, ["--master_dtype=float32"], {"master_dtype": "float32"}),
        (TRAINING, ["--compute-dtype", "float16"], {"compute_dtype": "float16"}),
        (TRAINING, ["--reduce-dtype=float32"], {"reduce_dtype": "float32"}),
        (FSDP, ["--overlap"], {"overlap": True}),
        (with_training(FSDP, overlap=True), ["--overlap=false"], {"overlap": False}),
        (TRAINING, ["--pipeline=pp"], {"pipeline": {"mesh_dim": 1}}),
        (TRAINING, ["--pipeline=0"], {"pipeline": {"mesh_dim": 0}}),
        (PIPELINE, ["--pipeline=none"], {"pipeline": None}),
        (PIPELINE, ["--virtual-stages=2"], {"pipeline": {"mesh_dim": 1, "virtual_stages": 2}}),
        (
            PIPELINE,
            ["--chunk-segments=1,5"],
            {"pipeline": {"mesh_dim": 1, "chunk_segments": [1, 5]}},
        ),
        (
            with_training(PIPELINE, pipeline={"mesh_dim": 1, "chunk_segments": [1, 5]}),
            ["--chunk_segments=auto"],
            {"pipeline": {"mesh_dim": 1}},
        ),
        (with_training(TIGHT, recompute=False), ["--recompute"], {"recompute": True}),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_flag_does_what_its_field_does(plan, request_, flags, fields):
    flagged = reply(plan(request_, "--json", *flags))
    assert flagged == reply(plan(with_training(request_, **fields), "--json"))
    assert flagged != json.loads(plan(request_, "--json").stdout or "null")


def experts():
    """Tokens and experts are both cut."""
    graph = Graph()
    operands = [
        graph.input("x", [16, 4], [0, None]),
        graph.input("up", [4, 4, 6], [0, None, None]),
        graph.input("down", [4, 3, 4], [0, None, None]),
        graph.input("ids", [16, 2], dtype="int64"),
        graph.input("weights", [16, 2]),
    ]
    graph.output(graph.op("moe_experts", operands))
    request = graph.request(Mesh([2]), policy="propagate")
    return json_format.MessageToDict(request, preserving_proto_field_name=True)


@pytest.mark.parametrize(
    ("field", "request_"),
    [
        ("fused", plan_request("gpt", training=True)),
        ("context_parallel", job_request("llama-8b-long", layers=1, mesh=[64])),
        ("expert_parallel", experts()),
    ],
)
def test_switch_does_what_its_field_does(plan, field, request_):
    on, off = (reply(plan(request_ | {field: value}, "--json")) for value in (True, False))
    assert on != off
    flag = "--" + field.replace("_", "-")
    assert reply(plan(request_ | {field: False}, "--json", flag)) == on
    assert reply(plan(request_ | {field: True}, "--json", f"{flag}=false")) == off


@pytest.mark.parametrize(
    ("request_", "flag", "message"),
    [
        (TRAINING, "--microbatches=0", "--microbatches: got '0', but expected a whole number"),
        (TRAINING, "--microbatches=4294967297", "--microbatches: got '4294967297'"),
        (TRAINING, "--pipeline=tp", "--pipeline: 'tp', column 1: the mesh dp=2,pp=2 has no dim"),
        (TRAINING, "--pipeline=2", "got mesh dim 2, but the last of dp=2,pp=2 is 1"),
        (TRAINING, "--virtual-stages=2", "--virtual_stages: needs a pipeline"),
        (PIPELINE, "--chunk-segments=3,,3", "--chunk_segments: got ''"),
        (PIPELINE, "--chunk-segments=1,1", "chunk_segments"),
        (TRAINING, "--compute-dtype=half", "compute_dtype"),
        (TRAINING, "--recompute=perhaps", "Illegal value 'perhaps'"),
        (plan_request("mlp", tiny=True), "--overlap", "--overlap: needs a training step"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("--") else "",
)
def test_mistake_is_named(plan, request_, flag, message):
    done = plan(request_, flag)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr


def test_other_commands_refuse_the_flags():
    command = [server_path().with_name("shardplan"), "rules", "--expert-parallel"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "rules does not take --expert_parallel" in done.stderr


def test_summary_shows_levels_hidden_time_and_buffers(plan):
    flags = "--microbatches=4", "--overlap"
    text = output(plan(FSDP, *flags))
    assert re.search(r"^  step time .* in collectives \([\d.]+ \w+ hidden\)$", text, re.MULTILINE)
    assert re.search(r"^  microbatches  4$", text, re.MULTILINE)
    assert "optimizer" in [row[0] for row in table(text, "Time")]
    summary = reply(plan(FSDP, "--json", *flags))["summary"]
    kinds = [row[0] for row in table(text, "Memory at its peak.*")]
    assert ("buffers" in kinds) == ("buffers_bytes" in summary["memory"])
    heading, *rows = table(text, "Parameters")
    levels = {
        x["names"]: str(x["zero_level"]) for x in summary["input_groups"] if "zero_level" in x
    }
    assert {row[0]: row[heading.index("ZeRO")] for row in rows} == levels


def test_summary_shows_replays_and_the_budget(plan):
    text, summary = output(plan(TIGHT)), reply(plan(TIGHT, "--json"))["summary"]
    replays = [[x["op"], str(x["count"])] for x in summary["replays"]]
    assert [row[:2] for row in table(text, "Recomputed ops")[1:]] == replays != []
    assert "recomputation" in [row[0] for row in table(text, "Time")]

    by_default = job_request("llama-70b", tiny=True)
    budget = int(reply(plan(by_default, "--json"))["memory_budget_bytes"])
    assert f" of {budget / 1e9:.1f} GB\n" in output(plan(by_default))


def test_summary_shows_stages_and_transfers(plan):
    flags = "--virtual-stages=2", "--chunk-segments=2,1,2,1"
    text = output(plan(PIPELINE, *flags))
    pipeline = reply(plan(PIPELINE, "--json", *flags))["pipeline"]
    assert re.search(r"^  pipeline +2 stages along mesh dim pp, with 4 chunks$", text, re.MULTILINE)
    assert re.search(rf"^  bubble +{pipeline['bubble']:.1%} of the step$", text, re.MULTILINE)
    assert re.search(r"^  step time .* idle$", text, re.MULTILINE)
    assert [row[:2] for row in table(text, "Stages")[1:]] == [["0", "0..1,3..4"], ["1", "2,5"]]
    transfers = table(text, "Transfers of each microbatch")[1:]
    assert sum(int(row[2]) for row in transfers) == len(pipeline["transfers"])

    plans = [stage["plan"] for stage in pipeline["stages"]]
    busiest = max((0, 1), key=lambda stage: plans[stage]["cost"]["seconds"])
    fullest = max((0, 1), key=lambda stage: int(plans[stage]["peak_memory_bytes"]))
    assert "sending to other stages" in [row[0] for row in table(text, f"Time of stage {busiest}")]
    *traffic, total = table(text, f"Traffic of stage {busiest}")[1:]
    assert traffic[-1][:2] == ["between stages", "pp"]
    assert sum(int(row[2]) for row in traffic) == int(total[1])
    assert f"\nMemory of stage {fullest} at its peak" in text
    backward = sum(node["role"] != "FORWARD" for stage in plans for node in stage["nodes"])
    assert f"nodes, and {backward} backward\n" in text
