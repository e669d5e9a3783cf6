"""`shardplan job` against the real server."""

import json
import math
import re
import subprocess

import pytest

from shardplan import Client
from tests.client.cli.test_plan_steps import output, reply, table
from tests.client.python.test_jobs import JOB, LLAMA
from tests.support.server_process import REPOSITORY_ROOT, server_path

QUESTION = "--device h100 --devices 8 --sequence 2048 --batch 32"
FIXED = f"{QUESTION} --tensor 2 --context 1 --pipeline 2 --virtual-stages 1 --micro-batch 4"
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 8}
REQUEST = {
    "model": LLAMA,
    "hardware": {"device": "h100", "devices": 8},
    "sequence_length": 2048,
    "global_batch": 32,
}


@pytest.fixture
def cli(server_address, tmp_path):
    """Runs a command line in a folder whose config.json holds `file`."""

    def run(line, file=LLAMA):
        data = file if isinstance(file, bytes) else json.dumps(file, indent=2).encode()
        (tmp_path / "config.json").write_bytes(data)
        command = [server_path().with_name("shardplan"), f"--server={server_address}"]
        with open(tmp_path / "config.json") as stdin:
            return subprocess.run(
                command + line.split(), stdin=stdin, cwd=tmp_path, capture_output=True, text=True
            )

    return run


def test_flags_ask_what_a_whole_request_does(cli):
    flags = """--device a100-80gb --devices 32 --devices-per-node 4 --device-memory 60GB
        --flops 300T --memory-bandwidth 1TB/s --node-bandwidth 100GB/s --network-bandwidth 10GB/s
        --sequence 1024 --batch 64 --trainer torchtitan --overlap-data-parallel=false
        --overlap-tensor-parallel --gradient-dtype bfloat16 --fused=false --data 4 --tensor 2
        --context 2 --pipeline 2 --virtual-stages 2 --stage-layers 0,2,1,1 --expert 4
        --expert-tensor 2 --micro-batch 2 --zero 0 --sequence-parallel --recompute selective
        --measured 1500ms --measured-layout stage-layers=1,1,1,1,recompute=full
        --sustained node_share=0.5,launch_seconds=20us"""
    request = {
        "model": MIXTRAL,
        "hardware": {
            "device": "a100-80gb",
            "devices": 32,
            "devices_per_node": 4,
            "memory_bytes": 60 * 10**9,
            "flops_per_second": 300e12,
            "memory_bytes_per_second": 1e12,
            "node_bytes_per_second": 100e9,
            "network_bytes_per_second": 10e9,
        },
        "sequence_length": 1024,
        "global_batch": 64,
        "trainer": {
            "name": "torchtitan",
            "overlap_data_parallel": False,
            "overlap_tensor_parallel": True,
            "gradient_dtype": "bfloat16",
            "fused": False,
        },
        "layout": {
            "data": 4,
            "tensor": 2,
            "context": 2,
            "pipeline": 2,
            "virtual_stages": 2,
            "stage_layers": [0, 2, 1, 1],
            "expert": 4,
            "expert_tensor": 2,
            "micro_batch": 2,
            "zero": 0,
            "sequence_parallel": True,
            "recompute": "SELECTIVE",
        },
        "measured": {
            "step_seconds": 1.5,
            "layout": {"stage_layers": [1, 1, 1, 1], "recompute": "FULL"},
        },
        "sustained": {"node_share": 0.5, "launch_seconds": 20 * 1e-6},
    }
    answer = reply(cli("job config.json --json", request))
    assert answer["candidates"][0]["layout"] == request["layout"]
    assert reply(cli(f"job config.json --json {flags}", MIXTRAL)) == answer
    other = REQUEST | {"model": MIXTRAL, "layout": {"tensor": 8, "stage_layers": [4]}}
    assert reply(cli(f"job config.json --json {flags}", other)) == answer


