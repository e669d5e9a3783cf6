"""Lets a model that names its device be traced. A plan runs everything on the mesh's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_MOVES = (torch.Tensor.cuda, torch.Tensor.xpu, torch.Tensor.pin_memory)


class OnCpu(TorchFunctionMode):
    """Puts every tensor where the stand-ins claim to be."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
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
    if isinstance(argument, torch.Tensor) and not argument.is_cpu:
        return argument.to("cpu")
    return argument
