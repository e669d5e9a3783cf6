"""Watches optimizers' steps, and stops one that would silently train nothing."""

import functools

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from shardplan.errors import FailedPreconditionError
from shardplan.torch._runtime.unreduced import standing_parameters

# Their names. Unless something like an optimizer holds them, they are soon gone.
_replaced = WeakTensorKeyDictionary()
_steps = [0]


def steps_taken() -> int:
    """By any optimizer, since a model was first parallelized."""
    return _steps[0]


def note_replaced(name: str, parameter: torch.Tensor) -> None:
    _watch_optimizers()
    _replaced[parameter] = name


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_replaced)
    register_optimizer_step_pre_hook(_refuse_unreduced)
    register_optimizer_step_pre_hook(_count_step)


def _count_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    _steps[0] += 1


def _refuse_unreduced(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for standing in standing_parameters():
        if any(x is standing for group in optimizer.param_groups for x in group["params"]):
            raise FailedPreconditionError(
                "optimizer: the last backward pass was under no_sync(), so its gradients have not "
                "reached .grad; make a step's last call outside of no_sync()"
            )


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
