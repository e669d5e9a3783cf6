"""Graphs and their plans, against the real server."""

import json
import math
import pickle

import pytest

from shardplan import (
    Client,
    Cluster,
    CustomRule,
    FailedPreconditionError,
    Graph,
    InvalidArgumentError,
    Mesh,
    Plan,
    PlannedInput,
    Tensor,
)
from shardplan.v1.graph_pb2 import PlanGraphResponse
from tests.workloads import plan_request

MESH = Mesh.named(dp=2, tp=4)
# Cutting pays even for small tensors.
SLOW_COMPUTE = Cluster(flops_per_second=1e3)


def regression(x_cuts=None, w_cuts=None, frozen=False):
    graph = Graph()
    x = graph.input("x", [64, 32], x_cuts)
    w = graph.input("w", [32, 16], w_cuts, parameter=True)
    bias = graph.input("bias", [16], parameter=True, frozen=frozen)
    y = graph.op("add", [graph.op("matmul", [x, w], {"transpose_y": False}, name="y"), bias])
    graph.output(graph.op("mean", [y], name="loss"))
    return graph


def test_propagate_follows_the_pins(client):
    request = regression(["dp", None], [None, "tp"]).request(MESH, policy="propagate")
    plan = client.plan_graph(request)
    assert plan.inputs == (
        PlannedInput("x", Tensor([64, 32], ["dp", None]), parameter=False, frozen=False),
        PlannedInput("w", Tensor([32, 16], [None, "tp"]), parameter=True, frozen=False),
        PlannedInput("bias", Tensor([16]), parameter=True, frozen=False),
    )
    node = plan.nodes[0]
    assert (node.op, node.inputs, node.outputs) == ("matmul", ("x", "w"), ("y",))
    assert (node.attrs, node.backward_of) == ({"transpose_y": False}, None)
    assert node.strategy.outputs == (plan.tensor("y"),) == (Tensor([64, 16], ["dp", "tp"]),)
    assert (plan.outputs[0].name, plan.outputs[0].tensor) == ("loss", Tensor([]))
    assert (plan.lower_bound_seconds, plan.gap) == (None, None)


def test_search_cuts_the_work_and_proves_its_plan(client):
    plan = client.plan_graph(regression().request(MESH, cluster=SLOW_COMPUTE, relative_gap=0))
    assert plan.nodes[0].strategy.cost.compute_seconds == pytest.approx(2 * 64 * 32 * 16 / 8 / 1e3)
    assert plan.gap == pytest.approx(0, abs=1e-6)
    parts = [node.strategy.cost for node in plan.nodes] + [o.reshard.cost for o in plan.outputs]
    assert plan.cost.seconds == pytest.approx(sum(part.seconds for part in parts))


def test_training_places_each_gradient_like_its_parameter(client):
    plan = client.plan_graph(
        regression(["dp", None], [None, "tp"], True).request(MESH, loss="loss")
    )
    assert [(output.gradient_of, output.tensor) for output in plan.outputs] == [
        (None, Tensor([])),
        ("w", Tensor([32, 16], [None, "tp"])),
    ]
    assert [node.backward_of for node in plan.nodes if node.op == "matmul_grad"] == [0]
    assert plan.inputs[-1].frozen


def test_optimizer_state_counts_as_memory(client):
    def peak_bytes(state):
        options = {"loss": "loss", "policy": "propagate", "optimizer_bytes_per_element": state}
        return client.plan_graph(regression().request(MESH, **options)).peak_memory_bytes

    assert peak_bytes(None) - peak_bytes(0) == 12 * (32 * 16 + 16)


def test_cuts_that_are_all_none_pin_an_input_whole(client):
    graph = regression([None, None])
    plan = client.plan_graph(graph.request(MESH, cluster=Cluster(memory_bytes=12_000)))
    assert plan.tensor("x") == Tensor([64, 32])
    with pytest.raises(FailedPreconditionError):
        client.plan_graph(graph.request(MESH, cluster={"memory_bytes": 64 * 32 * 4 - 1}))


