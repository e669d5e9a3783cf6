"""Finds out how a `torch.autograd.Function` may be cut, from the ops of both its passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx

from shardplan.inference import CustomRule
from shardplan.torch._lowering import operators
from shardplan.torch._lowering.operators import Reach
from shardplan.torch._lowering.values import Spec, Value

aten = torch.ops.aten

# Not tagged pointwise, but they take their operand's shape and look at no position.
_SHAPE_FOLLOWERS = (
    *(aten.detach.default, aten.alias.default, aten._to_copy.default),
    *(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default),
    aten.scalar_tensor.default,
)
# Their second argument is the dim, or the list of dims, along which they work.
_ALONG_A_DIM = (
    *(aten.gather, aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_),
    *(aten._softmax, aten._log_softmax, aten.cumsum, aten.sum, aten.mean, aten.amax, aten.amin),
)


def reach_of(function: Any, args: Sequence[Any]) -> Reach | None:
    """It must run the same ops for any sizes of the dims that may be cut. A tensor is a Spec."""
    shapes = [x.shape for x in args if isinstance(x, Spec)]
    has_rows = len(shapes[0]) > 1 and len({shape[:-1] for shape in shapes}) == 1
    reaches: list[Reach] = ["element", "row"] if has_rows else ["element"]
    try:
        graph = _both_passes(function, args)
        for reach in reaches:
            least = [_least(x, reach) if isinstance(x, Spec) else x for x in args]
            ops = _ops(graph, reach)
            if ops is not None and ops == _ops(_both_passes(function, least), reach):
                return reach
    except Exception:  # The user's code may refuse other sizes, or need values.
        pass
    return None


def rule_by_rows(name: str, operands: Sequence[Value], result: Spec) -> CustomRule:
    sizes = {f"d{i}": x.shape[-1] for i, x in enumerate([*(x.spec for x in operands), result])}
    *given, made = (f"... {factor}" for factor in sizes)
    signature = f"{', '.join(given)} -> {made}"
    op = f"{name}[{','.join(map(str, sizes.values()))}]"
    return CustomRule(op, signature, sizes=sizes, whole=list(sizes))


def _least(x: Spec, reach: Reach) -> Spec:
    kept = x.shape[-1:] if reach == "row" else ()
    return Spec((1,) * (len(x.shape) - len(kept)) + kept, x.dtype)


def _both_passes(function: Any, args: Sequence[Any]) -> Graph:
    call = operators.AutogradFunction(function)

    def gradients(*operands: torch.Tensor) -> Any:
        given = iter(operands)
        result = call(*(next(given) if isinstance(arg, Spec) else arg for arg in args))
        trained = [x for x in operands if x.requires_grad]
        return torch.autograd.grad(result, trained, torch.ones_like(result), allow_unused=True)

    with FakeTensorMode(), torch.inference_mode(False), torch.enable_grad():
        operands = [
            torch.empty(x.shape, dtype=x.dtype, requires_grad=x.dtype.is_floating_point)
            for x in args
            if isinstance(x, Spec)
        ]
        graph: Graph = make_fx(gradients)(*operands).graph
    return graph


def _ops(graph: Graph, reach: Reach) -> list[str] | None:
    """None if one of them reaches further."""
    ops = []
    for node in graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        if node.target is aten.view.default:  # Autograd's, of an operand that is returned.
            if node.meta["val"].shape != node.args[0].meta["val"].shape:
                return None
        elif (
            node.target in _SHAPE_FOLLOWERS
            or operators.is_pointwise(node.target)
            or (reach == "row" and _stays_in_its_row(node))
        ):
            ops.append(f"{node.target}{node.args}{node.kwargs}")
        else:
            return None
    return ops


def _stays_in_its_row(node: Any) -> bool:
    if getattr(node.target, "overloadpacket", None) not in _ALONG_A_DIM or len(node.args) < 2:
        return False
    operand, dim, *_ = node.args
    rank = operand.meta["val"].ndim
    return node.meta["val"].ndim == rank and dim in (-1, rank - 1, [-1], [rank - 1])
