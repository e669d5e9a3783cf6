"""The package where nothing is installed but what it declares."""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.server_process import REPOSITORY_ROOT

PACKAGE_DIR = REPOSITORY_ROOT / "client/python"

CLIENT = """
import importlib, pkgutil, sys
import shardplan

def import_all(package):
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if module.name not in ("shardplan.paddle", "shardplan.torch", "shardplan.torch._trainer"):
            imported = importlib.import_module(module.name)
            if module.ispkg:
                import_all(imported)

import_all(shardplan)
client = shardplan.Client(sys.argv[1])
client.infer("relu", shardplan.Mesh([2]), [shardplan.Tensor([4], [0])])
"""

# It takes two ranks, since one alone sends nothing.
BRIDGE = """
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
import shardplan.torch

import_all(shardplan.torch)
dist.init_process_group("gloo", f"file://{sys.argv[2]}/store", rank=int(sys.argv[3]), world_size=2)
mesh = dist.init_device_mesh("cpu", (2,))
model, x = torch.nn.Linear(4, 1), torch.ones(1, 4)
plan = shardplan.torch.plan(client, model, (x,), mesh=mesh, training=True)
plan.save("plan.json")
plan.to_html()
dcp.save(model.state_dict(), checkpoint_id="weights")
plan = shardplan.torch.load_plan("plan.json")
shardplan.torch.parallelize(model, plan, mesh, checkpoint="weights")
model(x).backward()
dist.barrier()
dist.destroy_process_group()
"""

PADDLE = """
import paddle, shardplan.paddle

import_all(shardplan.paddle)
shardplan.paddle.plan(client, paddle.nn.Linear(4, 1), (paddle.ones([2, 4]),), mesh=(2,)).to_html()
"""


def declared(key):
    """Python 3.10 has no reader of TOML."""
    (line,) = re.findall(
        rf"^{key} = \[(.*?)\]$", (PACKAGE_DIR / "pyproject.toml").read_text(), re.M
    )
    return [Requirement(text) for text in re.findall(r'"(.*?)"', line)]


def brought_by(requirements):
    seen, waiting = set(), [(r.name, extra) for r in requirements for extra in ("", *r.extras)]
    while waiting:
        name, extra = entry = waiting.pop()
        if entry not in seen:
            seen.add(entry)
            for needed in map(Requirement, metadata.requires(name) or ()):
                if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                    waiting += [(needed.name, extra) for extra in ("", *needed.extras)]
    return [metadata.distribution(name) for name in {name for name, _ in seen}]


@pytest.mark.parametrize(
    "keys, script, ranks",
    [
        (["dependencies"], CLIENT, 1),
        (["dependencies", "torch"], CLIENT + BRIDGE, 2),
        (["dependencies", "paddle"], CLIENT + PADDLE, 1),
    ],
    ids=["client", "torch", "paddle"],
)
def test_the_declared_dependencies_are_enough(tmp_path, server_address, keys, script, ranks):
    links = {"shardplan": PACKAGE_DIR / "shardplan"}
    for distribution in brought_by([r for key in keys for r in declared(key)]):
        tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
        links |= {top: Path(distribution.locate_file(top)) for top in tops}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    # Without site-packages and PYTHONPATH, only the working directory has packages.
    command = [sys.executable, "-S", "-E", "-c", script, server_address, tmp_path]
    processes = [subprocess.Popen([*command, str(rank)], cwd=tmp_path) for rank in range(ranks)]
    try:
        assert [process.wait(300) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