def test_pins_hold_inner_tensors_and_outputs(client):
    graph = regression()
    graph.pin("y", [None, "tp"], open_mesh_dims=["dp"])
    graph.output("y", [None, None])
    plan = client.plan_graph(graph.request(MESH, cluster=SLOW_COMPUTE))
    assert "tp" in plan.tensor("y").cuts[1]
    assert plan.nodes[0].strategy.cost.compute_seconds == pytest.approx(2 * 64 * 32 * 16 / 8 / 1e3)
    assert plan.outputs[1].tensor == Tensor([64, 16])


def test_reshard_is_made_once_and_then_reused(client):
    graph = Graph()
    x = graph.input("x", [8, 8], ["dp", None])
    first, second = (graph.op("softmax", [x], {"axis": 0}) for _ in range(2))
    graph.output(first)
    graph.output(second, partial={"tp": "max"})
    plan = client.plan_graph(graph.request(MESH, policy="propagate"))
    made, reused = (node.strategy.reshards[0] for node in plan.nodes)
    assert (made.steps[-1].result, made.reused) == (Tensor([8, 8]), False)
    assert (reused.steps, reused.reused) == ((), True)
    assert plan.outputs[1].reshard.steps[-1].result == Tensor([8, 8], partial={"tp": "max"})


def test_graph_serves_several_meshes(client):
    graph = regression(["dp", None])
    for mesh in MESH, Mesh.named(tp=2, dp=8):
        assert client.plan_graph(graph.request(mesh)).tensor("x").cuts == (("dp",), ())


def test_absent_operands_unread_results_and_custom_rules(client):
    graph = Graph()
    x = graph.input("x", [8, 16], ["dp", None])
    graph.node("layer_norm", [x, None, None], ["y", None, None], {"epsilon": 0.5})
    graph.node(
        "default_data_parallel", [graph.op("twice", ["y"])], ["z"], output_specs=[Tensor([8, 5])]
    )
    graph.output("z")
    rules = [CustomRule("twice", "b k -> b k")]
    plan = client.plan_graph(graph.request(MESH, policy="propagate", custom_rules=rules))
    norm = plan.nodes[0]
    assert (norm.inputs, norm.outputs) == (("x", None, None), ("y", None, None))
    assert norm.attrs == {"epsilon": 0.5}
    assert plan.tensor("z") == Tensor([8, 5], ["dp", None])
    with pytest.raises(KeyError):
        plan.tensor("")


def test_request_may_be_a_dict_or_json(client):
    request = plan_request("llama", tiny=True, training=True, pins="megatron")
    text = json.dumps(request, indent=1)
    from_a_file = ("\N{BYTE ORDER MARK}\n" + text).replace("\n", "\r\n").encode()
    plan = client.plan_graph(request)
    assert {client.plan_graph(text), client.plan_graph(from_a_file)} == {plan}
    assert plan.mesh == Mesh([2, 2])
    assert plan.tensor("head.weight").cuts == ((), (1,))
    forward = [(node["op"], node["attrs"]) for node in request["graph"]["nodes"]]
    decoded = [(node.op, node.attrs) for node in plan.nodes if node.backward_of is None]
    assert json.dumps(decoded[:3], sort_keys=True) == json.dumps(forward[:3], sort_keys=True)
    reshards = [reshard for node in plan.nodes for reshard in node.strategy.reshards]
    assert any(reshard.shape_only for reshard in reshards)


def test_plan_survives_pickling(client):
    plan = client.plan_graph(regression().request(MESH, loss="loss"))
    copy = pickle.loads(pickle.dumps(plan))
    assert copy == plan
    assert copy.nodes[:] == plan.nodes[:]
    assert plan.fingerprint in repr(copy)


def test_reply_may_be_larger_than_grpcs_default_limit(client):
    graph = Graph()
    last = graph.input("x", [8], ["dp"])
    for index in range(20_000):
        last = graph.op("relu", [last], name=f"{index:0120}")
    graph.output(last)
    plan = client.plan_graph(graph.request(MESH, policy="propagate"))
    assert plan.response.ByteSize() > 4 << 20
    assert (len(plan.nodes), plan.nodes[-1].outputs) == (20_000, (last,))


