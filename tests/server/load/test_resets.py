"""When gRPC's buffers are full it resets calls of any connection, and our clients repeat them."""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.protobuf.json_format import MessageToJson
from grpc import StatusCode

from shardplan import Client
from shardplan.v1.graph_pb2 import PlanGraphRequest
from tests.server.load.requests import MIB, slow_plan
from tests.server.load.rig import capped_server
from tests.support.server_process import server_path

SLOW_PLAN = MessageToJson(PlanGraphRequest.FromString(slow_plan()))


@contextlib.contextmanager
def python_caller(address, _):
    with ThreadPoolExecutor(1) as thread, Client(address) as client:
        yield thread.submit(client.plan_graph, SLOW_PLAN).done


@contextlib.contextmanager
def cpp_caller(address, folder):
    (folder / "plan.json").write_text(SLOW_PLAN)
    cli = server_path().with_name("shardplan")
    with subprocess.Popen([cli, f"--server={address}", "plan", folder / "plan.json"]) as process:
        try:
            yield lambda: process.poll() is not None
        finally:
            process.kill()


@pytest.mark.parametrize("caller", [python_caller, cpp_caller])
@pytest.mark.parametrize("method", ["PlanGraph", "InferSpmd"])
def test_a_giant_upload_fails_no_call_of_our_clients(caller, method, tmp_path):
    giant = bytes(600 * MIB)
    with capped_server() as rig:
        with caller(rig.server.address, tmp_path) as has_ended:
            rig.wait_for("plan_searches_total", 1)
            # gRPC picks the calls to reset at random, and may make room before it comes to ours.
            while rig.metric("plan_searches_total") == 1 and not has_ended():
                call = rig.send(method, giant, channel=rig.connect())
                assert call.code() == StatusCode.RESOURCE_EXHAUSTED
            assert not has_ended()
        rig.wait_for("work_memory_bytes", 0)
