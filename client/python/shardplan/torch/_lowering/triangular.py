"""Triangular systems of equations, which linear attention solves for each chunk of a sequence."""

import sys
from typing import Any
from unittest import mock

import torch

from shardplan.inference import CustomRule
from shardplan.torch._lowering.builder import Builder
from shardplan.torch._lowering.registry import CASTS_OWN_OPS, Patches, export_patches, lowers
from shardplan.torch._lowering.values import Value

aten = torch.ops.aten


@lowers(aten.linalg_solve_triangular.default)
def _solve(b: Builder, matrix: Value, known: Value, *, left: bool, **_: Any) -> Value:
    batch, side = b.result.shape[:-2], "m n" if left else "n m"
    operands = [b.expand(x, batch + x.shape[-2:]) for x in (matrix, known)]
    name = f"solve_triangular[{'left' if left else 'right'}]"
    rule = CustomRule(name, f"... m k, ... {side} -> ... {side}", whole=["m", "k", "n"])
    return b.emit(rule, operands, b.kernel)


@export_patches
def _solving_at_once(model: torch.nn.Module) -> Patches:
    """For an export, transformers would solve row by row, in 2,000 ops for each layer."""
    for name in {type(module).__module__ for module in model.modules()}:
        code = sys.modules.get(name)
        if all(
            hasattr(code, x) for x in ("torch_chunk_gated_delta_rule", "is_torchdynamo_exporting")
        ):
            # The plans of release 0.1.0 hold those ops, and only its traces have this false.
            yield mock.patch.object(
                code, "is_torchdynamo_exporting", lambda: not CASTS_OWN_OPS.get()
            )
