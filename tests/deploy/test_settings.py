"""That the files in docker/ agree with the real server, and with each other."""

import re
from pathlib import Path

import pytest

from shardplan import Client
from tests.deploy.deployed import (
    container_of,
    dockerfile_command,
    failing_probes,
    flag_value,
    read_yaml,
    server_as_deployed,
)
from tests.deploy.processes import DOCKER, output, run
from tests.deploy.prometheus import http_get
from tests.support.server_process import server_path

DEPLOYMENT = read_yaml("kubernetes/base/deployment.yaml")
POD = DEPLOYMENT["spec"]["template"]
CONTAINER = container_of(DEPLOYMENT)
COMPOSE = read_yaml("compose.yaml")["services"]

# The server closes idle connections a second after its last reply.
EXIT_SECONDS = 2
# The parts of the memory bound in docs/guides/server.md that no flag sets.
UNBUDGETED_BYTES = (512 + 270) * 2**20


def seconds(text):
    return int(text.removesuffix("s"))


def version_at(address):
    with Client(address) as client:
        return client.server_info().version


def test_kubernetes_reaches_the_server_at_every_port_that_it_names():
    named = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
    service = read_yaml("kubernetes/base/service.yaml")["spec"]
    [image] = read_yaml("kubernetes/base/kustomization.yaml")["images"]
    # No proxy stands behind a headless Service to map one port to another.
    ports = {port["name"]: port["port"] for port in service["ports"]}
    assert ports == {port["name"]: named[port["targetPort"]] for port in service["ports"]}
    assert POD["metadata"]["annotations"]["prometheus.io/port"] == str(ports["metrics"])
    with server_as_deployed(CONTAINER["args"]) as addresses:
        assert addresses.keys() == set(named.values())
        assert failing_probes(CONTAINER, addresses) == []
        assert version_at(addresses[ports["grpc"]]) == image["newTag"]
        assert "shardplan_build_info" in http_get(addresses[ports["metrics"]], "/metrics")


def test_compose_reaches_the_server_at_every_port_that_it_names():
    [published] = COMPOSE["shardplan"]["ports"]
    [job] = read_yaml("prometheus/prometheus.yml")["scrape_configs"]
    host, metrics_port = job["static_configs"][0]["targets"][0].split(":")
    with server_as_deployed(COMPOSE[host]["command"]) as addresses:
        assert version_at(addresses[int(published.split(":")[-1])])
        assert "shardplan_build_info" in http_get(addresses[int(metrics_port)], "/metrics")


def test_health_check_of_the_image_passes_only_while_the_server_runs():
    program, *args = dockerfile_command("HEALTHCHECK")
    port = int(flag_value(args, "server").removeprefix("127.0.0.1:"))
    with server_as_deployed([]) as addresses:
        command = [server_path().with_name(program), *args, f"--server={addresses[port]}"]
        output(run(*command))
    assert run(*command).returncode == 1


def test_a_misspelt_flag_would_be_noticed():
    with (
        pytest.raises(RuntimeError, match="the server printed"),
        server_as_deployed(["--drain=1s"]),
    ):
        pass


def test_a_misspelt_probe_would_be_noticed():
    probe = {"grpc": CONTAINER["readinessProbe"]["grpc"] | {"service": "shardplan.ShardPlanner"}}
    with server_as_deployed(CONTAINER["args"]) as addresses:
        failing = failing_probes(CONTAINER | {"readinessProbe": probe}, addresses)
    assert failing == ["readinessProbe"]


@pytest.mark.parametrize(
    ("args", "grace_seconds"),
    [
        (CONTAINER["args"], POD["spec"]["terminationGracePeriodSeconds"]),
        (COMPOSE["shardplan"]["command"], seconds(COMPOSE["shardplan"]["stop_grace_period"])),
    ],
    ids=["kubernetes", "compose"],
)
def test_server_is_not_killed_while_it_drains(args, grace_seconds):
    args = ["--drain_delay=0s", *args]
    drain_seconds = sum(seconds(flag_value(args, f"drain_{part}")) for part in ("delay", "timeout"))
    assert drain_seconds + EXIT_SECONDS < grace_seconds


@pytest.mark.parametrize(
    ("args", "limit_gib"),
    [
        (CONTAINER["args"], CONTAINER["resources"]["limits"]["memory"].removesuffix("Gi")),
        (COMPOSE["shardplan"]["command"], COMPOSE["shardplan"]["mem_limit"].removesuffix("g")),
    ],
    ids=["kubernetes", "compose"],
)
def test_memory_limit_holds_the_bound_of_the_server(args, limit_gib):
    with server_as_deployed(args) as addresses:
        page = http_get(addresses[9464], "/metrics")
    work, cache = map(float, re.findall(r"^shardplan_\w+_limit_bytes (\S+)", page, re.MULTILINE))
    assert work + cache + UNBUDGETED_BYTES <= float(limit_gib) * 2**30


def test_every_object_selects_the_deployment_or_its_pods():
    service, budget, autoscaler = (
        read_yaml(f"kubernetes/base/{name}.yaml")["spec"]
        for name in ("service", "disruption-budget", "autoscaler")
    )
    [spread] = POD["spec"]["topologySpreadConstraints"]
    labels = POD["metadata"]["labels"]
    assert service["selector"] == labels
    assert budget["selector"]["matchLabels"] == labels
    assert spread["labelSelector"]["matchLabels"] == labels
    assert autoscaler["scaleTargetRef"]["name"] == DEPLOYMENT["metadata"]["name"]


def test_compose_publishes_ports_on_loopback_only():
    ports = [port for service in COMPOSE.values() for port in service["ports"]]
    assert {port.split(":")[0] for port in ports} == {"127.0.0.1"}


def test_grafana_finds_prometheus_and_the_dashboard():
    grafana = COMPOSE["grafana"]
    mounts = {target: source for source, target, *_ in (m.split(":") for m in grafana["volumes"])}
    provisioning = Path(mounts["/etc/grafana/provisioning"])
    [source] = read_yaml(provisioning / "datasources/prometheus.yaml")["datasources"]
    host, port = re.fullmatch(r"http://(\w+):(\d+)", source["url"]).groups()
    assert COMPOSE[host]["ports"][0].endswith(f":{port}")
    scrape_interval = read_yaml("prometheus/prometheus.yml")["global"]["scrape_interval"]
    assert source["jsonData"]["timeInterval"] == scrape_interval

    [provider] = read_yaml(provisioning / "dashboards/shardplan.yaml")["providers"]
    folder = provider["options"]["path"]
    home = Path(grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert (DOCKER / mounts[folder] / home.relative_to(folder)).is_file()
