"""The options of a training step, and what plans say about them, against the real server."""

import pickle

import pytest

from shardplan import (
    Cluster,
    Conventions,
    Graph,
    Hardware,
    InvalidArgumentError,
    Mesh,
    Pipeline,
    Plan,
    Sustained,
    Tensor,
)
from shardplan.v1.graph_pb2 import PlanGraphRequest, PlanGraphResponse

MESH = Mesh.named(dp=2, pp=2)
LAYERS = 4


def stack(recompute=None, tied=False):
    """Layers of two matmuls, with rows and stored weights cut over dp."""
    graph = Graph()
    x = graph.input("x", [64, 32], ["dp", None])
    for i in range(LAYERS):
        scope = f"layers.{i}"
        for part in "up", "down":
            weight = f"{scope}.{part}"
            if tied and weight == f"layers.{LAYERS - 1}.down":
                weight = "layers.0.up"
            else:
                graph.input(weight, [32, 32], ["dp", None], parameter=True)
            x = graph.op("matmul", [x, weight], name=f"{scope}.{part}.out", scope=scope)
            if part == "up":
                x = graph.op("gelu", [x], name=f"{scope}.gelu", scope=scope, recompute=recompute)
    graph.output(graph.op("mean", [x], name="loss", scope=scope))
    return graph


def planned(client, graph, **options):
    return client.plan_graph(graph.request(MESH, loss="loss", policy="propagate", **options))


def test_every_option_reaches_its_field():
    request = stack().request(
        MESH,
        loss="loss",
        output_gradients=["y"],
        master_dtype="float64",
        compute_dtype="bfloat16",
        reduce_dtype="float16",
        microbatches=6,
        recompute=True,
        pipeline=Pipeline("pp", virtual_stages=2, chunk_segments=[1, 2, 3, 4]),
    )
    assert request.training == PlanGraphRequest.Training(
        loss="loss",
        output_gradients=["y"],
        master_dtype="float64",
        compute_dtype="bfloat16",
        reduce_dtype="float16",
        microbatches=6,
        recompute=True,
        pipeline={"mesh_dim": 1, "virtual_stages": 2, "chunk_segments": [1, 2, 3, 4]},
    )
    assert Graph().request(MESH, loss="loss", overlap=True).training.overlap
    switches = "fused", "context_parallel", "expert_parallel"
    for name in switches:
        request = Graph().request(MESH, **{name: True})
        assert [other for other in switches if getattr(request, other)] == [name]


def test_request_without_the_options_is_one_that_an_older_server_takes():
    request = stack().request(MESH, loss="loss")
    assert [field.name for field, _ in request.training.ListFields()] == ["loss"]
    assert {node.recompute for node in request.graph.nodes} == {0}


@pytest.mark.parametrize(
    ("mistake", "start"),
    [
        (lambda: Graph().request(MESH, microbatches=4), "microbatches: needs a loss"),
        (lambda: Graph().request(MESH, pipeline=Pipeline(0)), "pipeline: needs a loss"),
        (lambda: Graph().request(MESH, loss="l", microbatches=0), "microbatches: got 0, expected"),
        (lambda: Graph().request(MESH, loss="l", pipeline="pp"), "pipeline: got 'pp', expected"),
        (lambda: Graph().request(MESH, loss="l", pipeline=Pipeline("tp")), "pipeline.mesh_dim"),
        (lambda: Graph().request(MESH, output_gradients="y"), "output_gradients: got 'y'"),
        (lambda: Pipeline("pp", chunk_segments=[2, 0]), "chunk_segments[1]: got 0"),
        (lambda: Graph().op("relu", ["x"], recompute="never"), "recompute: got 'never'"),
    ],
)
def test_mistake_is_named(mistake, start):
    with pytest.raises(InvalidArgumentError) as raised:
        mistake()
    assert raised.value.message.startswith(start)


def test_microbatches_accumulate(client):
    assert planned(client, stack()).microbatches == 1
    plan = planned(client, stack(), microbatches=3, compute_dtype="bfloat16")
    assert plan.microbatches == 3
    assert [node.role for node in plan.nodes].count("accumulate") == 2 * LAYERS
    assert plan.tensor("layers.0.up").dtype == "bfloat16"
    gradients = [output for output in plan.outputs if output.gradient_of]
    assert {(x.tensor.dtype, x.reshard.once) for x in gradients if x.reshard.steps} <= {
        ("float32", True)
    }
    seconds = sum(output.optimizer_seconds for output in gradients)
    assert seconds == pytest.approx(plan.summary.time.optimizer.seconds)
    assert seconds > 0


@pytest.mark.parametrize(("pin", "count"), [(True, LAYERS), (False, 0), (None, 0)])
def test_pinned_nodes_are_replayed_in_their_segments(client, pin, count):
    plan = planned(client, stack(recompute=pin))
    replays = [node for node in plan.nodes if node.role == "replay"]
    assert [(node.op, node.segment) for node in replays] == [
        ("gelu", segment) for segment in reversed(range(count))
    ]


