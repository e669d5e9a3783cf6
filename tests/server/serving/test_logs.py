"""What a real server writes to standard error. tests/server/log_test.cc covers each line's form."""

import json
import socket
import subprocess

import pytest

import shardplan
from shardplan import Client, Mesh, NotFoundError, Tensor
from tests.server.serving.tools import PATIENCE_SECONDS, host_and_port
from tests.support.server_process import started_server


def stop_and_read(server):
    server.process.terminate()
    _, log = server.process.communicate(timeout=PATIENCE_SECONDS)
    return [json.loads(line) for line in log.splitlines()]


def test_quick_calls_leave_only_the_start_and_the_stop():
    with started_server("--slow_call_threshold=1h", stderr=subprocess.PIPE) as server:
        with Client(server.address) as client:
            client.infer("relu", Mesh([2]), [Tensor([4])])
        start, drain, stop = stop_and_read(server)
    assert [line["event"] for line in (start, drain, stop)] == ["start", "drain", "stop"]
    assert (start["version"], start["listen"]) == (shardplan.__version__, server.address)
    assert (start["security"], drain["signal"]) == ("plaintext", "SIGTERM")


def test_every_slow_call_is_logged_or_counted():
    calls = 200
    with started_server("--slow_call_threshold=0", stderr=subprocess.PIPE) as server:
        with Client(server.address) as client:
            for _ in range(calls):
                with pytest.raises(NotFoundError):
                    client.infer('x"}\n{"event":"forged', Mesh([2]), [Tensor([4])])
        lines = stop_and_read(server)
    slow = lines[1:-2]
    assert {(line["event"], line["method"], line["code"]) for line in slow} == {
        ("slow_call", "InferSpmd", "NOT_FOUND")
    }
    assert "forged" in slow[0]["message"]
    assert len(slow) + sum(line.get("dropped", 0) for line in lines) == calls


def test_failed_handshake_is_a_line_like_the_others(certs):
    with started_server(*certs.server_flags(mutual=True), stderr=subprocess.PIPE) as server:
        with socket.create_connection(host_and_port(server.address)) as plain:
            plain.sendall(b"not a handshake")
            while plain.recv(4096):
                pass
        start, failure, *_ = stop_and_read(server)
    assert start["security"] == "mutual_tls"
    assert failure["event"] == "grpc"
    assert "Handshake failed" in failure["message"]
