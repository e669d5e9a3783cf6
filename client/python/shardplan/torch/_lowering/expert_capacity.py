"""Experts that are modules of their own, and take a limited number of each row's tokens.

Switch Transformers gives each expert just the tokens that chose it, a number that values decide.
While it is traced, each gets as many as its capacity allows, and the spare ones count for nothing.
"""

import types
from typing import Any
from unittest import mock

import torch

from shardplan.torch._lowering.registry import Patches, export_patches


@export_patches
def _experts_at_capacity(model: torch.nn.Module) -> Patches:
    for block in model.modules():
        # A subclass with a forward of its own may do anything.
        if getattr(block.forward, "__qualname__", "") == "SwitchTransformersSparseMLP.forward":
            yield mock.patch.object(block, "forward", types.MethodType(_at_capacity, block))


def _at_capacity(block: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    chosen, weights, _ = block.router(hidden_states)
    _, length, width = hidden_states.shape
    taken, places = chosen.topk(min(block.router.expert_capacity, length), dim=1)
    result = torch.zeros_like(hidden_states)
    for expert, is_taken, place in zip(
        block.experts.values(), taken.split(1, 2), places.split(1, 2), strict=True
    ):
        rows = place.expand(-1, -1, width)
        computed = expert(hidden_states.gather(1, rows)) * weights.gather(1, place)
        result = result.scatter_add(1, rows, computed.where(is_taken > 0, 0).to(result.dtype))
    return result
