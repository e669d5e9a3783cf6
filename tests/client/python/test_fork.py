"""A forked child works or raises at once, exits, and leaves its parent's calls alone."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.support.server_process import REPOSITORY_ROOT

PRELUDE = """
import multiprocessing, os, signal, sys, threading
from shardplan import Client, Mesh, ShardplanError, Tensor

address = sys.argv[1]
client = Client(address, cache_size=0)

def ask(client):
    assert client.infer("relu", Mesh([2]), [Tensor([4])]).outputs == (Tensor([4]),)
    return "answered"

def in_child(*questions):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        for question in questions:
            try:
                print(question(), flush=True)
            except (ShardplanError, ValueError) as error:
                print(error, flush=True)
        sys.exit()  # Unlike os._exit, this frees the parent's objects.
    assert os.waitpid(child, 0)[1] == 0

inherited, own = lambda: ask(client), lambda: ask(Client(address))
"""


def lines_of(script, *arguments, **variables):
    env = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT / "client/python")} | variables
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_children_and_grandchildren_are_answered(server_address):
    script = """
        def in_worker(_):
            return inherited(), own()

        ask(client)
        in_child(inherited, own, lambda: in_child(inherited))
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(in_worker, range(4)) == [("answered", "answered")] * 4
        in_child(client.close, inherited)
        ask(client)
        client.close()
        in_child(inherited, own)
    """
    closed = "the client is closed"
    expected = [*["answered"] * 3, "None", "None", closed, closed, "answered"]
    assert lines_of(script, server_address) == expected


@pytest.mark.parametrize("ending", ["client.close()", "del client"])
def test_grpc_outlives_the_last_client(server_address, ending):
    """A fork during its shutdown hangs only now and then, so this looks for the shutdown."""
    script = f"""
        import time
        ask(client)
        {ending}
        time.sleep(1)
        print(len(os.listdir("/proc/self/task")) > 1)
        in_child(own)
    """
    assert lines_of(script, server_address) == ["True", "answered"]


def test_child_raises_where_grpc_has_no_fork_support(server_address):
    script = """
        ask(client)
        in_child(inherited, own, client.close)
        ask(client)
    """
    *refusals, closed = lines_of(script, server_address, GRPC_ENABLE_FORK_SUPPORT="0")
    assert ["fork support is off" in line and "spawn" in line for line in refusals] == [True] * 2
    assert closed == "None"


@pytest.mark.parametrize(
    "call",
    [
        "Client(address).wait_until_ready()",
        "grpc.insecure_channel(address).unary_unary('/a/b')(b'', wait_for_ready=True)",
    ],
    ids=["ours", "another_library's"],
)
def test_child_raises_if_a_call_was_in_flight(server_address, call):
    script = f"""
        import grpc, socket
        silent = socket.create_server(("127.0.0.1", 0))
        def stall(address):
            {call}
        threading.Thread(target=stall, args=["%s:%d" % silent.getsockname()], daemon=True).start()
        connection = silent.accept()
        in_child(inherited, own)
        ask(client)
        os._exit(0)
    """
    refusals = lines_of(script, server_address)
    assert ["another thread was using gRPC" in line for line in refusals] == [True] * 2
