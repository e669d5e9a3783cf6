"""Turns calls of PyTorch's operators into nodes."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shardplan.inference import CustomRule
from shardplan.torch._lowering import operators, tracing
from shardplan.torch._lowering.kernel import Kernel, Local, placeholder
from shardplan.torch._lowering.reach import rule_by_rows
from shardplan.torch._lowering.registry import AMENDED_PARTS, ANY_POINTWISE_OP, LOWERINGS, Target
from shardplan.torch._lowering.values import (
    Call,
    Node,
    Spec,
    Unsupported,
    Value,
    dtype_name,
    is_inexact,
)

__all__ = ["STOP_GRADIENT", "Builder", "Unsupported"]

aten = torch.ops.aten

STOP_GRADIENT = "stop_gradient"


@dataclass(frozen=True)
class _Frame:
    """A call that is being lowered."""

    target: Target
    call: Call
    results: Sequence[Spec | None]
    nesting: pytree.TreeSpec
    origin: str


class Builder:
    """Collects nodes in execution order. Some end up unread, and are dropped afterwards.

    Attributes:
        in_backward_pass: Whether training goes back through the model's call that is being lowered.
    """

    def __init__(self, custom_rules: Sequence[CustomRule] = ()) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[Value, torch.Tensor] = {}
        self.in_backward_pass = True
        self._custom_rules = {rule.op: rule for rule in custom_rules}
        self._frames: list[_Frame] = []
        self._exported_from = ""
        self._merged: dict[tuple[str, tuple[Value, ...]], Any] = {}
        self._unrepeatable_calls = 0
        self._examples: dict[tuple[Target, str, tuple[Spec, ...]], Any] = {}
        self._traces: dict[tuple[Target, str, tuple[Spec, ...]], torch.fx.GraphModule] = {}

    @property
    def target(self) -> Target:
        """The op that is being lowered."""
        return self._frames[-1].target

    @property
    def arguments(self) -> Call:
        """Its arguments."""
        return self._frames[-1].call

    @property
    def kernel(self) -> Kernel:
        """Makes that very call on shards."""
        return self.arguments.kernel(self.target)

    @property
    def results(self) -> Sequence[Spec | None]:
        """Its results."""
        return self._frames[-1].results

    @property
    def result(self) -> Spec:
        """Its first result."""
        first = self.results[0]
        assert first is not None
        return first

    def emit(
        self,
        op: str | CustomRule,
        inputs: Sequence[Value | None],
        kernel: Kernel,
        attrs: Mapping[str, object] | None = None,
        *,
        result: Spec | None = None,
        saved: Sequence[Spec] = (),
    ) -> Value:
        """Adds a node, and returns the one result that its kernel gives.

        Args:
            result: By default like that of the op that is being lowered.
            saved: The rule's other results, which only its gradient reads. They make the plan count
                what autograd keeps, so placeholders stand in for them.
        """

        def with_saved(local: Local, *shards: torch.Tensor | None) -> Sequence[Any]:
            others = (placeholder(local, slot, spec.dtype) for slot, spec in enumerate(saved, 1))
            return [kernel(local, *shards), *others]

        results = [result or self.result, *saved]
        value, *_ = self.emit_many(op, inputs, with_saved if saved else kernel, attrs, results)
        assert value is not None
        return value

    def emit_elementwise(
        self, inputs: Sequence[Value], kernel: Kernel, result: Spec | None = None, **attrs: object
    ) -> Value:
        """Adds a node of a pointwise op that the server does not know by name."""
        attrs["dtype"] = dtype_name((result or self.result).dtype)
        return self.emit("elementwise", inputs, kernel, attrs, result=result)

    def emit_many(
        self,
        op: str | CustomRule,
        inputs: Sequence[Value | None],
        kernel: Kernel,
        attrs: Mapping[str, object] | None,
        results: Sequence[Spec | None],
    ) -> list[Value | None]:
        """Adds a node. None stands for a result that only the node's gradient may read."""
        name, rule = (op, None) if isinstance(op, str) else (op.op, op)
        for whole in (self._exported_from, *(operators.name_of(f.target) for f in self._frames)):
            if amended := AMENDED_PARTS.get((whole, self.target)):
                kernel = self.arguments.kernel(amended)
        node = Node(name, list(inputs), attrs or {}, kernel, rule)
        is_foreign = rule is not None or isinstance(self.target, operators.AutogradFunction)
        node.may_draw = is_foreign and not operators.is_repeatable(self.target)
        trained = name != STOP_GRADIENT and any(x is not None and x.trained for x in inputs)
        outputs = [
            None
            if spec is None
            else Value(
                spec, trained=trained and is_inexact(spec.dtype), node=node, origin=self._origin
            )
            for spec in results
        ]
        node.outputs = outputs
        self.nodes.append(node)
        return outputs

    def constant(self, tensor: torch.Tensor) -> Value:
        """A graph input that holds `tensor`."""
        value = Value(Spec.of(tensor), origin=self._origin if self._frames else "")
        self.constants[value] = tensor
        return value

    def call(self, target: Target, *args: Any, **kwargs: Any) -> Any:
        """Lowers a call of another op, and returns its result or results."""
        return self.lower(target, args, kwargs)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        result: Value = x if x.dtype == dtype else self.call(aten._to_copy.default, x, dtype=dtype)
        return result

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        result: Value = x if x.shape == tuple(shape) else self.call(aten.view.default, x, shape)
        return result

    def permute(self, x: Value, perm: Sequence[int]) -> Value:
        result: Value = self.call(aten.permute.default, x, perm)
        return result

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        result: Value = x if x.shape == tuple(shape) else self.call(aten.expand.default, x, shape)
        return result

    def per_channel(self, weights: Value, x: Value) -> Value:
        """One weight per channel, shaped to broadcast against `x`: [batch, channels, ...]."""
        return self.reshape(weights, weights.shape + (1,) * (x.ndim - 2))

    def needs_gradient(self, *operands: Value) -> bool:
        """Whether the op that is being lowered must give any of these its gradient."""
        if not any(x.trained for x in operands):
            return False
        # An equal call may get another answer, so the two must not merge.
        self._unrepeatable_calls += not self.in_backward_pass
        return self.in_backward_pass and any(x and is_inexact(x.dtype) for x in self.results)

    def decompose(self) -> Any:
        """Lowers PyTorch's decomposition of the op that is being lowered."""
        decomposition = operators.decomposition(self.target)
        # A decomposition may lead back to its own op.
        if decomposition is None or any(f.origin == self._origin for f in self._frames[:-1]):
            raise Unsupported
        results = self.arguments.apply(partial(self.inline, decomposition), self.arguments.operands)
        # Decompositions are written for compilers. Some leave a result's dtype to them, and some
        # give anything for a result that only the op's gradient reads.
        if isinstance(results, Value):
            return self.cast(results, self.result.dtype)
        pairs = zip(results, self.results, strict=False)
        return [x if x and spec and x.shape == spec.shape else None for x, spec in pairs]

    def inline(self, function: Target, *args: Any, **kwargs: Any) -> Any:
        """Lowers the ops that a PyTorch function runs, given tensors in place of the values."""
        call = Call(args, kwargs)
        key = (function, str(call), tuple(x.spec for x in call.operands))
        if key not in self._traces:
            self._traces[key] = tracing.graph_of(function, call)
        module = self._traces[key]
        operands = iter(call.operands)
        values: dict[torch.fx.Node, Any] = {}
        *nodes, output = module.graph.nodes
        for node in nodes:
            if node.op == "placeholder":
                values[node] = next(operands)
            elif node.op == "get_attr":
                values[node] = self.constant(getattr(module, node.target))
            else:
                values[node] = self.lower_node(node, values)
        return torch.fx.map_arg(output.args[0], values.__getitem__)

    def lower_node(self, node: torch.fx.Node, values: Mapping[torch.fx.Node, Any]) -> Any:
        """Lowers a call in an FX graph, given what became of the nodes before it."""
        args: Any = torch.fx.map_arg(node.args, values.__getitem__)
        if node.target is operator.getitem:
            return args[0][args[1]]
        kwargs = torch.fx.map_arg(node.kwargs, values.__getitem__)
        assert callable(node.target)
        if not self._frames:  # The recorder has decomposed a few ops already.
            self._exported_from = node.meta.get("part_of", "")
        return self.lower(node.target, args, kwargs, node.meta.get("val"))

    def lower(
        self, target: Target, args: Sequence[Any], kwargs: Mapping[str, Any], example: Any = None
    ) -> Any:
        """Lowers a call. `example` is what it returns on tensors without values, if known."""
        args, kwargs = operators.normalized(target, args, kwargs)
        call = Call(args, kwargs)
        key = (f"{operators.name_of(target)}({call})", tuple(call.operands))
        if key in self._merged:
            return self._merged[key]
        if example is None:
            signature = (target, str(call), tuple(x.spec for x in call.operands))
            if signature not in self._examples:
                self._examples[signature] = tracing.example_of(target, call)
            example = self._examples[signature]
        unrepeatable_before = self._unrepeatable_calls
        self._unrepeatable_calls += not operators.is_repeatable(target)
        with self.lowering(target, call, example):
            results = self._dispatch(args, kwargs)
        if self._unrepeatable_calls == unrepeatable_before:
            self._merged[key] = results
        return results

    @contextmanager
    def lowering(self, target: Target, call: Call, example: Any) -> Iterator[None]:
        """Makes a call the one that is being lowered."""
        examples, nesting = pytree.tree_flatten(example)
        results = [Spec.of(x) if isinstance(x, torch.Tensor) else None for x in examples]
        origin = f"{operators.name_of(target)}({call})"
        self._frames.append(_Frame(target, call, results, nesting, origin))
        try:
            yield
        finally:
            self._frames.pop()

    def emit_opaque(self, op: str | CustomRule) -> Any:
        """Adds a node whose kernel is the very call that is being lowered."""
        kernel = operators.opaque_kernel(self.target, self.arguments)
        # A rule needs an operand, even for an op that makes a tensor from nothing.
        operands = self.arguments.operands or [self.constant(torch.zeros(()))]
        results = self.emit_many(op, operands, kernel, None, self.results)
        return pytree.tree_unflatten(results, self._frames[-1].nesting)

    def _dispatch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        target, operands = self.target, self.arguments.operands
        for name in operators.spellings(target):
            if name in self._custom_rules:
                return self.emit_opaque(self._custom_rules[name])
        if self._frames[-1].nesting.is_leaf() and self.results[0] and 0 in self.result.shape:
            return self.constant(torch.empty(self.result.shape, dtype=self.result.dtype))
        try:
            if target in LOWERINGS:
                return LOWERINGS[target](self, *args, **kwargs)
            # The primitives that decompositions lead to have no autograd formulas.
            lacks_gradient = operators.is_primitive(target) and self.needs_gradient(*operands)
            if operators.is_pointwise(target) and not lacks_gradient:
                return LOWERINGS[ANY_POINTWISE_OP](self)
            if isinstance(target, operators.AutogradFunction) and target.reach == "row":
                return self.emit_opaque(rule_by_rows(target.__name__, operands, self.result))
            raise Unsupported
        except Unsupported as refusal:
            if not operators.is_composite(target) and self.needs_gradient(*operands):
                raise
            try:
                return self.decompose()
            except Unsupported:
                raise refusal from None

    @property
    def _origin(self) -> str:
        return self._frames[-1].origin
