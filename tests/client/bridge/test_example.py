"""The example, started as its docstring says."""

import os
import re
import resource
import runpy
import subprocess
import sys

from tests.support.server_process import REPOSITORY_ROOT, running_server

EXAMPLE = REPOSITORY_ROOT / "examples/train_llama.py"

# Only the example is told of the GPU, since PyTorch itself would try to use it.
WITH_ONE_GPU = f"""
import runpy, sys, torch

def pretend(name, answer):
    real = getattr(torch.accelerator, name)
    def ask(*args, **kwargs):
        is_example = sys._getframe(1).f_code.co_filename == {str(EXAMPLE)!r}
        return answer if is_example else real(*args, **kwargs)
    setattr(torch.accelerator, name, ask)

pretend("current_accelerator", torch.device("cuda"))
pretend("device_count", 1)
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


def losses_by_step(folder, *flags, script=EXAMPLE, disk_is_full=False):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    finished = subprocess.run(
        [*torchrun, script, *flags],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT / "client/python")},
        capture_output=True,
        text=True,
        timeout=600,
        preexec_fn=limit_files if disk_is_full else None,
    )
    assert (finished.returncode != 0) == disk_is_full, finished.stderr
    found = re.findall(r"step (\d+): loss ([\d.]+)", finished.stdout)
    return {int(step): float(loss) for step, loss in found}


def test_llama_learns_with_too_few_gpus_and_goes_on_after_a_failed_save_with_no_server(tmp_path):
    script = tmp_path / "with_one_gpu.py"
    script.write_text(WITH_ONE_GPU)
    with running_server() as address:
        first = losses_by_step(tmp_path, "--server", address, "--steps", "8", script=script)
    (saved,) = tmp_path.glob("run/checkpoint*")
    saved.rename(tmp_path / "run/checkpoint")  # As version 0.1 named it.
    flags = "--mesh", "2", "--server", address, "--steps", "10"
    lost = losses_by_step(tmp_path, *flags, disk_is_full=True)
    resumed = losses_by_step(tmp_path, *flags)
    assert resumed == lost
    assert [*first, *resumed] == list(range(1, 11))
    assert resumed[10] < first[8] < 0.8 * first[1]

    latest_checkpoint = runpy.run_path(str(EXAMPLE))["latest_checkpoint"]
    for name in "checkpoint-9", "checkpoint-11-copy":
        (tmp_path / "run" / name).mkdir()
        (tmp_path / "run" / name / ".metadata").touch()
    assert latest_checkpoint(tmp_path / "run") == tmp_path / "run/checkpoint-10"
