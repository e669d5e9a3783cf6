"""A model's parameters and buffers, each once however many names it has."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardplan.torch._tracing.stand_ins import bindings, first_names


@dataclass
class StateRef:
    """The attributes that hold one tensor. Tied weights have several.

    Attributes:
        saved_names: Those of its names that `state_dict` has.
    """

    is_parameter: bool
    places: list[tuple[nn.Module, str]] = field(default_factory=list)
    saved_names: list[str] = field(default_factory=list)

    def values(self) -> list[torch.Tensor]:
        return [getattr(module, attribute) for module, attribute in self.places]

    def get(self) -> torch.Tensor:
        tensor: torch.Tensor = getattr(*self.places[0])
        return tensor

    def put(self, tensor: torch.Tensor) -> None:
        for module, attribute in self.places:
            setattr(module, attribute, tensor)

    def wrapped(self, value: torch.Tensor) -> torch.Tensor:
        """What can take the place of the present tensor."""
        return nn.Parameter(value, self.get().requires_grad) if self.is_parameter else value


def state_refs(model: nn.Module) -> dict[str, StateRef]:
    """By first name, as in a trace."""
    refs: dict[str, StateRef] = {}
    first = first_names(model)
    for name, tensor in bindings(model).items():
        ref = refs.setdefault(first[name], StateRef(isinstance(tensor, nn.Parameter)))
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        ref.places.append((module, attribute))
        if attribute not in module._non_persistent_buffers_set:
            ref.saved_names.append(name)
    return refs


@contextlib.contextmanager
def on_meta(refs: Mapping[str, StateRef]) -> Iterator[None]:
    """Puts a plain meta tensor of the global shape in place of each for a while."""
    before = {name: ref.get() for name, ref in refs.items()}
    try:
        for name, ref in refs.items():
            tensor = before[name]
            ref.put(ref.wrapped(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")))
        yield
    finally:
        for name, ref in refs.items():
            ref.put(before[name])


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Afterwards its modules have the attributes, parameters and buffers that they had before."""
    tables: list[dict[str, Any]] = [
        table for x in model.modules() for table in (vars(x), x._parameters, x._buffers)
    ]
    before = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, entries in zip(tables, before, strict=True):
            for name in table.keys() - entries.keys():
                del table[name]
            table.update(entries)
