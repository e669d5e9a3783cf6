"""Puts the questions about one call of a model to the server."""

import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, SupportsFloat

import torch

from shardplan import _checks
from shardplan.client import Client
from shardplan.cost import ClusterLike
from shardplan.errors import FailedPreconditionError, InvalidArgumentError
from shardplan.inference import CustomRule
from shardplan.pipeline import Pipeline
from shardplan.placement import Mesh, Tensor
from shardplan.plan import Plan
from shardplan.torch import _forward_only, _pins
from shardplan.torch._budget import within_budget
from shardplan.torch._model_plan import ModelPlan
from shardplan.torch._precision import step_dtypes, with_master_weights
from shardplan.torch._rewriting.results import check_names, keeping
from shardplan.torch._rewriting.rewrite import Rewrite
from shardplan.torch._rewriting.split import find_split
from shardplan.torch._stages import given_inputs, stages_of
from shardplan.torch._tracing.options import ImportOptions
from shardplan.torch._tracing.trace import Trace, trace
from shardplan.v1.graph_pb2 import PlanGraphRequest


@dataclass(frozen=True)
class Question:
    """The arguments of `plan` that hold on any mesh."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: ImportOptions
    training: bool
    pins: _pins.Pins
    microbatches: int
    keep: Sequence[str]
    recompute: bool
    overlap: bool
    reduce_dtype: torch.dtype | None
    optimizer_bytes_per_element: SupportsFloat | None
    relative_gap: SupportsFloat | None
    timeout_seconds: float | None


@dataclass(frozen=True)
class Target:
    """Where a model runs."""

    mesh: Mesh
    cluster: ClusterLike | None
    pipeline: Pipeline | None


class Planner:
    """Traces the model once, however many targets it is planned for."""

    def __init__(self, client: Client, model: torch.nn.Module, question: Question) -> None:
        if question.training:
            question = replace(question, options=with_master_weights(question.options, model))
        self._client, self._model, self._question = client, model, question
        training = question.training
        # Modules that were put in another mode than the model, as a frozen backbone is, stay so.
        self._mode = None if model.training == training else training
        self._traced = self._trace(self._mode, grad_enabled=training)
        if training and self._traced.loss is None:
            raise InvalidArgumentError(
                "model: returned no loss, but training=True needs a scalar, or something with a "
                '.loss or a "loss". Hugging Face\'s models compute one if they are given labels'
            )
        check_names(question.keep, self._traced)
        self._stored = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
        self._steps: dict[bool, tuple[Rewrite, Trace]] = {}

    def solve(self, target: Target) -> Plan:
        """The plan of the call itself."""
        question, (_, traced) = self._question, self._step(target)
        inputs = traced.graph.request(target.mesh).graph.inputs
        pinned = _pins.resolve(question.pins, self._model, inputs, target.mesh)
        if not question.training:
            return self._ask(self._request(target, traced, pinned))
        request = self._request(
            target,
            traced,
            pinned,
            loss=traced.loss,
            microbatches=question.microbatches,
            recompute=question.recompute,
            overlap=question.overlap,
            pipeline=target.pipeline,
            **step_dtypes(traced, question.reduce_dtype, question.optimizer_bytes_per_element),
        )
        # Without a budget nothing is replayed, and the option could only sway the search.
        if not (request.cluster.memory_bytes or request.cluster.HasField("hardware")):
            request.training.recompute = False
        while True:
            solved = within_budget(request, traced, self._ask)
            # The server has all chunks store a parameter alike only if it is trained.
            first: dict[str, Tensor] = {}
            torn = {
                x.name
                for _, x in given_inputs(solved)
                if x.name in self._stored and first.setdefault(x.name, x.tensor) != x.tensor
            }
            if not torn:
                return solved
            _pins.pin_inputs(request.graph, {name: first[name] for name in torn}, target.mesh)

    def complete(self, target: Target, primary: Plan) -> ModelPlan:
        """Adds a plan for `eval()` mode to what `solve` gave."""
        question, model, (rewrite, step) = self._question, self._model, self._step(target)
        evaluated = traced = self._traced
        evaluation, evaluation_rewrite = None, Rewrite()
        if question.training or (self._mode is None and any(x.training for x in model.modules())):
            try:
                evaluated = self._trace(False, grad_enabled=False)
            except InvalidArgumentError as error:  # As when only that mode filters its predictions.
                _warn_of_no_evaluation(error)
        _check_rules_name_ops(
            question.options.custom_rules, (*traced.custom_rules, *evaluated.custom_rules)
        )
        if rewrite.keep is None:
            if evaluated.digest != traced.digest:
                evaluation = self._evaluate(target, primary, evaluated)
        else:
            try:
                evaluation_rewrite, evaluation = self._evaluate_in_parts(target, primary, evaluated)
            except (FailedPreconditionError, InvalidArgumentError) as error:
                _warn_of_no_evaluation(error)
        return ModelPlan(
            **{field: getattr(primary, field) for field in Plan.__dataclass_fields__},
            args=question.args,
            kwargs=question.kwargs,
            training=question.training,
            custom_calls=tuple(sorted({*traced.custom_calls, *evaluated.custom_calls})),
            evaluation=evaluation,
            options=question.options,
            stored_dtypes=step.stored_dtypes,
            rewrite=rewrite,
            evaluation_rewrite=evaluation_rewrite,
        )

    def _trace(self, training: bool | None, grad_enabled: bool) -> Trace:
        question = self._question
        return trace(
            self._model,
            question.args,
            question.kwargs,
            question.options,
            training=training,
            grad_enabled=grad_enabled,
        )

    def _is_in_parts(self, target: Target) -> bool:
        return self._question.microbatches > 1 or target.pipeline is not None

    def _step(self, target: Target) -> tuple[Rewrite, Trace]:
        """The trace that is planned, and how it is made of the call's."""
        in_parts = self._is_in_parts(target)
        if in_parts not in self._steps:
            keep = tuple(self._question.keep) if in_parts else None
            self._steps[in_parts] = self._rewritten(self._traced, keep, self._question.training)
        return self._steps[in_parts]

    def _rewritten(
        self, traced: Trace, keep: tuple[str, ...] | None, training: bool
    ) -> tuple[Rewrite, Trace]:
        kept, count = Rewrite(keep).apply(traced), self._question.microbatches
        if count == 1:
            return Rewrite(keep), kept
        split = find_split(self._client, kept, count, training, self._question.timeout_seconds)
        return Rewrite(keep, split), split.apply(kept)

    def _evaluate_in_parts(
        self, target: Target, primary: Plan, evaluated: Trace
    ) -> tuple[Rewrite, Plan | None]:
        """With all results, or else with those that training keeps. None if `primary` serves."""
        keep = tuple(self._question.keep)

        def attempt(names: tuple[str, ...] | None) -> tuple[Rewrite, Plan | None]:
            if Rewrite(names).apply(evaluated).digest == keeping(self._traced, keep).digest:
                return Rewrite(), None
            rewrite, forward = self._rewritten(evaluated, names, training=False)
            return rewrite, self._evaluate(target, primary, forward)

        try:
            return attempt(None)
        except (FailedPreconditionError, InvalidArgumentError):  # No room, or no way to split.
            fewer = keeping(evaluated, keep)
            if fewer is evaluated or not any(isinstance(x, str) for x in fewer.results):
                raise
        return attempt(keep)

    def _evaluate(self, target: Target, primary: Plan, traced: Trace) -> Plan:
        """Plans a forward pass on the parameters and buffers as `primary` stores them."""
        pinned = {name: primary.tensor(name) for name in self._stored}
        if self._is_in_parts(target):
            request = self._request(
                target,
                traced,
                pinned,
                loss=_forward_only.LOSS,
                microbatches=self._question.microbatches,
                overlap=self._question.overlap,
                pipeline=target.pipeline,
            )
            if primary.pipeline:
                counts = _forward_only.divide_like(request.graph, primary, pinned)
                request.training.pipeline.chunk_segments[:] = counts
            _forward_only.add_loss(request.graph)
        else:
            request = self._request(target, traced, pinned)
        # The optimizer's state stays while the model is evaluated.
        state_bytes = [x.plan.summary.memory.optimizer_state_bytes for x in stages_of(primary)]
        if primary.memory_budget_bytes:
            request.cluster.memory_bytes = primary.memory_budget_bytes - min(state_bytes)
        more_bytes = [size - min(state_bytes) for size in state_bytes]
        solved = within_budget(request, traced, self._ask, more_bytes)
        _forward_only.remove_additions(solved)
        if lacking := _forward_only.hold_like(solved, primary, pinned):
            raise FailedPreconditionError(
                f"It reads {lacking} in a stage that does not hold that, since training does not"
            )
        return solved

    def _request(
        self, target: Target, traced: Trace, pinned: Mapping[str, Tensor], **step: Any
    ) -> PlanGraphRequest:
        request = traced.graph.request(
            target.mesh,
            cluster=target.cluster,
            relative_gap=self._question.relative_gap,
            custom_rules=traced.custom_rules,
            dtensor_compatible=True,
            context_parallel=True,
            expert_parallel=True,
            **step,
        )
        _pins.pin_inputs(request.graph, pinned, target.mesh)
        return request

    def _ask(self, request: PlanGraphRequest) -> Plan:
        solved = self._client.plan_graph(request, timeout_seconds=self._question.timeout_seconds)
        if not stages_of(solved)[0].plan.response.HasField("summary"):
            raise FailedPreconditionError("the server is older than this client; upgrade it")
        return solved


def _warn_of_no_evaluation(error: Exception) -> None:
    warnings.warn(f"eval() mode is not planned, and will not run. {error}", stacklevel=4)


def _check_rules_name_ops(given: Sequence[CustomRule], used: Sequence[CustomRule]) -> None:
    """A rule that this model has no use for is fine, but not a misspelled one."""
    for index, rule in enumerate(given):
        path = rule.op.removesuffix("_grad").replace("::", ".")
        try:
            is_operator = callable(operator.attrgetter(path)(torch.ops)) and "." in path
        except AttributeError:
            is_operator = False
        if not is_operator and rule not in used:
            expected = 'an operator, as in "mylib.project", or an autograd function of the model'
            raise _checks.mismatch(f"custom_rules[{index}].op", rule.op, expected)
