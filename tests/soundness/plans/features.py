"""Names what an executed plan put to the test, so that a run can show that it was not vacuous."""

import collections

from tests.soundness.plans.plan import Plan
from tests.soundness.simulator.features import features_of

REGATHERED = "parameter gathered again for backward"


def regathered_parameters(plan: Plan) -> set[str]:
    """Those that are gathered for a forward node and again for a backward one, as FSDP does."""
    passes = collections.defaultdict(set)
    for node in plan.nodes:
        for read in filter(None, node.reads):
            if any(step.kind == "ALL_GATHER" for step in read.steps):
                passes[read.name].add(node.backward_of is None)
    return {i.name for i in plan.response.inputs if i.parameter and len(passes[i.name]) == 2}


def plan_features(plan: Plan) -> set[str]:
    found = {step.kind for read in plan.reads() for step in read.steps}
    found.update(
        flag for flag in ("reused", "shape_only") for r in plan.reads() if getattr(r, flag)
    )
    for node in plan.nodes:
        found |= features_of(node.answer, plan.mesh, is_reverse=False)
    return found | {REGATHERED} if regathered_parameters(plan) else found


def cut_share(plan: Plan) -> float:
    """The share of nodes that are cut along some mesh dim."""
    cut = [
        any(plan.mesh[d] > 1 for t in node.answer.tensors() for d in t.placement.cutting_dims())
        for node in plan.nodes
    ]
    return sum(cut) / len(cut)
