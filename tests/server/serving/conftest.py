"""What the tests of TLS, replicas, draining and logs share."""

import contextlib

import pytest

from tests.support.certificates import Certificates


@pytest.fixture(scope="session")
def certs(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    """gRPC would send calls for the tests' made-up names to a proxy that the environment names."""
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
