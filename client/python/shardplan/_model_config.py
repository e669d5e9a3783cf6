"""A Hugging Face config as a Struct, from wherever the caller has it."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from google.protobuf.struct_pb2 import Struct

from shardplan import _checks
from shardplan._messages import distinct_keys
from shardplan.errors import InvalidArgumentError

# Protobuf parses only 100 nested messages, and each level of JSON takes up to three.
_MAX_DEPTH = 24


@runtime_checkable
class _TransformersConfig(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


ModelConfig = Mapping[str, Any] | str | os.PathLike[str] | _TransformersConfig
"""The contents of a config.json, the path of that file or of its folder, or a config object."""


def encode_config(model: ModelConfig) -> Struct:
    config = Struct()
    config.update(_plain("model", _fields(model), _MAX_DEPTH))
    return config


def _fields(model: object) -> Mapping[str, Any]:
    if isinstance(model, Mapping):
        return model
    if isinstance(model, str | os.PathLike):
        return _read(Path(model))
    if not isinstance(model, _TransformersConfig):
        raise _checks.mismatch("model", model, "a dict, a path or a transformers config")
    # to_dict leaves this choice out.
    attention = getattr(model, "_attn_implementation_internal", None)
    return model.to_dict() | ({"attn_implementation": attention} if attention else {})


def _read(path: Path) -> Mapping[str, Any]:
    if os.path.isdir(path):
        path /= "config.json"
    try:
        fields = json.loads(path.read_bytes(), object_pairs_hook=distinct_keys)
    except OSError as error:
        raise InvalidArgumentError(f"model: cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"model: {path}: {error}") from None
    if not isinstance(fields, dict):
        raise _checks.mismatch(f"model: {path}", fields, "a JSON object")
    return fields


def _plain(field: str, value: Any, depth: int) -> Any:
    if depth < 0:
        raise InvalidArgumentError(f"{field}: nests more than {_MAX_DEPTH} levels deep")
    if isinstance(value, Mapping):
        # A config object's id2label has integers for keys.
        return {
            _checks.text(f"a key of {field}", str(key)): _plain(f"{field}.{key}", item, depth - 1)
            for key, item in value.items()
        }
    if _checks.is_sequence(value):
        return list(_checks.each(field, value, lambda at, item: _plain(at, item, depth - 1)))
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _checks.text(field, value)
    number = _checks.real(field, value)
    # A request must have a form in JSON, which has no infinity.
    return number if math.isfinite(number) else str(number)
