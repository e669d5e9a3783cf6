"""The package as users get it: generated, versioned, built and installed."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import Distribution

import pytest

import shardplan
from tests.support.server_process import REPOSITORY_ROOT

PACKAGE_DIR = REPOSITORY_ROOT / "client/python"
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir")
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation")

USER_SCRIPT = """
import sys
import shardplan
with shardplan.Client(sys.argv[1]) as client:
    answer = client.infer("relu", shardplan.Mesh.named(dp=2), [shardplan.Tensor([4], ["dp"])])
print(shardplan.__file__, answer.outputs[0].cuts, {"numpy", "torch"} & set(sys.modules))
"""

TYPED_SCRIPT = """
from shardplan import Client, CustomRule, Graph, Mesh, Tensor
x = Tensor([4, None], [("dp", 1), None], {"tp": "sum", 2: "avg"})
rule = CustomRule("f", "(a b) -> a b", sizes={"a": 2})
Client("").infer("f", Mesh.named(dp=2), [x, None], {"a": 1, "b": [1]}, custom_rules=[rule])
graph = Graph()
graph.output(graph.op("relu", [graph.input("x", [4], ["dp"])]))
plan = Client("").plan_graph(graph.request(Mesh([2]), cluster={"memory_bytes": 80e9}))
seconds: float = plan.nodes[0].strategy.reshards[0].steps[0].cost.seconds
Tensor([4], partial={"tp": "add"})  # type: ignore[dict-item]
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def stubs_under(directory):
    return {path.name: path.read_text() for path in directory.glob("shardplan/v1/*_pb2*")}


def names_under(directory, pattern):
    return {path.relative_to(directory) for path in directory.glob(pattern)}


def test_stubs_are_current(tmp_path):
    run(PACKAGE_DIR / "generate_stubs.sh", tmp_path)
    assert stubs_under(PACKAGE_DIR) == stubs_under(tmp_path), "run client/python/generate_stubs.sh"


def test_version_is_the_projects():
    build_file = (REPOSITORY_ROOT / "CMakeLists.txt").read_text()
    assert re.findall(r"project\(shardplan VERSION (\S+)", build_file) == [shardplan.__version__]


def test_annotations_accept_good_calls_and_refuse_a_bad_one(tmp_path):
    # Strict mode fails on an ignore comment that hides nothing.
    mypy = (sys.executable, "-m", "mypy", "--strict")
    env = os.environ | {"PYTHONPATH": str(PACKAGE_DIR)}
    assert run(*mypy, "-c", TYPED_SCRIPT, cwd=tmp_path, env=env).startswith("Success")


def built_wheel(checkout):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", checkout / "dist", checkout / "client/python")
    (wheel,) = (checkout / "dist").glob("shardplan-*-py3-none-any.whl")
    return wheel


def git_url(checkout):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    # Neither the user's settings nor a hook's variables may reach this repository.
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for arguments in ["init"], ["add", "."], ["commit", "--message", "Copy the client"]:
        run(*git, *arguments, cwd=checkout, env=env)
    return f"git+{checkout.as_uri()}#subdirectory=client/python"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_installed_package_answers_a_call(tmp_path, server_address, source):
    # A copy of the client's folder alone: it leaves no litter, and there is no C++ to build.
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    litter = shutil.ignore_patterns("build", "*.egg-info", "__pycache__")
    shutil.copytree(PACKAGE_DIR, checkout / "client/python", ignore=litter)
    run(*PIP, "install", *OFFLINE, "--target", site, source(checkout))
    shutil.rmtree(checkout)

    printed = run(sys.executable, "-c", USER_SCRIPT, server_address, cwd=site)
    assert printed == f"{site / 'shardplan/__init__.py'} (('dp',),) set()\n"

    (installed,) = Distribution.discover(path=[str(site)])
    assert installed.version == shardplan.__version__
    assert installed.requires == [
        "grpcio>=1.54",
        "protobuf>=4.21",
        'numpy>=1.21; extra == "torch"',
        'torch>=2.10; extra == "torch"',
        'shardplan[torch]; extra == "huggingface"',
        'accelerate>=1.1; extra == "huggingface"',
        'safetensors>=0.4; extra == "huggingface"',
        'transformers>=5.27; extra == "huggingface"',
        'paddlepaddle>=3.3; extra == "paddle"',
        'setuptools; extra == "paddle"',
    ]
    assert (site / "shardplan/py.typed").is_file()
    for pattern in "shardplan/_report/*.*", "shardplan/torch/**/*.py", "shardplan/paddle/*.py":
        assert names_under(site, pattern) == names_under(PACKAGE_DIR, pattern) != set()
    assert stubs_under(site) == stubs_under(PACKAGE_DIR)
