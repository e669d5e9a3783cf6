"""What a cluster's overheads add to raw rates, against the real server."""

import pytest

from shardplan import Cluster, Graph, Hardware, InvalidArgumentError, Link, Mesh, Overheads, Tensor
from tests.client.python.test_steps import LAYERS, MESH, planned, stack

RATES = {"flops_per_second": 1e6, "memory_bytes_per_second": 1e9}


def cluster(**overheads):
    return Cluster(**RATES, overheads=Overheads(**overheads))


def test_each_launch_and_each_parameter_takes_its_time(client):
    plain, launched, updated = (
        planned(client, stack(), cluster=cluster(**given))
        for given in ({}, {"launch_seconds": 1}, {"update_seconds": 1, "optimizer_share": 0.5})
    )
    added = {
        (slow.op, round(slow.strategy.cost.compute_seconds - quick.strategy.cost.compute_seconds))
        for quick, slow in zip(plain.nodes, launched.nodes, strict=True)
    }
    assert added >= {("gelu", 1), ("matmul", 1), ("matmul_grad", 2)}
    before, after = (x.summary.time.optimizer.seconds for x in (plain, updated))
    assert after == pytest.approx(2 * LAYERS + 2 * before, rel=1e-12)


@pytest.mark.parametrize(("op", "slower"), [("flash_attn", 4), ("matmul", 1)])
def test_only_attention_has_its_share(client, op, slower):
    def seconds(**overheads):
        inputs = [Tensor([2, 8, 8, 8])] * (3 if op == "flash_attn" else 2)
        answer = client.infer(
            op, Mesh([1]), inputs, policy="cheapest", cluster=cluster(**overheads)
        )
        return answer.cost.compute_seconds

    assert seconds(attention_share=0.25) == pytest.approx(slower * seconds())


def test_contention_is_what_overlap_does_not_hide(client):
    usual, half, full = (
        planned(client, stack(), overlap=True, cluster=cluster(contention=x)).cost.hidden_seconds
        for x in (0, 0.5, 1)
    )
    assert usual > 0 == full
    assert half == pytest.approx(usual * 0.5 / 0.81)


@pytest.mark.parametrize("contention", [0.6, 1])
def test_the_search_weighs_contention(client, contention):
    request = stack().request(
        MESH, loss="loss", overlap=True, relative_gap=0, cluster=cluster(contention=contention)
    )
    plan = client.plan_graph(request)
    assert plan.lower_bound_seconds == pytest.approx(plan.cost.seconds, rel=1e-6)


def far_apart(bucket_share):
    links = [Link(1e12, 1.0)] * 2
    return Cluster(links, **RATES, overheads=Overheads(bucket_share=bucket_share))


def test_only_weights_and_their_gradients_share_a_latency(client):
    def latencies(plan):
        """Of one collective, by the tensor that it moves."""
        moves = [
            move
            for node in plan.nodes
            for move in zip(node.inputs, node.strategy.reshards, strict=False)
        ]
        moves += [(x.name, x.reshard) for x in plan.outputs]
        return {
            name: round(move.cost.seconds / move.cost.collectives, 3)
            for name, move in moves
            if move.cost.collectives
        }

    # An activation and a weight of one type, which the same op moves alike.
    graph = Graph()
    x, w = (graph.input(name, [32, 32], ["dp", None], parameter=name == "w") for name in "xw")
    x, w = (graph.op("softmax", [t], name=f"{t}.out", attrs={"axis": 0}) for t in "xw")
    graph.output(graph.op("mean", [graph.op("matmul", [x, w])], name="loss"))
    assert latencies(planned(client, graph, cluster=far_apart(0))) == {"x": 1, "w": 1}
    assert latencies(planned(client, graph, cluster=far_apart(0.25))) == {"x": 1, "w": 0.25}
    layers = latencies(planned(client, stack(), cluster=far_apart(0.25)))
    assert {seconds for name, seconds in layers.items() if name.endswith("down@GRAD")} == {0.25}


def test_the_search_weighs_buckets(client):
    shared, alone = (
        client.plan_graph(
            stack().request(MESH, loss="loss", relative_gap=0, cluster=far_apart(share))
        )
        for share in (0.001, 0)
    )
    assert shared.lower_bound_seconds == pytest.approx(shared.cost.seconds, rel=1e-6)
    assert shared.cost.collectives > alone.cost.collectives
    assert shared.cost.seconds < alone.cost.seconds


@pytest.mark.parametrize("field", vars(Overheads()))
@pytest.mark.parametrize("value", [-1, 5, float("nan")])
def test_a_value_out_of_range_is_named(client, field, value):
    with pytest.raises(InvalidArgumentError, match=f"^cluster.overheads.{field}: got "):
        planned(client, stack(), cluster=cluster(**{field: value}))


def test_hardware_takes_no_overheads(client):
    with pytest.raises(InvalidArgumentError, match=r"^cluster.overheads: got one"):
        planned(client, stack(), cluster=Cluster(hardware=Hardware("h100"), overheads=Overheads()))
