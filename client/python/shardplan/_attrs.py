"""Attribute values to and from protobuf's Struct, whose only numbers are doubles."""

import math
import sys
from collections.abc import Mapping
from typing import Any, SupportsIndex

from google.protobuf import struct_pb2

from shardplan import _checks
from shardplan.catalog import AttrValue

_LARGEST_DOUBLE = int(sys.float_info.max)


def encode_attrs(attrs: Mapping[str, object], field: str = "attrs") -> struct_pb2.Struct:
    return struct_pb2.Struct(fields=dict(_checks.entries(field, attrs, _checks.text, _value)))


def decode_attr(value: struct_pb2.Value, attr_type: str) -> AttrValue:
    match value.WhichOneof("kind"):
        case "bool_value":
            return value.bool_value
        case "number_value":
            return value.number_value if attr_type == "float" else _int64(value.number_value)
        case "string_value":
            return float(value.string_value) if attr_type == "float" else value.string_value
        case "list_value":
            return tuple(_int64(item.number_value) for item in value.list_value.values)
    return None


def decode_attrs(attrs: struct_pb2.Struct) -> dict[str, object]:
    """Without the rule at hand, a whole number becomes an int, and "inf" stays a string."""
    return {name: _untyped(value) for name, value in sorted(attrs.fields.items())}


def _untyped(value: struct_pb2.Value) -> object:
    if value.HasField("list_value"):
        return tuple(map(_untyped, value.list_value.values))
    number = value.number_value
    if value.HasField("number_value") and not (number.is_integer() and abs(number) <= 2**63):
        return number
    return decode_attr(value, "int")


def _value(field: str, value: object) -> struct_pb2.Value:
    if _checks.is_sequence(value):
        items = _checks.each(field, value, _scalar)
        return struct_pb2.Value(list_value=struct_pb2.ListValue(values=items))
    if value is None:
        return struct_pb2.Value(null_value=struct_pb2.NULL_VALUE)
    return _scalar(field, value)


def _scalar(field: str, value: Any) -> struct_pb2.Value:
    # NumPy's and PyTorch's scalars know which Python type they stand for.
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool):
        return struct_pb2.Value(bool_value=value)
    if isinstance(value, str):
        return struct_pb2.Value(string_value=_checks.text(field, value))
    if isinstance(value, float):
        if not math.isfinite(value):
            return struct_pb2.Value(string_value=str(float(value)))
        return struct_pb2.Value(number_value=value)
    if isinstance(value, SupportsIndex) and not _checks.is_sequence(value):
        return struct_pb2.Value(number_value=_double(field, int(value.__index__())))
    raise _checks.mismatch(field, value, "a bool, number or string, or a flat sequence of them")


def _double(field: str, number: int) -> float:
    """Rounds only from the ends of int64 on, which mean "no bound" and which the server clamps."""
    double = float(max(-_LARGEST_DOUBLE, min(number, _LARGEST_DOUBLE)))
    if double != number and abs(double) < _checks.INT64_MAX:
        expected = f"an integer that a double holds exactly (this one would become {int(double)})"
        raise _checks.mismatch(field, number, expected)
    return double


def _int64(double: float) -> int:
    return min(int(double), _checks.INT64_MAX)
