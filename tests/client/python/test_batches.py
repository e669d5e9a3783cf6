"""Batches: their order, their failures, and how they are split."""

import contextlib

import grpc
import pytest

from shardplan import (
    Answer,
    InvalidArgumentError,
    Mesh,
    NotFoundError,
    Query,
    ResourceExhaustedError,
    ShardplanError,
    Tensor,
)
from shardplan._batching import send_in_batches
from shardplan._encode import infer_request
from shardplan._transport import Connection, Deadline

MESH = Mesh.named(dp=2, tp=4)


def relus(count, mesh=MESH):
    """Distinct queries, whose answers tell which is which."""
    return [Query("relu", mesh, [Tensor([size])]) for size in range(1, count + 1)]


def answers(count):
    return [Answer((Tensor([size]),), (Tensor([size]),), ()) for size in range(1, count + 1)]


def mesh_of_bytes(size):
    return Mesh([2], ["x" * size])


def batch_sizes(mock):
    return [len(batch.requests) for batch in mock.batches]


@pytest.fixture
def send_copies(client, server_address):
    """Sends copies of a query past the cache. Decoding so many answers would take seconds."""

    def send(query, count):
        return list(
            send_in_batches(
                [infer_request(query)] * count,
                client.server_info().limits,
                lambda batch: connection.call("BatchInferSpmd", batch, Deadline(600)),
            )
        )

    with contextlib.closing(Connection(server_address, None, 5, 5)) as connection:
        yield send


def test_bad_items_fail_alone(client):
    first, last = relus(2)
    unknown_op = Query("sofmax", MESH, [Tensor([8])])
    unsendable = Query("relu", MESH, [Tensor([8], ["pp"])])
    results = client.infer_batch([first, unknown_op, unsendable, last])
    assert [results[0], results[3]] == answers(2)
    assert isinstance(results[1], NotFoundError)
    assert "softmax" in results[1].message
    assert isinstance(results[2], InvalidArgumentError)
    assert "inputs[0].cuts[0]" in results[2].message


def test_more_items_than_one_batch_takes(client, send_copies):
    count = client.server_info().limits["max_batch_items"] + 1
    responses = send_copies(*relus(1), count)
    assert [len(response.outputs) for response in responses] == [1] * count


def test_more_reply_than_one_batch_gives(client, send_copies):
    split = Query("split_with_num", MESH, [Tensor([4000] + [1] * 31)], {"num": 4000, "axis": 0})
    (response,) = send_copies(split, 1)
    count = client.server_info().limits["max_reply_bytes"] // response.ByteSize() + 1
    assert [len(response.outputs) for response in send_copies(split, count)] == [4000] * count


def test_more_bytes_than_one_batch_takes(client):
    limits = client.server_info().limits
    item_bytes = limits["max_infer_spmd_request_bytes"] - 100
    count = limits["max_batch_infer_spmd_request_bytes"] // item_bytes + 2
    assert client.infer_batch(relus(count, mesh_of_bytes(item_bytes))) == answers(count)


@pytest.mark.parametrize(
    "limit", ["max_infer_spmd_request_bytes", "max_batch_infer_spmd_request_bytes"]
)
def test_oversized_item_fails_alone(client, limit):
    first, last = relus(2)
    (giant,) = relus(1, mesh_of_bytes(client.server_info().limits[limit]))
    results = client.infer_batch([first, giant, last])
    assert [results[0], results[2]] == answers(2)
    assert isinstance(results[1], ResourceExhaustedError)


def test_batches_are_filled_to_the_item_limit(mock, mock_client):
    mock.limits["max_batch_items"] = 4
    assert mock_client.infer_batch(iter(relus(9))) == answers(9)
    assert batch_sizes(mock) == [4, 4, 1]


@pytest.mark.parametrize("max_bytes", range(400, 440, 3))
def test_batches_stay_within_the_byte_limit(mock, mock_client, max_bytes):
    mock.limits["max_batch_infer_spmd_request_bytes"] = max_bytes
    assert mock_client.infer_batch(relus(7, mesh_of_bytes(100))) == answers(7)
    assert max(batch.ByteSize() for batch in mock.batches) <= max_bytes
    assert len(mock.batches) <= 4


def test_batch_with_too_large_a_reply_is_halved(mock, mock_client):
    mock.max_reply_items = 2
    assert mock_client.infer_batch(relus(5)) == answers(5)
    assert batch_sizes(mock) == [5, 2, 3, 1, 2]


def test_item_with_too_large_a_reply_gets_the_error(mock, mock_client):
    mock.max_reply_items = 0
    results = mock_client.infer_batch(relus(2))
    assert [type(result) for result in results] == [ResourceExhaustedError] * 2


@pytest.mark.parametrize("limit", ["max_batch_work", "the memory that one call may hold"])
def test_batch_is_halved_whichever_limit_it_passes(mock, mock_client, limit):
    mock.failures = [(grpc.StatusCode.RESOURCE_EXHAUSTED, f"requests: past {limit}")]
    assert mock_client.infer_batch(relus(4)) == answers(4)
    assert batch_sizes(mock) == [4, 2, 2]


def test_failure_that_halving_cannot_cure_raises(mock, mock_client):
    mock.failures = [(grpc.StatusCode.INTERNAL, "a bug")]
    with pytest.raises(ShardplanError, match="a bug"):
        mock_client.infer_batch(relus(4))
    assert batch_sizes(mock) == [4]


def test_only_new_and_distinct_queries_are_sent(mock, mock_client):
    mock_client.infer("relu", MESH, [Tensor([1])])
    assert mock_client.infer_batch(relus(3) * 2) == answers(3) * 2
    assert mock_client.infer_batch(relus(3)) == answers(3)
    assert batch_sizes(mock) == [2]


def test_empty_batch_makes_no_call(mock, mock_client):
    assert mock_client.infer_batch([]) == []
    assert mock.batches == []


def test_item_that_is_no_query_raises(mock_client):
    with pytest.raises(InvalidArgumentError, match=r"queries\[1\]: got 'relu', expected a Query"):
        mock_client.infer_batch([*relus(1), "relu"])
