"""These checks need the environments that `./dev test trainers` installs."""

import importlib.util

import pytest

from shardplan import Client

collect_ignore = [
    f"test_{trainer}.py"
    for trainer in ("megatron", "torchtitan", "paddleformers")
    if importlib.util.find_spec(trainer) is None
]


@pytest.fixture(scope="session")
def client(server_address):
    with Client(server_address) as connected:
        yield connected
