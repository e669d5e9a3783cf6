"""The manifests before a real Kubernetes API server, and the compose file before Docker Compose."""

import base64
import copy
import json
import shutil

import pytest
import yaml

from shardplan import Client, Tls, UnavailableError
from tests.deploy.cluster import running_cluster
from tests.deploy.deployed import container_of, failing_probes, read_yaml, server_as_deployed
from tests.deploy.processes import DOCKER, output, run, tool
from tests.support.certificates import Certificates

BASE_KINDS = {"Deployment", "Service", "HorizontalPodAutoscaler", "PodDisruptionBudget"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def manifests(cluster, certificates, tmp_path_factory):
    """The objects of each kustomization, by kind."""
    root = tmp_path_factory.mktemp("manifests")
    ignored = shutil.ignore_patterns("*.crt", "*.key")
    shutil.copytree(DOCKER / "kubernetes", root, ignore=ignored, dirs_exist_ok=True)
    shutil.copy(certificates.server.cert, root / "mtls/tls.crt")
    shutil.copy(certificates.server.key, root / "mtls/tls.key")
    shutil.copy(certificates.ca.cert, root / "mtls/ca.crt")

    def render(folder):
        objects = yaml.safe_load_all(output(cluster.kubectl("kustomize", str(folder))))
        return {each["kind"]: each for each in objects}

    return {folder.name: render(folder) for folder in root.iterdir()}


def pod_of(deployment):
    template = deployment["spec"]["template"]
    metadata = template["metadata"] | {"name": "replica"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


@pytest.mark.parametrize(
    ("name", "kinds"),
    [("base", BASE_KINDS), ("mtls", BASE_KINDS | {"Secret"})],
    ids=["base", "mtls"],
)
def test_api_server_admits_the_objects_and_their_pod(cluster, manifests, name, kinds):
    objects = manifests[name]
    assert objects.keys() == kinds
    admitted = output(cluster.dry_run([*objects.values(), pod_of(objects["Deployment"])]))
    assert len(admitted.splitlines()) == len(kinds) + 1


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"readynessProbe": {}}, "unknown field"),
        ({"livenessProbe": {"grpc": {"port": 70000}}}, "must be between 1 and 65535"),
        ({"resources": {"requests": {"cpu": 2}, "limits": {"cpu": 1}}}, "less than or equal"),
        ({"securityContext": {}}, 'PodSecurity "restricted'),
    ],
    ids=["misspelt field", "bad port", "request over limit", "not locked down"],
)
def test_api_server_refuses_a_broken_container(cluster, manifests, change, complaint):
    deployment = copy.deepcopy(manifests["base"]["Deployment"])
    container_of(deployment).update(change)
    for broken in (deployment, pod_of(deployment)):
        result = cluster.dry_run([broken])
        assert result.returncode != 0
        assert complaint in result.stderr


def test_server_of_the_overlay_passes_probes_and_lets_in_only_trusted_clients(
    manifests, certificates, tmp_path
):
    deployment, secret = manifests["mtls"]["Deployment"], manifests["mtls"]["Secret"]
    container = container_of(deployment)
    [volume], [mount] = deployment["spec"]["template"]["spec"]["volumes"], container["volumeMounts"]
    assert volume["secret"]["secretName"] == secret["metadata"]["name"]
    assert volume["name"] == mount["name"]
    for name, data in secret["data"].items():
        (tmp_path / name).write_bytes(base64.b64decode(data))
    args = [arg.replace(mount["mountPath"], str(tmp_path)) for arg in container["args"]]

    def call(address, identity, **options):
        tls = Tls(ca_file=certificates.ca.cert, cert_file=identity.cert, key_file=identity.key)
        with Client(address, tls=tls, **options) as client:
            return client.server_info()

    with server_as_deployed(args) as addresses:
        assert failing_probes(container, addresses) == []
        assert call(addresses[50051], certificates.client).version
        with pytest.raises(UnavailableError):
            call(addresses[50051], certificates.stranger, connect_timeout_seconds=1)


def compose_config(file, **variables):
    command = [tool("docker-compose"), "--env-file=/dev/null", f"--file={file}", "config"]
    return run(*command, "--format=json", env=variables)


def test_compose_accepts_the_file_and_its_paths_exist():
    result = compose_config(DOCKER / "compose.yaml", GRAFANA_PASSWORD="chosen")
    services = json.loads(output(result))["services"]
    assert result.stderr == ""
    assert services["grafana"]["environment"]["GF_SECURITY_ADMIN_PASSWORD"] == "chosen"
    build = services["shardplan"]["build"]
    assert f"{build['context']}/{build['dockerfile']}" == str(DOCKER / "Dockerfile")
    volumes = [volume for service in services.values() for volume in service.get("volumes", [])]
    folders = [DOCKER / volume["source"] for volume in volumes if volume["type"] == "bind"]
    assert folders
    assert [folder for folder in folders if not folder.is_dir()] == []


def test_compose_has_no_default_password():
    result = compose_config(DOCKER / "compose.yaml")
    assert result.returncode != 0
    assert "choose a password" in result.stderr


def test_compose_refuses_a_misspelt_key(tmp_path):
    broken = read_yaml("compose.yaml")
    broken["services"]["shardplan"]["readonly"] = True
    (tmp_path / "compose.yaml").write_text(yaml.safe_dump(broken))
    result = compose_config(tmp_path / "compose.yaml", GRAFANA_PASSWORD="chosen")
    assert result.returncode != 0
    assert "readonly" in result.stderr
