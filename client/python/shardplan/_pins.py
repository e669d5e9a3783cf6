"""Finds the tensors that a user's pins mean, in a model of any framework."""

import difflib
import fnmatch
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardplan import _checks
from shardplan.errors import InvalidArgumentError
from shardplan.placement import Mesh, Tensor


def resolve_pins(
    pins: object,
    inputs: Sequence[str],
    parameters: Mapping[str, str],
    placed: Callable[[str, Any, str], Tensor],
) -> dict[str, Tensor]:
    """By graph input. A glob covers parameters, and a plain name overrides it.

    `parameters` has the input for each name of a parameter. `placed` takes a pin's field, its value
    and an input.
    """
    known = {name: name for name in inputs} | dict(parameters)
    named: dict[str, tuple[str, Tensor]] = {}
    matched: dict[str, tuple[str, Tensor]] = {}
    entries = _checks.entries("pins", pins, _checks.text, lambda _, placement: placement)
    for pattern, placement in sorted(entries, key=lambda entry: entry[0] not in known):
        chosen = named if pattern in known else matched
        for name in _matches(pattern, known, parameters):
            if chosen is matched and name in named:
                continue
            tensor = placed(f"pins[{pattern!r}]", placement, name)
            rival, earlier = chosen.setdefault(name, (pattern, tensor))
            if earlier != tensor:
                raise InvalidArgumentError(
                    f"pins: got {rival!r} and {pattern!r}, which place {name} differently, "
                    "expected one placement for it"
                )
    return {name: tensor for name, (_, tensor) in (matched | named).items()}


def cut_as(field: str, cuts: Sequence[Any], name: str, shape: Sequence[int], mesh: Mesh) -> Tensor:
    """Without any cuts, it is whole."""
    if cuts and len(cuts) != len(shape):
        expected = f"{len(shape)} entries, one per dim of {name}, whose shape is {list(shape)}"
        raise _checks.mismatch(field, list(cuts), expected)
    try:
        return Tensor(shape, cuts or None).on(mesh)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(field + error.message.removeprefix("cuts")) from None


def _matches(pattern: str, known: Mapping[str, str], parameters: Mapping[str, str]) -> list[str]:
    if pattern in known:
        return [known[pattern]]
    names = [name for alias, name in parameters.items() if fnmatch.fnmatchcase(alias, pattern)]
    if not names:
        nearest = ", ".join(difflib.get_close_matches(pattern, parameters, cutoff=0))
        raise InvalidArgumentError(
            f"pins: got {pattern!r}, which matches no parameter; the nearest are {nearest}"
        )
    return names
