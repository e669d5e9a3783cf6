import pytest

from tests.soundness.simulator.server import connect


@pytest.fixture(scope="session")
def server(server_address):
    with connect(server_address) as connection:
        yield connection
