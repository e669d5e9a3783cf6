"""States Paddle's static program as a graph, whose nodes remember how to call their kernels."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.base import core, framework
from paddle.pir import Value

from shardplan.catalog import Rule
from shardplan.errors import InvalidArgumentError
from shardplan.paddle import _kernels
from shardplan.paddle._convert import from_dtype
from shardplan.paddle._tracing import Trace, map_leaves, python_state
from shardplan.placement import Tensor


@dataclass(frozen=True)
class Node:
    """One op. `arguments` are its kernel's, with `...` for each of the `inputs` that is present.

    `outputs` are in the rule's order, and `returned` in the kernel's. `attrs` is None if they are
    not all known before the call, so that no built-in rule applies.
    """

    op: str
    inputs: tuple[str | None, ...]
    outputs: tuple[str | None, ...]
    attrs: Mapping[str, object] | None
    scope: str
    kernel: str
    arguments: Mapping[str, Any] = dataclasses.field(repr=False)
    written: tuple[str, ...]
    returned: tuple[str | None, ...]


@dataclass(eq=False)
class _Variable:
    """What a tensor of the dynamic mode holds at this point of the program."""

    name: str
    constant: Any = None  # Its value, if that depends on no input.
    is_trained: bool = False  # Whether it has a path, in the graph, from an input with a gradient.
    stops_gradient: bool = True
    is_stale: bool = False  # Whether it was changed through another view of its buffer.
    views: list["_Variable"] = dataclasses.field(default_factory=list)

    @property
    def has_gradient(self) -> bool:
        return self.is_trained and not self.stops_gradient


class Program:
    """Ops that depend on no input, such as those that make a causal mask, are run at once.

    Attributes:
        specs: Each tensor's shape and dtype.
        inputs: The parameters, and the other tensors that are read.
        constants: Those of the inputs that the program made itself.
        trained: The inputs and outputs that have gradients.
        outputs: What is returned, assigned to attributes, put into arguments, or written to inputs.
        writes: The output that each input, if it is changed in place, ends as.
        unsized: Ops whose results' sizes depend on data, with the sublayers that call them.
    """

    def __init__(self, trace: Trace, rules: Mapping[str, Rule], training: bool) -> None:
        self.trace, self._rules, self._training = trace, rules, training
        self.specs: dict[str, Tensor] = {}
        self.nodes: list[Node] = []
        self.inputs = {k: x for k, x in trace.tensors.items() if is_parameter(x)}
        self.constants: dict[str, paddle.Tensor] = {}
        self.trained: set[str] = set()
        self.outputs: list[str] = []
        self.writes: dict[str, str] = {}
        self.unsized: dict[str, list[str]] = {}
        self._variables: dict[int, Any] = {}  # A list of them for a list of tensors.
        self._given: dict[str, _Variable] = {}
        self._names: dict[int, str] = {}  # Of the values among the results.
        for op, self._scope in zip(trace.program.global_block().ops, trace.scopes, strict=True):
            self._add(op)
            if self.unsized:
                return
        put = [x for _, held in trace.changed for _, x in held if id(x) not in trace.originals]
        map_leaves(self._output, [trace.result, *trace.assigned.values(), *put], "results")
        for name, variable in self._given.items():
            if variable.name != name or variable.is_stale:
                # Only the new values reach the caller, and not their place in autograd's graph.
                if variable.has_gradient or (training and not trace.tensors[name].stop_gradient):
                    self._refuse(f"changes {name} in place, where a gradient flows")
                self.writes[name] = self._read(variable, with_gradient=False)
        self.outputs = list(dict.fromkeys([*self.outputs, *self.writes.values()]))

    @property
    def text(self) -> str:
        """Equal for programs that have equal graphs."""
        ends = [*self.inputs, *self.outputs]
        lines = [(name, self.specs[name], name in self.trained) for name in ends]
        # The rule of a node without attributes is made from its arguments.
        nodes = [(x, _arguments_text([x])) if x.attrs is None else x for x in self.nodes]
        return "\n".join(map(repr, [*lines, *nodes, self.specs]))

    @property
    def arguments_text(self) -> str:
        return _arguments_text(self.nodes)

    def filled(self, tree: Any, results: Mapping[str, paddle.Tensor]) -> Any:
        """A part of the trace's results, with tensors for its values."""
        return map_leaves(
            lambda _, x: results[self._names[x.hash()]] if isinstance(x, Value) else x, tree, ""
        )

    def _output(self, path: str, value: object) -> None:
        if isinstance(value, Value):
            variable = self._variable(value)
            name = self._read(variable, variable.has_gradient)
            self.outputs.append(name)
            self._names[value.hash()] = name
            if variable.has_gradient:
                self.trained.add(name)
        elif hasattr(value, "__dict__") and any(isinstance(x, Value) for x in vars(value).values()):
            raise InvalidArgumentError(
                f"layer: returned tensors in a {type(value).__name__}, expected them in tuples, "
                "lists, dicts and dataclasses"
            )

    def _add(self, op: Any) -> None:
        name, results = op.name().removeprefix("pd_op."), op.results()
        match name:
            case "data":
                given = op.attrs()["name"]
                variable = self._given[given] = self._define(results[0], given)
                variable.is_trained = self._training and not self.trace.tensors[given].stop_gradient
                if variable.is_trained and given in self.inputs:
                    self.trained.add(given)
            case "rnn" | "rnn_":
                self._refuse("is a recurrent layer")
            case "embedding" if op.attrs()["sparse"] and not op.operand_source(1).stop_gradient:
                self._refuse("has a sparse gradient (pass sparse=False)")
            case "builtin.combine":
                self._variables[results[0].hash()] = op.operands_source()
            case "builtin.split":
                pass  # Its results were defined with their list.
            case _ if op.num_regions() or name.startswith(("builtin.", "cf.")):
                self.unsized[name] = [self._scope]
            case _:
                self._add_kernel(name, op)

    def _add_kernel(self, name: str, op: Any) -> None:
        values = {
            key: self._variables[x.hash()] if x.is_combine() else x if x.initialized() else None
            for key, x in zip(op.get_input_names(), op.operands_source(), strict=True)
        }
        stated = op.attrs()
        attrs = {key: _attribute(stated[key]) for key in op.get_attr_names()}
        keys = {out: list(values)[x] for out, x in core.pir.get_op_inplace_info(op).items()}
        targets, written = {out: values[key] for out, key in keys.items()}, tuple(keys.values())
        if name == "share_data_":  # This is `detach`, which writes nothing.
            name, targets, written = "stop_gradient", {}, ()
        elif name == "assign_out_":
            # Paddle gives its target a new `stop_gradient`, even for those who read it before.
            if self._variable(values["output"]).is_trained:
                self._refuse("overwrites a tensor that has a gradient")
            if self._variable(values["x"]).has_gradient:
                self._refuse("gives a tensor a gradient in place")
            name, values, written = "assign", {"x": values["x"]}, ()
        results = list(_results(op))
        kept = [x for x, is_returned in results if is_returned]
        operands = [self._variable(x) for x in _flat(list(values.values()))]
        if name == "numel" or all(x.constant is not None for x in operands):
            for value, tensor in zip(kept, self._fold(name, values, attrs, written), strict=False):
                self._define(value, shape=tensor.shape).constant = tensor
        else:
            self._add_node(name, op, values, attrs, written, results)
        for index, target in targets.items():
            self._overwrite(self._variable(target), op.result(index))
            # The program wrongly says that the running statistics have gradients.
            if name.startswith("batch_norm"):
                self._variable(target).stops_gradient = True
        if op.name() in framework.stride_ops or name == "stop_gradient":
            views = operands[0].views
            for variable in map(self._variable, kept):
                variable.views = views
                views.append(variable)

    def _rule(self, name: str) -> Rule | None:
        """An op that works in place has its twin's rule."""
        return self._rules.get(name) or self._rules.get(name.removesuffix("_"))

    def _fold(
        self, name: str, values: dict[str, Any], attrs: dict[str, Any], written: tuple[str, ...]
    ) -> list[Any]:
        if name == "numel":
            return [paddle.to_tensor(int(paddle.Size(values["x"].shape).numel()))]
        # As in `_add_node`. An op without operands, such as `arange`, takes its numbers as tensors.
        rule = self._rule(name)
        extra = list(values)[max(len(rule.inputs), 1) :] if rule and rule.inputs else []
        settings = {
            key: self._setting(x)
            for key, x in values.items()
            if _is_setting(x) and (key in extra or _is_int_array(x))
        }
        return _kernels.call(name, self._constants(values) | settings | attrs, written)

    def _add_node(
        self,
        name: str,
        op: Any,
        values: dict[str, Any],
        attrs: dict[str, Any],
        written: tuple[str, ...],
        results: list[tuple[Value, bool]],
    ) -> None:
        rule = self._rule(name)
        # Those after a rule's own are attributes that Paddle passes as tensors.
        extra = (
            list(values)[len(rule.inputs) :]
            if rule
            else [k for k in values if _is_setting(values[k])]
        )
        fixed = {
            key: values[key]
            for key in extra
            if all(self._variable(x).constant is not None for x in _flat(values[key]))
        }
        fits = rule is not None and len(values) - len(fixed) <= len(rule.inputs)
        settings = {key: self._setting(x) for key, x in fixed.items()} | attrs
        arguments, inputs, is_trained = {}, list[str | None](), False
        for (key, given), flows in zip(values.items(), op.get_input_grad_semantics(), strict=False):
            if key in fixed:
                arguments[key] = settings[key] if _is_setting(given) else self._constants(given)
                continue
            arguments[key] = map_leaves(lambda _, x: x if x is None else ..., given, key)
            inputs += [None] * (given is None)
            for value in _flat(given):
                variable = self._variable(value)
                is_torn = value.stop_gradient != variable.stops_gradient
                if (
                    flows
                    and variable.is_trained
                    and (is_torn or value.hash() in self.trace.reflagged)
                ):
                    self._refuse("reads a tensor that gained or lost its gradient in place")
                with_gradient = flows and not value.stop_gradient
                is_trained |= with_gradient and variable.is_trained
                inputs.append(self._read(variable, with_gradient))
        outputs: list[str | None] = []
        for value, is_returned in results:
            outputs.append(None)
            if is_returned and value.initialized() and -1 not in value.shape:
                variable = self._define(value)
                variable.is_trained = is_trained and "float" in self.specs[variable.name].dtype
                outputs[-1] = variable.name
            elif is_returned and (not value.use_empty() or len(outputs) == 1):
                self.unsized[name] = [self._scope]
        returned = tuple(x for x, (_, is_given) in zip(outputs, results, strict=True) if is_given)
        if rule and not any(x.is_list for x in rule.outputs):
            del outputs[len(rule.outputs) :]
        stated = {
            key: from_dtype(x) if isinstance(x, core.DataType) else x
            for key, x in settings.items()
            if key != "place" and x is not None and str(x) != str(core.DataType.UNDEFINED)
        }
        node = Node(
            op=rule.op if rule else name,
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            attrs=stated if fits else None,
            scope=self._scope,
            kernel=name,
            arguments=arguments | attrs,
            written=written,
            returned=returned,
        )
        self.nodes.append(node)

    def _define(self, value: Value, name: str = "", shape: Any = None) -> _Variable:
        name = name or f"{value.get_defining_op().name().partition('.')[2]}#{len(self.specs)}"
        self.specs[name] = Tensor(shape or value.shape, dtype=from_dtype(value.dtype))
        variable = self._variables[value.hash()] = _Variable(name)
        variable.stops_gradient, variable.views = value.stop_gradient, [variable]
        return variable

    def _variable(self, value: Value) -> _Variable:
        if value.hash() not in self._variables:
            self._refuse("reads a tensor that an earlier call left in it")
        variable: _Variable = self._variables[value.hash()]
        return variable

    def _overwrite(self, target: _Variable, result: Value) -> None:
        if (new := self._variables.get(result.hash())) is None:
            return
        if target.has_gradient and not new.has_gradient:
            self._refuse("overwrites a tensor that has a gradient")
        for view in target.views:
            view.is_stale |= view is not target
        vars(target).update(vars(new), views=target.views)
        self._variables[result.hash()] = target

    def _constants(self, tree: Any) -> Any:
        return map_leaves(
            lambda _, x: x if x is None else self._fresh(self._variable(x)).constant, tree, ""
        )

    def _setting(self, given: Any) -> Any:
        made = self._constants(given)
        if not isinstance(given, Value):
            return made and [x.item() for x in made]
        return made.item() if made.size == 1 and not _is_int_array(given) else made.tolist()

    def _fresh(self, variable: _Variable) -> _Variable:
        if variable.is_stale:
            self._refuse("changes a tensor in place while it uses another view of that tensor")
        return variable

    def _read(self, variable: _Variable, with_gradient: bool) -> str:
        name = self._fresh(variable).name
        if variable.constant is not None:
            self.inputs[name] = self.constants[name] = variable.constant
        elif name in self._given:
            self.inputs[name] = self.trace.tensors[name]
            self.trained.update([name] * variable.is_trained)
        if with_gradient or not variable.is_trained:
            return name
        stopped = f"{name}#stopped"
        if stopped not in self.specs:
            self.specs[stopped] = self.specs[name]
            op, outputs = "stop_gradient", (stopped,)
            self.nodes.append(
                Node(op, (name,), outputs, {}, self._scope, op, {"x": ...}, (), outputs)
            )
        return stopped

    def _refuse(self, deed: str) -> None:
        raise InvalidArgumentError(
            f"layer: {self._scope or 'forward'} {deed}, which a static program cannot follow"
        )


