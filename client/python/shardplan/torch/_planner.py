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
from shardplan.torch import _pins
from shardplan.torch._lowering.kernel import RUNNABLE_KERNELS
from shardplan.torch._model_plan import ModelPlan
from shardplan.torch._precision import step_dtypes, with_master_weights
from shardplan.torch._tracing.lower import ImportOptions
from shardplan.torch._tracing.trace import Trace, trace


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
        self.traced = self._trace(self._mode, grad_enabled=training)
        if training and self.traced.loss is None:
            raise InvalidArgumentError(
                "model: returned no loss, but training=True needs a scalar, or something with a "
                '.loss or a "loss". Hugging Face\'s models compute one if they are given labels'
            )

    def solve(self, target: Target) -> Plan:
        """The plan of the call itself."""
        question, traced = self._question, self.traced
        inputs = traced.graph.request(target.mesh).graph.inputs
        pinned = _pins.resolve(question.pins, self._model, inputs, target.mesh)
        if not question.training:
            return self._ask(target, traced, pinned)
        return self._ask(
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

    def complete(self, target: Target, primary: Plan) -> ModelPlan:
        """Adds a plan for `eval()` mode to what `solve` gave."""
        question, model = self._question, self._model
        evaluated = traced = self.traced
        if question.training or (self._mode is None and any(x.training for x in model.modules())):
            try:
                evaluated = self._trace(False, grad_enabled=False)
            except InvalidArgumentError as error:  # As when only that mode filters its predictions.
                warnings.warn(
                    f"eval() mode is not planned, and will not run. {error}", stacklevel=3
                )
        _check_rules_name_ops(
            question.options.custom_rules, (*traced.custom_rules, *evaluated.custom_rules)
        )
        evaluation = None
        if evaluated.digest != traced.digest:
            stored = (name for name, _ in (*model.named_parameters(), *model.named_buffers()))
            # The optimizer's state stays while the model is evaluated.
            left_bytes = primary.memory_budget_bytes - primary.summary.memory.optimizer_state_bytes
            evaluation = self._ask(
                target,
                evaluated,
                {name: primary.tensor(name) for name in stored},
                budget_bytes=left_bytes if primary.memory_budget_bytes else 0,
            )
        return ModelPlan(
            **{field: getattr(primary, field) for field in Plan.__dataclass_fields__},
            args=question.args,
            kwargs=question.kwargs,
            training=question.training,
            custom_calls=tuple(sorted({*traced.custom_calls, *evaluated.custom_calls})),
            evaluation=evaluation,
            options=question.options,
            stored_dtypes=traced.stored_dtypes,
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

    def _ask(
        self,
        target: Target,
        traced: Trace,
        pinned: Mapping[str, Tensor],
        budget_bytes: int = 0,
        **step: Any,
    ) -> Plan:
        request = traced.graph.request(
            target.mesh,
            cluster=target.cluster,
            relative_gap=self._question.relative_gap,
            custom_rules=traced.custom_rules,
            dtensor_compatible=True,
            **RUNNABLE_KERNELS,
            **step,
        )
        if budget_bytes:
            request.cluster.memory_bytes = budget_bytes
        _pins.pin_inputs(request.graph, pinned, target.mesh)
        solved = self._client.plan_graph(request, timeout_seconds=self._question.timeout_seconds)
        if not solved.response.HasField("summary"):
            raise FailedPreconditionError("the server is older than this client; upgrade it")
        return solved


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
