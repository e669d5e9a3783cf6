"""Fixtures that all Python tests share."""

import pytest

from tests.support.server_process import running_server


@pytest.fixture(scope="session")
def server_address():
    """The address of one real server. It is stateless, so tests cannot disturb each other."""
    with running_server() as address:
        yield address
