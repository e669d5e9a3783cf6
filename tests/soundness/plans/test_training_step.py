"""Each option of the training step, and all at once, executed over distinct microbatches."""

import grpc
import numpy as np
import pytest

from shardplan.v1 import inference_pb2
from tests.soundness.plans.execution import execute
from tests.soundness.plans.features import cut_share, plan_features
from tests.soundness.plans.plan import read_plan
from tests.soundness.plans.planning import checked_plan, tightest_plan, with_budget, workload
from tests.soundness.plans.small_model import small_model
from tests.soundness.simulator.layout import WrongAnswerError
from tests.soundness.simulator.requests import changed

POLICIES = pytest.mark.parametrize("policy", ["CHEAPEST", "PROPAGATE"])
TWO_CHUNKS_EACH = {"virtual_stages": 2}

# What the plan must use, and the model's options.
CASES = {
    "bfloat16 compute": ({"mixed precision"}, {"compute_dtype": "bfloat16"}),
    "wide masters and a narrow reduction": (
        {"mixed precision", "ACCUMULATE"},
        {"master_dtype": "float64", "reduce_dtype": "bfloat16", "microbatches": 2},
    ),
    "accumulation": ({"ACCUMULATE", "gradients once"}, {"microbatches": 3}),
    "pinned recomputation": (
        {"replayed dropout", "replayed gelu"},
        {"replayed": ("dropout", "gelu"), "microbatches": 2},
    ),
    "overlap": ({"weights overlapped", "gradients overlapped"}, {"overlap": True}),
    "gradients from outputs and for inputs": (
        {"gradient from an output", "gradient for an input"},
        {"parts": ("prompt", "probe"), "microbatches": 2},
    ),
    "a loss outside": ({"gradient from an output"}, {"parts": ("outside loss",)}),
    "a found split": ({"stages"}, {"stages": 2, "microbatches": 3}),
    "a given split": (
        {"stages", "uneven split"},
        {"stages": 2, "microbatches": 3, "pipeline": {"chunk_segments": [1, 3]}},
    ),
    "fewer microbatches than stages": ({"stages"}, {"stages": 4, "microbatches": 2}),
    "stages with one microbatch": ({"stages"}, {"stages": 2}),
    "a found interleaved split": (
        {"interleaved"},
        {"stages": 2, "layers": 3, "microbatches": 4, "pipeline": TWO_CHUNKS_EACH},
    ),
    "a given interleaved split": (
        {"interleaved", "uneven split"},
        {
            "stages": 2,
            "layers": 3,
            "microbatches": 2,
            "pipeline": TWO_CHUNKS_EACH | {"chunk_segments": [1, 1, 2, 1]},
        },
    ),
    "tied weights": (
        {"tied parameter"},
        {"stages": 3, "microbatches": 2, "parts": ("tie",)},
    ),
    "a tensor that skips stages": (
        {"tensor skips a chunk", "gradient skips a chunk"},
        {"stages": 3, "microbatches": 3, "parts": ("skip",)},
    ),
    "a tie and a skip between the chunks of one stage": (
        {"tied parameter", "gradient skips a chunk", "alias"},
        {
            "stages": 1,
            "microbatches": 2,
            "parts": ("tie", "skip"),
            "pipeline": {"virtual_stages": 3},
        },
    ),
}


def squeezed(server, request, share):
    """The search gets a share of the memory that it would like, and PROPAGATE the least."""
    if request.policy == inference_pb2.PROPAGATE:
        return tightest_plan(server, request)
    liked = checked_plan(server, request).response.peak_memory_bytes
    return checked_plan(server, with_budget(request, int(liked * share)))


def executed(server, plan):
    """Returns what the plan uses."""
    reference = execute(plan, server.rules)
    assert cut_share(plan) > 0.5
    runs = [run.gradients for run in reference.microbatches]
    for name in reference.gradients:
        # Far above the tolerance, so that no microbatch can be lost or pass for another.
        assert all(np.abs(run[name]).max() > 1e-5 for run in runs)
        assert all(np.abs(run[name] - runs[0][name]).max() > 1e-5 for run in runs[1:])
    return plan_features(plan)


@POLICIES
@pytest.mark.parametrize("case", CASES)
def test_each_option_gives_the_unsharded_step(server, case, policy):
    wanted, options = CASES[case]
    request = small_model(server.rules, policy, **options)
    plan = checked_plan(server, request)
    assert wanted - executed(server, plan) == set()


@POLICIES
def test_a_budget_leads_to_recomputation(server, policy):
    request = small_model(server.rules, policy, layers=3, recompute=True)
    assert "REPLAY" not in plan_features(checked_plan(server, request))
    assert "replayed dropout" in executed(server, squeezed(server, request, 0.7))


