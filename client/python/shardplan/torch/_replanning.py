"""Plans another call of a model, with its parameters and buffers left where they are stored."""

import warnings
from collections.abc import Collection

from shardplan._mesh_search import Target
from shardplan.client import Client
from shardplan.errors import FailedPreconditionError, InvalidArgumentError
from shardplan.pipeline import Pipeline
from shardplan.plan import Plan
from shardplan.torch import _forward_only, _pins, _rows
from shardplan.torch._arguments import Arguments
from shardplan.torch._headroom import shard_bytes
from shardplan.torch._lookup import Found, Question, look_up
from shardplan.torch._model_plan import ModelPlan
from shardplan.torch._planner import Planner
from shardplan.torch._rewriting.results import keeping
from shardplan.torch._stages import stages_of
from shardplan.torch._tracing.trace import Trace
from shardplan.torch._variant import Variant, pack, shapes_of
from shardplan.v1.cost_pb2 import Cluster

_MOST_VARIANTS = 1024
_WIDEST_GAP = 0.1


def add_variant(plan: ModelPlan, variant: Variant) -> None:
    if variant not in plan.variants:
        plan.variants.append(variant)
        del plan.variants[:-_MOST_VARIANTS]


def plan_variant(
    client: Client, plan: ModelPlan, cluster: Cluster, question: Question, found: Found | None
) -> Variant | None:
    """None if nothing is better than what was `found`, which lacks some of the results."""
    traced = question.captured.trace(question.seeds)
    keep, replanner = plan.rewrite.keep, _Replanner(client, plan, cluster, question)
    if keep is not None and not question.seeds:
        try:
            return replanner.run(traced, keep=None)
        except (FailedPreconditionError, InvalidArgumentError):  # No room, or no way to split.
            if found is not None:
                return None
            fewer = keeping(traced, keep)
            if fewer is traced or not any(isinstance(x, str) for x in fewer.results):
                raise
    return replanner.run(traced, keep)


def plan_evaluation(plan: ModelPlan, call: Arguments) -> None:
    """Adds a variant for the planned call in `eval()` mode, unless it needs none."""
    client, cluster = plan.origin.client, plan.settings.cluster
    capture = plan.origin.capture_evaluation
    assert client is not None and cluster is not None and capture is not None
    try:
        question = Question(call, capture(call, plan.options), seeds=())
        found = look_up(plan, question)
        needs_one = found is None or found.lacks_results
        if needs_one and (variant := plan_variant(client, plan, cluster, question, found)):
            add_variant(plan, variant)
    except Exception as error:  # As when only that mode filters its predictions.
        warnings.warn(f"eval() mode is not planned, and will not run. {error}", stacklevel=4)


class _Replanner:
    def __init__(
        self, client: Client, plan: ModelPlan, cluster: Cluster, question: Question
    ) -> None:
        self._client, self._plan, self._question = client, plan, question
        pipeline = None
        if plan.pipeline:
            virtual_stages = len(plan.pipeline.chunks) // len(plan.pipeline.stages)
            pipeline = Pipeline(plan.response.pipeline.mesh_dim, virtual_stages=virtual_stages)
        self._target = Target(plan.mesh, cluster, pipeline)

    def run(self, traced: Trace, keep: tuple[str, ...] | None) -> Variant:
        plan, call = self._plan, self._question.call
        self._check_custom_calls(traced)
        rows = _rows.count_rows(call) if plan.settings.per_rank else None
        count = self._microbatches(traced)
        planner = Planner(self._client, plan.settings, traced, count, keep, rows)
        solved = self._solve(planner)
        return Variant(
            shapes_of(call.args, call.kwargs),
            traced.seeds,
            planner.rewrite,
            tuple(traced.custom_calls),
            solved.memory_budget_bytes,
            pack(solved.response),
        )

    def _solve(self, planner: Planner) -> Plan:
        plan, traced, stored = self._plan, planner.traced, self._question.captured.state
        pinned = {name: plan.tensor(name) for name in stored}
        for name in traced.specs.keys() & plan.settings.pinned_arguments:
            if len(plan.tensor(name).shape) == len(traced.specs[name].shape):
                pinned[name] = plan.tensor(name)
        stands_in = not traced.seeds and bool(plan.pipeline or planner.rewrite.split)
        step = {"loss": _forward_only.LOSS} if stands_in else {}
        request = planner.request(self._target, pinned, **step)
        if plan.gap_missed and plan.settings.relative_gap is None:
            # The bound is as loose for this call, and all ranks would wait for a search in vain.
            request.relative_gap = min(plan.gap or 0.0, _WIDEST_GAP)
        for name, (_, result) in self._question.draws.items():
            if name in traced.specs:
                _pins.pin(request.graph.pins.add(tensor=name).dist_attr, result, plan.mesh)
        if plan.pipeline:
            counts = _forward_only.divide_like(request.graph, plan, stored)
            request.training.pipeline.chunk_segments[:] = counts
        if stands_in:
            _forward_only.add_loss(request.graph)
        idle_bytes = self._idle_state_bytes(self._question.captured.trained if traced.seeds else ())
        if plan.memory_budget_bytes:
            request.cluster.memory_bytes = plan.memory_budget_bytes - min(idle_bytes)
        solved = planner.within_budget(request, [size - min(idle_bytes) for size in idle_bytes])
        if stands_in:
            _forward_only.remove_additions(solved)
        if lacking := _forward_only.hold_like(solved, plan, stored):
            raise FailedPreconditionError(
                f"model: reads {lacking} in a stage that does not hold that, since the planned "
                "call does not"
            )
        return solved

    def _microbatches(self, traced: Trace) -> int:
        """The fewest equal ones that are no larger than those of the planned call."""
        plan, split = self._plan, self._plan.rewrite.split
        if split is None:
            return 1
        name, dim = next(iter(split.cuts.items()))
        if name not in traced.specs or dim >= len(traced.specs[name].shape):
            return split.count
        rows, most = traced.specs[name].shape[dim], plan.tensor(name).shape[dim]
        counts = [x for x in range(1, rows + 1) if rows % x == 0 and rows // x <= most]
        pipeline = self._target.pipeline
        stages = len(stages_of(plan)) if pipeline and pipeline.virtual_stages > 1 else 1
        return next((x for x in counts if x % stages == 0), counts[0])

    def _idle_state_bytes(self, trained: Collection[str]) -> list[int]:
        """By stage, the optimizer's state for the parameters that this call does not train."""
        sizes = []
        for stage in stages_of(self._plan):
            shards = {
                stage.aliases.get(x.name, x.name): shard_bytes(x.tensor, self._plan.mesh)
                for x in stage.plan.inputs
                if x.parameter and not x.frozen
            }
            idle = sum(size for name, size in shards.items() if name not in trained)
            state_bytes = stage.plan.summary.memory.optimizer_state_bytes
            sizes.append(state_bytes * idle // max(sum(shards.values()), 1))
        return sizes

    def _check_custom_calls(self, traced: Trace) -> None:
        """A rule that was given for one call holds for other shapes, but not other attributes."""
        known = {call.rpartition(" on ")[0] for call in self._plan.custom_calls or ()}
        operators = {call.partition("(")[0] for call in known}
        for call in traced.custom_calls if self._question.captured.is_training else ():
            if call.partition("(")[0] in operators and call.rpartition(" on ")[0] not in known:
                raise FailedPreconditionError(
                    f"model: calls {call}, for which the custom rule was not given; plan it again"
                )
