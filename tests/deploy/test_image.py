"""The image that build_image.sh left in build/image, run by buildah on this machine's loopback."""

import contextlib
import json
import os
import re
import signal
from pathlib import Path

import pytest

from shardplan import Client, Tls
from tests.deploy.deployed import dockerfile_command
from tests.deploy.processes import PATIENCE_SECONDS, daemon, free_ports, output, run, tool
from tests.deploy.prometheus import http_get
from tests.support.certificates import Certificates
from tests.support.server_process import REPOSITORY_ROOT

STORE = REPOSITORY_ROOT / "build/image"
MLP = (REPOSITORY_ROOT / "examples/mlp.json").read_text()
USER = 10001


def buildah(*args):
    store = (f"--root={STORE}/store", f"--runroot={STORE}/run", "--storage-driver=vfs")
    return [tool("buildah"), *store, *args]


class Container:
    def __init__(self, name, folder):
        self.config = json.loads(output(run(*buildah("inspect", name))))["Docker"]["config"]
        self.grpc, self.health, self.metrics = (f"127.0.0.1:{port}" for port in free_ports(3))
        self._log = folder / "server.log"
        self._exec = buildah("run", "--isolation=chroot", f"--volume={folder}:/data", name, "--")

    def run(self, *command, stdin=""):
        return run(*self._exec, *command, stdin=stdin)

    def is_healthy(self):
        _, *command = self.config["Healthcheck"]["Test"]
        return self.run(*command, f"--server={self.health}").returncode == 0

    @contextlib.contextmanager
    def serving(self, *flags):
        """Yields the server's process id, and then expects SIGTERM to end it with status 0."""
        command = [
            *self._exec,
            # buildah would not pass SIGTERM on.
            *("sh", "-c", 'echo "pid $$"; exec "$@"', "sh"),
            *self.config["Entrypoint"],
            f"--listen={self.grpc}",
            f"--health_listen={self.health}",
            f"--metrics_listen={self.metrics}",
            *flags,
        ]
        with daemon(command, self._log) as server:
            server.wait_for("the server", lambda: "listening on" in server.log())
            pid = int(re.match(r"pid (\d+)", server.log())[1])
            try:
                yield pid
            finally:
                os.kill(pid, signal.SIGTERM)
            assert server.process.wait(PATIENCE_SECONDS) == 0


@pytest.fixture
def container(tmp_path):
    """It has tmp_path at /data."""
    os.chown(tmp_path, USER, USER)
    name = output(run(*buildah("from", "--pull-never", "shardplan"))).strip()
    yield Container(name, tmp_path)
    output(run(*buildah("rm", name)))


def test_serves_as_an_ordinary_user_and_stops_cleanly(container):
    assert container.config["Healthcheck"]["Test"] == ["CMD", *dockerfile_command("HEALTHCHECK")]
    assert not container.is_healthy()
    with container.serving() as pid:
        status = Path(f"/proc/{pid}/status").read_text()
        assert re.search(r"^Uid:(.*)", status, re.MULTILINE)[1].split() == [str(USER)] * 4
        assert container.is_healthy()
        with Client(container.grpc) as client:
            assert client.plan_graph(MLP).gap <= 0.01
        assert "shardplan_build_info" in http_get(container.metrics, "/metrics")
    assert not container.is_healthy()


def test_its_command_line_plans_and_writes_a_report(container, tmp_path):
    with container.serving():
        flags = (f"--server={container.grpc}", "--html=/data/plan.html")
        printed = output(container.run("shardplan", "plan", "-", *flags, stdin=MLP))
    assert "Training step on dp=2,tp=4" in printed
    assert "<style>" in (tmp_path / "plan.html").read_text()


def test_is_healthy_under_mutual_tls(container, tmp_path):
    made = Certificates(tmp_path)
    os.chown(made.server.key, USER, USER)
    flags = [flag.replace(str(tmp_path), "/data") for flag in made.server_flags(mutual=True)]
    tls = Tls(ca_file=made.ca.cert, cert_file=made.client.cert, key_file=made.client.key)
    with container.serving(*flags), Client(container.grpc, tls=tls) as client:
        assert container.is_healthy()
        assert client.server_info().version
        assert container.run("shardplan", "info", f"--server={container.grpc}").returncode == 1
