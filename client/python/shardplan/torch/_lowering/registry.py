"""What the modules of this package offer to tracing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

Target = Callable[..., Any]
"""An operator's overload, or a Python function that a fusion puts into the graph."""

Lowering = Callable[..., Any]
Fusion = Callable[[torch.fx.Graph], None]
Patches = Iterator[AbstractContextManager[Any]]
Patcher = Callable[[torch.nn.Module], Patches]

ANY_POINTWISE_OP = "pointwise"
"""Stands for every pointwise op without a lowering of its own."""

LOWERINGS: dict[Target | str, Lowering] = {}
AMENDED_PARTS: dict[tuple[str, Target], Target] = {}
"""By an op's name and a part of its decomposition, what runs instead to give the op's gradient."""

CASTS_OWN_OPS = ContextVar("CASTS_OWN_OPS", default=False)
"""Whether autocast applies to the ops that patches put in. In release 0.1.0's plans it does not."""

FUSIONS: list[Fusion] = []
EXPORT_PATCHERS: list[Patcher] = []

_L = TypeVar("_L", bound=Lowering)


def lowers(*targets: Target | str) -> Callable[[_L], _L]:
    """Registers a function that states calls of `targets` as nodes.

    It takes a `Builder` and then the call's arguments, with a `Value` for each tensor. An
    operator's come in its schema's order, with defaults filled in, and without those on devices and
    memory layout. It returns the call's results, and depends on nothing but its arguments.

    Each kernel that it emits, and that kernel's autograd formula, must be right under every
    strategy of the node's rule: on uneven and empty shards, and on partial operands.
    """

    def register(lowering: _L) -> _L:
        for target in targets:
            if LOWERINGS.setdefault(target, lowering) is not lowering:
                raise ValueError(f"{target} has two lowerings")
        return lowering

    return register


def fusion(rewrite: Fusion) -> Fusion:
    """Registers a pass over the exported graph, which by then has no mutations and no no-ops."""
    FUSIONS.append(rewrite)
    return rewrite


def export_patches(patcher: Patcher) -> Patcher:
    """Registers a function of the model. What it yields is entered while that is exported."""
    EXPORT_PATCHERS.append(patcher)
    return patcher
