"""Clusters, policies, reshards and strategies, against the real server."""

import math

import numpy as np
import pytest

from shardplan import (
    Cluster,
    Cost,
    FailedPreconditionError,
    InvalidArgumentError,
    Link,
    Mesh,
    Query,
    Reshard,
    Step,
    Tensor,
)
from shardplan.v1 import cost_pb2

MESH = Mesh.named(dp=2, tp=4)
# Powers of two, so that every cost below is exact.
RATES = {"flops_per_second": 2**10, "memory_bytes_per_second": 2**40}
CLUSTER = Cluster([Link(2**10, 0.5), Link(2**20)], **RATES)
CLUSTER_DICT = {
    "links": [{"bytes_per_second": 2**10, "latency_seconds": 0.5}, {"bytes_per_second": 2**20}],
    **RATES,
}
X, W = Tensor([64, 32], ["dp", None]), Tensor([32, 16])


@pytest.mark.parametrize(
    "cluster", [CLUSTER, CLUSTER_DICT, cost_pb2.Cluster(**CLUSTER_DICT)], ids=type
)
def test_cluster_prices_a_reshard_in_each_of_its_forms(client, cluster):
    tensor, target = Tensor([64, 32], ["dp", "tp"]), Tensor([64, 32], [None, "tp"])
    cost = Cost(1.5, 32 * 8 * 4, collectives=1, communication_seconds=1.5, compute_seconds=0)
    gather = Step("all_gather", ("dp",), target, cost, gathered_dim=0, scattered_dim=None)
    assert client.plan_reshard(MESH, tensor, target, cluster=cluster) == Reshard(
        (gather,), cost, reused=False, shape_only=False
    )


def test_steps_carry_the_tensor_to_its_target(client):
    tensor = Tensor([64, 32], partial={"dp": "sum"}, dtype="bfloat16")
    target = Tensor([64, 32], [None, ("tp", "dp")], dtype="bfloat16")
    steps = client.plan_reshard(MESH, tensor, target, cluster=CLUSTER).steps
    assert [(step.kind, step.mesh_dims, step.scattered_dim, step.result) for step in steps] == [
        ("slice", ("tp",), 1, Tensor([64, 32], [None, "tp"], {"dp": "sum"}, "bfloat16")),
        ("reduce_scatter", ("dp",), 1, target),
    ]


def test_tensor_in_place_needs_no_step(client):
    reshard = client.plan_reshard(MESH, X, Tensor([64, 32], [0, None]))
    assert (reshard.steps, reshard.cost) == ((), Cost(0, 0, 0, 0, 0))


def test_plain_answer_is_not_priced(client):
    answer = client.infer("matmul", MESH, [X, W], cluster=CLUSTER)
    assert (answer.reshards, answer.cost, answer.explanation) == ((), None, "")


def test_explain_prices_the_propagated_answer(client):
    answer = client.infer("matmul", MESH, [X, W], cluster=CLUSTER, explain=True)
    assert answer.inputs == (X, W)
    assert [reshard.steps for reshard in answer.reshards] == [(), ()]
    assert answer.cost.seconds == 2 * 32 * 32 * 16 / 2**10
    assert "dp" in answer.explanation


def test_cheapest_uses_the_idle_mesh_dim(client):
    answer = client.infer("matmul", MESH, [X, W], cluster=CLUSTER, policy="cheapest")
    assert answer.cost.seconds == 2 * 32 * 32 * 16 / 2**10 / 4
    assert answer.explanation == ""


def test_cache_and_batches_tell_policies_and_clusters_apart(client):
    options = [
        {},
        {"explain": True},
        {"explain": True, "cluster": CLUSTER},
        {"policy": "cheapest", "cluster": CLUSTER_DICT},
    ]
    batched = client.infer_batch([Query("matmul", MESH, [X, W], **given) for given in options])
    assert len({answer.cost for answer in batched}) == len(options)
    assert [client.infer("matmul", MESH, [X, W], **given) for given in options] == batched


def test_strategies_start_with_the_cheapest_and_include_the_propagated(client):
    listed = client.list_strategies("matmul", MESH, [X, W], cluster=CLUSTER)
    cheapest = client.infer("matmul", MESH, [X, W], cluster=CLUSTER, policy="cheapest")
    first = listed.strategies[0]
    seconds = [strategy.cost.seconds for strategy in listed.strategies]
    assert not listed.truncated
    assert seconds == sorted(seconds)
    assert (first.inputs, first.outputs) == (cheapest.inputs, cheapest.outputs)
    assert (first.reshards, first.cost) == (cheapest.reshards, cheapest.cost)
    assert (X, W) in [strategy.inputs for strategy in listed.strategies]


