"""Keeps each `torch.autograd.Function` as one op. Its ops alone lack its backward formula."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.function import FunctionCtx, FunctionMeta
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules._functions import BackwardHookFunction
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction

from shardplan.errors import InvalidArgumentError
from shardplan.torch._lowering import operators
from shardplan.torch._lowering.values import Spec
from shardplan.torch._tracing.autocast import autocast_dtype
from shardplan.torch._tracing.checkpoints import Checkpoints
from shardplan.torch._tracing.function_modes import ExplicitDetach, backward_hook_error
from shardplan.torch._tracing.results import PLAIN_TYPES

aten = torch.ops.aten

# Not tagged pointwise, but they take their operand's shape and look at no position.
_SHAPE_FOLLOWERS = (
    *(aten.detach.default, aten.alias.default, aten._to_copy.default),
    *(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default),
    aten.scalar_tensor.default,
)


@torch.library.custom_op("shardplan::autograd_function", mutates_args=())
def _marker(
    operands: list[torch.Tensor], results: list[torch.Tensor], index: int
) -> list[torch.Tensor]:
    """Says that `results` are those of the index-th recorded call."""
    return [result.clone() for result in results]


_marker.register_fake(lambda operands, results, index: [torch.empty_like(x) for x in results])


class _UnderAutocast(operators.AutogradFunction):
    """The casts within a function's `forward` are in no graph, so autocast must make them."""

    def __init__(self, function: Any, pointwise: bool, dtype: torch.dtype | None) -> None:
        super().__init__(function, pointwise)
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
            pointwise = len(node.meta["val"]) == 1 and _is_pointwise(function, args)
            node.target = _UnderAutocast(function, pointwise, dtype)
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


def _is_pointwise(function: Any, args: Sequence[Any]) -> bool:
    """Whether forward and backward run only pointwise ops, and the same ones for any sizes."""
    least = [Spec((1,) * len(x.shape), x.dtype) if isinstance(x, Spec) else x for x in args]
    try:
        ops = _pointwise_ops(function, args)
        return ops is not None and ops == _pointwise_ops(function, least)
    except Exception:  # The user's code may refuse other sizes, or need values.
        return False


def _pointwise_ops(function: Any, args: Sequence[Any]) -> list[str] | None:
    call = operators.AutogradFunction(function, pointwise=False)
    specs = [arg for arg in args if isinstance(arg, Spec)]

    def gradients(*operands: torch.Tensor) -> Any:
        given = iter(operands)
        result = call(*(next(given) if isinstance(arg, Spec) else arg for arg in args))
        trained = [x for x in operands if x.requires_grad]
        return torch.autograd.grad(result, trained, torch.ones_like(result), allow_unused=True)

    with FakeTensorMode(), torch.inference_mode(False), torch.enable_grad():
        operands = [
            torch.empty(x.shape, dtype=x.dtype, requires_grad=x.dtype.is_floating_point)
            for x in specs
        ]
        graph = make_fx(gradients)(*operands).graph
    ops = []
    for node in graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        if node.target is aten.view.default:  # Autograd's, of an operand that is returned.
            if node.meta["val"].shape != node.args[0].meta["val"].shape:
                return None
        elif node.target in _SHAPE_FOLLOWERS or operators.is_pointwise(node.target):
            ops.append(f"{node.target}{node.args}{node.kwargs}")
        else:
            return None
    return ops
