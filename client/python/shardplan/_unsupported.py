"""Ops without a rule: running them replicated, or saying what they are."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from shardplan.errors import InvalidArgumentError
from shardplan.inference import CustomRule

_MODULES_SHOWN = 4


class UnsupportedOpsError(InvalidArgumentError):
    """A model calls ops that cannot be planned. `ops` has the modules that call each."""

    ops: Mapping[str, Sequence[str]]


def replicated_rule(op: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> CustomRule:
    """Keeps all of these `shape`s whole. Unlike the server's `replicated`, it has a gradient."""
    factors = (f"d{i}" for i in count())
    sizes: dict[str, int] = {}

    def side(specs: Sequence[Any]) -> str:
        tensors = [{next(factors): size for size in spec.shape} for spec in specs]
        for tensor in tensors:
            sizes.update(tensor)
        return ", ".join(" ".join(tensor) for tensor in tensors)

    return CustomRule(op, f"{side(inputs)} -> {side(outputs)}", sizes=sizes, whole=list(sizes))


def unsupported_ops_error(
    ops: Mapping[str, Sequence[str]],
    data_dependent: Mapping[str, Sequence[str]],
    framework: str = "torch",
) -> UnsupportedOpsError:
    """Both map an op to the modules that call it."""
    lines = []
    if ops:
        lines += ["model: calls ops that have no rule:", *_listed(ops)]
        example = next(iter(ops)).partition(" ")[0]
        lines.append(
            f'Describe each with custom_rules=[shardplan.CustomRule("{example}", signature)], '
            "or pass replicate_unsupported=True to run them whole on every process."
        )
    if data_dependent:
        lines += ["model: calls ops that cannot be planned:", *_listed(data_dependent)]
    if any(" " not in op for op in data_dependent):  # The others state their own cause.
        lines.append(
            "A plan fixes every size and every branch. Rewrite these to keep sizes fixed, "
            f"as by masking with {framework}.where."
        )
    error = UnsupportedOpsError("\n".join(lines))
    error.ops = {**ops, **data_dependent}
    return error


def _listed(ops: Mapping[str, Sequence[str]]) -> list[str]:
    lines = []
    for op, modules in ops.items():
        shown = ", ".join(module or "the model itself" for module in modules[:_MODULES_SHOWN])
        rest = len(modules) - _MODULES_SHOWN
        lines.append(f"  {op}, in {shown}" + (f" and {rest} more" if rest > 0 else ""))
    return lines
