"""The graph that lowerings build."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardplan.inference import CustomRule
from shardplan.torch._lowering.kernel import Kernel


class Unsupported(Exception):
    """A call has no lowering. The message, if any, says which of its arguments are the reason."""


@dataclass(frozen=True)
class Spec:
    """A tensor's global shape and element type."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.dtype)


@dataclass(eq=False, repr=False)
class Value:
    """A tensor of the graph.

    Attributes:
        trained: Whether a gradient can flow from it to a parameter.
        origin: The call whose lowering made it, if any, with every argument that is not a tensor.
            That settles what a constant holds, and what a kernel computes.
    """

    spec: Spec
    name: str = ""
    trained: bool = False
    node: "Node | None" = None
    origin: str = ""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    def made_by(self, op: str) -> "tuple[Value, Mapping[str, Any]] | None":
        """The first operand and the attributes of its producer, if that is an `op` node."""
        if self.node is None or self.node.op != op or self.node.inputs[0] is None:
            return None
        return self.node.inputs[0], self.node.attrs


@dataclass(eq=False, repr=False)
class Node:
    """One op in the server's vocabulary, and its kernel.

    Attributes:
        rule: For an op that is not built in.
        may_draw: Whether the kernel is the user's code, or may otherwise draw random numbers that
            its rule does not know of. No two of its calls are then taken to be alike.
        scope: The path of the innermost module that it ran in.
        region: The number of the checkpointed region that it ran in, if it is trained in one.
        recompute: Whether that asks for it to run again, or for its results to be saved.
    """

    op: str
    inputs: Sequence[Value | None]
    attrs: Mapping[str, Any]
    kernel: Kernel
    rule: CustomRule | None = None
    may_draw: bool = False
    scope: str = ""
    region: int | None = None
    recompute: bool | None = None
    outputs: Sequence[Value | None] = field(default_factory=list)


class _Operand:
    def __repr__(self) -> str:
        return "_"


class Call:
    """An op's arguments, taken apart into its tensors and the rest."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.operands: list[Value] = []
        self._args = [self._take(arg) for arg in args]
        self._kwargs = {name: self._take(arg) for name, arg in kwargs.items()}

    def apply(self, target: Callable[..., Any], operands: Sequence[Any], **more: Any) -> Any:
        """Calls `target` with `operands` in place of the tensors."""
        rest = iter(operands)
        args = [_fill(arg, rest) for arg in self._args]
        kwargs = {name: _fill(arg, rest) for name, arg in self._kwargs.items()}
        return target(*args, **kwargs, **more)

    def kernel(self, target: Callable[..., Any]) -> Kernel:
        """The kernel that makes this very call on shards."""
        return lambda _, *shards: self.apply(target, shards)

    def __str__(self) -> str:
        keywords = (f"{name}={arg!r}" for name, arg in self._kwargs.items())
        return ", ".join([*map(repr, self._args), *keywords])

    def _take(self, arg: Any) -> Any:
        if isinstance(arg, Value):
            self.operands.append(arg)
            return _Operand()
        return [self._take(item) for item in arg] if isinstance(arg, list | tuple) else arg


def _fill(arg: Any, operands: Iterator[Any]) -> Any:
    if isinstance(arg, _Operand):
        return next(operands)
    return [_fill(item, operands) for item in arg] if isinstance(arg, list) else arg


def broadcast_shape(operands: Sequence[Value]) -> tuple[int, ...]:
    return tuple(torch.broadcast_shapes(*(x.shape for x in operands)))  # type: ignore[no-untyped-call]


def dtype_name(dtype: torch.dtype) -> str:
    """As the server spells it."""
    return str(dtype).removeprefix("torch.")


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
