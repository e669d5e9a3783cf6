"""How peft names and initialises the tensors that it adds to a model."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn

_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)")
_PEFT_MODEL = "base_model.model."


def adapter_configs(model: nn.Module) -> dict[str, Any]:
    """By the adapter's name. A model without peft has none."""
    return {k: v for x in model.modules() for k, v in vars(x).get("peft_config", {}).items()} | (
        vars(model).get("_peft_config") or {}  # Where prompt learning keeps them.
    )


def adapter_of(name: str, adapters: Iterable[str]) -> str | None:
    """peft keeps all that it adds in dicts by the adapter's name."""
    parts = name.split(".")
    return next((adapter for adapter in adapters if adapter in parts), None)


def is_added(name: str, adapters: Iterable[str]) -> bool:
    """Whether it is an adapter's, and no copy of one of the model's own tensors."""
    return adapter_of(unwrapped(name), adapters) is not None


def unwrapped(name: str) -> str:
    """What a tensor was called before peft wrapped or copied its module."""
    return _WRAPPERS.sub("", name)


def adapter_key(name: str, adapter: str) -> str:
    """A form that a tensor's name shares with its key in the adapter's file."""
    if name == f"prompt_encoder.{adapter}.embedding.weight":
        return "prompt_embeddings"
    name = f"{name}.".replace(f".modules_to_save.{adapter}.", ".").replace(f".{adapter}.", ".")
    return (
        name[:-1].removeprefix(_PEFT_MODEL).replace("magnitude_vector.weight", "magnitude_vector")
    )


def start_lora(configs: dict[str, Any], module: Any) -> None:
    """As peft does, for the ways to start that do not depend on the base weights."""
    if hasattr(type(module), "reset_lora_parameters"):
        for adapter in module.r:
            way = getattr(configs[adapter], "init_lora_weights", None)
            if way in (True, "gaussian"):
                module.reset_lora_parameters(adapter, way)
