"""Holds a plan to its budget together with the memory that the server does not count."""

import copy
import warnings
from collections.abc import Callable, Sequence

from shardplan.errors import FailedPreconditionError
from shardplan.plan import Plan
from shardplan.torch._headroom import headroom_bytes, shard_bytes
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
    plan = ask(request)
    budget_bytes = plan.memory_budget_bytes
    others = other_bytes or [0] * len(stages_of(plan))

    def unmet_bytes(plan: Plan, with_headroom: bool) -> int:
        """The most that a stage holds beyond its peak, among those that this takes over budget."""
        unmet = 0
        rooms = headroom_bytes(plan) if with_headroom else [0] * len(others)
        for stage, other, room in zip(stages_of(plan), others, rooms, strict=True):
            beyond = other + room + _result_bytes(stage.plan, traced)
            if stage.plan.peak_memory_bytes + beyond > budget_bytes:
                unmet = max(unmet, beyond)
        return unmet

    # Headroom is an upper bound, so a plan that lacks only that is still worth having.
    for with_headroom in (False, True) if budget_bytes else ():
        # It is more each time, or the last plan would have fit.
        while unmet := unmet_bytes(plan, with_headroom):
            tighter = copy.deepcopy(request)
            tighter.cluster.memory_bytes = max(budget_bytes - unmet, 1)
            try:
                plan = ask(tighter)
            except FailedPreconditionError as error:
                if unmet_bytes(plan, with_headroom=False):
                    raise FailedPreconditionError(
                        f"{error.message}. That budget is {budget_bytes} bytes less {unmet} for "
                        "the results of all microbatches; keep fewer"
                    ) from None
                warnings.warn(
                    f"The plan fits its budget of {budget_bytes} bytes, but none leaves another "
                    f"{unmet} for the runtime's own buffers, so a step may exceed it by that much",
                    stacklevel=2,
                )
                break
    peaks = []
    for stage in stages_of(plan):
        response, size = stage.plan.response, _result_bytes(stage.plan, traced)
        response.peak_memory_bytes += size
        response.summary.memory.activations_bytes += size
        response.memory_budget_bytes = budget_bytes
        peaks.append(response.peak_memory_bytes)
    plan.response.peak_memory_bytes = max(peaks)
    plan.response.memory_budget_bytes = budget_bytes
    return Plan(plan.mesh, plan.response, memory_budget_bytes=budget_bytes)


def _result_bytes(plan: Plan, traced: Trace) -> int:
    """Of the whole batch's, into which each microbatch's part is copied."""
    if not traced.microbatches.cuts:
        return 0
    outputs = {x.name: x.tensor for x in plan.outputs if x.name in traced.microbatches.cuts}
    returned = {*(x for x in traced.results if isinstance(x, str)), *traced.updated.values()}
    size = sum(shard_bytes(outputs[name], plan.mesh) for name in outputs.keys() & returned)
    return size * traced.microbatches.count
