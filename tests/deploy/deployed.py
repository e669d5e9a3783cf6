"""Reads how docker/ starts the server, and starts the real one in that way, but on loopback."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import grpc
import yaml

from tests.deploy.processes import DOCKER
from tests.server.serving.tools import SERVING, health
from tests.support.server_process import started_server

_ADDRESS_FLAG = re.compile(r"(--\w*listen)=0\.0\.0\.0:(\d+)")


def read_yaml(path: str | Path) -> Any:
    """A relative path is under docker/."""
    return yaml.safe_load((DOCKER / path).read_text())


def dockerfile_command(instruction: str) -> list[str]:
    """The command of the Dockerfile's ENTRYPOINT or HEALTHCHECK."""
    text = (DOCKER / "Dockerfile").read_text().replace("\\\n", "")
    [command] = re.findall(rf"^{instruction} .*?(\[.*\])$", text, re.MULTILINE)
    return list(json.loads(command))


def flag_value(args: Sequence[str], name: str) -> str:
    return [arg.partition("=")[2] for arg in args if arg.startswith(f"--{name}=")][-1]


def container_of(deployment: Any) -> Any:
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    return container


@contextlib.contextmanager
def server_as_deployed(args: Sequence[str]) -> Iterator[dict[int, str]]:
    """Runs the image's entrypoint with `args`. Yields where each of the container's ports went."""
    flags = [*dockerfile_command("ENTRYPOINT")[1:], *args]
    ports = {found[1]: int(found[2]) for found in map(_ADDRESS_FLAG.fullmatch, flags) if found}
    with started_server(*(_ADDRESS_FLAG.sub(r"\1=127.0.0.1:0", flag) for flag in flags)) as server:
        assert server.health_address is not None
        yield {
            ports["--listen"]: server.address,
            ports["--health_listen"]: server.health_address,
            ports["--metrics_listen"]: server.metrics_address,
        }
        server.process.kill()  # Spares the test its --drain_delay.


def failing_probes(container: Any, addresses: dict[int, str]) -> list[str]:
    """Makes each of the container's probes as the kubelet does, in plaintext."""
    probes = ("startupProbe", "readinessProbe", "livenessProbe")
    return [name for name in probes if not _is_serving(container[name]["grpc"], addresses)]


def _is_serving(probe: Any, addresses: dict[int, str]) -> bool:
    try:
        return health(addresses[probe["port"]], probe.get("service", "")) == SERVING
    except grpc.RpcError:
        return False
