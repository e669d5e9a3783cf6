"""A real Prometheus on loopback, with docker/prometheus's settings and rules."""

import contextlib
import http.client
import json
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from tests.deploy.deployed import read_yaml
from tests.deploy.processes import DOCKER, PATIENCE_SECONDS, Daemon, daemon, tool


def http_get(address: str, path: str) -> str:
    connection = http.client.HTTPConnection(address, timeout=PATIENCE_SECONDS)
    with contextlib.closing(connection):
        connection.request("GET", path)
        response = connection.getresponse()
        body = response.read().decode()
    if response.status != http.HTTPStatus.OK:
        raise RuntimeError(f"GET {path} gave {response.status}: {body}")
    return body


class Prometheus:
    def __init__(self, process: Daemon) -> None:
        self._process = process
        process.wait_for("Prometheus", lambda: "ready to receive web requests" in process.log())
        self._address = process.wait_for(
            "its port", lambda: re.search(r'"Listening on".* address=(\S+)', process.log())
        )[1]

    def get(self, endpoint: str, **parameters: str) -> Any:
        path = f"/api/v1/{endpoint}?{urllib.parse.urlencode(parameters)}"
        return json.loads(http_get(self._address, path))["data"]

    def query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        """The labels and the value of each series, now."""
        found = self.get("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def wait_for(self, expression: str) -> None:
        """Waits until `expression` has a result."""
        self._process.wait_for(expression, lambda: self.query(expression))


@contextlib.contextmanager
def running_prometheus(folder: Path, targets: Sequence[str]) -> Iterator[Prometheus]:
    config = read_yaml("prometheus/prometheus.yml")
    config["global"] |= {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DOCKER / "prometheus" / name) for name in config["rule_files"]]
    [job] = config["scrape_configs"]
    job["static_configs"] = [{"targets": list(targets)}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    command = [
        tool("prometheus"),
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        "--web.listen-address=127.0.0.1:0",
    ]
    with daemon(command, folder / "prometheus.log") as process:
        yield Prometheus(process)
