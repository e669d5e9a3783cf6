"""Fixtures that all Python tests share."""

import pytest

from tests.support.server_process import running_server


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the bridge's ranks on GPUs, with NCCL")


def pytest_collection_modifyitems(config, items):
    if config.getoption("gpu"):
        items[:] = [item for item in items if any("pool" in x for x in item.fixturenames)]
    else:
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture(scope="session")
def server_address():
    """The address of one real server. It is stateless, so tests cannot disturb each other."""
    with running_server() as address:
        yield address