def test_plan_has_a_timeout_of_its_own(mock):
    with Client(mock.address, timeout_seconds=10, plan_timeout_seconds=1000) as client:
        client.plan_graph({})
        client.plan_graph({}, timeout_seconds=100)
    assert mock.seconds_left == [pytest.approx(1000, rel=0.5), pytest.approx(100, rel=0.5)]


@pytest.mark.parametrize(
    ("seconds", "bound", "gap"), [(3, 2, 0.5), (2, 2, 0), (0, 0, 0), (1, 0, math.inf)]
)
def test_gap_is_a_fraction_of_the_bound(seconds, bound, gap):
    response = PlanGraphResponse(cost={"seconds": seconds}, lower_bound_seconds=bound)
    assert Plan(MESH, response).gap == gap


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


BAD_REQUESTS = {
    "a graph in place of its request": (Graph(), "expected a PlanGraphRequest, a dict or JSON"),
    "unknown field": ({"mesh": [2]}, 'no field named "mesh"'),
    "unknown enum name": ({"policy": "FASTEST"}, "FASTEST"),
    "foreign object": ({"graph": {"nodes": [{"attrs": {"axis": object()}}]}}, "attrs"),
    "deep nesting": ({"graph": {"nodes": [{"attrs": {"axis": nested(5000)}}]}}, "axis"),
    "deep JSON": ('{"graph": ' + "[" * 10**6, "recursion"),
    "list for a message": ({"cluster": []}, "cluster"),
    "string for a message": ({"graph": {"outputs": [{"dist_attr": ""}]}}, "dist_attr"),
    "message for a list": ({"graph": {"nodes": {}}}, "nodes"),
    "both spellings": ({"custom_rules": [], "customRules": []}, "custom_rules"),
    "rounded integer": ({"graph": {"nodes": [{"attrs": {"ends": [2**53 + 1]}}]}}, "ends"),
    "file name": ("llama.json", "got 'llama.json', expected a JSON object"),
    "JSON list": ("[]", "expected a JSON object"),
    "cut-off JSON": ('{"graph": ', "line 1"),
    "repeated key": ('{"policy": 1, "policy": 2}', "policy"),
    "not UTF-8": (b"{\xff}", "utf-8"),
}


@pytest.mark.parametrize(("request_", "words"), BAD_REQUESTS.values(), ids=BAD_REQUESTS)
def test_request_that_cannot_be_read_is_not_sent(mock, mock_client, request_, words):
    with pytest.raises(InvalidArgumentError, match=r"^request") as raised:
        mock_client.plan_graph(request_)
    assert words in raised.value.message
    assert mock.requests == []


@pytest.mark.parametrize(
    ("mistake", "start"),
    [
        (lambda: regression(["pp", None]).request(MESH), "inputs['x'].cuts[0]: got 'pp'"),
        (lambda: Graph().op("relu", "x"), "inputs: got 'x', expected a sequence"),
        (lambda: Graph().output("y", "dp"), "cuts: got 'dp', expected a sequence"),
        (lambda: Graph().request(MESH, optimizer_bytes_per_element=8), "optimizer_bytes"),
        (
            lambda: Graph().node("f", [], ["y"], output_specs=[Tensor([8], ["dp"])]),
            "output_specs[0]: got a placement",
        ),
    ],
)
def test_mistake_in_a_graph_is_named(mistake, start):
    with pytest.raises(InvalidArgumentError) as raised:
        mistake()
    assert raised.value.message.startswith(start)


def test_server_names_an_unknown_tensor(client):
    graph = regression()
    graph.op("relu", ["nowhere"])
    with pytest.raises(InvalidArgumentError, match="nowhere"):
        client.plan_graph(graph.request(MESH))


def test_wrong_enum_is_told_the_valid_ones(client):
    with pytest.raises(
        InvalidArgumentError, match=r"policy: got 'cheapest', .*PROPAGATE, CHEAPEST"
    ):
        client.plan_graph('{"policy": "cheapest"}')
