"""What a server offers: its rules, version and limits."""

from collections.abc import Mapping
from dataclasses import dataclass

AttrValue = bool | int | float | str | tuple[int, ...] | None


@dataclass(frozen=True)
class Operand:
    """An input or output of an op. A list stands for one or more tensors, spelled out flat."""

    name: str
    is_optional: bool
    is_list: bool


@dataclass(frozen=True)
class Attr:
    """An attribute of an op. Its type is bool, int, float, str, dtype or int[]."""

    name: str
    type: str
    is_required: bool
    default: AttrValue
    alias: str | None


@dataclass(frozen=True)
class Rule:
    """A built-in op. `alias_of` is the op that it is another name for.

    `second_form` has Paddle's operands, where those are not these. A call may have either form.
    """

    op: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    attrs: tuple[Attr, ...]
    alias_of: str | None
    second_form: "Rule | None" = None


@dataclass(frozen=True)
class ServerInfo:
    """The server's version, and each of its limits by name."""

    version: str
    limits: Mapping[str, int]
