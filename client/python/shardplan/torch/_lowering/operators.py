"""What PyTorch itself says about an operator."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from shardplan.torch._lowering.kernel import Kernel, Local
from shardplan.torch._lowering.registry import Target
from shardplan.torch._lowering.values import Call

aten = torch.ops.aten

# Pointwise, though PyTorch does not tag them so.
_UNTAGGED = (
    *(aten.__and__.Scalar, aten.__and__.Tensor, aten.__or__.Scalar, aten.__or__.Tensor),
    *(aten.floor_divide.default, aten.floor_divide.Scalar, aten.hardswish.default),
    *(aten.leaky_relu.default, aten.log_sigmoid.default, aten._prelu_kernel.default),
    *(aten.where.Scalar, aten.where.ScalarOther, aten.where.ScalarSelf, aten.isclose.default),
    *(aten.masked_fill.Tensor, aten.complex.default, aten.polar.default, aten._conj.default),
)

# Where a tensor lives, and how it is laid out, is not the graph's to say.
_PLACEMENT_KEYWORDS = frozenset({"device", "layout", "pin_memory", "memory_format"})


Reach = Literal["element", "row"]
"""What a result and the gradients depend on: one place in the operands, or their last dim."""


class AutogradFunction:
    """A `torch.autograd.Function` as an op that gives only its tensor results."""

    def __init__(self, function: Any, reach: Reach | None = None) -> None:
        self.__name__: str = function.__name__
        self.reach = reach
        self._function = function

    def __call__(self, *args: Any) -> Any:
        leaves = pytree.tree_leaves(self._function.apply(*args))
        results = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        return results[0] if len(results) == 1 else results


def name_of(target: Target) -> str:
    """As in "aten.add.Tensor"."""
    return str(target) if isinstance(target, OpOverload) else target.__name__


def short_name_of(target: Target) -> str:
    """As in "add"."""
    return target.__name__.partition(".")[0].strip("_")


@functools.cache
def _operator_spellings(target: OpOverload) -> tuple[str, ...]:
    dotted = (str(target), str(target.overloadpacket))
    return tuple(form for name in dotted for form in (name, name.replace(".", "::", 1)))


def spellings(target: Target) -> tuple[str, ...]:
    """The names by which a custom rule may refer to it, the most specific first."""
    return _operator_spellings(target) if isinstance(target, OpOverload) else (target.__name__,)


def normalized(
    target: Target, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """An ATen call with its defaults filled in, and only keyword-only arguments by keyword."""
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return args, kwargs
    positional, keywords = list(args), {}
    for argument in target._schema.arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if isinstance(value, int) and argument.name not in kwargs and argument.name == "dtype":
            continue  # A schema gives its default dtype as a number.
        if not argument.kwarg_only:
            positional.append(value)
        elif argument.name not in _PLACEMENT_KEYWORDS:
            keywords[argument.name] = value
    return positional, keywords


def is_pointwise(target: Target) -> bool:
    """Whether each element of an op's one result depends only on the operands' elements there."""
    if isinstance(target, AutogradFunction):
        return target.reach == "element"
    if target in _UNTAGGED:
        return True
    return (
        isinstance(target, OpOverload)
        and torch.Tag.pointwise in target.tags
        and not is_random(target)
        and [str(result.type) for result in target._schema.returns] == ["Tensor"]
    )


def is_random(target: Target) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


def is_repeatable(target: Target) -> bool:
    """Whether equal calls are known to give equal results."""
    return isinstance(target, OpOverload) and target.namespace == "aten" and not is_random(target)


def is_primitive(target: Target) -> bool:
    return isinstance(target, OpOverload) and target.namespace == "prims"


def is_composite(target: Target) -> bool:
    """Whether PyTorch defines an op by its decomposition, and so differentiates that too."""
    return isinstance(target, OpOverload) and bool(target._can_decompose())


def decomposition(target: Target) -> Target | None:
    """The same computation in terms of other operators."""
    if not isinstance(target, OpOverload):
        return None
    return target.decompose if is_composite(target) else decomposition_table.get(target)


def opaque_kernel(target: Target, call: Call) -> Kernel:
    """Makes `call` on contiguous shards, as some kernels need them."""
    count = len(call.operands)
    takes_device = (
        isinstance(target, OpOverload)
        and target.namespace == "aten"
        and any(a.name == "device" and a.kwarg_only for a in target._schema.arguments)
    )

    def kernel(local: Local, *shards: torch.Tensor) -> Any:
        device = {"device": local.device} if takes_device else {}
        operands = [shard.contiguous() for shard in shards[:count]]
        return pytree.tree_leaves(call.apply(target, operands, **device))

    return kernel


def has_known_shape(example: object) -> bool:
    """False for a tensor whose sizes depend on data, and for a number that was read from one."""
    if isinstance(example, torch.Tensor):
        return all(isinstance(size, int) for size in example.shape)
    return not isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool)


def drop_unread(graph: torch.fx.Graph) -> None:
    """Unlike FX's own pass, this also drops assertions and unused random numbers."""
    for node in reversed(graph.nodes):
        if node.op not in ("placeholder", "output") and not node.users:
            graph.erase_node(node)
