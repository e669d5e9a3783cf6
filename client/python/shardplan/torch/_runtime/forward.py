"""What a parallelized model runs when it is called."""

import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardplan.errors import FailedPreconditionError, InvalidArgumentError
from shardplan.torch import _rows
from shardplan.torch._arguments import Arguments, first_difference
from shardplan.torch._lowering.values import dtype_name
from shardplan.torch._model_plan import origins_of
from shardplan.torch._runtime.agreement import agree, agree_on, check_same_step
from shardplan.torch._runtime.batch import Batch, check_values
from shardplan.torch._runtime.executor import Executor
from shardplan.torch._runtime.fusion import backends
from shardplan.torch._runtime.guards import check_global_hooks
from shardplan.torch._runtime.original import HOOKS, Original
from shardplan.torch._runtime.own_rows import OwnRows
from shardplan.torch._runtime.result_rows import ResultRows
from shardplan.torch._runtime.stored import Stored
from shardplan.torch._runtime.supply import Supply
from shardplan.torch._runtime.unreduced import Unreduced
from shardplan.torch._runtime.variants import Entry, Variants
from shardplan.torch._stages import stored_shardings
from shardplan.torch._tracing.autocast import autocast_dtype
from shardplan.torch._tracing.options import ImportOptions
from shardplan.torch._tracing.trace import Capture

_numbers = itertools.count(1)