@POLICIES
def test_all_options_at_once_give_the_unsharded_step(server, policy):
    request = small_model(
        server.rules,
        policy,
        parts=("attention", "experts", "prompt", "probe", "tie", "skip"),
        layers=5,
        stages=2,
        replayed=("dropout",),
        compute_dtype="bfloat16",
        microbatches=4,
        recompute=True,
        overlap=True,
        pipeline=TWO_CHUNKS_EACH,
    )
    request.fused = True
    wanted = {
        *("BALANCE_QUERIES", "ROUTE_TOKENS"),
        *("mixed precision", "ACCUMULATE", "replayed dropout"),
        *("weights overlapped", "gradients overlapped"),
        *("gradient from an output", "gradient for an input"),
        *("interleaved", "tied parameter", "gradient skips a chunk"),
    }
    plan = squeezed(server, request, 0.95)
    assert wanted - executed(server, plan) == set()
    # Some kernels are priced as fused ones.
    request.fused = False
    with pytest.raises(WrongAnswerError, match=r"cost\.compute_seconds"):
        read_plan(request, plan.response, server.rules)


# PROPAGATE's pins leave the norms' weights whole, and it goes from level 1 straight to level 3.
@pytest.mark.parametrize(("policy", "levels"), [("CHEAPEST", (1, 2, 3)), ("PROPAGATE", (0, 1, 3))])
def test_budgets_alone_lead_to_each_zero_level(server, policy, levels):
    request = small_model(server.rules, policy, microbatches=3)
    most, least = (
        p(server, request).response.peak_memory_bytes for p in (checked_plan, tightest_plan)
    )
    missing = {f"ZeRO-{level}" for level in levels}
    for budget in np.linspace(most, least, 6):
        plan = checked_plan(server, with_budget(request, int(budget)))
        if missing & plan_features(plan):
            missing -= executed(server, plan)
    assert missing == set()


@pytest.mark.parametrize("model", ["llama", "gpt", "moe"])
def test_a_workload_in_recomputed_stages_gives_the_unsharded_step(server, model):
    request = workload(model, mesh=(2, 2), tiny=True, training=True, batch=2)
    request.cluster.flops_per_second, request.cluster.memory_bytes_per_second = 1e8, 1e7
    options = {"microbatches": 2, "overlap": True, "pipeline": {"mesh_dim": 1}}
    for node in request.graph.nodes:
        node.recompute = node.ALWAYS
    plan = checked_plan(server, changed(request, training=options))
    assert {"stages", "REPLAY"} - executed(server, plan) == set()


def without_training(change):
    def apply(request):
        request.ClearField("training")
        change(request)

    return apply


def training(**fields):
    return lambda request: request.MergeFrom(type(request)(training=fields))


def on_input(index, **fields):
    return lambda request: request.graph.inputs[index].MergeFrom(
        type(request.graph).Input(**fields)
    )


def stages_along(mesh_dim, **fields):
    return training(pipeline={"mesh_dim": mesh_dim, **fields})


TABLE, TOKENS = 0, 1


@pytest.mark.parametrize(
    ("change", "field"),
    [
        (training(compute_dtype="int32"), "training.compute_dtype"),
        (training(master_dtype="half"), "training.master_dtype"),
        (training(reduce_dtype="bool"), "training.reduce_dtype"),
        (training(microbatches=-1), "training.microbatches"),
        (training(output_gradients=["nothing"]), "training.output_gradients[0]"),
        (
            lambda r: r.training.output_gradients.append(r.graph.nodes[0].outputs[0]),
            "training.output_gradients[0]",
        ),
        (
            lambda r: r.training.output_gradients.extend([r.training.loss] * 2),
            "training.output_gradients[1]",
        ),
        (lambda r: r.training.ClearField("loss"), "training.loss"),
        (on_input(TABLE, needs_gradient=True), "graph.inputs[0].needs_gradient"),
        (on_input(TOKENS, needs_gradient=True), "graph.inputs[1].needs_gradient"),
        (without_training(on_input(TOKENS, needs_gradient=True)), "graph.inputs[1].needs_gradient"),
        (
            without_training(lambda r: setattr(r.graph.nodes[2], "recompute", 2)),
            "graph.nodes[2].recompute",
        ),
        (stages_along(3), "training.pipeline.mesh_dim"),
        (stages_along(-1), "training.pipeline.mesh_dim"),
        (stages_along(1), "graph.inputs[1]"),
        (stages_along(0, virtual_stages=-1), "training.pipeline.virtual_stages"),
        (training(microbatches=2, pipeline={"virtual_stages": 3}), "training.pipeline"),
        (training(microbatches=3, pipeline={"virtual_stages": 2}), "training.microbatches"),
        (lambda r: r.process_mesh.shape.__setitem__(0, 5), "training.pipeline"),
        (stages_along(0, chunk_segments=[4]), "training.pipeline.chunk_segments"),
        (stages_along(0, chunk_segments=[2, 3]), "training.pipeline.chunk_segments"),
        (stages_along(0, chunk_segments=[0, 4]), "training.pipeline.chunk_segments"),
    ],
)
@POLICIES
def test_an_impossible_request_is_told_the_field(server, change, field, policy):
    request = small_model(server.rules, "CHEAPEST", stages=2)
    request.policy = inference_pb2.Policy.Value(policy)
    change(request)
    with pytest.raises(grpc.RpcError) as refusal:
        checked_plan(server, request)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert refusal.value.details().startswith(field)
