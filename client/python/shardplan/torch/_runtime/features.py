"""Refuses a plan that needs more than this runtime does."""

from collections.abc import Iterator

from shardplan.errors import InvalidArgumentError
from shardplan.plan import Plan
from shardplan.v1.graph_pb2 import PlanGraphResponse
from shardplan.v1.inference_pb2 import Obligation

# By the names of roles and obligations.
_FEATURES = {
    "REPLAY": "recomputation",
    "GIVEN": "output_gradients",
    "BALANCE_QUERIES": "context_parallel",
    "ROUTE_TOKENS": "expert_parallel",
}


def check_runnable(plan: Plan) -> None:
    """To leave a feature out would give other results, or another time and peak, than planned."""
    if features := sorted(set(_features(plan.response))):
        raise InvalidArgumentError(
            f"plan: uses {', '.join(features)}, which parallelize cannot run; "
            "plan the model with shardplan.torch.plan"
        )


def _features(plan: PlanGraphResponse) -> Iterator[str]:
    if plan.HasField("pipeline"):
        yield "a pipeline"
    if plan.microbatches > 1:
        yield "microbatches"
    if any(given.needs_gradient for given in plan.inputs):
        yield "needs_gradient"
    dtypes = {given.name: given.tensor.dtype for given in plan.inputs}
    if any(x.gradient_of and x.tensor.dtype != dtypes[x.gradient_of] for x in plan.outputs):
        yield "gradients of another dtype than their parameters"
    reshards = [output.reshard for output in plan.outputs]
    for node in plan.nodes:
        reshards += node.strategy.reshards
        owed = (Obligation.Kind.Name(x.kind) for x in node.strategy.obligations)
        names = PlanGraphResponse.Role.Name(node.role), *owed
        yield from (_FEATURES[name] for name in names if name in _FEATURES)
    if any(reshard.overlapped for reshard in reshards):
        yield "overlap"
