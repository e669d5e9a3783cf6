"""Names what an executed plan put to the test, so that a run can show that it was not vacuous."""

import collections

from tests.soundness.plans.plan import Plan, Response
from tests.soundness.plans.roles import check_roles, given_outputs
from tests.soundness.simulator.features import features_of
from tests.soundness.simulator.kernel_costs import VIEWS

REGATHERED = "parameter gathered again for backward"


def regathered_parameters(plan: Plan) -> set[str]:
    """Those that are gathered for a forward node and again for a backward one, as FSDP does."""
    passes = collections.defaultdict(set)
    for node in plan.nodes:
        for read in filter(None, node.reads):
            if any(step.kind == "ALL_GATHER" for step in read.steps):
                passes[read.name].add(node.backward_of is None)
    return {i.name for i in plan.response.inputs if i.parameter and len(passes[i.name]) == 2}


def _training_features(plan: Plan) -> set[str]:
    """Of a plan without a pipeline, or of one stage."""
    found = {Response.Role.Name(node.role) for node in plan.nodes if node.role != Response.REPLAY}
    for node in plan.nodes:
        if node.role == Response.REPLAY and node.target.name not in VIEWS:
            found |= {"REPLAY", f"replayed {node.op}"}
    kinds, trained = check_roles(plan), plan.trained()
    for read in plan.reads():
        flags = [flag for flag in ("once", "overlapped") if getattr(read, flag)]
        found.update(f"{kinds[read.name]} {flag}" for flag in flags if read.cost.collectives)
    groups = plan.response.summary.input_groups
    found.update(f"ZeRO-{group.zero_level}" for group in groups if group.HasField("zero_level"))
    if any(read.needed.dtype != plan.tensors[name].dtype for name, read in trained.items()):
        found.add("mixed precision")
    if plan.gradients().keys() - trained.keys() - plan.stage.received.keys():
        found.add("gradient for an input")
    return found | {"gradient from an output"} if given_outputs(plan) else found


def _pipeline_features(pipeline: Response.Pipeline) -> set[str]:
    hops = [transfer.to_chunk - transfer.from_chunk for transfer in pipeline.transfers]
    uses = {
        "stages": len(pipeline.stages) > 1,
        "interleaved": len(pipeline.chunks) > len(pipeline.stages),
        "uneven split": len({chunk.segment_count for chunk in pipeline.chunks}) > 1,
        "tied parameter": pipeline.tied_parameters,
        "tensor skips a chunk": any(hop > 1 for hop in hops),
        "gradient skips a chunk": any(hop < -1 for hop in hops),
        "alias": any(stage.aliases for stage in pipeline.stages),
    }
    return {feature for feature, is_used in uses.items() if is_used}


def plan_features(plan: Plan) -> set[str]:
    found = _pipeline_features(plan.response.pipeline)
    for part in plan.parts():
        reads = part.reads()
        found |= {step.kind for read in reads for step in read.steps} | _training_features(part)
        found.update(flag for flag in ("reused", "shape_only") for r in reads if getattr(r, flag))
        for node in part.nodes:
            found |= features_of(node.answer, plan.mesh, is_reverse=False)
        if regathered_parameters(part):
            found.add(REGATHERED)
    return found


def cut_share(plan: Plan) -> float:
    """The share of nodes that are cut along some mesh dim."""
    cut = [
        any(plan.mesh[d] > 1 for t in node.answer.tensors() for d in t.placement.cutting_dims())
        for part in plan.parts()
        for node in part.nodes
    ]
    return sum(cut) / len(cut)
