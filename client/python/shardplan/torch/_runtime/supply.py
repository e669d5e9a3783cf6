"""Gets all processes the same plan for a call: one that is known, or a new one from the server."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from shardplan.client import Client
from shardplan.errors import FailedPreconditionError, InvalidArgumentError
from shardplan.torch._arguments import Arguments
from shardplan.torch._devices import with_defaults
from shardplan.torch._lookup import Found, Question, look_up, trained_by, try_variant
from shardplan.torch._matching import Mismatch
from shardplan.torch._model_plan import ModelPlan
from shardplan.torch._replanning import add_variant, plan_variant
from shardplan.torch._rewriting.results import result_name
from shardplan.torch._runtime.executor import Executor
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._tracing.snapshot import Change
from shardplan.torch._tracing.trace import Capture
from shardplan.torch._variant import shapes_of
from shardplan.v1.cost_pb2 import Cluster

_CHANGES_SHOWN = 3
_ADVICE = "To have such calls planned as they come, pass an open client to parallelize"


@dataclass(frozen=True)
class Miss:
    """How a call differs from those that are known.

    Attributes:
        changes: To the model, in words.
        argument: The first that is not the planned call's, what it is, and what was planned.
        autocast: The dtype of the one that it runs under.
    """

    changes: Sequence[Change] = ()
    argument: tuple[str, str, str] | None = None
    autocast: str | None = None

    @property
    def summary(self) -> str:
        more = len(self.changes) - _CHANGES_SHOWN
        return "; ".join(self.changes[:_CHANGES_SHOWN]) + (f"; and {more} more" if more > 0 else "")


class _Report(NamedTuple):
    """What a process tells the others before they settle on a plan."""

    graph: object
    summary: str
    fingerprint: str | None
    has_client: bool


class Supply:
    """Only one process asks the server, and only that one needs a client."""

    def __init__(self, grid: Grid, plan: ModelPlan, client: Client | None) -> None:
        self.grid, self.plan, self._client = grid, plan, client

    def capture(self, call: Arguments, miss: Miss, trace: Callable[[], Capture]) -> Capture:
        """Traces a call, unless no plan is for such shapes and none can be made."""
        plan = self.plan
        known = {shapes_of(plan.args, plan.kwargs), *(x.shapes for x in plan.variants)}
        own = self._has_client(), shapes_of(call.args, call.kwargs) in known
        has_client, is_known = map(any, zip(*self.grid.collect(own).values(), strict=True))
        if not (has_client or is_known):
            self._refuse(miss, None)
        with self.grid.together():
            try:
                return trace()
            except Exception as error:
                if miss.argument and not has_client:
                    self._refuse(miss, None)
                if not miss.changes:
                    raise
                raise FailedPreconditionError(
                    f"model: has changed since it was planned, and cannot be traced: "
                    f"{miss.summary}. {error}"
                ) from error

    def obtain(self, question: Question, miss: Miss) -> Executor:
        grid, captured = self.grid, question.captured
        with grid.together():
            traced = captured.trace(question.seeds)
            found = look_up(self.plan, question)
        # A process keeps the first one's tensor attributes, so a change to only its own is lost.
        written = [change.path for change in miss.changes if change.is_of_values]
        graph = traced.digest, zlib.crc32(repr(sorted(captured.trained)).encode()), written
        fingerprint = found.matched.plan.fingerprint if found else None
        reports = grid.collect(_Report(graph, miss.summary, fingerprint, self._has_client()))
        _check_alike(reports)

        askers = [rank for rank, report in reports.items() if report.has_client]
        holders = [rank for rank, report in reports.items() if report.fingerprint]
        if not (askers or holders):
            self._refuse(miss, question)
        is_settled = found and len({report.fingerprint for report in reports.values()}) == 1
        if found is None or not is_settled or (found.lacks_results and askers):
            found = self._from_one(question, found, (askers or holders)[0])
        return Executor(grid, self.plan, question, found)

    def _from_one(self, question: Question, found: Found | None, giver: int) -> Found:
        variant = found.variant if found else None
        with self.grid.together():
            wants_one = found is None or found.lacks_results
            if dist.get_rank() == giver and wants_one and self._client and self._has_client():
                made = plan_variant(self._client, self.plan, self._cluster(), question, found)
                variant = made or variant
        variant = self.grid.collect(variant if dist.get_rank() == giver else None)[giver]
        with self.grid.together():
            try:
                found = try_variant(self.plan, variant, question)
            except Mismatch as difference:
                raise FailedPreconditionError(
                    f"model: cannot run the plan that was made for this call: {difference}"
                ) from None
        if variant is not None:
            add_variant(self.plan, variant)
        return found

    def _has_client(self) -> bool:
        return self._client is not None and not self._client.closed

    def _cluster(self) -> Cluster:
        if self.plan.settings.cluster is not None:
            return self.plan.settings.cluster
        budget = Cluster(memory_bytes=self.plan.memory_budget_bytes)
        return with_defaults(self.grid.device_mesh, budget)[1]

    def _refuse(self, miss: Miss, question: Question | None) -> NoReturn:
        """Names what is not as planned."""
        plan = self.plan
        if question is not None and not question.is_guess:
            traced = question.captured.trace(question.seeds)
            names = [result_name(traced, seed) for seed in question.seeds]
            raise FailedPreconditionError(
                f"backward: got gradients for {names}, for which there is no plan. {_ADVICE}"
            )
        if miss.argument is not None or question is None:
            field, got, expected = miss.argument or ("args and kwargs", "others", "its own")
            raise InvalidArgumentError(
                f"{field}: got {got}, but the plan is for {expected}. {_ADVICE}"
            )
        if miss.autocast != plan.options.autocast_dtype:
            raise FailedPreconditionError(
                f"model: is called {_under(miss.autocast)}, but was planned "
                f"{_under(plan.options.autocast_dtype)}, and a plan fixes every dtype. Call plan "
                f"and the model under the same torch.autocast({self.grid.device.type!r}). {_ADVICE}"
            )
        trained = question.captured.trained
        for name in sorted(trained ^ trained_by(plan)) if question.seeds else ():
            raise FailedPreconditionError(
                f"{name}: has requires_grad={name in trained}, but was planned with "
                f"{name not in trained}. {_ADVICE}"
            )
        read = question.captured.read_arguments
        if read and not miss.changes:
            fields = " and ".join(sorted(question.call.fields[at] for at in read))
            raise InvalidArgumentError(
                f"{fields}: got values that change what the model does, but the plan is for "
                f"others. {_ADVICE}"
            )
        raise FailedPreconditionError(
            f"model: has changed, to give a graph that was not planned: "
            f"{miss.summary or 'its mode or a setting differs'}. {_ADVICE}"
        )


def _check_alike(reports: dict[int, _Report]) -> None:
    (first, expected), *others = reports.items()
    for rank, report in others:
        if report.graph != expected.graph:
            accounts = ((first, expected.summary), (rank, report.summary))
            raise FailedPreconditionError(
                "the ranks differ in their traces of the model. "
                + " ".join(f"On rank {x}, {said or 'nothing has changed'}." for x, said in accounts)
            )


def _under(dtype: str | None) -> str:
    return f"under autocast to torch.{dtype}" if dtype else "without autocast"
