"""Turns callers' values into plain ones that protobuf can carry, or names the field that fails.

Only form is checked here. Whether a value makes sense is the server's to say.
"""

import contextlib
import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, SupportsFloat, TypeVar

from shardplan.errors import InvalidArgumentError

_T = TypeVar("_T")

INT64_MAX = 2**63 - 1


def mismatch(field: str, value: object, expected: str) -> InvalidArgumentError:
    # Python refuses to print an integer of many thousands of digits.
    is_huge = isinstance(value, int) and value.bit_length() > 256
    shown = "a huge integer" if is_huge else reprlib.repr(value)
    return InvalidArgumentError(f"{field}: got {shown}, expected {expected}")


def instance(field: str, value: object, expected: type[_T]) -> _T:
    if not isinstance(value, expected):
        raise mismatch(field, value, f"a {expected.__name__}")
    return value


def integer(field: str, value: Any, bits: int = 64) -> int:
    """Takes whatever Python takes as an index, such as NumPy's integers, except a bool."""
    with contextlib.suppress(TypeError):
        number = operator.index(value)
        if not isinstance(value, bool) and -(2 ** (bits - 1)) <= number < 2 ** (bits - 1):
            return number
    raise mismatch(field, value, f"a {bits}-bit integer")


def count(field: str, value: Any) -> int:
    """The schema takes a count of 0 for one that is not given, which would hide a mistake."""
    number = integer(field, value, 32)
    if number < 1:
        raise mismatch(field, value, "1 or more")
    return number


def real(field: str, value: object) -> float:
    if isinstance(value, SupportsFloat) and not isinstance(value, bool):
        # An array of several numbers has the method too, and a huge integer overflows.
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return float(value)
    raise mismatch(field, value, "a number")


def one_of(field: str, value: object, names: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in names:
        raise mismatch(field, value, f"one of {', '.join(names)}")
    return value


def text(field: str, value: object) -> str:
    if isinstance(value, str):
        with contextlib.suppress(UnicodeEncodeError):
            return value.encode().decode()
    raise mismatch(field, value, "a string of valid Unicode")


def is_sequence(value: object) -> bool:
    """Whether the value has items in an order. A string's characters do not count."""
    return (
        isinstance(value, Iterable)
        and not isinstance(value, str | bytes | bytearray | Mapping | Set)
        and getattr(value, "ndim", 1) != 0  # An array of no dims only claims to be iterable.
    )


def each(field: str, values: Any, convert: Callable[[str, Any], _T]) -> tuple[_T, ...]:
    if not is_sequence(values):
        raise mismatch(field, values, "a sequence")
    return tuple(convert(f"{field}[{index}]", value) for index, value in enumerate(values))


def entries(
    field: str,
    values: Any,
    convert_key: Callable[[str, Any], Any],
    convert_value: Callable[[str, Any], _T],
) -> tuple[tuple[Any, _T], ...]:
    """The pairs of a mapping, or of a sequence of pairs, sorted so that order does not count."""
    converted: dict[Any, _T] = {}
    for given_key, value in _pairs(field, values):
        key = convert_key(f"a key of {field}", given_key)
        if key in converted:
            raise InvalidArgumentError(f"{field}: got {key!r} twice, expected distinct keys")
        converted[key] = convert_value(f"{field}[{key!r}]", value)
    return tuple(sorted(converted.items(), key=lambda pair: repr(pair[0])))


def _pairs(field: str, values: Any) -> list[Any]:
    if isinstance(values, Mapping):
        return list(values.items())
    if is_sequence(values):
        pairs = list(values)
        if all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            return pairs
    raise mismatch(field, values, "a mapping")
