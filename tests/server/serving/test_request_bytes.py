"""Equal requests are equal bytes, so that a server can tell that ranks ask for one plan."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from shardplan import Client, ShardplanError
from tests.server.serving.tools import PLANNER, cli


@pytest.fixture
def recorder():
    """The address of a server that refuses every plan, and the requests that it got."""
    received = []

    def record(request, context):
        received.append(request)
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "recorded")

    methods = {"PlanGraph": grpc.unary_unary_rpc_method_handler(record)}
    with ThreadPoolExecutor(1) as thread:
        server = grpc.server(thread, [grpc.method_handlers_generic_handler(PLANNER, methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"127.0.0.1:{port}", received
        server.stop(grace=None).wait()


@pytest.fixture
def one_request_twice():
    """As JSON, with its attributes in opposite orders."""
    attrs = [(f"attr{index}", index) for index in range(100)]
    return [
        json.dumps({"graph": {"nodes": [{"op": "relu", "attrs": dict(order)}]}})
        for order in (attrs, attrs[::-1])
    ]


def test_python_client(recorder, one_request_twice):
    address, received = recorder
    with Client(address) as client:
        for request in one_request_twice:
            with pytest.raises(ShardplanError, match="recorded"):
                client.plan_graph(request)
    assert received[0] == received[1]


def test_cpp_client(recorder, one_request_twice, tmp_path):
    address, received = recorder
    for request in one_request_twice:
        (tmp_path / "plan.json").write_text(request)
        assert "recorded" in cli(address, "plan", tmp_path / "plan.json").stderr
    assert received[0] == received[1]
