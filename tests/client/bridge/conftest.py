import pytest

import shardplan
from tests.client.bridge.pool import Pool


@pytest.fixture(scope="session")
def client(server_address):
    with shardplan.Client(server_address) as connected:
        yield connected


@pytest.fixture(scope="session")
def pool(pytestconfig):
    processes = Pool(on_gpus=pytestconfig.getoption("gpu"))
    yield processes
    processes.close()
