"""Exports a model as a graph of ATen ops without mutations."""

import inspect
import re
import traceback
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
)
from torch.nn.parameter import is_lazy
from torch.utils import _pytree as pytree

from shardplan.errors import InvalidArgumentError
from shardplan.torch._lowering.registry import EXPORT_PATCHERS
from shardplan.torch._lowering.values import Spec
from shardplan.torch._tracing import stand_ins
from shardplan.torch._tracing.autograd_functions import AutogradFunctions
from shardplan.torch._tracing.flat_call import FlatCall
from shardplan.torch._tracing.hidden_state import HiddenState
from shardplan.torch._tracing.options import ImportOptions
from shardplan.torch._tracing.parameter_casts import add_casts
from shardplan.torch._tracing.results import Fixed
from shardplan.torch._tracing.second_call import EarlierCall, computations

_PREFIX = "model."


@dataclass(frozen=True)
class Export:
    """A model's graph, and what its inputs and outputs are to the model.

    Attributes:
        graph: Its inputs are those in `sources`.
        arguments: The name of each flattened argument, or None if it is no tensor.
        inputs: Each argument, parameter and buffer by name. Tied ones go by their first name.
        parameters: Whether each parameter is frozen.
        sources: For each placeholder, a name in `inputs` or in `constants`.
        constants: The other tensors that the model reads.
        updated: The position among the graph's outputs of each new value of a buffer or argument.
        results: The position of each leaf that the model returns, unless it is no tensor.
        loss: The position of the loss.
        call: What else was seen of the call.
    """

    graph: torch.fx.Graph
    arguments: Sequence[str | None]
    inputs: Mapping[str, Spec]
    parameters: Mapping[str, bool]
    sources: Mapping[str, str]
    constants: Mapping[str, torch.Tensor]
    updated: Mapping[str, int]
    results: Sequence[int | Fixed]
    loss: int | None
    call: FlatCall


class _Root(torch.nn.Module):
    """Export takes only a module, and undoes what a call does to its attributes."""

    def __init__(self, call: FlatCall, earlier: EarlierCall | None) -> None:
        super().__init__()
        self.model, self.call, self.earlier = call.model, call, earlier

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        if self.earlier is not None:
            self.earlier(*tensors)
        return self.call(*tensors)


def export(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: ImportOptions,
    training: bool | None,
    grad_enabled: bool,
) -> Export:
    """Refuses a model whose later calls would differ from its first."""
    if lazy := [name for name, x in stand_ins.bindings(model).items() if is_lazy(x)]:
        raise InvalidArgumentError(f"model: {lazy[0]} has no shape yet; call the model once first")
    first = _export(FlatCall(model, args, kwargs, options, grad_enabled), training, None)
    if changed := list(first.call.changed):
        # It may only have filled a cache. A second call tells.
        call = FlatCall(model, args, kwargs, options, grad_enabled)
        second = _export(call, training, EarlierCall(call, first.updated))
        if lost := [path for path, is_assigned in call.changed.items() if not is_assigned]:
            raise InvalidArgumentError(
                f"model: changes {lost[0]} in every call, which a planned model would not "
                "do. Keep what changes in a buffer, or return it"
            )
        if _computations(second) != _computations(first):
            raise InvalidArgumentError(
                f"model: changes {changed[0]} in its first call, and computes something else from "
                "then on, but a plan repeats one call. Keep what changes in a buffer, or call the "
                "model once before planning"
            )
        # Only the second call tells the activations that every call leaves from cached ones.
        plain = [x for x in first.call.assignments if x.is_plain]
        first.call.assignments = plain + call.assignments
    return first


def _computations(export: Export) -> object:
    trained = (name for name, is_frozen in export.parameters.items() if not is_frozen)
    varying = {*filter(None, export.arguments), *trained, *export.updated}
    sources = {node: name for node, name in export.sources.items() if name in export.inputs}
    outputs = computations(export.graph, sources, varying)
    results = [outputs[leaf] if isinstance(leaf, int) else leaf for leaf in export.results]
    return results, {name: outputs[position] for name, position in export.updated.items()}


def _export(call: FlatCall, training: bool | None, earlier: EarlierCall | None) -> Export:
    model, mode = call.model, FakeTensorMode(allow_non_fake_inputs=True)
    functions, hidden_state = AutogradFunctions(call.checkpoints), HiddenState(model)
    state = {name: Spec.of(x) for name, x in (*model.named_parameters(), *model.named_buffers())}
    with ExitStack() as stack:
        # Nothing that the caller happens to have switched on may reach the graph.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.callback(call.take_back)
        stack.enter_context(stand_ins.without_weights(model, mode, call.param_dtype))
        tensors = [
            stand_ins.stand_in(x.data, mode) for x in call.leaves if isinstance(x, torch.Tensor)
        ]
        if training is not None:
            model.train(training)
        call.frozen = stand_ins.unfreeze(model)
        first_names = {_PREFIX + name: x for name, x in stand_ins.first_names(model).items()}
        for patcher in EXPORT_PATCHERS:
            for patch in patcher(model):
                stack.enter_context(patch)
        stack.enter_context(functions.recording())
        exported = _functional_export(_Root(call, earlier), tensors)
    functions.restore(exported.graph)

    arguments = _argument_names(model, call.args, call.kwargs, taken=set(state))
    names = [name for name in arguments if name is not None]
    sources, constants = _sources(exported, names, first_names, hidden_state)
    add_casts(
        exported.graph, {x: state[name].dtype for x, name in sources.items() if name in state}
    )
    updated, outputs = _outputs(exported, first_names, sources)
    positions = iter(outputs)
    results = [leaf or next(positions) for leaf in call.fixed]
    updated |= {first_names[_PREFIX + name]: next(positions) for name in call.rebound}
    return Export(
        graph=exported.graph,
        arguments=arguments,
        inputs={name: Spec.of(x) for name, x in zip(names, tensors, strict=True)} | state,
        parameters={name: name in call.frozen for name, _ in model.named_parameters()},
        sources=sources,
        constants=constants,
        updated=updated,
        results=results,
        loss=next(positions) if call.has_loss else None,
        call=call,
    )


