"""Puts the questions about one call of a model to the server."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardplan._mesh_search import Target
from shardplan.client import Client
from shardplan.errors import FailedPreconditionError
from shardplan.placement import Tensor
from shardplan.plan import Plan
from shardplan.torch import _pins
from shardplan.torch._budget import within_budget
from shardplan.torch._precision import step_dtypes
from shardplan.torch._progress import progress
from shardplan.torch._rewriting.rewrite import Rewrite
from shardplan.torch._rewriting.split import find_split
from shardplan.torch._settings import Settings
from shardplan.torch._stages import given_inputs, stages_of
from shardplan.torch._tracing.trace import LOSS, Trace
from shardplan.v1.graph_pb2 import PlanGraphRequest


class Planner:
    """Rewrites the call's trace once, however many targets it is planned for.

    Attributes:
        rewrite: What makes the call's trace the one that is planned.
        traced: That one.
    """

    def __init__(
        self,
        client: Client,
        settings: Settings,
        traced: Trace,
        microbatches: int = 1,
        keep: tuple[str, ...] | None = None,
        rows: int | None = None,
    ) -> None:
        """`rows` counts those of all ranks, if each has its own."""
        self._client, self._settings, self._rows = client, settings, rows
        self.rewrite = Rewrite(keep)
        self.traced = self.rewrite.apply(traced)
        if microbatches > 1:
            trains, timeout_seconds = bool(traced.seeds), settings.timeout_seconds
            split = find_split(client, self.traced, microbatches, trains, timeout_seconds)
            self.rewrite, self.traced = Rewrite(keep, split), split.apply(self.traced)

    def solve(self, target: Target, pins: _pins.Pins, model: torch.nn.Module) -> Plan:
        """The plan that places the model's parameters and buffers."""
        inputs = self.traced.graph.request(target.mesh).graph.inputs
        request = self.request(target, _pins.resolve(pins, model, inputs, target.mesh))
        stored = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
        while True:
            solved = self.within_budget(request)
            # The server has all chunks store a parameter alike only if it is trained.
            first: dict[str, Tensor] = {}
            torn = {
                x.name
                for _, x in given_inputs(solved)
                if x.name in stored and first.setdefault(x.name, x.tensor) != x.tensor
            }
            if not torn:
                return solved
            _pins.pin_inputs(request.graph, {name: first[name] for name in torn}, target.mesh)

    def request(
        self, target: Target, pinned: Mapping[str, Tensor], **step: Any
    ) -> PlanGraphRequest:
        """`step` makes a training step of a trace that has no seeds."""
        traced, settings = self.traced, self._settings
        if traced.seeds:
            loss = traced.loss if LOSS in traced.seeds else None
            step = {
                "loss": loss,
                "output_gradients": [name for name in traced.seed_names if name != loss],
                "recompute": settings.recompute,
                **step_dtypes(traced, settings.reduce_dtype, settings.optimizer_bytes_per_element),
            }
        if step:
            count = traced.microbatches.count
            step |= {"microbatches": count, "overlap": settings.overlap}
            step |= {"pipeline": target.pipeline}
        request = traced.graph.request(
            target.mesh,
            cluster=target.cluster,
            relative_gap=settings.relative_gap,
            custom_rules=traced.custom_rules,
            dtensor_compatible=True,
            context_parallel=True,
            expert_parallel=True,
            **step,
        )
        # Without a budget nothing is replayed, and the option could only sway the search.
        if step and not (request.cluster.memory_bytes or request.cluster.HasField("hardware")):
            request.training.recompute = False
        if self._rows is not None and target.pipeline is None and self.rewrite.split is None:
            _pins.pin_rows(request.graph, traced, self._rows, target.mesh)
        _pins.pin_inputs(request.graph, pinned, target.mesh)
        return request

    def within_budget(self, request: PlanGraphRequest, other_bytes: Sequence[int] = ()) -> Plan:
        return within_budget(request, self.traced, self._ask, other_bytes)

    def _ask(self, request: PlanGraphRequest) -> Plan:
        with progress("waiting for the server's plan"):
            timeout_seconds = self._settings.timeout_seconds
            solved = self._client.plan_graph(request, timeout_seconds=timeout_seconds)
        if not stages_of(solved)[0].plan.response.HasField("summary"):
            raise FailedPreconditionError("the server is older than this client; upgrade it")
        return solved
