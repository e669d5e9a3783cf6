"""Layers train on four processes as they do on one. ranks.py has the cases."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.client.paddle.ranks import CASES
from tests.support.server_process import REPOSITORY_ROOT as ROOT


def launch(folder, script, *arguments):
    """What the first rank prints."""
    launcher = "-m", "paddle.distributed.launch", "--nproc_per_node=4", "--host=127.0.0.1"
    paths = os.pathsep.join(map(str, [ROOT / "client/python", ROOT]))
    command = [sys.executable, *launcher, f"--log_dir={folder}/log", ROOT / script, *arguments]
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        try:
            printed = process.communicate(timeout=600)[0].decode()
        finally:
            process.terminate()  # Unlike a kill, this lets the launcher end its ranks.
    assert process.returncode == 0, printed
    return printed


@pytest.fixture(scope="module")
def failures(server_address, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch(folder, "tests/client/paddle/ranks.py", server_address, folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]


@pytest.mark.parametrize("case", CASES)
def test_on_every_rank(failures, case):
    for rank in failures:
        assert rank[case] is None, rank[case]


def test_the_example_cuts_and_matches_one_process(server_address, tmp_path):
    printed = launch(tmp_path, "examples/train_paddle.py", f"--address={server_address}")
    shares = re.findall(r"holds (\d+) of (\d+) parameters", printed)
    steps = re.findall(r"loss (\S+), alone (\S+); gradients differ by (\S+)", printed)
    assert len(shares) == 2
    assert all(int(held) < int(count) for held, count in shares)
    assert len(steps) == 6
    for loss, alone, difference in steps:
        assert float(loss) == pytest.approx(float(alone), abs=1e-4)
        assert float(difference) < 1e-5
    assert (tmp_path / "Transformer.html").is_file()
