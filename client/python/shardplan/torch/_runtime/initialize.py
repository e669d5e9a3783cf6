"""Runs an init function on a meta model, holding only what one call of it touches in full."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from shardplan.errors import InvalidArgumentError
from shardplan.torch._runtime.dtensors import as_dtensor
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.state import StateRef
from shardplan.torch._sharding import Sharding, own_copy, shard_of

Init = Callable[[nn.Module], object]

_UNWRITTEN_BYTE = 0xA5


def shard_from_first(grid: Grid, sharding: Sharding, whole: torch.Tensor) -> torch.Tensor:
    """This process's shard of the lowest rank's tensor."""
    whole = grid.from_first(whole)
    if not sharding.is_held(grid.coordinate):
        return whole.new_empty(0)
    return own_copy(shard_of(whole, sharding.block(grid.coordinate)))


def own_inits(model: nn.Module, inherited: Init | None = None) -> Iterator[tuple[nn.Module, Init]]:
    """How a model initialises its modules itself: as Hugging Face's do, or else as PyTorch's."""
    init = getattr(model, "_init_weights", inherited)
    for child in model.children():
        yield from own_inits(child, init)
    if init is not None:
        yield model, init
    elif hasattr(type(model), "reset_parameters"):  # A wrapper would find its module's.
        yield model, type(model).reset_parameters  # type: ignore[attr-defined]


class Initializer:
    """Fills some of the tensors of a model that is all on meta. Writes to the others do nothing.

    Every process runs the function, so their generators stay in step, and keeps its shard of the
    lowest rank's values, so replicas agree whatever the function draws from.
    """

    def __init__(
        self,
        grid: Grid,
        refs: Mapping[str, StateRef],
        shardings: Mapping[str, Sharding],
        wanted: Collection[str],
    ) -> None:
        self._grid, self._refs, self._shardings = grid, refs, shardings
        self._stand_ins = {name: refs[name].get() for name in wanted}
        self._names = {id(tensor): name for name, tensor in self._stand_ins.items()}
        self._owned: dict[nn.Module, set[str]] = {}
        for name in wanted:
            for module, _ in refs[name].places:
                self._owned.setdefault(module, set()).add(name)
        self._shards: dict[str, torch.Tensor] = {}
        self._complete: set[str] = set()

    @property
    def shards(self) -> dict[str, torch.Tensor]:
        """Of the tensors that have been written in full."""
        return {name: shard for name, shard in self._shards.items() if name in self._complete}

    def run(self, init: Init, module: nn.Module) -> None:
        below = sorted({name for part in module.modules() for name in self._owned.get(part, ())})
        if not below:
            return
        whole: dict[str, torch.Tensor] = {}

        def real(tensor: torch.Tensor) -> torch.Tensor:
            name = self._names.get(id(tensor))
            if name is None:
                return tensor
            if name not in whole:
                whole[name] = self._whole(name)
            return whole[name]

        with self._grid.together():
            with torch.no_grad(), _Substitution(real):
                init(module)
            for name in below:
                self._take_assigned(name, whole)
        # The lowest rank's word counts for what was written, as it does for the values.
        own = {name: _is_written(value) for name, value in whole.items()}
        written, *_ = self._grid.collect(own).values()
        for name, is_complete in written.items():
            value = whole.pop(name, self._stand_ins[name])
            self._shards[name] = shard_from_first(self._grid, self._shardings[name], value)
            (self._complete.add if is_complete else self._complete.discard)(name)

    def _whole(self, name: str) -> torch.Tensor:
        sharding = self._shardings[name]
        if name in self._shards:  # As when a block rescales what its layers' calls have set.
            return own_copy(as_dtensor(self._grid, sharding, self._shards[name]).full_tensor())
        tensor = torch.empty(sharding.shape, dtype=sharding.dtype, device=self._grid.device)
        if tensor.is_floating_point() or tensor.is_complex():
            return tensor.fill_(torch.nan)
        tensor.view(-1).view(torch.uint8).fill_(_UNWRITTEN_BYTE)
        return tensor

    def _take_assigned(self, name: str, whole: dict[str, torch.Tensor]) -> None:
        """The function may set an attribute to a new tensor, instead of writing to the old one."""
        ref, sharding = self._refs[name], self._shardings[name]
        for value in ref.values():
            if value is not self._stand_ins[name]:
                ref.put(self._stand_ins[name])
                if not value.is_meta:
                    whole[name] = value.detach().to(sharding.dtype)
        if name in whole and whole[name].shape != sharding.shape:
            raise InvalidArgumentError(
                f"init: made {name!r} {list(whole[name].shape)}, "
                f"but the model's is {list(sharding.shape)}"
            )


def _is_written(tensor: torch.Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return not tensor.isnan().any()
    return not tensor.numel() or bool(
        (tensor.reshape(-1).view(torch.uint8) != _UNWRITTEN_BYTE).any()
    )


class _Substitution(TorchFunctionMode):
    """Replaces the tensors that PyTorch's functions, methods and properties are called with."""

    def __init__(self, replace: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._replace = replace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(torch.Tensor, self._replace, (args, kwargs or {}))
        return func(*args, **kwargs)
