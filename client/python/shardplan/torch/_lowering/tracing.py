"""Runs PyTorch functions on tensors without values."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from shardplan.torch._lowering import operators
from shardplan.torch._lowering.registry import Target
from shardplan.torch._lowering.values import Call, Unsupported


def _operands(call: Call) -> list[torch.Tensor]:
    return [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in call.operands]


def example_of(function: Target, call: Call) -> Any:
    """What a call returns, without values."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        return call.apply(function, _operands(call))


def graph_of(function: Target, call: Call) -> torch.fx.GraphModule:
    """The ops that a call runs, without mutations. The graph's inputs are the call's tensors."""

    def run(*operands: torch.Tensor) -> Any:
        results = call.apply(function, operands)
        if results is NotImplemented:
            raise Unsupported
        return tuple(results) if isinstance(results, list | tuple) else results

    def traced(traceable: Target) -> torch.fx.GraphModule:
        with FakeTensorMode(allow_non_fake_inputs=True):
            operands = _operands(call)
        trace = make_fx(traceable, tracing_mode="fake", _allow_non_fake_inputs=True)
        # Some decompositions would pick a kernel that only this machine's CPU has.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
            return trace(*operands)

    try:
        module = traced(run)
        if _mutates(module.graph):
            module = traced(torch.func.functionalize(module))
    except (RuntimeError, AssertionError) as error:  # As when it reads a tensor's values.
        raise Unsupported from error
    examples = pytree.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    if _mutates(module.graph) or not all(map(operators.has_known_shape, examples)):
        raise Unsupported
    operators.drop_unread(module.graph)
    return module


def _mutates(graph: torch.fx.Graph) -> bool:
    return any(
        isinstance(x.target, OpOverload) and x.target._schema.is_mutable for x in graph.nodes
    )
