"""Reads a message that a caller gives whole: as itself, as a dict, or as JSON."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

from shardplan import _checks
from shardplan._attrs import encode_attrs
from shardplan.errors import InvalidArgumentError

_M = TypeVar("_M", bound=Message)

# Protobuf's errors quote the value at fault, whatever its size.
_MAX_ERROR_CHARACTERS = 500


def read_message(field: str, value: object, message_type: type[_M]) -> _M:
    """Follows protobuf's JSON mapping. An unknown field or enum name is an error."""
    if isinstance(value, message_type):
        return value
    if not isinstance(value, Mapping | str | bytes):
        raise _checks.mismatch(field, value, f"a {message_type.__name__}, a dict or JSON")
    try:
        fields = dict(value) if isinstance(value, Mapping) else _read_json(value)
        _refuse_misreadings(field, fields, message_type.DESCRIPTOR)
        return json_format.ParseDict(fields, message_type())
    except InvalidArgumentError:
        raise
    # Protobuf lets the others through where a dict has a value of an unexpected Python type.
    except (json_format.ParseError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InvalidArgumentError(f"{field}: {str(error)[:_MAX_ERROR_CHARACTERS]}") from None


def _read_json(given: str | bytes) -> Any:
    text = given.decode() if isinstance(given, bytes) else given
    text = text.removeprefix("\N{BYTE ORDER MARK}")
    if not text.lstrip().startswith("{"):
        raise ValueError(f"got {text[:40]!r}, expected a JSON object")
    return json.loads(text, object_pairs_hook=distinct_keys)


def distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"got {key!r} twice, expected distinct keys")
        fields[key] = value
    return fields


def _refuse_misreadings(path: str, value: object, descriptor: Any) -> None:
    """Protobuf would take [] or "" for an empty message, and round an attribute's integer."""
    if not isinstance(value, Mapping):
        raise _checks.mismatch(path, value, "a dict")
    if descriptor.full_name == "google.protobuf.Struct":
        encode_attrs(value, path)
        return
    for field in descriptor.fields:
        spellings = [name for name in {field.name, field.json_name} if name in value]
        if len(spellings) > 1:
            raise InvalidArgumentError(f"{path}.{field.name}: got it also as {field.json_name}")
        item = value[spellings[0]] if spellings else None
        if field.enum_type and isinstance(item, str) and not item.isdigit():
            names = [choice.name for choice in field.enum_type.values]
            if item not in names:
                raise _checks.mismatch(f"{path}.{field.name}", item, f"one of {', '.join(names)}")
        if item is None or field.message_type is None or field.message_type.GetOptions().map_entry:
            continue
        if isinstance(item, list | tuple) and _is_repeated(field):
            for index, element in enumerate(item):
                _refuse_misreadings(f"{path}.{field.name}[{index}]", element, field.message_type)
        else:
            _refuse_misreadings(f"{path}.{field.name}", item, field.message_type)


def _is_repeated(field: Any) -> bool:
    # Protobuf 7 has only the former, and protobuf 4 only the latter.
    if hasattr(field, "is_repeated"):
        return bool(field.is_repeated)
    return bool(field.label == field.LABEL_REPEATED)
