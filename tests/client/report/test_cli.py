"""`shardplan plan --html`."""

import json
import re
import shutil

import pytest

from tests.support.server_process import REPOSITORY_ROOT
from tests.workloads import plan_request

EXAMPLE = REPOSITORY_ROOT / "examples/mlp.json"


def without_data(page):
    return re.sub(r'(?<=type="application/gzip">)[^<]+', "", page)


def test_page_is_the_same_as_from_python(shardplan, client, show, tmp_path):
    request = plan_request("moe", layers=3, training=True)
    request["process_mesh"]["dim_names"] = ["</script>", "${data}\N{LINE SEPARATOR}"]
    done = shardplan("plan", "-", "--html=cli.html", "--memory=70GB", input=json.dumps(request))
    assert (done.returncode, done.stderr) == (0, "")

    request["cluster"]["memory_bytes"] = 70 * 10**9
    plan = client.plan_graph(request)
    assert without_data((tmp_path / "cli.html").read_text("utf-8")) == without_data(plan.to_html())

    page = show(plan)
    from_python = page.each("main", "e.innerHTML")
    page.open(tmp_path / "cli.html")
    assert page.each("main", "e.innerHTML") == from_python
    assert "of 70.0 GB" in page.each("#memory")[0]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_prints_what_it_would_without_the_flag(shardplan, tmp_path, flags):
    (tmp_path / "plan.html").write_text("longer than the page" * 10_000)
    done = shardplan("plan", EXAMPLE, "--html=plan.html", *flags, check=True)
    assert done.stdout == shardplan("plan", EXAMPLE, *flags).stdout
    assert (tmp_path / "plan.html").read_text("utf-8") == shardplan(
        "plan", EXAMPLE, "--html=-"
    ).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--html=missing/plan.html"], "--html=missing/plan.html: cannot write: No such file"),
        (["--html=."], "--html=.: cannot write: Is a directory"),
        (["--html=/dev/full"], "--html=/dev/full: cannot write: No space left"),
        (["--html=-", "--json"], "--html=-: --json takes standard output too"),
        (["--html=./mlp.json"], "--html=./mlp.json: the report would replace the request"),
        (["--html=plan.html", "--memory=1kB"], "FAILED_PRECONDITION"),
    ],
)
def test_failure_says_why_and_leaves_files_alone(shardplan, tmp_path, flags, message):
    shutil.copy(EXAMPLE, tmp_path)
    done = shardplan("plan", "mlp.json", *flags)
    assert done.returncode == 1
    assert message in done.stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [EXAMPLE.read_bytes()]