def test_the_summary_shows_the_answers_figures(cli):
    line = f"job config.json {QUESTION} --pipeline 2 --limit 3"
    candidates = reply(cli(f"{line} --json"))["candidates"]
    text = output(cli(f"{line} --candidate 2"))
    head, *rows = [row for row in table(text, "Layouts, quickest first") if len(row) > 1]
    for row, candidate in zip(rows, candidates, strict=True):
        cells = dict(zip(head, row, strict=True))
        assert int(cells["TP"]) == candidate["layout"]["tensor"]
        assert cells["tokens/s"] == f"{candidate['tokens_per_second']:,.0f}"
        assert cells["MFU"] == f"{candidate['mfu']:.1%}"
    *kinds, step = table(text, "Time of layout 2, .*")
    assert step == ["step", rows[1][head.index("step")]]
    assert sum(float(kind[2].rstrip("%")) for kind in kinds) == pytest.approx(100, abs=0.5)
    _, *stages = table(text, "Memory of layout 2, .*")
    assert sum(int(stage[1]) for stage in stages) == 4
    assert rows[1][head.index("memory")] in [stage[-1] for stage in stages]
    assert text.endswith(f"Config of layout 2 for megatron\n{candidates[1]['config'].rstrip()}\n")


def test_python_prints_the_same_words(cli, server_address):
    with Client(server_address) as client:
        printed = str(client.plan_job(LLAMA, **JOB)).splitlines()
    lines = output(cli(f"job config.json {QUESTION}")).splitlines()
    assert [line for line in printed if line not in lines] == ["  trainer   megatron"]


def test_many_stages_are_folded_around_the_fullest(cli):
    counts = "1,1,1,1,1,1,1,9,1,1,1,1,1,1,1,1"
    line = f"job config.json {QUESTION} --devices 16 --pipeline 16 --stage-layers {counts}"
    text = output(cli(line, LLAMA | {"num_hidden_layers": 24}))
    stages = [row[0] for row in table(text, "Memory of layout 1, .*")]
    assert stages == ["stage", "0", "1", "...", "7", "...", "14", "15"]


def test_the_readme_shows_the_demos_answer(cli):
    readme = (REPOSITORY_ROOT / "README.md").read_text()
    ((path, flags, shown),) = re.findall(
        r"\$ shardplan job (\S+) (.*?)\n...\n(.*?\n)\.\.\.", readme, re.S
    )
    assert flags in (REPOSITORY_ROOT / "dev").read_text()
    text = output(cli(f"job config.json {flags}", (REPOSITORY_ROOT / path).read_bytes()))
    assert shown in text
    assert [line for line in text.splitlines() if len(line) > 100] == []


def test_writes_a_candidates_config_and_request(cli, tmp_path):
    line = f"job config.json {QUESTION} --candidate 2"
    second = reply(cli(f"{line} --json"))["candidates"][1]
    config = output(cli(f"{line} --write-config=- --write-request graph.json --html job.html"))
    assert config.rstrip() == second["config"].rstrip()
    plan = reply(cli("plan graph.json --json"))
    assert plan["cost"]["seconds"] == pytest.approx(second["step_seconds"])
    assert "with no budget" in output(cli("plan graph.json"))
    assert (tmp_path / "job.html").read_text().lower().startswith("<!doctype html>")


def test_writes_the_free_plans_request(cli):
    line = f"job config.json {QUESTION} --trainer shardplan --limit 1"
    free = reply(cli(f"{line} --json"))["free_plan"]
    text = output(cli(f"{line} --candidate free --write-request graph.json"))
    assert f"saves {free['gain']:.1%}" in " ".join(text.split())
    plan = reply(cli("plan graph.json --json"))
    assert plan["cost"]["seconds"] == pytest.approx(free["step_seconds"])


def test_fails_if_nothing_fits_and_says_what_would(cli):
    large = LLAMA | {"hidden_size": 16384, "intermediate_size": 1 << 18}
    done = cli(f"job config.json {QUESTION}", large)
    assert done.returncode == 1
    assert table(done.stdout, "Layouts, least memory first")[1][-1] == "no"
    (advice,) = re.findall(r"no layout fits; try (--devices \d+)", done.stderr)
    assert "Config of layout 1" in output(cli(f"job config.json {QUESTION} {advice}", large))


def test_writes_no_config_that_the_trainer_cannot_run(cli, tmp_path):
    done = cli(f"job config.json {FIXED} --trainer torchtitan --zero 1 --write-config out")
    assert "torchtitan cannot run layout" in done.stdout
    assert (done.returncode, (tmp_path / "out").exists()) == (1, False)
    assert "ZeRO" in done.stderr


