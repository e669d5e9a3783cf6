"""Lowers a whole exported model."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shardplan._unsupported import replicated_rule, unsupported_ops_error
from shardplan.errors import InvalidArgumentError
from shardplan.inference import CustomRule
from shardplan.torch._lowering import operators
from shardplan.torch._lowering.builder import Builder, Unsupported
from shardplan.torch._lowering.casts import move_casts
from shardplan.torch._lowering.kernel import Kernel, Local, placeholder
from shardplan.torch._lowering.patterns import simplify
from shardplan.torch._lowering.values import Call, Node, Spec, Value, dtype_name, is_inexact
from shardplan.torch._tracing.checkpoints import checkpoint_of
from shardplan.torch._tracing.export import Export
from shardplan.torch._tracing.options import ImportOptions
from shardplan.torch._tracing.parameter_casts import fold_casts
from shardplan.torch._tracing.scopes import module_of
from shardplan.torch._tracing.segments import scope_regions

aten = torch.ops.aten

_STRIDED = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


@dataclass(frozen=True)
class Lowered:
    """The nodes that the outputs need. Every value has a name of its own.

    Attributes:
        narrowed: The parameters that are inputs in a narrower dtype than the model's.
    """

    inputs: Sequence[Value]
    constants: dict[Value, torch.Tensor]
    nodes: Sequence[Node]
    outputs: dict[int, Value]
    narrowed: Sequence[Value] = ()


def simplify_export(export: Export, options: ImportOptions) -> None:
    """In place, once, before any lowering."""
    simplify(export.graph, [move_casts] if options.version > 1 else [])


def lower(export: Export, options: ImportOptions, seeds: Sequence[int]) -> Lowered:
    """An op need have the right gradient only if the outputs at the `seeds` depend on it."""
    return _ModelLowering(export, options, seeds).run()


def trained_outputs(export: Export) -> set[int]:
    """The positions of those that have a gradient."""
    trained, (*_, output) = _trained(export), export.graph.nodes
    return {position for position, node in enumerate(output.args[0]) if node in trained}


class _ModelLowering:
    def __init__(self, export: Export, options: ImportOptions, seeds: Sequence[int]) -> None:
        self._export, self._training = export, bool(seeds)
        self._differentiated = _differentiated(export, seeds) if seeds else set()
        self._options, self._replicates = options, options.replicate_unsupported
        self._builder = Builder(options.custom_rules)
        self._values: dict[torch.fx.Node, Any] = {}
        self._calls: Counter[str] = Counter()
        self._replicated_rules: dict[tuple[object, ...], CustomRule] = {}
        self._without_rule: dict[Node, tuple[str, str]] = {}
        self._unplannable: list[tuple[str, str]] = []

    def run(self) -> Lowered:
        export = self._export
        _check_dense_gradients(export.graph, self._differentiated)
        inputs = {
            name: Value(spec, name, trained=name in export.parameters and is_inexact(spec.dtype))
            for name, spec in export.inputs.items()
        }
        *nodes, output = export.graph.nodes
        for node in nodes:
            if node.op == "call_function":
                self._lower(node)
            elif (source := export.sources.get(node.name, "")) in export.constants:
                self._values[node] = self._builder.constant(export.constants[source])
                self._values[node].name = source
            elif source:
                self._values[node] = inputs[source]

        positions = [*export.results, *export.updated.values(), export.loss]
        outputs = {i: self._values.get(output.args[0][i]) for i in positions if isinstance(i, int)}
        nodes, read = _needed(self._builder.nodes, outputs.values())
        self._check_supported(nodes if not self._unplannable else self._builder.nodes)
        for replicated in self._without_rule:
            replicated.kernel = _as_exported(replicated, read)
        frozen = set(self._options.frozen)
        mastered = [
            inputs[name]
            for name in export.parameters
            if name not in frozen and dtype_name(inputs[name].dtype) == self._options.master_dtype
        ]
        nodes, narrowed = fold_casts(nodes, mastered, set(outputs.values()))
        scope_regions(nodes)
        constants = {x: tensor for x, tensor in self._builder.constants.items() if x in read}
        results = (x for node in nodes for x in node.outputs if x is not None)
        _make_names_distinct([*inputs.values(), *constants, *results])
        known = {i: value for i, value in outputs.items() if value is not None}
        return Lowered(list(inputs.values()), constants, nodes, known, narrowed)

    def _lower(self, node: torch.fx.Node) -> None:
        target, example, module = node.target, node.meta.get("val"), module_of(node)
        assert callable(target)
        builder = self._builder
        examples = _examples(node)
        follows_refusal = any(
            x not in self._values for x in node.all_input_nodes if x.op == "call_function"
        )
        if (obstacle := _obstacle(node)) is not None:
            if not follows_refusal:
                self._unplannable.append(
                    (f"{operators.name_of(target)} {obstacle}".strip(), module)
                )
            return
        if follows_refusal:
            if all(isinstance(x, torch.Tensor) for x in examples):  # Go on, to list every op.
                self._values[node] = pytree.tree_map(lambda x: Value(Spec.of(x)), example)
            return
        first_node, first_constant = len(builder.nodes), len(builder.constants)
        builder.in_backward_pass = node in self._differentiated
        try:
            self._values[node] = results = builder.lower_node(node, self._values)
            items = (x.args[1] for x in node.users if x.target is operator.getitem)
            if any(results[item] is None for item in items):
                raise Unsupported("with the results that it saves for its gradient")
        except Unsupported as refusal:
            self._values[node] = self._replicate(node)
            op = f"{operators.name_of(target)} {refusal}".strip()
            self._without_rule[builder.nodes[-1]] = (op, module)
        if target is not operator.getitem:
            added = len(builder.constants) - first_constant
            constants = list(itertools.islice(reversed(builder.constants), added))
            self._name(node, builder.nodes[first_node:], constants)

    def _replicate(self, node: torch.fx.Node) -> Any:
        target, example, builder = node.target, node.meta["val"], self._builder
        assert callable(target)
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        call = Call(*operators.normalized(target, args, kwargs))
        with builder.lowering(target, call, example):
            inputs = tuple(x.spec for x in call.operands) or (Spec((), torch.float32),)
            outputs = tuple(spec for spec in builder.results if spec is not None)
            key = (target, inputs, outputs)
            if key not in self._replicated_rules:
                op = f"replicated:{operators.short_name_of(target)}#{len(self._replicated_rules)}"
                self._replicated_rules[key] = replicated_rule(op, inputs, outputs)
            return builder.emit_opaque(self._replicated_rules[key])

    def _name(self, node: torch.fx.Node, added: Sequence[Node], constants: Sequence[Value]) -> None:
        """Counts calls within their module, so that names are alike from layer to layer."""
        assert callable(node.target)
        stem = f"{module_of(node)}.{operators.short_name_of(node.target)}".removeprefix(".")
        earlier = self._calls[stem]
        self._calls[stem] += 1
        stem += f"_{earlier}" if earlier else ""
        results = pytree.tree_leaves(self._values[node])
        for value in constants:
            value.name = stem if value in results else f"{stem}.constant"
        for new in added:
            new.scope = module_of(node)
            if self._training:
                new.region, new.recompute = checkpoint_of(node)
            for slot, output in enumerate(new.outputs):
                if output is not None:
                    name = stem if output in results else f"{stem}.{new.op}"
                    output.name = f"{name}.{slot}" if slot else name

    def _check_supported(self, nodes: Sequence[Node]) -> None:
        without_rule = [] if self._replicates else [self._without_rule.get(x) for x in nodes]
        ops, unplannable = _by_op(filter(None, without_rule)), _by_op(self._unplannable)
        if ops or unplannable:
            raise unsupported_ops_error(ops, unplannable)


def _trained(export: Export) -> set[torch.fx.Node]:
    """The nodes whose gradients reach a parameter that is not frozen."""
    *nodes, _ = export.graph.nodes
    trained = set()
    for node in nodes:
        examples = _examples(node)
        is_trained = export.parameters.get(export.sources.get(node.name, "")) is False
        if (
            (is_trained or any(x in trained for x in node.all_input_nodes))
            and node.target is not aten.detach.default
            and any(isinstance(x, torch.Tensor) and is_inexact(x.dtype) for x in examples)
        ):
            trained.add(node)
    return trained


def _differentiated(export: Export, seeds: Sequence[int]) -> set[torch.fx.Node]:
    """Those of them that the outputs at the `seeds` depend on."""
    trained, (*nodes, output) = _trained(export), export.graph.nodes
    found = {output.args[0][position] for position in seeds} & trained
    for node in reversed(nodes):
        if node in found:
            found.update(x for x in node.all_input_nodes if x in trained)
    return found


def _check_dense_gradients(graph: torch.fx.Graph, differentiated: set[torch.fx.Node]) -> None:
    """Optimizers take other steps for a sparse gradient, and no DTensor can hold one."""
    for node in graph.nodes:
        if node in differentiated and (flag := _sparse_flag(node)):
            uses = differentiated.intersection(node.all_input_nodes[0].users)
            # PyTorch's sum with a dense gradient is dense, as for a table that is tied to a head.
            if node.target is not aten.embedding.default or all(map(_sparse_flag, uses)):
                raise InvalidArgumentError(
                    f"model: calls {node.target} with {flag}=True, in "
                    f"{module_of(node) or 'the model itself'}, but a plan's gradients are dense. "
                    f"Pass {flag}=False, and use an optimizer for dense gradients"
                )


def _sparse_flag(node: torch.fx.Node) -> str | None:
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace != "aten":
        return None
    names = (argument.name for argument in node.target._schema.arguments)
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return next((name for name in ("sparse", "sparse_grad") if given.get(name) is True), None)


def _obstacle(node: torch.fx.Node) -> str | None:
    """Why no plan can hold a call. It is empty for a branch, size or number that data decide."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return ""
    examples = [example for x in (node, *node.all_input_nodes) for example in _examples(x)]
    if any(isinstance(x, torch.Tensor) and x.layout != torch.strided for x in examples):
        return "with a sparse tensor"
    if node.target in _STRIDED:
        operand = node.all_input_nodes[0].meta["val"]
        # Shards are made contiguous for an op that has no lowering.
        if not (operand.is_contiguous() and _spans_storage(operand)):
            return "of a view, whose memory layout a plan does not keep"
    return None if all(map(operators.has_known_shape, _examples(node))) else ""


