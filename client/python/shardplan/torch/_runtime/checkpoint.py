"""Reads each process's shards from a checkpoint, once that is seen to be the model's."""

import os
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.storage import StorageReader

from shardplan.errors import InvalidArgumentError
from shardplan.torch._runtime.dtensors import as_dtensor
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.hugging_face import adapters
from shardplan.torch._runtime.hugging_face.folder import Folder, has_safetensors
from shardplan.torch._runtime.state import StateRef
from shardplan.torch._sharding import Sharding

Source = str | os.PathLike[str] | StorageReader

_MOST_NAMES_SHOWN = 8


def read_shards(
    grid: Grid,
    model: nn.Module,
    refs: Mapping[str, StateRef],
    shardings: Mapping[str, Sharding],
    source: Source,
    key: str | None = None,
    *,
    real: Collection[str],
    has_init: bool = False,
) -> dict[str, torch.Tensor]:
    """Those of what `state_dict` has, but for new parts of the model.

    Args:
        key: Where the checkpoint keeps the state dict.
        real: The tensors that have values already.
        has_init: Whether there is a function to fill new parts with.
    """
    with grid.together():
        stored = _opened(source, key, model, refs)
        for name, shape in stored.shapes.items():
            if shape != shardings[name].shape:
                raise InvalidArgumentError(
                    f"checkpoint: has {name!r} as {list(shape)}, "
                    f"but the model's is {list(shardings[name].shape)}"
                )
        _check_rest(stored, model, refs, real, has_init)
        shards = {}
        for name in (x for x in refs if x in stored.shapes):
            sharding = shardings[name]
            is_held = sharding.is_held(grid.coordinate)
            shape = sharding.block(grid.coordinate).shape if is_held else (0,)
            shards[name] = torch.empty(shape, dtype=sharding.dtype, device=grid.device)
    grid.check_agreement("checkpoints", (type(stored).__name__, listed(list(shards))))
    stored.read(grid, shardings, shards)
    return shards


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


class _Distributed:
    """One of `torch.distributed.checkpoint`, with the attributes of a `Folder`."""

    has_only_adapters = False

    def __init__(
        self, reader: StorageReader, key: str | None, refs: Mapping[str, StateRef]
    ) -> None:
        self._reader, self.prefix = reader, "" if key is None else f"{key}."
        self.entries = {
            name: tuple(entry.size)
            for name, entry in reader.read_metadata().state_dict_metadata.items()
            if isinstance(entry, TensorStorageMetadata)
        }
        places = {
            self.prefix + x: name for name, ref in refs.items() for x in ref.saved_names[::-1]
        }
        # A tied weight may be there under any of its names.
        self._keys = {name: x for x, name in places.items() if x in self.entries}
        self.shapes = {name: self.entries[x] for name, x in self._keys.items()}
        self.unused = [x for x in self.entries if x.startswith(self.prefix) and x not in places]

    def read(
        self, grid: Grid, shardings: Mapping[str, Sharding], shards: Mapping[str, torch.Tensor]
    ) -> None:
        wanted = {self._keys[x]: as_dtensor(grid, shardings[x], shards[x]) for x in shards}
        handle = grid.everyone.handle
        try:
            load(wanted, storage_reader=self._reader, process_group=handle, no_dist=handle is None)
        except CheckpointException as error:  # On every process. It is no Exception.
            raise InvalidArgumentError(f"checkpoint: cannot be read: {error}") from error


def _opened(
    source: Source, key: str | None, model: nn.Module, refs: Mapping[str, StateRef]
) -> Folder | _Distributed:
    try:
        if isinstance(source, StorageReader):
            return _Distributed(source, key, refs)
        if has_safetensors(source):
            return Folder(Path(source), key, model, refs)
        return _Distributed(FileSystemReader(source), key, refs)
    except InvalidArgumentError:
        raise
    except Exception as error:  # Unpickling a damaged file can raise anything.
        expected = "; expected a folder with safetensors or with a distributed checkpoint"
        hint = expected if isinstance(error, FileNotFoundError | NotADirectoryError) else ""
        raise InvalidArgumentError(f"checkpoint: cannot be read: {error!r}{hint}") from error


def _check_rest(
    stored: Folder | _Distributed,
    model: nn.Module,
    refs: Mapping[str, StateRef],
    real: Collection[str],
    has_init: bool,
) -> None:
    """What a checkpoint lacks must look like a new part of the model, and not like a mistake."""
    configs = adapters.adapter_configs(model)
    lacking = [name for name, ref in refs.items() if ref.saved_names and name not in stored.shapes]
    if stored.has_only_adapters:
        if unset := [name for name in lacking if name not in real]:
            raise InvalidArgumentError(
                f"checkpoint: has only an adapter, and the model has no values for {listed(unset)}"
            )
        loaded = {adapters.adapter_of(name, configs) for name in stored.shapes} or set(configs)
        lacking = [x for x in lacking if refs[x].is_parameter and refs[x].get().requires_grad]
        if lacking := [x for x in lacking if adapters.adapter_of(x, configs) in loaded - {None}]:
            raise InvalidArgumentError(f"checkpoint: lacks {listed(lacking)}")
        return
    # A layer that is missing beside others of its kind is no new part.
    kinds = set(map(_kind, stored.shapes))
    gaps = [name for name in lacking if _kind(name) in kinds]
    new = [name for name in lacking if name in gaps or not adapters.is_added(name, configs)]
    is_foreign = len(stored.shapes) <= min(len(new), len(stored.unused))
    if new and (is_foreign or gaps or not has_init):
        name, hint = (gaps or new)[0], ""
        if is_foreign:
            hint = f"; it has only {len(stored.shapes)} of the model's tensors"
        elif not gaps:
            hint = "; pass init= as well if that is a new part of the model"
        if isinstance(stored, _Distributed):
            keys = [x.removesuffix(f".{name}") for x in stored.entries if x.endswith(f".{name}")]
            hint = f"; did you mean checkpoint_key={keys[0]!r}?" if keys else hint
            name = stored.prefix + name
        raise InvalidArgumentError(f"checkpoint: lacks {name!r}{hint}")
    if new:
        warnings.warn(f"checkpoint: lacks {listed(new)}, which start untrained", stacklevel=1)
    # A distributed one may also hold an optimizer. If it lacks some too, they may be misnamed.
    if stored.unused and (lacking or isinstance(stored, Folder)):
        warnings.warn(f"checkpoint: the model has no use for {listed(stored.unused)}", stacklevel=1)


def _kind(name: str) -> str:
    """Equal for a tensor of each block in a stack, but not for the layers of a Sequential."""
    return re.sub(r"\.\d+\.(?=.*\.)", ".*.", name)
