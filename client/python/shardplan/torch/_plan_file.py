"""The JSON file that holds a model's plan. Reading one runs and imports nothing that it names."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from shardplan import _checks
from shardplan.errors import InvalidArgumentError
from shardplan.v1.graph_pb2 import PlanGraphResponse

_FORMAT = "shardplan.torch plan"
_VERSION = 2


def _doubles(message: Any, seen: set[str]) -> Iterator[str]:
    """The names of the fields that are doubles, in a message or in any below it."""
    seen.add(message.full_name)
    for field in message.fields:
        if field.type == field.TYPE_DOUBLE:
            yield field.name
        elif field.message_type and field.message_type.full_name not in seen:
            yield from _doubles(field.message_type, seen)


# The keys under which numbers are floats.
_DOUBLES = {"attrs", *_doubles(PlanGraphResponse.DESCRIPTOR, set())}

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def write(path: str | os.PathLike[str], content: dict[str, Any]) -> None:
    document = {"format": _FORMAT, "version": _VERSION, "sha256": _digest(content), "plan": content}
    target = Path(path)
    # Every rank may save to one path at once, so each writes a draft of its own.
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(json.dumps(document) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> tuple[int, Any]:
    """The version of the format, and the content that `write` was given."""
    data = Path(path).read_bytes()
    try:
        document = json.loads(data)
        if isinstance(document, dict) and not _is_intact(document):
            # jq and JavaScript read every number as a double, and spell it in their own way.
            document = _retyped(json.loads(data, parse_int=float), is_double=False)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{path}: is not JSON, or is cut short: {error}") from None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise InvalidArgumentError(f"{path}: is JSON, but not a file that ModelPlan.save wrote")
    if document.get("version") not in (1, _VERSION):
        raise _checks.mismatch(f"{path}: version", document.get("version"), f"1 to {_VERSION}")
    if not _is_intact(document):
        raise InvalidArgumentError(
            f"{path}: the plan does not match its checksum, so it was edited or damaged; "
            "plan the model again"
        )
    return document["version"], document["plan"]


def _is_intact(document: dict[str, Any]) -> bool:
    return document.get("sha256") == _digest(document.get("plan"))


def _retyped(value: Any, is_double: bool) -> Any:
    """With an int for each float that stands where `write` puts ints."""
    if isinstance(value, dict):
        return {key: _retyped(item, is_double or key in _DOUBLES) for key, item in value.items()}
    if isinstance(value, list):
        return [_retyped(item, is_double) for item in value]
    if isinstance(value, float) and value.is_integer() and not is_double:
        return int(value)
    return value


def _digest(content: object) -> str:
    """Of the values, so that indentation, line ends and the order of keys do not count."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def encode_input(field: str, value: Any) -> Any:
    """A model's argument as JSON. Of a tensor only shape and dtype are kept."""
    if isinstance(value, torch.Tensor):
        return {"tensor": {"shape": list(value.shape), "dtype": str(value.dtype)}}
    kind = type(value)  # A subclass would come back as its base.
    if kind is int and abs(value) > 2**53:
        return {"int": str(value)}  # A tool that reads it as a double would round it.
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return {"float": repr(value)}  # JSON has no infinity.
    if kind in (tuple, list):
        return {kind.__name__: [encode_input(f"{field}[{i}]", v) for i, v in enumerate(value)]}
    if kind is dict:
        pairs = [
            [encode_input(f"a key of {field}", key), encode_input(f"{field}[{key!r}]", item)]
            for key, item in value.items()
        ]
        return {"dict": pairs}
    raise InvalidArgumentError(
        f"{field}: got a {kind.__name__}, but a plan file holds only tensors, numbers, strings and "
        "None, in tuples, lists and dicts"
    )


def decode_input(value: Any) -> Any:
    match value:
        case None | bool() | int() | str():
            return value
        case {"tensor": {"shape": shape, "dtype": dtype}}:
            return torch.empty(shape, dtype=_DTYPES[dtype], device="meta")
        case {"int": text}:
            return int(text)
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(map(decode_input, items))
        case {"list": items}:
            return list(map(decode_input, items))
        case {"dict": pairs}:
            return {decode_input(key): decode_input(item) for key, item in pairs}
    raise _checks.mismatch("an argument", value, "a tensor, number, string or container")