def program_of(
    layer: paddle.nn.Layer,
    forward: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    rules: Mapping[str, Rule],
    training: bool,
) -> Program:
    """Takes the branches that the layer has for static mode only if the others have no program."""
    state, was_asked = python_state(layer, args, kwargs), False

    def is_dynamic() -> bool:
        nonlocal was_asked
        was_asked = True
        return True

    try:
        program = Program(Trace(layer, forward, args, kwargs, is_dynamic), rules, training)
        if not (program.unsized and was_asked):
            return program
        cause = f"layer: calls {', '.join(program.unsized)}, whose sizes depend on data"
    except InvalidArgumentError as error:
        state.restore()
        if not was_asked:
            raise
        cause = error.message
    state.restore()
    program = Program(Trace(layer, forward, args, kwargs, lambda: False), rules, training)
    warnings.warn(
        f"{cause}. So paddle.in_dynamic_mode() is False for this layer, "
        "whose branches for static mode must compute the same.",
        stacklevel=1,
    )
    return program


def is_parameter(tensor: paddle.Tensor) -> bool:
    return isinstance(tensor, framework.EagerParamBase)


def _arguments_text(nodes: Sequence[Node]) -> str:
    """The kernels' arguments, without the devices, of which each process has its own."""
    return re.sub(r"Place\([^)]*\)", "", repr([x.arguments for x in nodes]))


def _flat(values: Any) -> list[Value]:
    if isinstance(values, list):
        return [value for item in values for value in _flat(item)]
    return [] if values is None else [values]


def _is_setting(given: Any) -> bool:
    """Whether it stands for numbers. Paddle then makes it on the CPU, whatever the device."""
    places = [x.get_defining_op().attrs().get("place") for x in _flat(given)]
    return bool(places) and all(x is not None and x.is_cpu_place() for x in places)


def _is_int_array(given: Any) -> bool:
    return isinstance(given, Value) and given.get_defining_op().name() == "pd_op.full_int_array"


def _results(op: Any) -> Iterator[tuple[Value, bool]]:
    """Flat, each with whether the kernel of the dynamic mode returns it."""
    for value, is_hidden in zip(op.results(), op.get_output_intermediate_status(), strict=True):
        is_list = value.initialized() and value.is_combine() and not value.use_empty()
        for item in value.first_use().owner().results() if is_list else [value]:
            yield item, not is_hidden


def _attribute(value: object) -> object:
    """A program leaves the device to whoever runs it."""
    return framework._current_expected_place() if isinstance(value, core.Place) else value