def test_writes_no_config_that_does_not_fit(cli, tmp_path):
    line = f"job config.json {FIXED} --data 2 --device-memory 1MB"
    done = cli(f"{line} --write-config out")
    assert (done.returncode, (tmp_path / "out").exists()) == (1, False)
    assert "--write_config: the layout does not fit" in done.stderr
    assert "  No layout with the fixed fields fits.\n" in done.stdout
    done = cli(f"{line} --json")
    assert json.loads(done.stdout)["candidates"][0]["fits"] is False
    assert "try fixing less of it" in done.stderr


def test_speaks_a_trainers_words(cli):
    job = "job config.json --sequence 2048 --batch 32"
    degrees = "--data 2 --tensor 2 --context 2 --pipeline 2 --expert 4"
    want = output(cli(f"{job} --device h100 --devices 16 {degrees}", MIXTRAL))
    short = "--device H100 --gpus 16 --dp 2 --tp=2 --cp 2 --pp 2 --ep 4"
    assert output(cli(f"{job} {short}", MIXTRAL)) == want
    kinds = [row[0] for row in table(want, "Time of layout 1, .*")]
    assert {"tensor, context and expert traffic", "data-parallel traffic of gradients"} < set(kinds)


def test_reads_a_config_as_people_save_it(cli):
    want = output(cli(f"job config.json {FIXED}"))
    text = json.dumps(LLAMA | {"a": [-math.inf, math.inf], "b": math.nan, "c": "NaN"}, indent=2)
    windows = text.replace("\n", "\r\n").encode("utf-8-sig")
    for path in "config.json", ".", "-":
        assert output(cli(f"job {path} {FIXED}", windows)) == want


@pytest.mark.parametrize(
    ("flags", "file", "start"),
    [
        (
            "--device h100",
            LLAMA,
            "job needs more flags, as in --devices 64 --sequence 8192 --batch",
        ),
        (f"{QUESTION} --device h1000", LLAMA, "--device: got"),
        (f"{QUESTION} --batch 4M", LLAMA, "--batch: got '4M', but expected a whole number"),
        (f"{QUESTION} --batch 0", LLAMA, "--batch: got 0"),
        (f"{QUESTION} --tensor 3", LLAMA, "--tensor: got 3"),
        (f"{QUESTION} --pipeline pp", LLAMA, "--pipeline: got 'pp'"),
        (f"{QUESTION} --stage-layers 2,0,1,1", LLAMA, "--stage_layers[1]: got 0"),
        (f"{QUESTION} --recompute all", LLAMA, "--recompute: got 'all', but expected one of none,"),
        (f"{QUESTION} --trainer deepspeed", LLAMA, "--trainer: got"),
        (f"{QUESTION} --limit -1", LLAMA, "--limit: got -1"),
        (f"{QUESTION} --measured 21", LLAMA, "--measured: got '21', but expected"),
        (f"{QUESTION} --measured-layout tensor=2", LLAMA, "job needs more flags, as in --measured"),
        (f"{QUESTION} --measured 2s --measured-layout tp=2", LLAMA, "--measured_layout: got 'tp'"),
        (
            f"{QUESTION} --measured 2s --measured-layout tensor=3",
            LLAMA,
            "--measured_layout: tensor",
        ),
        (f"{QUESTION} --sustained node_share=9", LLAMA, "--sustained: node_share: got 9"),
        (f"{QUESTION} --candidate 6", LLAMA, "--candidate: got 6, but the answer lists 5"),
        (f"{QUESTION} --candidate free --write-request=-", LLAMA, "--candidate: got free, but"),
        (f"{QUESTION} --write-config ./config.json", LLAMA, "--write_config=./config.json: the"),
        (f"{QUESTION} --write-config a --html ./a", LLAMA, "--write_config=a: --html writes there"),
        (f"{QUESTION} --microbatches 4", LLAMA, "job does not take --microbatches"),
        (QUESTION, LLAMA | {"hidden_size": math.inf}, "./config.json:4:3: hidden_size: got"),
        (QUESTION, LLAMA | {"model_type": "t5"}, "./config.json:2:3: model_type: got"),
        (QUESTION, json.dumps(LLAMA).encode("utf-16"), "./config.json: the text is UTF-16"),
        ("", {"layout": {"tensor": 3}} | REQUEST, "./config.json:3:5: layout.tensor: got 3"),
        ("--tensor 5", {"layout": {"tensor": 3}} | REQUEST, "--tensor: got 5"),
    ],
)
def test_an_error_names_what_was_typed(cli, flags, file, start):
    done = cli(f"job . {flags}", file)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(f"shardplan: {start}")
