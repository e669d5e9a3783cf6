"""The server's threads, as the kernel sees them."""

import os

from shardplan import Client
from tests.support.server_process import REPOSITORY_ROOT, server_with_pid


def test_plans_yield_to_no_other_program():
    with server_with_pid() as (address, pid), Client(address) as client:
        client.plan_graph((REPOSITORY_ROOT / "examples/mlp.json").read_text())
        threads = map(int, os.listdir(f"/proc/{pid}/task"))
        assert {os.getpriority(os.PRIO_PROCESS, thread) for thread in threads} == {os.nice(0)}
