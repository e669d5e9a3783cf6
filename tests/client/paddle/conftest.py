import pytest

from shardplan import Client


@pytest.fixture(scope="module")
def client(server_address):
    with Client(server_address) as connected:
        yield connected
