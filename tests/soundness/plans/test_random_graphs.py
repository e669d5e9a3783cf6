"""Plans of seeded random graphs, executed."""

import pytest
from google.protobuf import json_format

from shardplan.v1 import inference_pb2
from tests.soundness.plans.execution import execute
from tests.soundness.plans.features import REGATHERED, plan_features
from tests.soundness.plans.planning import checked_plan, tightest_plan
from tests.soundness.plans.random_graphs import (
    forward_graph_around,
    graph_around,
    pinned_like,
    tangled_graph,
    with_training_options,
)
from tests.soundness.simulator.calls import CUSTOM_OPS
from tests.soundness.simulator.features import CUT, OBLIGATIONS, features_of
from tests.soundness.simulator.requests import changed
from tests.soundness.simulator.reshards import STEP_KINDS

TANGLES, TANGLES_WITH_OPTIONS = 100, 40
LEAST_GRAPHS_PER_OP, MOST_GRAPHS_PER_OP = 2, 30


def executed_plan(server, request, tight=False):
    try:
        plan = (tightest_plan if tight else checked_plan)(server, request)
        execute(plan, server.rules)
    except Exception as error:
        pytest.fail(f"{error}\n{json_format.MessageToJson(request, indent=None)}")
    return plan


def cuts_a_gradient_op(plan):
    gradients = [n for n in plan.nodes if n.backward_of == 0 and n.target.is_gradient]
    return any(CUT in features_of(node.answer, plan.mesh, False) for node in gradients)


def test_every_op_with_a_gradient_trains(server):
    ops = [op for op in server.rules if op + "_grad" in server.rules] + [CUSTOM_OPS[0]]
    # Its result does not depend on its input.
    ops.remove("fill")
    for op in ops:
        was_cut = False
        for number in range(MOST_GRAPHS_PER_OP):
            plan = executed_plan(server, graph_around(op, server.rules, f"{op}/{number}"))
            was_cut |= cuts_a_gradient_op(plan)
            if was_cut and number + 1 >= LEAST_GRAPHS_PER_OP and op in server.rules:
                break
        assert was_cut, op


def test_every_other_op_runs_forward(server):
    # A size that is not known cannot be priced.
    sized_at_run_time = {"coalesce_tensor_", "nonzero", "unique"}
    for op in server.rules:
        if not (op.endswith("_grad") or op + "_grad" in server.rules or op in sized_at_run_time):
            for number in range(4):
                executed_plan(server, forward_graph_around(op, server.rules, f"{op}/{number}"))


def test_tangles(server):
    found = set()
    for number in range(TANGLES):
        request = tangled_graph(server.rules, f"tangle/{number}")
        is_tight = request.policy == inference_pb2.CHEAPEST and number % 3 == 0
        plan = executed_plan(server, request, is_tight)
        found |= plan_features(plan)
        if number % 2:
            executed_plan(server, pinned_like(plan, f"pins/{number}"))
    wanted = {*STEP_KINDS, *OBLIGATIONS, "reused", "shape_only", "empty shard", REGATHERED}
    assert wanted - found == set()


def test_tangles_with_training_options(server):
    found = set()
    for number in range(TANGLES_WITH_OPTIONS):
        request = tangled_graph(server.rules, f"options/{number}")
        if request.HasField("training"):
            propagated = checked_plan(server, changed(request, policy=inference_pb2.PROPAGATE))
            request = with_training_options(propagated._replace(request=request), f"{number}")
            found |= plan_features(executed_plan(server, request, tight=number % 2))
    wanted = {
        *("mixed precision", "ACCUMULATE", "weights once", "gradients once", "REPLAY"),
        *("weights overlapped", "gradients overlapped"),
        *("gradient from an output", "gradient for an input"),
        *("stages", "interleaved", "tied parameter", "gradient skips a chunk", "alias"),
    }
    assert wanted - found == set()