def test_limit_truncates_the_list(client):
    everything = client.list_strategies("matmul", MESH, [X, W]).strategies
    listed = client.list_strategies("matmul", MESH, [X, W], limit=np.int64(2))
    assert (listed.strategies, listed.truncated) == (everything[:2], True)


def test_reverse_lists_only_what_produces_the_outputs(client):
    out = Tensor([64, 16], ["dp", "tp"])
    listed = client.list_strategies("matmul", MESH, [X, W], outputs=[out], reverse=True)
    assert {strategy.outputs for strategy in listed.strategies} == {(out,)}


def test_absent_operand_keeps_its_place_among_the_reshards(client):
    inputs = [Tensor([8, 16], [None, "tp"]), None, Tensor([16], ["dp"])]
    answer = client.infer("layer_norm", MESH, inputs, explain=True)
    results = [reshard.steps[-1].result if reshard.steps else None for reshard in answer.reshards]
    assert results == list(answer.inputs)


def test_kernel_that_communicates_has_a_cost(client):
    logits, labels = Tensor([8, 64], [None, "tp"]), Tensor([8, 1], dtype="int64")
    listed = client.list_strategies("cross_entropy_with_softmax", MESH, [logits, labels])
    as_given = next(s for s in listed.strategies if s.inputs == (logits, labels))
    (owed,) = [owed for owed in as_given.obligations if owed.kind == "kernel_communicates"]
    assert (owed.mesh_dims, owed.cost.collectives) == (("tp",), 3)
    sent = [(exchange.kind, exchange.what) for exchange in owed.exchanges]
    assert sent == [("all_reduce", what) for what in ("maximum", "sum", "picked")]


def test_output_that_no_kernel_produces_is_a_failed_precondition(client):
    x, out = Tensor([8, 8]), Tensor([8, 8], [None, "tp"])
    with pytest.raises(FailedPreconditionError, match=r"outputs\[0\]"):
        client.infer("softmax", MESH, [x], outputs=[out], reverse=True, policy="cheapest")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"policy": "CHEAP"}, "policy: got 'CHEAP', expected one of propagate, cheapest"),
        ({"explain": "no"}, "explain: got 'no', expected a bool"),
        ({"cluster": [Link()]}, "expected a Cluster or a dict"),
        ({"cluster": {"flops": 1}}, 'no field named "flops"'),
        ({"cluster": {"memory_bytes": 1.5}}, "memory_bytes"),
        ({"cluster": Cluster([Link()])}, "cluster.links"),
        ({"cluster": Cluster(flops_per_second=math.nan)}, "cluster.flops_per_second"),
    ],
)
def test_bad_option_is_named(client, options, words):
    with pytest.raises(InvalidArgumentError) as raised:
        client.infer("matmul", MESH, [X, W], **options)
    assert words in raised.value.message


@pytest.mark.parametrize("target", [Tensor([32, 64]), Tensor([64, 32], dtype="int64")])
def test_target_must_be_the_same_tensor(client, target):
    with pytest.raises(InvalidArgumentError, match=r"target: .* expected float32 \[64, 32\]"):
        client.plan_reshard(MESH, X, target)


def test_cluster_is_a_value():
    cluster = Cluster((Link(np.float32(2)),), memory_bytes=80e9)
    assert {cluster} == {Cluster([Link(2, 0)], memory_bytes=80 * 10**9)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Link("fast"), "bytes_per_second: got 'fast', expected a number"),
        (lambda: Link(1, True), "latency_seconds: got True, expected a number"),
        (lambda: Link(10**400), "bytes_per_second: got a huge integer, expected a number"),
        (lambda: Cluster([50e9]), "links[0]: got 50000000000.0, expected a Link"),
        (lambda: Cluster(memory_bytes=0.5), "memory_bytes: got 0.5, expected a 64-bit integer"),
    ],
)
def test_bad_cluster_value_is_named(make, message):
    with pytest.raises(InvalidArgumentError) as raised:
        make()
    assert raised.value.message == message
