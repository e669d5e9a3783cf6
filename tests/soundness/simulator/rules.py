"""An op's operands and attributes, as ListRules names them. Nothing here says what an op does."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf import json_format

from shardplan.v1 import catalog_pb2

Attrs = dict[str, Any]


class Operand(NamedTuple):
    name: str
    is_optional: bool = False
    is_list: bool = False


class Attr(NamedTuple):
    name: str
    type: str
    # None: the attribute is required.
    default: Any = None
    alias: str = ""

    def spellings(self) -> tuple[str, ...]:
        return (self.name, self.alias) if self.alias else (self.name,)

    def typed(self, value: Any) -> Any:
        """JSON has only doubles, and spells infinities as strings."""
        if self.type == "int[]":
            return [int(item) for item in value]
        return {"int": int, "float": float, "bool": bool}.get(self.type, str)(value)


class Rule(NamedTuple):
    op: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    attrs: tuple[Attr, ...] = ()
    alias_of: str = ""
    second_form: "Rule | None" = None

    def with_defaults(self, given: Mapping[str, Any]) -> Attrs:
        """`given`, with each of the rule's attributes typed and under all its spellings."""
        attrs = dict(given)
        for attr in self.attrs:
            value = given.get(attr.name, given.get(attr.alias, attr.default))
            if value is not None:
                attrs.update(dict.fromkeys(attr.spellings(), attr.typed(value)))
        return attrs


def decode_rules(response: catalog_pb2.ListRulesResponse) -> dict[str, Rule]:
    def operands(messages: Iterable[Any]) -> tuple[Operand, ...]:
        return tuple(Operand(m.name, m.is_optional, m.is_list) for m in messages)

    def attr(message: Any) -> Attr:
        has_default = message.HasField("default_value")
        default = json_format.MessageToDict(message.default_value) if has_default else None
        return Attr(message.name, message.type, default, message.alias)

    def rule(message: Any) -> Rule:
        return Rule(
            message.op,
            operands(message.inputs),
            operands(message.outputs),
            tuple(map(attr, message.attrs)),
            message.alias_of,
            rule(message.second_form) if message.HasField("second_form") else None,
        )

    return {message.op: rule(message) for message in response.rules}


def by_name(operands: Sequence[Operand], flat: Sequence[Any]) -> dict[str, Any]:
    """Groups flat tensors by operand: a list for a list operand, None for one left out."""
    grouped, position = {}, 0
    for operand in operands:
        if operand.is_list:
            length = len(flat) - len(operands) + 1
            grouped[operand.name] = list(flat[position : position + length])
            position += length
        else:
            grouped[operand.name] = flat[position] if position < len(flat) else None
            position += 1
    return grouped


def flatten(grouped: Iterable[Any]) -> list[Any]:
    """Spells out list operands."""
    return [item for entry in grouped for item in (entry if isinstance(entry, list) else [entry])]


def each(function: Any, entry: Any) -> Any:
    """Applies a function to one operand: to each tensor of a list, and not to an absent one."""
    if isinstance(entry, list):
        return [function(item) for item in entry]
    return None if entry is None else function(entry)
