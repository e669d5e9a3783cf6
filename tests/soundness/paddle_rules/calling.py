"""Calls a rule with plain values. As a program, it serves calls of Paddle's own rules.

Some of those write past their arrays, so each batch of calls gets a process of its own.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from paddle.base import core

import shardplan.paddle as sp
from shardplan import Mesh, ShardplanError, Tensor
from tests.support.server_process import REPOSITORY_ROOT

_PADDLES_ERRORS = (IndexError, MemoryError, OSError, RuntimeError, ValueError)


class RuleCall(NamedTuple):
    """Among the arguments, a Tensor or None stands for a DistTensorSpec."""

    rule: str
    method: str
    mesh: tuple[int, ...]
    arguments: list[Any]


class Malformed(NamedTuple):
    """A TensorDistAttr that is no placement."""

    why: str


# Why there is no answer, or else the inputs' and the outputs' placements. These are Tensors
# whose sizes mean nothing, nested as the rule nests them.
Result = str | list[list[Any]]


def call_rule(get_rule: Callable[[str], Any], call: RuleCall) -> Result:
    mesh = Mesh(call.mesh)
    process_mesh = sp.to_dist_attr(Tensor([]), mesh).process_mesh

    def theirs(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(theirs, argument))
        if isinstance(argument, Tensor):
            return sp.to_spec(argument, mesh)
        return core.DistTensorSpec() if argument is None else argument

    def plain(result: Any) -> Any:
        if isinstance(result, list | tuple):
            return list(map(plain, result))
        try:
            result.process_mesh = process_mesh
            return sp.from_dist_attr([-1] * len(result.multi_dims_mapping), result)
        except ShardplanError as error:
            return Malformed(str(error))

    arguments = theirs(call.arguments)
    try:
        result = getattr(get_rule(call.rule), call.method)(*arguments)
    except (ShardplanError, *_PADDLES_ERRORS) as error:
        return str(error)
    return plain(result)


@contextlib.contextmanager
def paddles_rules() -> Iterator[Callable[[Sequence[RuleCall]], list[Result]]]:
    path = os.pathsep.join([str(REPOSITORY_ROOT), str(REPOSITORY_ROOT / "client/python")])
    with subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": path},
    ) as process:

        def ask(calls: Sequence[RuleCall]) -> list[Result]:
            pickle.dump(calls, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        yield ask


def _in_own_process(calls: Sequence[RuleCall]) -> list[Result]:
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        with open(writer, "wb") as pipe:
            pickle.dump([call_rule(core.get_phi_spmd_rule, call) for call in calls], pipe)
        os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        sent = pipe.read()
    if os.waitpid(child, 0)[1] == 0:
        return pickle.loads(sent)
    if len(calls) == 1:
        return ["the process crashes"]
    return [result for call in calls for result in _in_own_process([call])]


def serve() -> None:
    core.disable_signal_handler()  # It is slow to print the stack.
    while sys.stdin.buffer.peek():
        pickle.dump(_in_own_process(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    # Pickles must name this module as others import it.
    from tests.soundness.paddle_rules import calling

    calling.serve()
