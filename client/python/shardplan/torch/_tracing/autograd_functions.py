"""Keeps each `torch.autograd.Function` as one op. Its ops alone lack its backward formula."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import FunctionCtx, FunctionMeta
from torch.nn.modules._functions import BackwardHookFunction
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction

from shardplan.errors import InvalidArgumentError
from shardplan.torch._lowering import operators
from shardplan.torch._lowering.operators import Reach
from shardplan.torch._lowering.reach import reach_of
from shardplan.torch._lowering.values import Spec
from shardplan.torch._tracing.autocast import autocast_dtype
from shardplan.torch._tracing.checkpoints import Checkpoints
from shardplan.torch._tracing.function_modes import ExplicitDetach, backward_hook_error
from shardplan.torch._tracing.results import PLAIN_TYPES

# PyTorch 2.11 passes all of a checkpoint's arguments to this one, whose result nothing reads.
_SAVES_INPUTS = getattr(torch.utils.checkpoint, "_NoopSaveInputs", None)


@torch.library.custom_op("shardplan::autograd_function", mutates_args=())
def _marker(
    operands: list[torch.Tensor], results: list[torch.Tensor], index: int
) -> list[torch.Tensor]:
    """Says that `results` are those of the index-th recorded call."""
    return [result.clone() for result in results]


_marker.register_fake(lambda operands, results, index: [torch.empty_like(x) for x in results])


class _UnderAutocast(operators.AutogradFunction):
    """The casts within a function's `forward` are in no graph, so autocast must make them."""

    def __init__(self, function: Any, reach: Reach | None, dtype: torch.dtype | None) -> None:
        super().__init__(function, reach)
        self._dtype = dtype

    def __call__(self, *args: Any) -> Any:
        if self._dtype is None:
            return super().__call__(*args)
        device = next(x.device for x in args if isinstance(x, torch.Tensor))
        with torch.autocast(device.type, self._dtype, cache_enabled=False):
            return super().__call__(*args)


class AutogradFunctions:
    """Records calls during an export, and then puts them into its graph."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints
        self._calls: list[tuple[Any, list[Any], torch.dtype | None]] = []

    def recording(self) -> AbstractContextManager[Any]:
        """Wraps the `forward` of every function. Its `apply` may be C code, or held by an alias."""

        def wrapped_forward(function: type) -> Callable[..., Any]:
            owner = next(base for base in function.__mro__ if "forward" in vars(base))
            forward = vars(owner)["forward"].__get__(None, function)
            return functools.wraps(forward)(
                lambda *args, **kwargs: self._forward(function, forward, args, kwargs)
            )

        return mock.patch.object(FunctionMeta, "forward", property(wrapped_forward), create=True)

    def restore(self, graph: torch.fx.Graph) -> None:
        marker = torch.ops.shardplan.autograd_function.default
        for node in graph.find_nodes(op="call_function", target=marker):
            operands, _, index = node.args
            function, args, dtype = self._calls[index]
            given = iter(operands)
            node.args = tuple(next(given) if isinstance(arg, Spec) else arg for arg in args)
            reach = reach_of(function, args) if len(node.meta["val"]) == 1 else None
            node.target = _UnderAutocast(function, reach, dtype)
            if len(node.meta["val"]) == 1:
                (node.meta["val"],) = node.meta["val"]
                for item in list(node.users):
                    assert item.target is operator.getitem
                    item.replace_all_uses_with(node)

    def _forward(
        self, function: Any, forward: Callable[..., Any], args: Sequence[Any], kwargs: Any
    ) -> Any:
        # The mode is off within an operator, whose own formula may be such a function.
        modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
        mode = next((mode for mode in modes if isinstance(mode, ExplicitDetach)), None)
        if mode is None or not mode.wants_gradients or torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if function is _SAVES_INPUTS:
            return forward(*args, **kwargs)
        if function is BackwardHookFunction:
            raise backward_hook_error()
        if function is CheckpointFunction:
            _context, checkpointed, _preserves_rng, *given = args
            if not any(isinstance(x, torch.Tensor) and x.requires_grad for x in given):
                # Then PyTorch gives the parameters within it no gradient either.
                with mock.patch.object(mode, "wants_gradients", False):
                    return checkpointed(*given)
            with _gradients_on(), self._checkpoints.region():
                return checkpointed(*given)

        with mock.patch.object(mode, "wants_gradients", False):
            returned = forward(*args, **kwargs)
        given = [arg for arg in (*args, *kwargs.values()) if not isinstance(arg, FunctionCtx)]
        operands = [arg for arg in given if isinstance(arg, torch.Tensor)]
        if not any(x.requires_grad for x in operands):
            return returned
        recorded = [_recorded(function, arg) for arg in given]
        self._calls.append((function, recorded, autocast_dtype("cpu")))
        leaves, tree = pytree.tree_flatten(returned)
        results = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        with _gradients_on():
            marked = iter(_marker(operands, results, len(self._calls) - 1))
        leaves = [next(marked) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return pytree.tree_unflatten(leaves, tree)


@contextmanager
def _gradients_on() -> Iterator[None]:
    """Within a function's `forward`. No mode saw them go off, so none must see this."""
    _set_grad_mode_unseen(True)
    try:
        yield
    finally:
        _set_grad_mode_unseen(False)


def _set_grad_mode_unseen(enabled: bool) -> None:
    with torch._C.DisableTorchFunction():
        torch.set_grad_enabled(enabled)


def _recorded(function: type, arg: Any) -> Any:
    if isinstance(arg, torch.Tensor):
        return Spec.of(arg)
    if not all(isinstance(leaf, PLAIN_TYPES) for leaf in pytree.tree_leaves(arg)):
        raise InvalidArgumentError(
            f"model: passes a {type(arg).__name__} to {function.__name__}.apply, "
            "expected tensors and plain values"
        )
    return arg
