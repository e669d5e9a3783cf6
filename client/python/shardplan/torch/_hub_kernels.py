"""Keeps transformers from putting kernels from its hub in place of a model's layers."""

from typing import Any

from torch import nn


def switch_off_hub_kernels(model: nn.Module) -> None:
    """No rule is known for them. Once it is on a GPU, a model takes them at its next `train()`."""
    module: Any
    for module in model.modules():
        if hasattr(type(module), "reset_kernels") and module.use_kernels:
            module.reset_kernels()
