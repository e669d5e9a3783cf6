"""Holds a plan to its budget together with the memory that the server does not count."""

import copy
from collections.abc import Callable, Sequence

from shardplan.errors import FailedPreconditionError
from shardplan.plan import Plan
from shardplan.torch._headroom import shard_bytes, with_headroom
from shardplan.torch._stages import stages_of
from shardplan.torch._tracing.trace import Trace
from shardplan.v1.graph_pb2 import PlanGraphRequest


def within_budget(
    request: PlanGraphRequest,
    traced: Trace,
    ask: Callable[[PlanGraphRequest], Plan],
    other_bytes: Sequence[int] = (),
) -> Plan:
    """A plan whose peak includes the results of all microbatches, where the server counts one's.

    Args:
        other_bytes: What else each stage holds meanwhile. It is left out of the peak.
    """
    plan = with_headroom(ask, request)
    budget_bytes = plan.memory_budget_bytes
    while True:
        stages = [stage.plan.response for stage in stages_of(plan)]
        kept = [_result_bytes(stage.plan, traced) for stage in stages_of(plan)]
        extra = [a + b for a, b in zip(kept, other_bytes or [0] * len(kept), strict=True)]
        over = [
            n for x, n in zip(stages, extra, strict=True) if x.peak_memory_bytes + n > budget_bytes
        ]
        if not budget_bytes or not over:
            break
        # More than the last time, or that plan would have fit.
        tighter = copy.deepcopy(request)
        tighter.cluster.memory_bytes = max(budget_bytes - max(over), 1)
        try:
            plan = with_headroom(ask, tighter)
        except FailedPreconditionError as error:
            raise FailedPreconditionError(
                f"{error.message}. That budget is {budget_bytes} bytes less {max(over)} for the "
                "results of all microbatches; keep fewer"
            ) from None
    for stage, size in zip(stages, kept, strict=True):
        stage.peak_memory_bytes += size
        stage.summary.memory.activations_bytes += size
    plan.response.peak_memory_bytes = max(stage.peak_memory_bytes for stage in stages)
    for response in (plan.response, *stages):
        response.memory_budget_bytes = budget_bytes
    return Plan(plan.mesh, plan.response, memory_budget_bytes=budget_bytes)


def _result_bytes(plan: Plan, traced: Trace) -> int:
    """Of the whole batch's, into which each microbatch's part is copied."""
    outputs = {x.name: x.tensor for x in plan.outputs if x.name in traced.microbatches.cuts}
    returned = {*(x for x in traced.results if isinstance(x, str)), *traced.updated.values()}
    size = sum(shard_bytes(outputs[name], plan.mesh) for name in outputs.keys() & returned)
    return size * traced.microbatches.count
