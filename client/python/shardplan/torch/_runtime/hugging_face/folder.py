"""Reads shards from safetensors, as `save_pretrained` writes them for a model or an adapter."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardplan.errors import InvalidArgumentError
from shardplan.torch._lowering.kernel import Block
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.hugging_face import adapters, conversions
from shardplan.torch._runtime.hugging_face.conversions import Conversion
from shardplan.torch._runtime.state import StateRef
from shardplan.torch._sharding import Sharding, shard_of

_WEIGHTS, _ADAPTER = "model.safetensors", "adapter_model.safetensors"


def has_safetensors(path: str | os.PathLike[str]) -> bool:
    path = Path(path)
    if path.is_file():
        return path.suffix == ".safetensors"
    found = (*path.glob("*.safetensors"), *path.glob(f"*/{_ADAPTER}"))
    return bool(found) and not (path / ".metadata").exists()


class Folder:
    """Its files are mapped into memory, so a process reads only the parts that it copies.

    Attributes:
        shapes: Of the model's tensors that it has.
        unused: Its keys that the model has no place for.
        has_only_adapters: Whether peft wrote it.
    """

    def __init__(
        self, path: Path, key: str | None, model: nn.Module, refs: Mapping[str, StateRef]
    ) -> None:
        self._files: dict[str, tuple[Any, str]] = {}
        # A tied weight may be there under several of its names.
        self._keys: dict[str, list[str]] = {}
        self._conversions: list[tuple[Conversion, dict[str, str]]] = []
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.unused: list[str] = []
        names = {saved: name for name, ref in refs.items() for saved in ref.saved_names}
        files = _weight_files(path)
        self.has_only_adapters = not files
        if files:
            for file in files:
                self._open(file, "" if key is None else f"{key}.", "")
            self._find_weights(model, names)
        has_adapter = path.is_dir() and any((*path.glob(_ADAPTER), *path.glob(f"*/{_ADAPTER}")))
        if not files or (has_adapter and adapters.adapter_configs(model)):
            self._find_adapters(path, model, names)
        elif (path / _ADAPTER).exists():
            self.unused.append(_ADAPTER)
        self.shapes |= {name: tuple(self._meta(x[0]).shape) for name, x in self._keys.items()}

    def read(
        self, grid: Grid, shardings: Mapping[str, Sharding], shards: Mapping[str, torch.Tensor]
    ) -> None:
        blocks = {x: shardings[x].block(grid.coordinate) for x in shards if shards[x].numel()}
        with grid.together():
            for name in (x for x in self._keys if x in blocks):
                first, *others = self._keys[name]
                value = self._part(first, blocks[name])
                _fill(shards[name], value, name)
                for other in others:
                    if not value.equal(self._part(other, blocks[name])):
                        raise InvalidArgumentError(
                            f"checkpoint: has different values for {first!r} and {other!r}, "
                            "which the model ties"
                        )
            for conversion, results in self._conversions:
                held = {name: blocks[name] for name in results if name in blocks}
                for name, value in self._converted(conversion, results, held):
                    _fill(shards[name], value, name)

    def _open(self, path: Path, removed: str, added: str) -> list[str]:
        import safetensors

        file: Any = safetensors.safe_open(path, "pt")
        stored = file.keys()
        found = {
            added + x.removeprefix(removed): (file, x) for x in stored if x.startswith(removed)
        }
        self._files |= found
        return list(found)

    def _find_weights(self, model: nn.Module, names: Mapping[str, str]) -> None:
        found = conversions.outermost_pretrained(model)
        # A wrapper's own state dict, or one of a model that is not Hugging Face's.
        if found is None or (found[0] and any(x.startswith(found[0]) for x in self._files)):
            for saved in (x for x in names if x in self._files):
                self._keys.setdefault(names[saved], []).append(saved)
            self.unused = sorted(self._files.keys() - names.keys())
            if found is None or 2 * len(self.unused) < len(self._files):
                return
            self._keys.clear()
        prefix, pretrained = found
        own = [
            (adapters.unwrapped(f".{saved.removeprefix(prefix)}")[1:], name)
            for saved, name in names.items()
            if saved.startswith(prefix)
        ]
        plain, converted = conversions.sources(pretrained, self._files, dict(own))
        for saved, name in own:
            if saved in plain:
                self._keys.setdefault(name, []).append(plain[saved])
        used = {key for keys in self._keys.values() for key in keys}
        for conversion in converted:
            made = conversion.run(self._meta)
            results = {name: saved for saved, name in own if saved in made}
            self.shapes |= {name: tuple(made[saved].shape) for name, saved in results.items()}
            self._conversions.append((conversion, results))
            used.update(*conversion.keys.values())
        self.unused = conversions.worth_telling(pretrained, self._files.keys() - used)

    def _find_adapters(self, path: Path, model: nn.Module, names: Mapping[str, str]) -> None:
        configs = adapters.adapter_configs(model)
        if not configs:
            raise InvalidArgumentError("checkpoint: has only an adapter, but the model has none")
        # peft puts its default adapter at the top, and each other one in a folder of its name.
        top = "default" if "default" in configs else next(iter(configs))
        files = {top: path if path.is_file() else path / _ADAPTER}
        files = {x: file for x, file in files.items() if file.exists()}
        files |= {x: file for x in configs if (file := path / x / _ADAPTER).exists()}
        found: dict[str, list[str]] = {}
        for adapter, file in files.items():
            places = {adapters.adapter_key(saved, adapter): name for saved, name in names.items()}
            for key in self._open(file, "", f"{adapter}/"):
                name = places.get(adapters.adapter_key(key.partition("/")[2], adapter))
                if name is None:
                    raise InvalidArgumentError(f"checkpoint: has {key!r}, which the model lacks")
                found.setdefault(name, []).append(key)
        self._keys |= found  # An adapter's own copy of a weight is the one that was trained.

    def _slice(self, key: str) -> Any:
        file, stored = self._files[key]
        return file.get_slice(stored)

    def _meta(self, key: str) -> torch.Tensor:
        return torch.empty(self._slice(key).get_shape(), device="meta")

    def _part(self, key: str, block: Block | None = None) -> torch.Tensor:
        spans = zip(block.offset, block.shape, strict=True) if block else ()
        part: torch.Tensor = self._slice(key)[(*(slice(at, at + n) for at, n in spans), ...)]
        return part

    def _converted(
        self, conversion: Conversion, results: Mapping[str, str], blocks: Mapping[str, Block]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """A process reads only its own experts. Any other conversion needs its sources whole."""
        if conversion.stacks_rows:
            for name, block in blocks.items():
                rows = slice(block.offset[0], block.offset[0] + block.shape[0])
                stack = conversion.run(self._part, rows)[results[name]]
                yield name, shard_of(stack, Block((0, *block.offset[1:]), block.shape, stack.shape))
        elif blocks:
            made = conversion.run(self._part)
            yield from ((name, shard_of(made[results[name]], x)) for name, x in blocks.items())


def _weight_files(path: Path) -> list[Path]:
    """An earlier save may have left others in the folder."""
    if path.is_file():
        return [path] if path.name != _ADAPTER else []
    config, index = path / "config.json", path / f"{_WEIGHTS}.index.json"
    if config.exists() and json.loads(config.read_bytes()).get("quantization_config"):
        raise InvalidArgumentError("checkpoint: is quantized; save it with floating-point weights")
    if (path / _WEIGHTS).exists():
        return [path / _WEIGHTS]
    if index.exists():
        return [
            path / x for x in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        ]
    return sorted(x for x in path.glob("*.safetensors") if x.name != _ADAPTER)


def _fill(shard: torch.Tensor, value: torch.Tensor, name: str) -> None:
    if shard.is_floating_point() and not value.is_floating_point():
        raise InvalidArgumentError(
            f"checkpoint: has {name!r} as {value.dtype}, but the model's is {shard.dtype}"
        )
    shard.copy_(value)
