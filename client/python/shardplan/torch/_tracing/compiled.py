"""Sees through `torch.compile`, which changes nothing that a model computes."""

from torch import nn


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` was given, or else the model itself."""
    inner: nn.Module = vars(model)["_modules"].get("_orig_mod", model)
    return inner
