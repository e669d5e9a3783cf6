"""Stops an optimizer that was made before `parallelize`, which would silently train nothing."""

import functools

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from shardplan.errors import FailedPreconditionError

# Their names. Unless something like an optimizer holds them, they are soon gone.
_replaced = WeakTensorKeyDictionary()


def note_replaced(name: str, parameter: torch.Tensor) -> None:
    _watch_optimizers()
    _replaced[parameter] = name


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_replaced)


def _refuse_replaced(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if not _replaced:
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            # One with a gradient is still in use, by another model that shared it.
            if parameter.requires_grad and parameter.grad is None and parameter in _replaced:
                raise FailedPreconditionError(
                    f"optimizer: holds {_replaced[parameter]!r} as it was before parallelize "
                    "replaced it; make the optimizer afterwards"
                )
