"""The time and memory that full-size plans state, against playing their steps event by event."""

import pytest
from google.protobuf import json_format

from tests.soundness.plans.events import simulate
from tests.soundness.plans.features import plan_features
from tests.soundness.plans.plan import Request, read_plan
from tests.soundness.plans.planning import checked_plan, workload
from tests.soundness.plans.schedule import passes
from tests.soundness.plans.small_model import small_model
from tests.soundness.simulator.requests import changed
from tests.workloads.jobs import JOBS, job_request

TOLERANCE = 0.05


def assert_agrees(plan):
    played = simulate(plan)
    assert plan.response.cost.seconds == pytest.approx(played.seconds, rel=TOLERANCE)
    stated = [part.response.peak_memory_bytes for part in plan.parts()]
    peak = max(played.peak_bytes)
    assert plan.response.peak_memory_bytes == pytest.approx(peak, rel=TOLERANCE)
    # Every stage counts the buffers of its `once` reductions, which weigh more in an emptier one.
    assert stated == pytest.approx(played.peak_bytes, abs=TOLERANCE * peak)


@pytest.mark.parametrize("job", JOBS)
def test_a_real_job_runs_as_planned(server, job):
    assert_agrees(checked_plan(server, json_format.ParseDict(job_request(job), Request())))


PLAIN, INTERLEAVED = {"mesh_dim": 0}, {"mesh_dim": 0, "virtual_stages": 2}
HIDDEN = {"weights overlapped", "gradients overlapped"}
# The model, its mesh, its batch, the budget in GB, the options, and what the plan must use.
WORKLOADS = [
    ("llama", (4, 8), 32, 20, {"overlap": True}, HIDDEN),
    ("llama", (4, 8), 32, 20, {"overlap": True, "microbatches": 4, "recompute": True}, HIDDEN),
    ("llama", (4, 8), 8, 40, {"microbatches": 8, "pipeline": PLAIN}, {"stages"}),
    (
        "llama",
        (4, 8),
        8,
        40,
        {"microbatches": 8, "pipeline": INTERLEAVED, "overlap": True},
        {"interleaved"},
    ),
    (
        "gpt",
        (4, 8),
        8,
        30,
        {"microbatches": 8, "pipeline": PLAIN, "recompute": True},
        {"tied parameter"},
    ),
    ("moe", (2, 8), 8, 40, {"microbatches": 4, "pipeline": PLAIN, "overlap": True}, {"stages"}),
    ("mlp", (8,), 64, 40, {"overlap": True}, HIDDEN),
]


@pytest.mark.parametrize(("model", "mesh", "batch", "budget", "options", "wanted"), WORKLOADS)
def test_a_workload_runs_as_planned(server, model, mesh, batch, budget, options, wanted):
    request = workload(model, layers=16, mesh=mesh, training=True, batch=batch)
    plan = checked_plan(
        server, changed(request, training=options, cluster={"memory_bytes": budget * 10**9})
    )
    assert wanted - plan_features(plan) == set()
    assert_agrees(plan)


def test_without_overlap_or_stages_the_time_is_exact(server):
    plan = checked_plan(server, small_model(server.rules, "PROPAGATE", microbatches=3))
    assert simulate(plan).seconds == pytest.approx(plan.response.cost.seconds, rel=1e-9)


def test_traffic_that_is_not_overlapped_is_played_in_full(server):
    request = workload("mlp", layers=4, mesh=(8,), training=True, pins="fsdp")
    plan = checked_plan(server, changed(request, training={"overlap": True}))
    response = changed(plan.response)
    reshards = [reshard for node in response.nodes for reshard in node.strategy.reshards]
    for reshard in reshards + [output.reshard for output in response.outputs]:
        reshard.overlapped = False
    played = simulate(read_plan(plan.request, response, server.rules)).seconds
    assert played == pytest.approx(response.cost.seconds + response.cost.hidden_seconds, rel=1e-9)
    assert played > response.cost.seconds * (1 + TOLERANCE)


def test_the_schedules_alternate_after_their_warmups(server):
    def first_stage(**options):
        request = small_model(server.rules, "PROPAGATE", stages=2, microbatches=4, **options)
        order = passes(checked_plan(server, request).stages[0].stage, 4)
        return " ".join("FB"[p.backward] + str(p.microbatch) + "'" * (p.chunk > 0) for p in order)

    assert first_stage() == "F0 F1 B0 F2 B1 F3 B2 B3"
    assert (
        first_stage(pipeline=INTERLEAVED)
        == "F0 F1 F0' F1' F2 B0' F3 B1' F2' B0 F3' B1 B2' B3' B2 B3"
    )
