"""A real Kubernetes API server on loopback. It has no nodes, so it checks pods but runs none."""

import contextlib
import json
import secrets
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from tests.deploy.processes import daemon, free_ports, output, run, tool

_NAMESPACE = "restricted"
_PREPARATION = [
    {
        "apiVersion": "v1",
        "kind": "Namespace",
        "metadata": {
            "name": _NAMESPACE,
            # Only pods are refused; a Deployment of such pods gets a warning.
            "labels": {
                "pod-security.kubernetes.io/enforce": "restricted",
                "pod-security.kubernetes.io/warn": "restricted",
            },
        },
    },
    # Pods need it, and the controller that would make it is not running.
    {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}},
]


class Cluster:
    def __init__(self, folder: Path, port: int, token: str) -> None:
        # A config and a cache of its own keep kubectl away from the developer's clusters.
        config = folder / "kubeconfig"
        cluster = {
            "server": f"https://127.0.0.1:{port}",
            "certificate-authority": str(folder / "apiserver.crt"),
        }
        context = {"cluster": "test", "user": "test", "namespace": _NAMESPACE}
        settings = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        config.write_text(json.dumps(settings))
        self._command = [tool("kubectl"), f"--kubeconfig={config}", f"--cache-dir={folder}/cache"]

    def kubectl(self, *args: str, objects: Sequence[Any] = ()) -> subprocess.CompletedProcess[str]:
        return run(*self._command, *args, stdin=yaml.safe_dump_all(objects))

    def dry_run(self, objects: Sequence[Any]) -> subprocess.CompletedProcess[str]:
        """Takes `objects` through validation and admission, and stores nothing."""
        strictly = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
        return self.kubectl("create", *strictly, "--filename=-", "--output=name", objects=objects)


@contextlib.contextmanager
def running_cluster(folder: Path) -> Iterator[Cluster]:
    etcd_port, peer_port, api_port = free_ports(3)
    etcd_url, peer_url = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{peer_port}"
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    signing_key = folder / "signing.key"
    output(run(tool("openssl"), "genrsa", "-out", signing_key))
    etcd = [
        tool("etcd"),
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
    ]
    api_server = [
        tool("kube-apiserver"),
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # It would refuse to advertise loopback.
        f"--secure-port={api_port}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--service-account-issuer=test",
        f"--service-account-key-file={signing_key}",
        f"--service-account-signing-key-file={signing_key}",
    ]
    with daemon(etcd, folder / "etcd.log"), daemon(api_server, folder / "api.log") as api:
        cluster = Cluster(folder, api_port, token)
        api.wait_for("the API", lambda: cluster.kubectl("get", "--raw=/readyz").returncode == 0)
        output(cluster.kubectl("create", "--filename=-", objects=_PREPARATION))
        yield cluster