def _examples(node: torch.fx.Node) -> list[Any]:
    """Its results, without values."""
    example = node.meta.get("val")
    return [example] if isinstance(example, torch.Tensor) else pytree.tree_leaves(example)


def _spans_storage(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.nbytes


def _by_op(calls: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    modules: dict[str, list[str]] = {}
    for op, module in dict.fromkeys(calls):
        modules.setdefault(op, []).append(module)
    return modules


def _needed(
    nodes: Sequence[Node], outputs: Iterable[Value | None]
) -> tuple[list[Node], set[Value | None]]:
    """The nodes that the outputs depend on, and the values that are read."""
    read, needed = set(outputs), []
    for node in reversed(nodes):
        if any(x is not None and x in read for x in node.outputs):
            needed.append(node)
            read.update(node.inputs)
    return needed[::-1], read


def _as_exported(node: Node, read: set[Value | None]) -> Kernel:
    """An op's helper results may have other dtypes and shapes than export was told."""
    kernel = node.kernel
    outputs = [(slot, x.dtype, x in read) for slot, x in enumerate(node.outputs) if x]

    def conformed(local: Local, *shards: torch.Tensor) -> list[torch.Tensor | None]:
        results: list[Any] = list(kernel(local, *shards))
        for slot, dtype, is_read in outputs:
            results[slot] = results[slot].to(dtype) if is_read else placeholder(local, slot, dtype)
        return results

    return conformed


def _make_names_distinct(values: Iterable[Value]) -> None:
    taken = set()
    repeats: Counter[str] = Counter()
    for value in values:
        stem = value.name
        while value.name in taken:
            repeats[stem] += 1
            value.name = f"{stem}~{repeats[stem]}"
        taken.add(value.name)
