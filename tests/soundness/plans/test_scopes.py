"""Without recomputation, overlap or stages, scopes shape only the segments and the summary."""

import pytest

from shardplan.v1 import inference_pb2
from tests.soundness.plans.planning import checked_plan, workload
from tests.soundness.simulator.requests import changed
from tests.workloads import MODELS


def with_scopes(request, scope_of):
    request = changed(request)
    for position, node in enumerate(request.graph.nodes):
        node.scope = scope_of(position)
    return request


def undescribed(plan):
    """All of the response, the fingerprint included, but for its scopes, segments and summary."""
    response = changed(plan.response)
    response.ClearField("summary")
    # These are added up by segment, so their last digits may differ.
    response.cost.seconds = round(response.cost.seconds, 12)
    response.lower_bound_seconds = round(response.lower_bound_seconds, 12)
    for planned in response.nodes:
        planned.ClearField("segment")
        planned.node.ClearField("scope")
    return response


def section_names(plan):
    sections = [s for group in plan.response.summary.section_groups for s in group.sections]
    return [s.name for s in sorted(sections, key=lambda s: s.first_node) if s.node_count]


@pytest.mark.parametrize("policy", ["CHEAPEST", "PROPAGATE"])
@pytest.mark.parametrize("model", MODELS)
def test_scopes_change_neither_placements_nor_the_fingerprint(server, model, policy):
    request = workload(model, training=True, pins="batch" if policy == "CHEAPEST" else "megatron")
    request.policy = inference_pb2.Policy.Value(policy)
    request.cluster.memory_bytes *= policy == "CHEAPEST"
    scoped, bare, odd = (
        checked_plan(server, variant)
        for variant in (
            request,
            with_scopes(request, lambda _: ""),
            with_scopes(request, lambda position: f"part.{position % 3}"),
        )
    )
    assert scoped.response.fingerprint
    assert undescribed(scoped) == undescribed(bare) == undescribed(odd)

    before, after = ([], ["loss"]) if model == "mlp" else (["embedding"], ["head, loss"])
    assert section_names(scoped) == [*before, "layer0", "layer1", *after]
    assert {"layer0", "layer1"} <= set(section_names(bare))
    assert section_names(odd) == [f"part.{i % 3}" for i in range(len(request.graph.nodes))]
