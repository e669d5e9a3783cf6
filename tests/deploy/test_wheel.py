"""The wheel in build/wheel, used by an ordinary user on a bare Debian 12 that has no network."""

import shutil
import sys
import zipfile

import pytest

from tests.deploy.processes import output, run
from tests.support.server_process import REPOSITORY_ROOT

BUILD = REPOSITORY_ROOT / "build"
ROOT = BUILD / "bare-debian"
HOME = "/home/user"
USER = 1000


def shell(script):
    """Its network and its processes are its own."""
    unshare = ("unshare", "--net", "--pid", "--fork", f"--mount-proc={ROOT}/proc")
    chroot = ("chroot", f"--userspec={USER}:{USER}", "--groups=", ROOT)
    env = ("env", "-i", "-C", HOME, f"HOME={HOME}", f"PATH={HOME}/venv/bin:/usr/bin:/bin")
    return run(*unshare, *chroot, *env, "bash", "-ec", script)


@pytest.fixture(scope="module", autouse=True)
def wheel():
    (wheel,) = BUILD.glob("wheel/shardplan-*.whl")
    shutil.rmtree(ROOT, ignore_errors=True)
    ROOT.mkdir()
    output(run("tar", "--extract", "--file", BUILD / "bare-debian.tar", "--directory", ROOT))
    home = ROOT / HOME.lstrip("/")
    shutil.copytree(REPOSITORY_ROOT / "examples", home)
    shutil.chown(home, USER, USER)
    # This Python is Debian's too, so what suits it suits the one in there.
    output(run(sys.executable, "-m", "pip", "download", "--dest", home / "wheels", wheel))
    output(shell("python3 -m venv venv; pip install --no-index --find-links wheels shardplan"))
    yield wheel
    shutil.rmtree(ROOT)


def test_the_machine_is_bare_and_the_user_is_ordinary():
    packages = output(shell("dpkg-query --show"))
    assert "python3-venv" in packages
    assert not [x for x in ("cpp", "g++", "grpc", "protobuf", "absl", "tcmalloc") if x in packages]
    assert output(shell("id -u")) == f"{USER}\n"


def test_command_plans_a_job():
    flags = "--device h100 --devices 64 --sequence 8192 --batch 512"
    done = shell(f"shardplan job llama-3-70b.json {flags}; ls /tmp")
    assert "MFU" in output(done)
    assert "shardplan-" not in done.stdout
    assert "uses a private one" in done.stderr


def test_client_plans_a_job_with_no_path_to_the_server():
    job = "hardware={'device': 'h100', 'devices': 64}, sequence_length=8192, global_batch=512"
    script = f"import shardplan; print(shardplan.Client().plan_job('llama-3-70b.json', {job}))"
    done = shell(f'PATH= venv/bin/python -c "{script}"; ls /tmp')
    assert "MFU" in output(done)
    assert "shardplan-" not in done.stdout
    assert done.stderr == ""


def test_server_is_a_command_too():
    assert output(shell("shardplan-server --version")).startswith("shardplan-server ")


def test_commands_work_outside_a_virtual_environment():
    install = "pip install --no-index --no-deps --target 'a folder' wheels/shardplan-*.whl"
    use = "PYTHONPATH='a folder' /usr/bin/python3 'a folder/bin/shardplan' rules relu"
    assert "relu" in output(shell(f"{install} >/dev/null; {use}"))


def test_has_a_portable_tag_and_the_licences(wheel):
    assert "-py3-none-manylinux_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        licences = [x.partition("/licenses/")[2] for x in archive.namelist()]
    for name in "libgrpc", "libabsl", "libprotobuf", "libssl", "libtcmalloc", "Apache-2.0":
        assert any(licence.startswith(name) for licence in licences), name
