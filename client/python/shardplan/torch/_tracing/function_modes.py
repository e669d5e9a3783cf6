"""Intercepts the calls of a traced model that a graph of ops would lose or refuse."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from shardplan.errors import InvalidArgumentError

_DATA = vars(torch._C.TensorBase)["data"]
_REQUIRES_GRAD = vars(torch._C.TensorBase)["requires_grad"]
_DETACHING = (torch.Tensor.detach, torch.detach)
_MOVES = (torch.Tensor.cuda, torch.Tensor.xpu, torch.Tensor.pin_memory)


def backward_hook_error() -> InvalidArgumentError:
    return InvalidArgumentError(
        "model: has a backward hook on a module or an activation, which a planned model would "
        "never call. Remove it, or use a torch.autograd.Function"
    )


class ExplicitDetach(TorchFunctionMode):
    """Detaches the operands of each op that runs under `no_grad`, and reads `.data` so too.

    Both decide the model's gradients, and a graph of ops keeps neither.

    Attributes:
        wants_gradients: The grad mode as the model set it. Autograd turns the real one off by
            itself while a function's `forward` runs.
    """

    def __init__(self, frozen: Sequence[torch.Tensor]) -> None:
        """The `frozen` parameters are traced like the others, but the model sees them frozen."""
        super().__init__()
        self._frozen = {id(parameter) for parameter in frozen}
        self.wants_gradients = True
        self._detached: dict[int, torch.UntypedStorage] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch._C._set_grad_enabled:
            self.wants_gradients = args[0]
        if func == _REQUIRES_GRAD.__get__ and id(args[0]) in self._frozen:
            return False
        if func in _DETACHING or func == _DATA.__get__:
            return self._detach(*args, **kwargs)
        if func == _DATA.__set__:
            raise InvalidArgumentError("model: assigns a tensor's .data, which cannot be traced")
        if func is torch.Tensor.register_hook:
            raise backward_hook_error()
        if torch.is_grad_enabled() and not self._detached:
            return func(*args, **kwargs)
        if func.__name__ == "__get__" and not isinstance(value := func(*args), torch.Tensor):
            return value

        leaves, tree = pytree.tree_flatten((args, kwargs))
        given = leaves if torch.is_grad_enabled() else [self._if_trained(x) for x in leaves]
        versions = [(x, x._version) for x in given if self._is_detached(x)]
        args, kwargs = pytree.tree_unflatten(given, tree)
        result = func(*args, **kwargs)
        if any(x._version != version for x, version in versions):
            raise InvalidArgumentError(
                f"model: calls {func.__name__} to change a parameter, or a tensor computed from "
                "one, in place where autograd does not see it. Change a clone instead"
            )
        # As with `x.float()` of floats, which is still `x` and keeps its gradient.
        return next((old for old, new in zip(leaves, given, strict=True) if new is result), result)

    def _if_trained(self, leaf: Any) -> Any:
        return self._detach(leaf) if isinstance(leaf, torch.Tensor) and leaf.requires_grad else leaf

    def _detach(self, input: torch.Tensor) -> torch.Tensor:
        if input.requires_grad:
            storage = input.untyped_storage()
            self._detached[id(storage)] = storage
        return input.detach()

    def _is_detached(self, leaf: Any) -> bool:
        return (
            isinstance(leaf, torch.Tensor)
            and not leaf.requires_grad
            and id(leaf.untyped_storage()) in self._detached
        )


class OnCpu(TorchFunctionMode):
    """Lets a model name its device, by putting every tensor where the stand-ins claim to be."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _moved(list(args)), {k: _moved(x) for k, x in (kwargs or {}).items()}
        if func in _MOVES:
            return args[0]
        if kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        if func is torch.Tensor.to and len(args) > 1 and type(args[1]) in (str, int, torch.device):
            args[1] = "cpu"
        if func is torch.Tensor.type and len(args) > 1 and not isinstance(args[1], torch.dtype):
            legacy = args[1] if isinstance(args[1], str) else args[1].__name__
            args[1] = getattr(torch, legacy.rpartition(".")[2]).dtype  # As of "cuda.HalfTensor".
        return func(*args, **kwargs)


def _moved(argument: Any) -> Any:
    """A constant that is kept in a list, closure or global variable may be on any device."""
    if type(argument) in (list, tuple):
        return type(argument)(map(_moved, argument))
    if not isinstance(argument, torch.Tensor):
        return argument
    # Within a kernel for fake tensors, a stand-in says that it is on the meta device.
    is_stand_in = isinstance(argument, FakeTensor) and argument.fake_device.type == "cpu"
    return argument if is_stand_in or argument.is_cpu else argument.to("cpu")


class NeverBelowZero(TorchFunctionMode):
    """Knows that `if torch.rand([]) < 0.0` is never taken, though the draw has no value.

    That is LayerDrop at its default rate in BART, OPT and Whisper.
    """

    def __init__(self) -> None:
        super().__init__()
        self._draw: torch.Tensor | None = None
        self._impossible: torch.Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Only the very next call counts, so nothing can have changed either tensor in place.
        draw, impossible = self._draw, self._impossible
        self._draw = self._impossible = None
        if func is torch.Tensor.__bool__ and args[0] is impossible:
            return False
        result = func(*args, **kwargs or {})
        if func is torch.rand and result.numel() == 1:
            self._draw = result
        elif func in (torch.Tensor.lt, torch.Tensor.__lt__) and args[0] is draw:
            is_zero = isinstance(args[-1], int | float) and args[-1] <= 0
            self._impossible = result if is_zero else None
        return result
