"""These checks need the environment that `./dev test trainers` installs."""

import importlib.util

import pytest

from shardplan import Client

if importlib.util.find_spec("torchtitan") is None:
    collect_ignore_glob = ["*.py"]


@pytest.fixture(scope="session")
def client(server_address):
    with Client(server_address) as connected:
        yield connected
