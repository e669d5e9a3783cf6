"""The cache of answers, seen through the calls that reach a server."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from shardplan import Client, CustomRule, Mesh, Query, ShardplanError, Tensor

MESH = Mesh.named(dp=2, tp=4)
QUESTION = {"op": "op", "mesh": MESH, "inputs": [Tensor([8], ["dp"])], "attrs": {"a": 1, "b": [2]}}


def ask(client, size):
    return client.infer("op", MESH, [Tensor([size])])


def sizes_asked(mock):
    return [request.inputs[0].shape[0] for request in mock.requests]


@pytest.mark.parametrize(
    "change",
    [{}, {"attrs": {"b": (2,), "a": 1}}, {"inputs": (Tensor([8], [0]),)}],
    ids=["as before", "attributes reordered", "mesh dim by index"],
)
def test_same_question_is_asked_once(mock, mock_client, change):
    assert mock_client.infer(**QUESTION) == mock_client.infer(**QUESTION | change)
    assert len(mock.requests) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"op": "other"},
        {"mesh": Mesh.named(dp=2, pp=4)},
        {"inputs": [Tensor([8], ["dp"], dtype="int8")]},
        {"attrs": {"a": True, "b": [2]}},
        {"attrs": {"a": "1", "b": [2]}},
        {"attrs": {"a": 1, "b": 2}},
        {"outputs": [None]},
        {"reverse": True},
        {"custom_rules": [CustomRule("op", "a -> a")]},
    ],
)
def test_any_difference_is_a_new_question(mock, mock_client, change):
    mock_client.infer(**QUESTION)
    mock_client.infer(**QUESTION | change)
    assert len(mock.requests) == 2


def test_list_changed_by_the_caller_is_a_new_question(mock, mock_client):
    question = QUESTION | {"attrs": {"axes": [0]}}
    mock_client.infer(**question)
    question["attrs"]["axes"].append(1)
    mock_client.infer(**question)
    assert [len(request.attrs["axes"]) for request in mock.requests] == [1, 2]


def test_shared_answer_holds_nothing_mutable(mock, mock_client):
    mock.obligations = [{"kind": "LOCAL_SHAPE", "mesh_dims": [0]}]
    question = QUESTION | {"inputs": [Tensor([8], ["dp"], {"tp": "sum"})]}
    # A list or a dict anywhere inside would make it unhashable.
    assert len({mock_client.infer(**question), mock_client.infer(**question)}) == 1


def test_least_recently_used_is_dropped(mock):
    with Client(mock.address, cache_size=2) as client:
        for size in 1, 2, 1, 3, 1, 2:
            ask(client, size)
    assert sizes_asked(mock) == [1, 2, 3, 2]


def test_size_zero_keeps_nothing(mock):
    with Client(mock.address, cache_size=0) as client:
        assert ask(client, 1) == ask(client, 1)
    assert sizes_asked(mock) == [1, 1]


def test_batch_may_be_larger_than_the_cache(mock):
    queries = [Query("op", MESH, [Tensor([size])]) for size in range(5)]
    with Client(mock.address, cache_size=2) as client:
        for _ in range(2):
            results = client.infer_batch(queries)
            assert [answer.inputs[0].shape[0] for answer in results] == list(range(5))


def test_failure_is_not_kept(mock, mock_client):
    mock.failures = [(grpc.StatusCode.INTERNAL, "once")]
    with pytest.raises(ShardplanError):
        ask(mock_client, 1)
    assert ask(mock_client, 1).outputs == (Tensor([1]),)


def test_threads_get_their_own_answers_while_entries_are_dropped(mock):
    sizes = [index * index % 11 for index in range(500)]
    with Client(mock.address, cache_size=4) as client, ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda size: ask(client, size), sizes))
    assert [answer.outputs[0].shape[0] for answer in answers] == sizes
