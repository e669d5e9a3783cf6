"""Exports a model as a graph of ATen ops without mutations."""

import inspect
import re
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch._export.utils import _compiling_state_context
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.export._trace import _ignore_backend_decomps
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
from shardplan.torch._tracing.conditions import Condition, NoValue
from shardplan.torch._tracing.fakes import fake_mode
from shardplan.torch._tracing.flat_call import FlatCall
from shardplan.torch._tracing.functional import functionalize
from shardplan.torch._tracing.hidden_state import HiddenState, tensor_attributes
from shardplan.torch._tracing.known_values import FailedCheck, KnownValues
from shardplan.torch._tracing.options import ImportOptions
from shardplan.torch._tracing.parameter_casts import add_casts
from shardplan.torch._tracing.recorder import ChangesConstant, Recorder
from shardplan.torch._tracing.results import Fixed
from shardplan.torch._tracing.scopes import module_of, noting_modules
from shardplan.torch._tracing.second_call import call_earlier, computations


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
        conditions: On the values of the arguments, which the model asked for.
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
    conditions: Sequence[Condition]
    call: FlatCall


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
        second = _export(call, training, first.updated)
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
        return replace(first, conditions=[*first.conditions, *second.conditions])
    return first


def _computations(export: Export) -> object:
    trained = (name for name, is_frozen in export.parameters.items() if not is_frozen)
    varying = {*filter(None, export.arguments), *trained, *export.updated}
    sources = {node: name for node, name in export.sources.items() if name in export.inputs}
    outputs = computations(export.graph, sources, varying)
    results = [outputs[leaf] if isinstance(leaf, int) else leaf for leaf in export.results]
    return results, {name: outputs[position] for name, position in export.updated.items()}


def _export(call: FlatCall, training: bool | None, earlier: Collection[str] | None) -> Export:
    """With `earlier`, which is what a call updates, another call goes before the exported one."""
    model, mode, recorder = call.model, fake_mode(), Recorder()
    functions, hidden_state = AutogradFunctions(call.checkpoints), HiddenState(model)
    state = {name: Spec.of(x) for name, x in (*model.named_parameters(), *model.named_buffers())}
    arguments = _argument_names(model, call.args, call.kwargs, taken=set(state))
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
        first_names, attributes = stand_ins.first_names(model), _attribute_names(model)
        given = dict(zip(filter(None, arguments), tensors, strict=True))
        inputs = {name: Spec.of(x) for name, x in given.items()} | state
        stored = (*model.named_parameters(), *model.named_buffers())
        sources = {recorder.placeholder(x): name for name, x in (*stored, *given.items())}
        for patcher in EXPORT_PATCHERS:
            for patch in patcher(model):
                stack.enter_context(patch)
        stack.enter_context(functions.recording())
        with _as_an_export(mode, attributes), recorder.recording():
            known = KnownValues(recorder, tensors, call.tensors)
            with noting_modules(model, recorder), known.answering():
                if earlier is not None:
                    call_earlier(call, recorder, tensors, earlier)
                returned = call(recorder, *tensors)
            output = recorder.graph.output(tuple(map(recorder.node_of, returned)))
            changed = functionalize(recorder)
    output.args = ((*output.args[0], *changed.values()),)
    functions.restore(recorder.graph)

    parameters = {name: name in call.frozen for name, _ in model.named_parameters()}
    constants: dict[str, torch.Tensor] = {}
    for node, tensor in recorder.constants.items():
        unnamed = f"{module_of(node)}.lifted_tensor_{len(constants)}".removeprefix(".")
        name = sources[node] = attributes.get(id(tensor), unnamed)
        constants[name] = _constant(tensor, id(tensor) in attributes)
        if node.users:
            hidden_state.check_constant(name, tensor)
    for node, value in changed.items():
        name = sources[node]
        if name in parameters or name in constants:
            raise _change_error(name)
        if Spec.of(value.meta["val"]) != Spec.of(node.meta["val"]):
            raise InvalidArgumentError(f"model: reshapes {name} in place, but a plan fixes shapes")
    add_casts(
        recorder.graph, {x.name: state[name].dtype for x, name in sources.items() if name in state}
    )
    positions = iter(range(len(returned)))
    results = [leaf or next(positions) for leaf in call.fixed]
    updated = {sources[x]: position for position, x in enumerate(changed, len(returned))}
    updated |= {first_names[name]: next(positions) for name in call.rebound}
    return Export(
        graph=recorder.graph,
        arguments=arguments,
        inputs=inputs,
        parameters=parameters,
        sources={node.name: name for node, name in sources.items()},
        constants=constants,
        updated=updated,
        results=results,
        loss=next(positions) if call.has_loss else None,
        conditions=list(known.conditions.values()),
        call=call,
    )


@contextmanager
def _as_an_export(mode: FakeTensorMode, attributes: Mapping[int, str]) -> Iterator[None]:
    """Models keep code that needs values from `torch.export`, and ask whether that is running."""
    try:
        # With a tracing context, code that was given to `torch.compile` runs as it is written.
        with (
            _compiling_state_context(),
            _ignore_backend_decomps(),
            tracing(TracingContext(mode)),
            mode,
        ):
            yield
    except ChangesConstant as change:
        name = attributes.get(id(change.args[0]), "a tensor in a list, closure or global variable")
        raise _change_error(name) from None
    except FailedCheck as error:
        raise InvalidArgumentError(
            f"args and kwargs: fail a check of the model's own{_where(error)}"
        ) from None
    except RuntimeError as error:
        if not _needs_values(error):
            raise
        raise InvalidArgumentError(
            f"model: lets a tensor's value decide what it does{_where(error)}, but a plan "
            "fixes every size and every branch. Select with torch.where instead"
        ) from error


def _change_error(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"model: changes {name} when it is called, but only a buffer or an argument may change"
    )


def _attribute_names(model: torch.nn.Module) -> dict[int, str]:
    return {id(x): name for name, x in reversed(tensor_attributes(model).items())}


def _constant(tensor: torch.Tensor, is_attribute: bool) -> torch.Tensor:
    if not isinstance(tensor, FakeTensor):
        return tensor.detach()
    if not is_attribute:
        raise InvalidArgumentError(
            f"model: reads a tensor of shape {list(tensor.shape)} that no traced op made, as "
            "happens when it takes gradients itself. Take them outside the model"
        )
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _needs_values(error: RuntimeError) -> bool:
    """PyTorch names the sizes that values decide u0, u1 and so on."""
    kinds = (
        *(GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound),
        *(DataDependentOutputException, DynamicOutputShapeException, NoValue),
    )
    signs = r"\(u\d+\)|local_scalar_dense|data is not allocated"
    return isinstance(error, kinds) or bool(re.search(signs, str(error)))


def _where(error: Exception) -> str:
    """The innermost line of the model's own code that led to an error."""
    libraries = (Path(torch.__file__).parent, Path(__file__).parents[1])
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.line and not any(map(Path(frame.filename).is_relative_to, libraries)):
            return f", at {frame.filename}:{frame.lineno} ({frame.line})"
    return ""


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