class PlannedForward:
    """Stands in for a model's `forward`."""

    def __init__(
        self, original: Original, supply: Supply, forward: Callable[..., Any], name: str = ""
    ) -> None:
        """Only a copy has a `name` from the start, since making one is no collective."""
        self._name, self._calls, self._copies = name, 0, itertools.count(1)
        self._original, self._supply, self._own_forward = original, supply, forward
        self._grid, self._plan = grid, plan = supply.grid, supply.plan
        self._signature = inspect.signature(forward)
        self._planned = Arguments(self._signature, plan.args, plan.kwargs)
        self._variants = Variants(original, supply, self._planned)
        self._stored = Stored(grid, original.refs, stored_shardings(plan, plan.stored_dtypes))
        self._result_rows, self._shared = ResultRows(), set(plan.settings.shared)
        self._unreduced = Unreduced()
        self._runners = backends.Runners()
        functools.update_wrapper(self, forward, updated=())

    @contextlib.contextmanager
    def installing(self) -> Iterator[None]:
        """Goes around the distribution of the parameters."""
        traced = self._variants.trace_planned()
        yield
        if traced is not None:
            self._variants.start(*traced)
        attributes = vars(self._original.model)
        # The model's own hooks are traced with it, so they must not be run around it too.
        attributes.update({name: collections.OrderedDict() for name in HOOKS}, forward=self)
        attributes["no_sync"] = self._unreduced.no_sync
        self._name = f"model {max(self._grid.collect(next(_numbers)).values())}"
        agree_on(self._grid, "parallelize")  # It starts the watch, as a rank may have no batch.
        # No plan keeps the model alive from here on.
        for origin in (self._plan.origin, *origins_of(self._original.model)):
            origin.memos.clear()
            origin.capture_evaluation = functools.partial(_capture_evaluation, weakref.ref(self))

    @property
    def supply(self) -> Supply:
        return self._supply

    def unplanned(self) -> contextlib.AbstractContextManager[None]:
        """The model has its own forward and hooks for a while."""
        return self._original.restored()

    @backends.entry
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(backends.compile_callback(), args, kwargs)

    @backends.untraced
    def _run(self, callback: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        entry, executor, batch = self.check(args, kwargs)
        state = {name: ref.get() for name, ref in self._original.refs.items()}
        replan = functools.partial(self._variants.executor_from, entry)
        runner, label = self._runners.under(callback), f"call {self._calls + 1} of {self._name}"
        self._calls += 1
        return executor(state, batch, self._unreduced, runner, replan, label)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PlannedForward":
        """The copy shares the plan and its variants, and is traced when it is first called."""
        original, forward = copy.deepcopy((self._original, self._own_forward), memo)
        other = PlannedForward(
            original, self._supply, forward, f"{self._name}.{next(self._copies)}"
        )
        other._unreduced = copy.deepcopy(self._unreduced, memo)
        return other

    def __reduce__(self) -> Any:
        raise TypeError("a parallelized model cannot be pickled; use its state_dict()")

    def check(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Entry, Executor, Batch]:
        """Gives what to run, and the tensors to run it on. If one process raises, all do."""
        grid = self._grid
        joined = self._join(args, kwargs) if self._plan.settings.per_rank else None
        try:
            batch = OwnRows(grid, joined) if joined else Batch(grid, self._bind(args, kwargs))
            entry = self.check_alone(batch)
        except Exception:
            agree(grid, "refused", {})
            with grid.together():
                raise
        call, manner = batch.call, self._manner(batch)
        described = call.plain | {field: call.described[field] for field in call.tensors}
        verdict = f"{self._name}, {entry and entry.number}, {manner}, {described}"
        if not agree(grid, verdict, batch.shared):
            check_same_step(grid, f"a call of {self._name}")
            _check_same_arguments(grid.collect(described))
            grid.check_agreement("call of the model", manner)
            entry = None  # The model may have changed on some, in a way that changes no graph.
        checked = entry
        if entry is None or entry.captured.conditions:
            call, entry = self._by_values(batch, entry is not None)
        is_new = entry is None or entry is not checked
        entry = entry or self._variants.add(call, self._autocast())
        executor = self._variants.executor(entry)
        if is_new:
            with grid.together():
                executor.check(batch)
        if isinstance(batch, OwnRows):
            batch.results = self._result_rows.blocks(batch.joined, entry.captured, self._probe)
        return entry, executor, batch

    def check_alone(self, batch: Batch) -> Entry | None:
        """This process's guards. It sends nothing, and gives None for a call that is new."""
        check_global_hooks()
        self._stored.check()
        entry = self._variants.find(batch.call, self._autocast())
        for executor in entry.executors.values() if entry else ():
            executor.check(batch)
        return entry

    def _by_values(self, batch: Batch, may_be_known: bool) -> tuple[Arguments, Entry | None]:
        """The call's outline with the integers of the whole batch, and an entry that they fit."""
        with self._grid.together():
            call = batch.call.outline()
        call = call.replacing({field: batch.data(field, None) for field in sorted(call.integers)})
        if not may_be_known:
            return call, None
        entry = self._variants.find(call, self._autocast(), by_values=True)
        return call, entry if agree(self._grid, str(entry and entry.number), {}) else None

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        call = Arguments(self._signature, args, kwargs)
        check_values(call)
        return call

    def _join(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _rows.Joined:
        grid = self._grid
        agree_on(grid, f"a call of {self._name}")  # A gather could pair with the script's own.
        try:
            call = self._bind(args, kwargs)
            offer = _rows.Offer.of(dist.get_rank(), call)
        except Exception:
            with grid.together():
                raise
        offers = grid.collect_unless_failed(offer)
        ordered, pad = [offers[rank] for rank in grid.ranks], self._plan.settings.pad
        joined = _rows.join(self._original.model, call, ordered, pad, self._shared)
        self._shared.update(joined.shared)
        return joined

    def _autocast(self) -> str | None:
        dtype = autocast_dtype(self._grid.device.type)
        return dtype_name(dtype) if dtype else None

    def _probe(self, call: Arguments) -> Capture:
        options = dataclasses.replace(self._variants.options, autocast_dtype=self._autocast())
        return self._original.capture(call, options, None, torch.is_grad_enabled())

    def _manner(self, batch: Batch) -> str:
        """What else decides a call's collectives and checksums."""
        placed = [
            f"{name} as {x.placements}" if isinstance(x, DTensor) else f"{name} on {x.device.type}"
            for name, x in batch.shared.items()
        ]
        gradients = f"gradients {'on' if torch.is_grad_enabled() else 'off'}"
        autocast = [f"under autocast to {dtype}" for dtype in filter(None, [self._autocast()])]
        return ", ".join([gradients, *autocast, *self._unreduced.describe(), *placed])


def _check_same_arguments(described: Mapping[int, Mapping[str, str]]) -> None:
    (first, expected), *others = described.items()
    for rank, other in others:
        if difference := first_difference(other, expected):
            field, got, wanted = difference
            raise InvalidArgumentError(
                f"{field}: got {got} on rank {rank}, but {wanted} on rank {first}. Pass the same "
                'on every rank, or plan with batch="per_rank"'
            )


def _capture_evaluation(
    reference: "weakref.ref[PlannedForward]", call: Arguments, options: ImportOptions
) -> Capture:
    forward = reference()
    if forward is None:
        raise FailedPreconditionError("model: is gone; save the plan while it is still there")
    return forward._variants.capture(call, options.on(forward._grid.device.type), False, False)