def test_overlap_hides_time(client):
    plan = planned(client, stack(), overlap=True, cluster=Cluster(flops_per_second=1e6))
    assert any(x.overlapped for node in plan.nodes for x in node.strategy.reshards)
    cost = plan.cost
    assert cost.hidden_seconds > 0
    parts = cost.compute_seconds + cost.communication_seconds - cost.hidden_seconds
    assert cost.seconds == pytest.approx(parts)


def test_gradients_come_from_an_output_and_reach_an_input(client):
    graph = Graph()
    x = graph.input("x", [8, 8], ["dp", None], needs_gradient=True)
    graph.output(graph.op("tanh", [x], name="y"))
    plan = client.plan_graph(graph.request(MESH, output_gradients=["y"]))
    assert plan.inputs[0].needs_gradient
    assert [(node.role, node.given_for) for node in plan.nodes] == [
        ("forward", None),
        ("given", 0),
        ("gradient", None),
    ]
    assert [output.gradient_of for output in plan.outputs] == [None, "x"]


def test_stages_are_plans_of_their_own(client):
    assert planned(client, stack()).pipeline is None
    pipeline = Pipeline("pp", chunk_segments=[1, 3])
    plan = planned(client, stack(tied=True), microbatches=4, pipeline=pipeline)
    first, second = stages = [stage.plan for stage in plan.pipeline.stages]
    assert plan.pipeline.mesh_dim == "pp"
    assert [stage.warmup for stage in plan.pipeline.stages] == [1, 0]
    assert [(x.stage, x.segments) for x in plan.pipeline.chunks] == [
        (0, range(1)),
        (1, range(1, 4)),
    ]
    assert [stage.microbatches for stage in stages] == [4, 4]
    assert plan.peak_memory_bytes == max(stage.peak_memory_bytes for stage in stages)
    assert plan.cost.idle_seconds == pytest.approx(plan.pipeline.bubble * plan.cost.seconds)
    assert plan.pipeline.bubble > 0
    assert plan.pipeline.tied_parameters == {"layers.0.up": (0, 1)}

    forward, backward = plan.pipeline.transfers
    assert [(x.from_chunk, x.to_chunk) for x in (forward, backward)] == [(0, 1), (1, 0)]
    sent = first.outputs[forward.output]
    assert sent.name == "layers.0.down.out"
    assert sent.tensor == second.tensor(forward.name) == Tensor([64, 32], ["dp", None])
    assert sent.send.bytes_sent == 32 * 32 * 4
    assert plan.tensor("layers.3.gelu") == second.tensor("layers.3.gelu")
    assert "2 stages" in repr(plan)
    assert pickle.loads(pickle.dumps(plan)).pipeline == plan.pipeline


def test_budget_is_the_one_that_the_server_used(client):
    plan = planned(client, stack(), cluster={"hardware": {"device": "h100"}})
    assert 60e9 < plan.memory_budget_bytes < 80 * 2**30


def test_reply_fields_that_few_plans_have():
    response = PlanGraphResponse(
        gap_missed=True,
        nodes=[{"role": "FORWARD", "scratch_bytes": 7}],
        pipeline={"stages": [{"aliases": [{"name": "w#1", "of": "w"}]}]},
    )
    plan = Plan(MESH, response)
    assert plan.gap_missed
    assert plan.nodes[0].scratch_bytes == 7
    assert plan.pipeline.stages[0].aliases == {"w#1": "w"}


def test_conventions_and_sustained_rates_reach_the_plan(client):
    def gathered(zero):
        plan = planned(client, stack(), microbatches=4, conventions=Conventions(zero=zero))
        return plan.summary.time.weights.bytes_sent

    def seconds(**options):
        cluster = Cluster(hardware=Hardware("h100"), **options)
        return planned(client, stack(), cluster=cluster).cost.seconds

    assert gathered(3) > gathered(1) > 0
    assert seconds(sustained=Sustained(launch_seconds=1)) > 1 > seconds()


def test_a_printed_plan_names_its_model_hardware_and_parallelism(client):
    graph = Graph("my\x1b[0m model")
    x = graph.input("x", [64, 32], ["dp", None])
    graph.output(graph.op("matmul", [x, graph.input("w", [32, 32], parameter=True)]))
    cluster = Cluster(hardware=Hardware("h100"))
    plan = client.plan_graph(graph.request(MESH, cluster=cluster, policy="propagate"))
    text = " ".join(str(plan).split())
    assert text.startswith(r"Plan model my\x1b[0m model")
    assert "hardware 4 h100" in text
    assert f"dp: {plan.description.parallelism[0]} pp: " in text
    assert "data parallelism" in plan.description.parallelism[0]
