"""Clients of the real server and of the mock."""

import pytest

from shardplan import Client
from tests.client.python.mock_planner import running_mock


@pytest.fixture
def client(server_address):
    with Client(server_address) as client:
        yield client


@pytest.fixture
def mock():
    with running_mock() as planner:
        yield planner


@pytest.fixture
def mock_client(mock):
    with Client(mock.address) as client:
        yield client
