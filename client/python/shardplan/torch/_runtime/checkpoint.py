"""Reads each process's shards from a distributed checkpoint."""

import os
from collections.abc import Mapping

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.storage import StorageReader

from shardplan.errors import InvalidArgumentError
from shardplan.torch._runtime.dtensors import as_dtensor
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.state import StateRef
from shardplan.torch._sharding import Sharding

Source = str | os.PathLike[str] | StorageReader


def read_shards(
    grid: Grid,
    refs: Mapping[str, StateRef],
    shardings: Mapping[str, Sharding],
    source: Source,
    key: str | None,
) -> dict[str, torch.Tensor]:
    """Those of everything that `state_dict` has. `key` is where the checkpoint keeps that."""
    with grid.together():
        reader = source if isinstance(source, StorageReader) else FileSystemReader(source)
        try:
            stored = reader.read_metadata().state_dict_metadata
        except Exception as error:  # Unpickling a damaged file can raise anything.
            raise InvalidArgumentError(f"checkpoint: cannot be read: {error!r}") from error
        shards, wanted = {}, {}
        for name, ref in refs.items():
            if ref.saved_names:
                sharding = shardings[name]
                is_held = sharding.is_held(grid.coordinate)
                shape = sharding.block(grid.coordinate).shape if is_held else (0,)
                shards[name] = torch.empty(shape, dtype=sharding.dtype, device=grid.device)
                wanted[_find(stored, key, ref, sharding)] = as_dtensor(grid, sharding, shards[name])
    handle = grid.everyone.handle
    try:
        load(wanted, storage_reader=reader, process_group=handle, no_dist=handle is None)
    except CheckpointException as error:  # On every process. It is no Exception.
        raise InvalidArgumentError(f"checkpoint: cannot be read: {error}") from error
    return shards


def _find(stored: Mapping[str, object], key: str | None, ref: StateRef, sharding: Sharding) -> str:
    """A tied weight may be there under any of its names."""
    names = [name if key is None else f"{key}.{name}" for name in ref.saved_names]
    for name in names:
        entry = stored.get(name)
        if isinstance(entry, TensorStorageMetadata):
            if tuple(entry.size) != sharding.shape:
                raise InvalidArgumentError(
                    f"checkpoint: has {name!r} as {list(entry.size)}, "
                    f"but the model's is {list(sharding.shape)}"
                )
            return name
    ending = f".{ref.saved_names[0]}"
    keys = [name.removesuffix(ending) for name in stored if name.endswith(ending)]
    hint = f"; did you mean checkpoint_key={keys[0]!r}?" if keys else ""
    raise InvalidArgumentError(f"checkpoint: lacks {names[0]!r}{hint}")
