"""The health port, and what becomes of calls when a server stops or a connection ages."""

import contextlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from shardplan import Client, Mesh, Tensor
from shardplan.v1.inference_pb2 import (
    BatchInferSpmdRequest,
    BatchInferSpmdResponse,
    InferSpmdRequest,
    InferSpmdResponse,
)
from tests.server.serving.tools import (
    NOT_SERVING,
    PATIENCE_SECONDS,
    PLANNER,
    SERVING,
    address_of,
    cli,
    health,
    host_and_port,
    raw_call,
    wait_until,
)
from tests.support.server_process import started_server

HEALTH_PORT = "--health_listen=127.0.0.1:0"
LONG_NAME = "x" * 2**20
LARGE_REQUEST = InferSpmdRequest(
    op="relu", process_mesh={"shape": [2], "dim_names": [LONG_NAME]}, inputs=[{"shape": [4]}]
)
# An HTTP/2 WINDOW_UPDATE for the first stream: the server has begun to read the call.
ASKS_FOR_MORE = bytes.fromhex("000004 08 00 00000001")


def infer_once(address):
    reply = raw_call(address, f"/{PLANNER}/InferSpmd", LARGE_REQUEST.SerializeToString())
    return InferSpmdResponse.FromString(reply)


def infer_once_in_batch(address):
    batch = BatchInferSpmdRequest(requests=[LARGE_REQUEST])
    reply = raw_call(address, f"/{PLANNER}/BatchInferSpmd", batch.SerializeToString())
    return BatchInferSpmdResponse.FromString(reply).results[0].response


class StalledUpload:
    """Has `call` dial a relay that holds back all but the request's start until `finish`."""

    def __init__(self, address, stack, call):
        self._resumed, self._heard = threading.Event(), bytearray()
        threads = stack.enter_context(ThreadPoolExecutor(3))
        stack.callback(self._resumed.set)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._call = threads.submit(call, address_of(listener))
        client = stack.enter_context(listener.accept()[0])
        self.address = address_of(listener)
        listener.close()
        server = stack.enter_context(socket.create_connection(host_and_port(address)))
        stack.callback(self._hang_up, client)
        stack.callback(self._hang_up, server)
        threads.submit(self._relay, client, server, bytearray(), stall_after_bytes=10_000)
        threads.submit(self._relay, server, client, self._heard, stall_after_bytes=None)
        wait_until(lambda: ASKS_FOR_MORE in self._heard)

    def finish(self):
        self._resumed.set()
        return self._call.result()

    def _relay(self, source, sink, sent, stall_after_bytes):
        with contextlib.suppress(OSError):
            while data := source.recv(4096):
                sink.sendall(data)
                sent += data
                if stall_after_bytes and len(sent) > stall_after_bytes:
                    self._resumed.wait()
        self._hang_up(sink)

    def _hang_up(self, end):
        """Wakes a thread that is reading from `end`, which closing it would not."""
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def test_health_port_serves_only_health_and_needs_no_certificate(certs):
    with started_server(HEALTH_PORT, *certs.server_flags(mutual=True)) as server:
        assert [health(server.health_address, name) for name in ("", PLANNER)] == [SERVING] * 2
        for method in (
            f"/{PLANNER}/GetServerInfo",
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
        ):
            with pytest.raises(grpc.RpcError) as raised:
                raw_call(server.health_address, method)
            assert raised.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_delay_reports_not_serving_on_both_ports_and_still_answers():
    with started_server(HEALTH_PORT, "--drain_delay=1h") as server:
        before = cli(server.health_address, "health")
        server.process.terminate()
        wait_until(lambda: health(server.health_address) == NOT_SERVING)
        assert health(server.address, PLANNER) == NOT_SERVING
        after = cli(server.health_address, "health", "--json")
        assert cli(server.address, "info").returncode == 0
        server.process.kill()
    assert (before.returncode, before.stdout) == (0, "SERVING\n")
    assert (after.returncode, after.stdout) == (1, '{"status":"NOT_SERVING"}\n')


def test_long_call_that_is_still_uploading_is_answered(stack):
    server = stack.enter_context(started_server(HEALTH_PORT, "--drain_timeout=1h"))
    upload = StalledUpload(server.address, stack, infer_once_in_batch)
    server.process.terminate()
    wait_until(lambda: health(server.health_address) == NOT_SERVING)
    time.sleep(1.5)  # Idle connections are closed after one second.
    assert upload.finish().outputs[0].shape == [4]
    assert server.process.wait(PATIENCE_SECONDS) == 0


def infer_with_client(address):
    with Client(address) as client:
        return client.infer("relu", Mesh([2], [LONG_NAME]), [Tensor([4])])


def test_quick_call_that_is_still_uploading_is_repeated_on_the_next_server(stack):
    server = stack.enter_context(started_server(HEALTH_PORT, "--drain_timeout=1h"))
    upload = StalledUpload(server.address, stack, infer_with_client)
    stack.enter_context(started_server(listen=upload.address))
    server.process.terminate()
    assert server.process.wait(PATIENCE_SECONDS) == 0
    assert upload.finish().outputs == (Tensor([4]),)


@pytest.mark.parametrize("call", [infer_once, infer_once_in_batch])
def test_upload_that_never_ends_does_not_outlast_the_timeout(stack, call):
    server = stack.enter_context(started_server("--drain_timeout=200ms"))
    StalledUpload(server.address, stack, call)
    server.process.terminate()
    assert server.process.wait(PATIENCE_SECONDS) == 0


def test_call_outlives_its_connections_age(stack):
    server = stack.enter_context(started_server("--max_connection_age=1s"))
    upload = StalledUpload(server.address, stack, infer_once)
    time.sleep(2)
    assert upload.finish().outputs[0].shape == [4]
