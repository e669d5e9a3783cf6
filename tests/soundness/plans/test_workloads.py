"""Plans of whole models: tiny ones executed, and full-size ones priced again."""

import collections

import numpy as np
import pytest

from shardplan.v1 import inference_pb2
from tests.soundness.plans.execution import execute
from tests.soundness.plans.features import REGATHERED, cut_share, plan_features
from tests.soundness.plans.planning import checked_plan, tightest_plan, with_budget, workload
from tests.workloads import MODELS

MESHES = ((4,), (2, 2), (2, 2, 2))


def tiny(model, mesh, training, pins, batch=None):
    """On a cluster so slow at computing that even tiny tensors are worth cutting."""
    request = workload(model, mesh=mesh, tiny=True, training=training, pins=pins, batch=batch)
    request.cluster.flops_per_second, request.cluster.memory_bytes_per_second = 1e8, 1e7
    return request


def propagated(server, model, mesh, training):
    request = tiny(model, mesh, training, "megatron")
    request.policy = inference_pb2.PROPAGATE
    return checked_plan(server, request)


def searched(server, model, mesh, training):
    return checked_plan(server, tiny(model, mesh, training, "none"))


def one_sequence(server, model, mesh, training):
    """With no batch to cut and slow links, the search turns to the model's own dims."""
    request = tiny(model, mesh, training, "none", batch=1)
    for link in request.cluster.links:
        link.bytes_per_second = 2e7
    return checked_plan(server, request)


def squeezed(server, model, mesh, training):
    """The batch is pinned, so memory has to be saved on the weights."""
    return tightest_plan(server, tiny(model, mesh, training, "batch"), slack=1.02)


PLANNERS = (propagated, searched, one_sequence, squeezed)


@pytest.fixture(scope="module")
def features_of_run(server):
    """Executes each plan once, however many tests ask for it."""
    found = {}

    def run(*case):
        if case not in found:
            planner, model, mesh, training = case
            plan = planner(server, model, mesh, training)
            gradients = execute(plan, server.rules).gradients
            assert cut_share(plan) > 0.3
            assert gradients.keys() == plan.gradients().keys()
            # Far above the tolerance, so that a wrong gradient cannot pass for a right one.
            assert all(np.abs(gradient).max() > 1e-5 for gradient in gradients.values())
            found[case] = plan_features(plan)
        return found[case]

    return run


@pytest.mark.parametrize("training", [False, True], ids=["forward", "training"])
@pytest.mark.parametrize("mesh", MESHES, ids=str)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("planner", PLANNERS)
def test_tiny_model_gives_the_unsharded_results(features_of_run, planner, model, mesh, training):
    assert features_of_run(planner, model, mesh, training)


def test_tiny_models_use_all_that_a_plan_can_say(features_of_run):
    found = collections.Counter(
        feature
        for planner in PLANNERS
        for model in MODELS
        for mesh in MESHES
        for feature in features_of_run(planner, model, mesh, True)
    )
    wanted = (
        *("ALL_REDUCE", "ALL_GATHER", "REDUCE_SCATTER", "ALL_TO_ALL", "SLICE"),
        *("MASK_LOOKUP", "KERNEL_COMMUNICATES", "GLOBAL_COUNT", "LOCAL_SHAPE"),
        *("reused", "shape_only", "several cuts on a dim", REGATHERED),
    )
    assert [feature for feature in wanted if not found[feature]] == []


@pytest.mark.parametrize("model", MODELS)
def test_tiny_model_on_a_mesh_that_divides_little(features_of_run, model):
    assert "uneven shards" in features_of_run(searched, model, (3, 1, 2), True)


@pytest.mark.parametrize(
    ("model", "layers", "mesh", "budget"),
    [
        ("llama", 32, (4, 8), None),
        ("llama", 32, (4, 8), 12 * 10**9),
        ("llama", 4, (2, 4, 8), None),
        ("gpt", 8, (4, 8), None),
        ("moe", 8, (4, 8), None),
        ("mlp", 8, (8,), None),
    ],
    ids=str,
)
def test_full_size_cost_and_memory_follow_from_the_steps(server, model, layers, mesh, budget):
    request = workload(model, layers=layers, mesh=mesh, training=True)
    plan = checked_plan(server, with_budget(request, budget) if budget else request)
    assert len(plan.gradients()) == sum(given.parameter for given in request.graph.inputs)
