"""From a PyTorch model to a Program."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardplan.graph import Graph
from shardplan.inference import CustomRule
from shardplan.placement import Tensor
from shardplan.torch._export import Export, export
from shardplan.torch._lower import Lowered, lower
from shardplan.torch._lowering.values import Value, dtype_name
from shardplan.torch._model_plan import ImportOptions
from shardplan.torch._program import Program


def trace(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: ImportOptions | None = None,
    *,
    training: bool | None,
    grad_enabled: bool = True,
) -> Program:
    """Traces one call. Only shapes and dtypes count, and the model is left as it was.

    Args:
        training: Whether in `train()` or in `eval()` mode, or None for the modes that the model's
            modules are in.
        grad_enabled: What `torch.is_grad_enabled()` tells the model.
    """
    options = options or ImportOptions()
    with torch.device("cpu"):  # Whatever the caller's default is.
        exported = export(model, args, kwargs, training, grad_enabled)
        lowered = lower(exported, options, model.training if training is None else training)
    names = {position: value.name for position, value in lowered.outputs.items()}
    rules = _custom_rules(lowered, options)
    return Program(
        graph=_graph(exported, lowered),
        kernels=[node.kernel for node in lowered.nodes],
        custom_rules=rules,
        random_nodes=frozenset(i for i, node in enumerate(lowered.nodes) if node.may_draw),
        arguments=exported.arguments,
        constants={value.name: tensor for value, tensor in lowered.constants.items()},
        updated={name: names[i] for name, i in exported.updated.items()},
        assignments=exported.call.assignments,
        reads=exported.call.reads,
        reads_grad_mode=exported.call.grad_mode.was_asked,
        results=[names[leaf] if isinstance(leaf, int) else leaf for leaf in exported.results],
        result_tree=exported.call.result_tree,
        loss=None if exported.loss is None else names[exported.loss],
        digest=_digest(exported, lowered, rules),
    )


def _names(values: Sequence[Value | None]) -> list[str | None]:
    return [None if value is None else value.name for value in values]


def _graph(exported: Export, lowered: Lowered) -> Graph:
    graph = Graph()
    for value in (*lowered.inputs, *lowered.constants):
        graph.input(
            value.name,
            value.shape,
            dtype=dtype_name(value.dtype),
            parameter=value.name in exported.parameters,
            frozen=exported.parameters.get(value.name, False),
        )
    for node in lowered.nodes:
        # A custom rule does not know its results' dtypes.
        stated = [
            None if x is None else Tensor(x.shape, dtype=dtype_name(x.dtype)) for x in node.outputs
        ]
        graph.node(
            node.op,
            _names(node.inputs),
            _names(node.outputs),
            node.attrs,
            output_specs=stated if node.rule else (),
        )
    # The caller gets these whole.
    whole = [exported.loss, *(exported.updated.get(name or "") for name in exported.arguments)]
    gathered = {lowered.outputs[position] for position in whole if position is not None}
    for value in dict.fromkeys(lowered.outputs.values()):
        graph.output(value.name, cuts=[None] * value.ndim if value in gathered else None)
    return graph


def _custom_rules(lowered: Lowered, options: ImportOptions) -> list[CustomRule]:
    rules = list(dict.fromkeys(node.rule for node in lowered.nodes if node.rule))
    gradient_ops = {f"{rule.op}_grad" for rule in rules} - {rule.op for rule in rules}
    return rules + [rule for rule in options.custom_rules if rule.op in gradient_ops]


def _digest(exported: Export, lowered: Lowered, rules: Sequence[CustomRule]) -> str:
    results = [x for node in lowered.nodes for x in node.outputs if x is not None]
    description = [
        [(x.name, x.spec, x.origin) for x in (*lowered.inputs, *lowered.constants, *results)],
        [(node.op, _names(node.inputs), _names(node.outputs)) for node in lowered.nodes],
        [(position, value.name) for position, value in lowered.outputs.items()],
        (list(exported.parameters), exported.updated, exported.loss, rules),
    ]
    return hashlib.sha256(repr(description).encode()).hexdigest()
