"""The example, started as its docstring says."""

import os
import re
import subprocess
import sys

from tests.support.server_process import REPOSITORY_ROOT, running_server


def losses_by_step(folder, *flags):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    finished = subprocess.run(
        [*torchrun, REPOSITORY_ROOT / "examples/train_llama.py", "--mesh", "2", *flags],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT / "client/python")},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stderr
    found = re.findall(r"step (\d+): loss ([\d.]+)", finished.stdout)
    return {int(step): float(loss) for step, loss in found}


def test_llama_learns_and_then_goes_on_with_no_server(tmp_path):
    with running_server() as address:
        first = losses_by_step(tmp_path, "--server", address, "--steps", "8")
    resumed = losses_by_step(tmp_path, "--server", address, "--steps", "10")
    assert [*first, *resumed] == list(range(1, 11))
    assert resumed[10] < first[8] < 0.8 * first[1]
