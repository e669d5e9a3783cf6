"""The calls and states in which a model has been traced, each with its guards and its plans."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from shardplan.errors import InvalidArgumentError
from shardplan.torch._arguments import Arguments
from shardplan.torch._captures import Memo, capture, mode_for
from shardplan.torch._lookup import Question, try_variant
from shardplan.torch._matching import Mismatch
from shardplan.torch._runtime.executor import Executor
from shardplan.torch._runtime.guards import Guards, likely_cause
from shardplan.torch._runtime.original import Original
from shardplan.torch._runtime.restless import Restlessness
from shardplan.torch._runtime.supply import Miss, Supply
from shardplan.torch._tracing.garbage import uncollected
from shardplan.torch._tracing.options import ImportOptions
from shardplan.torch._tracing.snapshot import Change
from shardplan.torch._tracing.trace import LOSS, Capture, Seeds
from shardplan.torch._variant import shapes_of

_MOST_ENTRIES = 64


@dataclass(frozen=True, eq=False)
class Entry:
    """One call in one state of the model. All processes number theirs alike.

    Attributes:
        miss: Why it was traced.
        executors: By the seeds that each was asked for with.
    """

    number: int
    key: Hashable
    call: Arguments
    captured: Capture
    guards: Guards
    miss: Miss
    executors: dict[Seeds, Executor] = dataclasses.field(default_factory=dict)


class Variants:
    """All processes must call its methods together, but for `find` and `capture`."""

    def __init__(self, original: Original, supply: Supply, planned: Arguments) -> None:
        self._original, self._supply, self._planned = original, supply, planned
        self._grid, self._plan = supply.grid, supply.plan
        self.options = self._plan.options.on(self._grid.device.type)
        self._entries: collections.deque[Entry] = collections.deque(maxlen=_MOST_ENTRIES)
        self._numbers = itertools.count()
        self._restlessness = Restlessness(_MOST_ENTRIES)
        self._seeds: dict[Hashable, Seeds] = {}  # Those of the last backward pass of such a call.
        self._memos: list[Memo] = [x for x in self._plan.origin.memos if x.model is original.model]

    def trace_planned(self) -> tuple[Capture, Executor] | None:
        """Before the parameters are distributed. The model must be the one that was planned."""
        plan, grid, model = self._plan, self._grid, self._original.model
        has_values = not all(x.is_meta for x in self._planned.tensors.values())
        if not all(grid.collect(has_values or not plan.settings.reads_values).values()):
            return None  # The first call has them, and is compared with the plan like any other.
        with grid.together():
            mode = mode_for(model, plan.training)
            captured = capture(model, self._planned, self.options, mode, plan.training, self._memos)
            question = Question(self._planned, captured, plan.seeds)
            try:
                found = try_variant(plan, None, question)
            except Mismatch as difference:
                raise InvalidArgumentError(
                    f"model: is not the one that was planned: {difference}. "
                    + likely_cause(grid.device, plan.options)
                ) from None
        # A plan fits traces that compute different things, but the processes must run the same.
        grid.check_agreement("traces of the model", found.matched.traced.digest)
        return captured, Executor(grid, plan, question, found)

    def start(self, captured: Capture, executor: Executor) -> None:
        """Once they are, since the guards hold on to them. In another mode there can be none."""
        plan = self._plan
        if all(self._grid.collect(self._original.model.training == plan.training).values()):
            entry = self._add(self._planned, self.options, captured, plan.training, Miss())
            entry.executors[plan.seeds] = executor

    def capture(
        self, call: Arguments, options: ImportOptions, training: bool | None, grad_enabled: bool
    ) -> Capture:
        """Saving the plan may ask for the planned call again, so that one is remembered."""
        memos = self._memos if call.key == self._planned.key else None
        captured = self._original.capture(call, options, training, grad_enabled, memos)
        del self._memos[:-_MOST_ENTRIES]
        return captured

    def find(self, call: Arguments, autocast: str | None, by_values: bool = False) -> Entry | None:
        """One whose guards hold, and `by_values` one whose conditions the call meets too."""
        key = call.key, autocast
        entries = [entry for entry in self._entries if entry.key == key]
        if by_values:
            entries = [x for x in entries if call.meets(x.captured.conditions, x.call.fields)]
        for holds in (Guards.hold_plainly, Guards.hold):
            for entry in entries:
                if holds(entry.guards):
                    return entry
        return None

    def add(self, call: Arguments, autocast: str | None) -> Entry:
        """Traces the call on the model as it is now."""
        grad_enabled = torch.is_grad_enabled()
        options = dataclasses.replace(self.options, autocast_dtype=autocast)
        with self._grid.together():
            self._original.check_same_state()
            call = call.outline()
            miss = Miss(self._changes(), call.difference(self._planned), autocast)
            # A number that goes with the shapes, as a length may, costs no trace of its own.
            shapes = shapes_of(call.args, call.kwargs)
            is_met = any(shapes_of(x.call.args, x.call.kwargs) == shapes for x in self._entries)
            self._restlessness.note_miss(miss.changes, call.leaves if is_met else {})
        trace = functools.partial(self.capture, call, options, None, grad_enabled)
        captured = self._supply.capture(call, miss, trace)
        return self._add(call, options, captured, grad_enabled, miss)

    def executor(self, entry: Entry) -> Executor:
        """For the forward pass that is about to run."""
        if entry is not self._entries[0]:
            self._entries.remove(entry)
            self._entries.appendleft(entry)
        self._restlessness.note_call()
        seeds = self._likely_seeds(entry)
        if seeds not in entry.executors:
            able = (x for x in entry.executors.values() if self._plan.rewrite.keep is None)
            question = Question(entry.call, entry.captured, seeds, is_guess=True)
            entry.executors[seeds] = (not seeds and next(able, None)) or self._obtain(
                entry, question
            )
        return entry.executors[seeds]

    def executor_from(self, entry: Entry, ran: Executor, seeds: Seeds) -> Executor:
        """For a backward pass that `ran` was not planned for. Later calls expect the same."""
        self._seeds[_kind(entry)] = seeds
        known = entry.executors.get(seeds)
        if known is None or known.seeds != seeds or known.draws != ran.draws:
            question = Question(entry.call, entry.captured, seeds, draws=ran.draws)
            entry.executors[seeds] = self._obtain(entry, question)
        return entry.executors[seeds]

    def _obtain(self, entry: Entry, question: Question) -> Executor:
        try:
            # What it keeps must serve later calls too.
            with torch.inference_mode(False), uncollected():
                return self._supply.obtain(question, entry.miss)
        except Exception:
            if not entry.executors:  # The next attempt should say what has changed by then.
                self._entries.remove(entry)
            raise

    def _likely_seeds(self, entry: Entry) -> Seeds:
        captured = entry.captured
        if not (self._plan.training and torch.is_grad_enabled() and captured.differentiable):
            return ()
        if self._plan.rewrite.keep is not None:
            return (LOSS,) if captured.is_training and captured.has((LOSS,)) else ()
        seeds = self._seeds.get(_kind(entry), ())
        if seeds and set(seeds) <= set(captured.differentiable):
            return seeds
        return captured.usual_seeds if captured.is_training else ()

    def _changes(self) -> list[Change]:
        """Since the nearest state that was traced."""
        known = list(dict.fromkeys(entry.guards for entry in self._entries))
        if any(guards.hold_plainly() for guards in known):
            return []
        return min((guards.changes() for guards in known), key=len, default=[])

    def _add(
        self,
        call: Arguments,
        options: ImportOptions,
        captured: Capture,
        grad_enabled: bool,
        miss: Miss,
    ) -> Entry:
        alike = (
            x.guards for x in self._entries if _reads(x.call, x.captured) == _reads(call, captured)
        )
        guards = next((x for x in dict.fromkeys(alike) if x.hold_plainly()), None)
        if guards is None:
            snapshot = functools.partial(self._original.snapshot, call)
            guards = Guards(captured, grad_enabled, snapshot)
        key = call.key, options.autocast_dtype
        self._entries.appendleft(Entry(next(self._numbers), key, call, captured, guards, miss))
        return self._entries[0]


def _kind(entry: Entry) -> Hashable:
    """Equal for calls that differ only in their shapes."""
    return frozenset(entry.call.leaves), frozenset(entry.call.tensors), entry.captured.is_training


def _reads(call: Arguments, captured: Capture) -> object:
    """Calls that have these in common can share their guards."""
    code = [leaf for leaf in call.leaves.values() if callable(leaf)]
    return captured.reads, captured.reads_grad_mode, code