def _functional_export(
    root: _Root, tensors: Sequence[torch.Tensor]
) -> torch.export.ExportedProgram:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch's own use of it.
        warnings.filterwarnings("ignore", "The tensor attribute")  # The call has seen to those.
        try:
            exported = torch.export.export(root, tuple(tensors), strict=False)
            functional: torch.export.ExportedProgram = exported.run_decompositions({})
        except RuntimeError as error:
            if not _needs_values(error):
                raise
            raise InvalidArgumentError(
                f"model: lets a tensor's value decide what it does{_where(error)}, but a plan "
                "fixes every size and every branch. Select with torch.where instead"
            ) from error
    return functional


def _needs_values(error: RuntimeError) -> bool:
    """Export names the sizes that values decide u0, u1 and so on."""
    kinds = (
        *(GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound),
        *(DataDependentOutputException, DynamicOutputShapeException),
    )
    return isinstance(error, kinds) or bool(re.search(r"\(u\d+\)|local_scalar_dense", str(error)))


def _where(error: Exception) -> str:
    """The innermost line of the model's own code that led to an error."""
    libraries = (Path(torch.__file__).parent, Path(__file__).parents[1])
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.line and not any(map(Path(frame.filename).is_relative_to, libraries)):
            return f", at {frame.filename}:{frame.lineno} ({frame.line})"
    return ""


def module_of(node: torch.fx.Node) -> str:
    """The path of the innermost module whose call made a node. That of the model is empty."""
    stack = node.meta.get("nn_module_stack") or {}
    paths = [path for path, _ in stack.values() if path.startswith(_PREFIX)]
    return paths[-1].removeprefix(_PREFIX) if paths else ""


def _argument_names(
    model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], taken: set[str]
) -> list[str | None]:
    declared = [
        parameter.name
        for parameter in inspect.signature(model.forward).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    positional = [declared[i] if i < len(declared) else f"args.{i}" for i in range(len(args))]
    names: list[str | None] = []
    for stem, argument in (*zip(positional, args, strict=True), *kwargs.items()):
        for path, leaf in pytree.tree_leaves_with_path(argument):
            name = stem + pytree.keystr(path)
            while name in taken:
                name += "_"
            taken.add(name)
            names.append(name if isinstance(leaf, torch.Tensor) else None)
    return names


def _sources(
    exported: torch.export.ExportedProgram,
    arguments: Sequence[str],
    first_names: Mapping[str, str],
    hidden_state: HiddenState,
) -> tuple[dict[str, str], dict[str, torch.Tensor]]:
    sources, constants = {}, {}
    unassigned = iter(arguments)
    read = {node.name for node in exported.graph.find_nodes(op="placeholder") if node.users}
    for spec in exported.graph_signature.input_specs:
        target = spec.target or ""
        if spec.kind == InputKind.USER_INPUT:
            sources[spec.arg.name] = next(unassigned)
        elif target in first_names:
            sources[spec.arg.name] = first_names[target]
        elif isinstance(constant := exported.constants.get(target), torch.Tensor):
            name = sources[spec.arg.name] = target.removeprefix(_PREFIX)
            if spec.arg.name in read:
                hidden_state.check_constant(name, constant)
            if isinstance(constant, FakeTensor):
                constant = torch.empty(constant.shape, dtype=constant.dtype, device="meta")
            constants[name] = constant.detach()
        elif spec.kind != InputKind.TOKEN:
            raise InvalidArgumentError(f"model: reads {target}, which is no tensor")
    return sources, constants


def _outputs(
    exported: torch.export.ExportedProgram,
    first_names: Mapping[str, str],
    sources: Mapping[str, str],
) -> tuple[dict[str, int], list[int]]:
    updated, returned = {}, []
    for position, spec in enumerate(exported.graph_signature.output_specs):
        target = spec.target or ""
        if spec.kind == OutputKind.USER_OUTPUT:
            returned.append(position)
        elif spec.kind == OutputKind.BUFFER_MUTATION and target in first_names:
            updated[first_names[target]] = position
        elif spec.kind == OutputKind.USER_INPUT_MUTATION:
            updated[sources[target]] = position
        elif spec.kind != OutputKind.TOKEN:
            raise InvalidArgumentError(
                f"model: changes {target.removeprefix(_PREFIX)} when it is called, "
                "but only a buffer or an argument may change"
            )
    return updated, returned
