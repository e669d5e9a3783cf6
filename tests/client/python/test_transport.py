"""Retries, deadlines, waiting and closing."""

import math
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import shardplan
from shardplan import (
    Client,
    DeadlineExceededError,
    InvalidArgumentError,
    Mesh,
    Query,
    ShardplanError,
    Tensor,
    UnavailableError,
)
from tests.server.serving.tools import wait_until
from tests.support.server_process import running_server

QUESTION = ("relu", Mesh([2]), [Tensor([4])])
BUSY = (grpc.StatusCode.UNAVAILABLE, "busy")


@pytest.fixture
def silent_port():
    """A port that is ours, and where nothing listens yet."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder


def address_of(holder):
    return f"127.0.0.1:{holder.getsockname()[1]}"


@pytest.mark.parametrize("request_bytes", [1, 16 << 20])
def test_unavailable_is_retried(mock, mock_client, request_bytes):
    mock.failures = [BUSY, BUSY]
    answer = mock_client.infer("relu", Mesh([2], ["x" * request_bytes]), [Tensor([4])])
    assert answer.outputs == (Tensor([4]),)
    assert len(mock.requests) == 3


def test_a_giant_is_never_sent(mock, mock_client):
    with pytest.raises(shardplan.ResourceExhaustedError, match="no server reads more than"):
        mock_client.infer("relu", Mesh([2], ["x" * (68 << 20)]), [Tensor([4])])
    assert not mock.requests


def test_retries_outlast_grpcs_five_attempts(mock, mock_client):
    mock.failures = [(grpc.StatusCode.CANCELLED, "stopping"), *[BUSY] * 4]
    assert mock_client.infer(*QUESTION).outputs == (Tensor([4]),)
    assert len(mock.requests) == 6


def test_retries_back_off_and_end_with_the_timeout(mock, mock_client):
    mock.failures = [BUSY] * 1000
    # The second is for an attempt that the deadline overtakes.
    with pytest.raises((UnavailableError, DeadlineExceededError)):
        mock_client.infer(*QUESTION, timeout_seconds=0.5)
    assert len(mock.requests) < 20


def test_closing_ends_the_retries(mock, mock_client):
    mock.failures = [BUSY] * 1000
    with ThreadPoolExecutor(1) as thread:
        retrying = thread.submit(mock_client.infer, *QUESTION, timeout_seconds=math.inf)
        wait_until(lambda: len(mock.requests) >= 2)
        mock_client.close()
        assert isinstance(retrying.exception(), ShardplanError | ValueError)


@pytest.mark.parametrize("code", [grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.INTERNAL])
def test_other_failure_is_raised_at_once_and_can_be_pickled(mock, mock_client, code):
    mock.failures = [(code, "no")]
    with pytest.raises(ShardplanError) as raised:
        mock_client.infer(*QUESTION)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), copy.code, copy.message) == (type(raised.value), code, "no")
    assert len(mock.requests) == 1


def test_reply_may_be_as_large_as_the_server_allows(mock, mock_client):
    mock.rules = [{"op": "x" * (64 << 20)}]
    assert [len(op) for op in mock_client.list_rules()] == [64 << 20]


def test_obligation_from_a_newer_server_is_not_ignored(mock, mock_client):
    mock.obligations = [{"kind": 99}]
    with pytest.raises(ShardplanError, match=r"Obligation\.kind: got 99"):
        mock_client.infer(*QUESTION)


def test_stalled_calls_end_at_the_deadline(mock):
    mock.stalls = True
    with Client(mock.address, timeout_seconds=0.05) as client:
        with pytest.raises(DeadlineExceededError):
            client.infer(*QUESTION)
        with pytest.raises(DeadlineExceededError):
            client.infer_batch([Query(*QUESTION)])


def test_timeout_of_a_call_overrides_the_clients(mock):
    with Client(mock.address, timeout_seconds=1000, cache_size=0) as client:
        client.infer(*QUESTION)
        client.infer(*QUESTION, timeout_seconds=100_000)
    assert mock.seconds_left == pytest.approx([1000, 100_000], rel=0.5)


def test_timeout_may_be_infinite(mock_client):
    assert mock_client.server_info(timeout_seconds=math.inf).version == "mock"


@pytest.mark.parametrize(
    "setting",
    [
        {"address": ""},
        {"address": 50051},
        {"timeout_seconds": 0},
        {"timeout_seconds": math.nan},
        {"timeout_seconds": None},
        {"connect_timeout_seconds": -1},
        {"reconnect_timeout_seconds": 0},
        {"cache_size": -1},
        {"tls": True},
    ],
)
def test_bad_setting_is_refused(mock, setting):
    ((name, value),) = setting.items()
    with pytest.raises(InvalidArgumentError, match=f"^{name}: got {value!r}, expected"):
        Client(**{"address": mock.address} | setting)


def test_waiting_ends_at_the_deadline(silent_port):
    with (
        Client(address_of(silent_port)) as client,
        pytest.raises(DeadlineExceededError, match=r"no server at 127\.0\.0\.1"),
    ):
        client.wait_until_ready(timeout_seconds=0.2)


def test_waiting_outlasts_a_late_start(silent_port):
    address = address_of(silent_port)
    with ThreadPoolExecutor(1) as thread, Client(address, connect_timeout_seconds=0.2) as client:
        waiting = thread.submit(client.wait_until_ready)
        with pytest.raises(UnavailableError):
            client.server_info()
        assert not waiting.done()
        silent_port.close()
        with running_server(listen=address):
            assert waiting.result().version == shardplan.__version__
            assert client.infer(*QUESTION).outputs == (Tensor([4]),)


def test_closed_client_answers_nothing(mock):
    with Client(mock.address) as client:
        client.infer(*QUESTION)
    with pytest.raises(ValueError, match="closed"):
        client.infer(*QUESTION)
