import pytest

import shardplan
from tests.client.bridge.pool import Pool


@pytest.fixture(scope="session")
def client(server_address):
    with shardplan.Client(server_address) as connected:
        yield connected


@pytest.fixture(scope="session")
def ranks_device(pytestconfig):
    """The device type of a pool's processes, whose rules for autocast a plan must follow."""
    return "cuda" if pytestconfig.getoption("gpu") else "cpu"


@pytest.fixture(scope="session")
def pool(pytestconfig):
    processes = Pool(on_gpus=pytestconfig.getoption("gpu"))
    yield processes
    processes.close()
