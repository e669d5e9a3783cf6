"""Lets LayerDrop be traced when its rate is 0, as it is by default in BART, OPT and Whisper."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class NeverBelowZero(TorchFunctionMode):
    """Knows that `if torch.rand([]) < 0.0` is never taken, which export cannot tell."""

    def __init__(self) -> None:
        super().__init__()
        self._draw: torch.Tensor | None = None
        self._impossible: torch.Tensor | None = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # Only the very next call counts, so nothing can have changed either tensor in place.
        draw, impossible = self._draw, self._impossible
        self._draw = self._impossible = None
        if func is torch.Tensor.__bool__ and args[0] is impossible:
            return False
        result = func(*args, **(kwargs or {}))
        if func is torch.rand and result.numel() == 1:
            self._draw = result
        elif func in (torch.Tensor.lt, torch.Tensor.__lt__) and args[0] is draw:
            is_zero = isinstance(args[-1], int | float) and args[-1] <= 0
            self._impossible = result if is_zero else None
        return result
