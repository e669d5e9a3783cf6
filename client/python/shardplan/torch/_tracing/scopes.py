"""Notes on each node which of the model's modules made it."""

import collections
import threading
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

from shardplan.torch._tracing.recorder import Recorder


def module_of(node: torch.fx.Node) -> str:
    """The path of the innermost module whose call made a node. That of the model is empty."""
    path: str = node.meta.get("module", "")
    return path


def noting_modules(model: torch.nn.Module, recorder: Recorder) -> AbstractContextManager[Any]:
    """Goes around the model's call. A module that is no part of the model counts as its caller."""
    paths: dict[int, list[str]] = collections.defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        paths[id(module)].append(path)
    calls: collections.Counter[str] = collections.Counter()
    call, thread = torch.nn.Module.__call__, threading.get_ident()

    def noted(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if id(module) not in paths or threading.get_ident() != thread:
            return call(module, *args, **kwargs)
        path, *others = paths[id(module)]
        if others:  # A shared one goes by its nearest names, each in turn.
            prefix = f"{recorder.notes['module']}."
            near = [x for x in (path, *others) if x.startswith(prefix)] or [path, *others]
            path = min(near, key=lambda x: (x.count("."), calls[x]))
            calls[path] += 1
        with recorder.noting(module=path):
            return call(module, *args, **kwargs)

    return mock.patch.object(torch.nn.Module, "__call__", noted)
