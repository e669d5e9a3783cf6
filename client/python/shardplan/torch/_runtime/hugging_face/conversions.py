"""Renames and fuses a file's tensors by the rules that `from_pretrained` follows."""

import copy
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn


@dataclass
class Conversion:
    """Makes some of a model's tensors out of some of a file's, as when experts are stacked.

    Attributes:
        keys: By the converter's pattern that they match.
    """

    model: Any
    converter: Any
    name: str
    keys: dict[str, list[str]] = field(default_factory=dict)

    @property
    def stacks_rows(self) -> bool:
        """Whether the result has one row for each key of a pattern, made of those keys alone."""
        first, *others = [(type(x).__name__, vars(x).get("dim")) for x in self.converter.operations]
        return first == ("MergeModulelist", 0) and all(x == ("Concatenate", 1) for x in others)

    def run(
        self, read: Callable[[str], torch.Tensor], rows: slice = slice(None)
    ) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, keys in self.keys.items():
            for key in keys[rows]:
                converter.add_tensor(self.name, key, pattern, read(key))
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}


def outermost_pretrained(model: nn.Module) -> tuple[str, Any] | None:
    """The model of transformers that this one is or wraps, if there is just one, and its prefix."""
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        if hasattr(type(module), "base_model_prefix") and not path.startswith(tuple(found)):
            found[path and f"{path}."] = module
    return found.popitem() if len(found) == 1 else None


def sources(
    model: Any, keys: Iterable[str], names: Collection[str]
) -> tuple[Mapping[str, str], list[Conversion]]:
    """The key of each name that is stored as it is, and how the others are made."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [x for x in rules if isinstance(x, loading.WeightRenaming)]
    converters = [x for x in rules if isinstance(x, loading.WeightConverter)]
    known = model.base_model_prefix, dict.fromkeys(names, True)
    plain: dict[str, str] = {}
    conversions: dict[str, Conversion] = {}
    for key in sorted(keys, key=loading.dot_natural_key):  # So expert 10 comes after expert 9.
        name, pattern = loading.rename_source_key(key, renamings, converters, *known)
        if name not in names:
            name, pattern = loading.rename_source_key(key, [], [], *known)
        if pattern is None:
            plain[name] = key
        else:
            converter = next(x for x in converters if pattern in x.source_patterns)
            conversion = conversions.setdefault(name, Conversion(model, converter, name))
            conversion.keys.setdefault(pattern, []).append(key)
    return plain, list(conversions.values())


def worth_telling(model: Any, unused: Iterable[str]) -> list[str]:
    """Without the keys that the model's class is known to have no use for."""
    keys = types.SimpleNamespace(missing_keys=set(), unexpected_keys=set(unused))
    model._adjust_missing_and_unexpected_keys(keys)
    return sorted(keys.unexpected_keys)
