"""Computes the values that a traced model asks for, if shapes and integer arguments decide them.

The graph so far says how. What comes from shapes alone holds for every call. What comes from an
argument, such as the sizes of its images, is a condition that each later call must meet.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from shardplan.torch._tracing.conditions import Condition, NoValue, Recipes
from shardplan.torch._tracing.recorder import Recorder, Run

aten = torch.ops.aten

_NUMBERS = (
    *(aten.item.default, aten._local_scalar_dense.default, aten.is_nonzero.default),
    *(aten.equal.default, aten.allclose.default),
)
_POSITIONS = (aten.nonzero.default, aten.argwhere.default)
_COORDINATES = (aten.where.default, aten.nonzero_numpy.default)
_VARYING = (
    *(aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default),
    aten.bincount.default,
)


class KnownValues(TorchFunctionMode):
    """Where it knows no value, the call goes on as if it were not there.

    Attributes:
        conditions: On the arguments, by the values that were computed from them.
    """

    def __init__(
        self, recorder: Recorder, stand_ins: Sequence[torch.Tensor], given: Sequence[torch.Tensor]
    ) -> None:
        """The stand-ins are those of the `given` arguments, which may be on the meta device."""
        super().__init__()
        self._recorder, self._given = recorder, given
        self._recipes = Recipes(recorder, stand_ins)
        self.conditions: dict[object, Condition] = {}

    @contextmanager
    def answering(self) -> Iterator[None]:
        with self._recorder.intercepting(self._handle), self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """These reach no op, or one for each element."""
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and args and _lists_stand_ins(args[0]):
            return _stacked(args[0]).to(kwargs.get("dtype"))
        if func is torch.Tensor.tolist and isinstance(args[0], FakeTensor):
            with suppress(NoValue):
                return self._answer(func, *args)
        if func in (torch.Tensor.numpy, torch.Tensor.__array__):
            array = self._answer(func, *args, **kwargs)  # A stand-in would give stray memory.
            array.flags.writeable = False  # It is a copy, so a write would be lost.
            return array
        return func(*args, **kwargs)

    def _handle(
        self, run: Run, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        with suppress(NoValue):
            if op in _NUMBERS and any(isinstance(x, FakeTensor) for x in args):
                return self._number(op, args, kwargs)
            if op in _POSITIONS:
                return self._positions(run, *args)
            if op in _COORDINATES:
                return self._coordinates(run, *args)
            if _counts_a_mask(op, args):
                x, indices, *rest = args
                groups = (self._coordinates(run, at) if _is_mask(at) else [at] for at in indices)
                return run(op, [x, [at for group in groups for at in group], *rest], kwargs)
            if op is aten.masked_select.default:
                shape = torch.broadcast_shapes(*(x.shape for x in args))  # type: ignore[no-untyped-call]
                x, mask = (run(aten.expand.default, [x, shape], {}) for x in args)
                return run(aten.index.Tensor, [x, self._coordinates(run, mask)], {})
            if op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None:
                return run(op, args, {"output_size": self._answer(_total, *args)})
            if op is aten.repeat_interleave.self_Tensor:
                return self._repeated(run, *args)
            if op in _VARYING:
                return self._constant(run, op, args, kwargs)
        return run(op, args, kwargs)

    def _number(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._recorder.node_of(args[0]).target is not aten._is_all_true.default:
            return self._answer(op, *args, **kwargs)
        if not self._answer(op, *args, is_check=True):  # One of `torch._check`'s kin.
            raise FailedCheck
        return True

    def _positions(self, run: Run, x: torch.Tensor) -> Any:
        """Only their count is a condition, so other calls may have them elsewhere."""
        return run(aten.nonzero_static.default, [x], {"size": self._answer(_count, x)})

    def _coordinates(self, run: Run, x: torch.Tensor) -> Any:
        if x.ndim == 0:
            raise NoValue
        return run(aten.unbind.int, [self._positions(run, x), 1], {})

    def _repeated(self, run: Run, x: torch.Tensor, repeats: torch.Tensor, dim: Any = None) -> Any:
        if dim is None:
            x, dim = run(aten.flatten.using_ints, [x], {}), 0
        repeats = run(aten.expand.default, [repeats, [x.shape[dim]]], {})
        sources = self._handle(run, aten.repeat_interleave.Tensor, [repeats], {})
        return run(aten.index_select.default, [x, dim, sources], {})

    def _constant(
        self, run: Run, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        def lifted(value: torch.Tensor) -> Any:
            return run(aten.lift_fresh_copy.default, [value], {})

        return pytree.tree_map(lifted, self._answer(op, *args, **kwargs))

    def _answer(
        self, question: Callable[..., Any], *args: Any, is_check: bool = False, **kwargs: Any
    ) -> Any:
        recipe = self._recipes.of(question, args, kwargs)
        try:
            answer = recipe(self._given)
        except NoValue:
            if not is_check:
                raise
            answer = True
        if recipe.arguments:
            self.conditions[recipe.key] = Condition.of(recipe, answer, is_check)
        return answer


class FailedCheck(RuntimeError):
    """The arguments fail a check of the model's own."""


def _lists_stand_ins(data: object) -> bool:
    return isinstance(data, list | tuple) and any(
        isinstance(x, FakeTensor) or _lists_stand_ins(x) for x in data
    )


def _stacked(data: Any) -> torch.Tensor:
    """`torch.tensor(data)`, without reading the values of the tensors in it."""
    if _lists_stand_ins(data):
        return torch.stack([_stacked(x) for x in data])
    return data.detach().reshape(()) if torch.is_tensor(data) else torch.tensor(data)


def _counts_a_mask(op: OpOverload, args: Sequence[Any]) -> bool:
    """An assignment through one mask alone does without its count."""
    if op in (aten.index_put.default, aten.index_put_.default):
        return any(map(_is_mask, args[1])) and sum(x is not None for x in args[1]) > 1
    return op is aten.index.Tensor and any(map(_is_mask, args[1]))


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _count(x: torch.Tensor) -> int:
    return int(x.count_nonzero())


def _total(x: torch.Tensor) -> int:
    return int(x.sum())
