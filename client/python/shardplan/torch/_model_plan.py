"""The plan of a PyTorch model, with all that it takes to trace that model again."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shardplan.inference import CustomRule
from shardplan.plan import Plan


@dataclass(frozen=True)
class ImportOptions:
    """What the user chose that bears on a model's graph."""

    custom_rules: tuple[CustomRule, ...] = ()
    replicate_unsupported: bool = False


@dataclass(frozen=True, repr=False, eq=False)
class ModelPlan(Plan):
    """A plan that `parallelize` can run. It holds no code and no weights.

    Attributes:
        args: The call that was planned, with a meta tensor in place of each tensor.
        kwargs: Likewise.
        training: Whether this is a training step in `train()` mode, or else a forward pass in
            `eval()` mode.
        digests: Of the traced programs: this plan's, and then that of `eval()` mode.
        evaluation: A training plan's forward pass in `eval()` mode, if that graph differs.
        options: How the model was imported.
    """

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    training: bool
    digests: tuple[str, str]
    evaluation: Plan | None = None
    options: ImportOptions = ImportOptions()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file for `load_plan`. Readers see the old file or the new, never a part."""
        from shardplan.torch._plan_file import save_plan  # That module builds on this class.

        save_plan(self, path)


def without_values(inputs: Any) -> Any:
    """A model's arguments with a new meta tensor for each tensor, even for one given twice."""
    return pytree.tree_map_only(
        torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), inputs
    )
