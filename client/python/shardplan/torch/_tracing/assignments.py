"""What a call leaves in attributes for its caller, as by `self.last_scores = scores`."""

import functools
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree

from shardplan.errors import FailedPreconditionError


@dataclass(frozen=True)
class Assignment:
    """To a list, a dict or an object's attributes. The value's leaves are plain, or `NotKept`."""

    container: Any
    key: object
    value: object

    @property
    def is_plain(self) -> bool:
        return not any(isinstance(leaf, NotKept) for leaf in pytree.tree_leaves(self.value))

    def repeat(self, device: torch.device) -> None:
        """Every device in a trace stands for the mesh's."""
        self.container[self.key] = pytree.tree_map_only(torch.device, lambda _: device, self.value)


@functools.cache
def not_kept(path: str) -> Any:
    """The same one from every trace, so that guards see no change."""
    return NotKept(path)


class NotKept:
    """Stands for an activation that a plan frees. An older value would pass for the new one."""

    __slots__ = ("_path",)

    def __init__(self, path: str) -> None:
        self._path = path

    def __repr__(self) -> str:
        return f"<{self._path}, which a planned model does not keep>"

    def _refuse(self, *_: object) -> NoReturn:
        raise FailedPreconditionError(
            f"{self._path}: is assigned while the model runs, but a planned model keeps only its "
            "results. Return it, and add it to the loss inside the model if it is part of that"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Libraries probe for these.
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        next(leaf for leaf in leaves if isinstance(leaf, cls))._refuse()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __neg__ = __pow__ = __lt__ = __gt__ = __bool__ = __float__ = __getitem__ = __len__ = _refuse
