"""Calls an op of a static program in dynamic mode, on one process's shards."""

import ast
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core

from shardplan.errors import FailedPreconditionError
from shardplan.inference import Strategy
from shardplan.paddle._shards import Shards


def call(op: str, arguments: Mapping[str, Any], written: Sequence[str] = ()) -> list[Any]:
    """The op's results, flat and without those that only its gradient reads.

    The arguments are in the program's order. Those that the op writes to are left as they were.
    """
    if op == "stop_gradient":
        return [arguments["x"].detach()]
    function = getattr(core.eager.ops, op, None) or getattr(core.eager.ops, op.removesuffix("_"))
    if op in ("argmax", "argmin"):
        axis = None if arguments["flatten"] else int(arguments["axis"])
        arguments = {**arguments, "axis": axis, "keepdim": arguments["keepdims"]}
    stated = _argument_orders().get(op, [])
    order = [name for name in stated if name in arguments]
    # One that takes a name has the signature of Paddle's public function, and derives the rest.
    names = order if len(order) == len(arguments) or "name" in stated else arguments
    values = [arguments[name].clone() if name in written else arguments[name] for name in names]
    return list(paddle.utils.flatten(function(*values)))


def call_on_shards(
    op: str, arguments: dict[str, Any], written: Sequence[str], strategy: Strategy, shards: Shards
) -> list[Any]:
    """Also meets the strategy's obligations, but for the seeds."""
    for obligation in strategy.obligations:
        given, made = strategy.inputs[0], strategy.outputs[0]
        assert given is not None and made is not None
        match obligation.kind, op.removesuffix("_"):
            case "distinct_seeds", _:
                pass
            case "local_shape", "reshape" | "squeeze":
                return [arguments["x"].reshape(shards.shape(made))]
            case "local_shape", "expand" | "expand_as":
                return [arguments["x"].expand(shards.shape(made))]
            case "local_shape", _ if "groups" in arguments:
                arguments["groups"] //= shards.count(obligation.mesh_dims)
            case "mask_lookup", "embedding":
                table = strategy.inputs[1]
                assert table is not None
                return [_look_up(arguments, shards.index(table.cuts[0]), table.shape[0])]
            case _:
                raise FailedPreconditionError(f"plan: {op} owes {obligation.kind}, unknown for it")
    return call(op, arguments, written)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    state = paddle.get_rng_state()
    paddle.seed(seed)
    try:
        yield
    finally:
        paddle.set_rng_state(state)


def _look_up(arguments: Mapping[str, Any], shard: int, vocabulary: int) -> paddle.Tensor:
    ids, table, padding = arguments["x"], arguments["weight"], arguments["padding_idx"]
    rows = ids - shard * len(table)
    # An id outside the whole table stays outside, for the kernel to refuse.
    skipped = (
        ((rows < 0) | (rows >= len(table)) | (ids == padding)) & (ids >= 0) & (ids < vocabulary)
    )
    found = paddle.nn.functional.embedding(paddle.where(skipped, 0 * rows, rows), table)
    return found * (~skipped).unsqueeze(-1).astype(found.dtype)


@functools.cache
def _argument_orders() -> dict[str, list[str]]:
    """A program lists an attribute that may be a tensor out of turn. Paddle's stubs do not."""
    stubs = Path(paddle.__file__).parent / "_typing/libs/libpaddle/eager/ops/__init__.pyi"
    functions = (x for x in ast.parse(stubs.read_text()).body if isinstance(x, ast.FunctionDef))
    return {function.name: [x.arg for x in function.args.args] for function in functions}
