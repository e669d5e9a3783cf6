"""The JSON file that holds a model's plan. Reading one runs and imports nothing that it names."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

import torch

from shardplan import _checks
from shardplan.errors import InvalidArgumentError

_FORMAT = "shardplan.torch plan"
_VERSION = 1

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


def read(path: str | os.PathLike[str]) -> Any:
    """The content that `write` was given."""
    try:
        document = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{path}: is not JSON, or is cut short: {error}") from None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise InvalidArgumentError(f"{path}: is JSON, but not a file that ModelPlan.save wrote")
    if document.get("version") != _VERSION:
        raise _checks.mismatch(f"{path}: version", document.get("version"), str(_VERSION))
    if document.get("sha256") != _digest(document.get("plan")):
        raise InvalidArgumentError(
            f"{path}: the plan does not match its checksum, so it was edited or damaged; "
            "plan the model again"
        )
    return document["plan"]


def _digest(content: object) -> str:
    """Of the values, so that indentation, line ends and the order of keys do not count."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def encode_input(field: str, value: Any) -> Any:
    """A model's argument as JSON. Of a tensor only shape and dtype are kept."""
    if isinstance(value, torch.Tensor):
        return {"tensor": {"shape": list(value.shape), "dtype": str(value.dtype)}}
    kind = type(value)  # A subclass would come back as its base.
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
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(map(decode_input, items))
        case {"list": items}:
            return list(map(decode_input, items))
        case {"dict": pairs}:
            return {decode_input(key): decode_input(item) for key, item in pairs}
    raise _checks.mismatch("an argument", value, "a tensor, number, string or container")
