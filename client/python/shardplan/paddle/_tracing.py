"""Runs a layer's Python code in static mode, which gives Paddle's program for one call."""

import builtins
import contextlib
import copy
import dataclasses
import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import paddle
from paddle.base.dygraph.base import to_static_mode_guard
from paddle.base.framework import _dygraph_guard, _dygraph_tracer, in_dygraph_mode
from paddle.nn.layer import layers
from paddle.pir import Value
from paddle.pir.core import static_op_arg_cast_guard
from paddle.tensor import creation

from shardplan.errors import InvalidArgumentError
from shardplan.paddle._convert import from_dtype
from shardplan.paddle._state import Entries, Snapshot, entries, walk

_LAYER_FIELDS = frozenset(vars(paddle.nn.Layer()))
_OPERATORS = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"
# A tensor's own versions of these crash the process in static mode.
_EAGER_METHODS = (
    *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")),
    *(f"__{name}__" for name in ("lt", "le", "gt", "ge", "eq", "ne", "getitem")),
    *("clone", "contiguous", "detach"),
)
# A value has its own versions of these, which are not those of the tensor that it stands for.
_LABELS = "name", "persistable", "trainable"
# Static mode holds most Python numbers in float32, which has every integer only up to here.
_MOST_EXACT_INTEGER = 2**24


def map_leaves(function: Callable[[str, Any], Any], tree: Any, path: str) -> Any:
    """`function` takes each leaf's path, as in "batch.ids", and the leaf."""
    if isinstance(tree, tuple | list) and not isinstance(tree, paddle.Size):
        items = [map_leaves(function, x, f"{path}.{i}") for i, x in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(items)
    is_record = dataclasses.is_dataclass(tree) and not isinstance(tree, type)
    if not (is_record or isinstance(tree, dict)):
        return function(path, tree)
    result = copy.copy(tree)
    for key, item in tree.items() if isinstance(tree, dict) else ():
        result[key] = map_leaves(function, item, f"{path}.{key}")
    for field in dataclasses.fields(tree) if is_record else ():
        item = map_leaves(function, getattr(tree, field.name), f"{path}.{field.name}")
        object.__setattr__(result, field.name, item)
    return result


def python_state(
    layer: paddle.nn.Layer, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Snapshot:
    """What a trace changes directly: attributes, and the lists and dicts in them."""
    holders = [vars(x) for x in layer.sublayers(include_self=True)]
    return Snapshot([*holders, *(x for _, x in _kept(layer, {"args": args, **kwargs}))])


class Trace:
    """One call of `forward`, which is the layer's own. The layer's tensors are left as they were.

    Attributes:
        tensors: What each `data` op of the program stands for, by that op's name.
        result: What `forward` returned.
        assigned: By sublayer and attribute, the values that `forward` stored there.
        changed: The lists, dicts and dataclasses among the arguments that `forward` wrote to, each
            with its new entries.
        originals: By id, the part of the arguments that each thing that `forward` got stands for.
        scopes: For each op of the program, the path of the sublayer that called it.
        reflagged: The hashes of values whose `stop_gradient` is not what all their readers saw.
    """

    def __init__(
        self,
        layer: paddle.nn.Layer,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        answer_mode: Callable[[], bool],
    ) -> None:
        """`answer_mode` is what the layer's own code gets from `paddle.in_dynamic_mode()`."""
        self.program = paddle.static.Program()
        self.tensors: dict[str, paddle.Tensor] = {}
        self.assigned: dict[tuple[paddle.nn.Layer, str], Any] = {}
        self.scopes: list[str] = []
        self.reflagged: set[int] = set()
        self._values: dict[int, Value] = {}
        self._stands_for: dict[int, paddle.Tensor] = {}
        self._stand_ins: list[tuple[dict[str, Any], str, Value]] = []
        self._activation, self._tracer = paddle.empty([0]), _dygraph_tracer()
        self._open_scopes = [""]
        if paddle.base.core._get_amp_attrs()._amp_level != paddle.base.core.AmpLevel.O0:
            raise InvalidArgumentError("layer: is called under auto_cast, which is not supported")
        try:
            call = inspect.signature(forward).bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidArgumentError(f"args and kwargs: do not fit forward: {error}") from None
        sublayers, given = list(layer.named_sublayers(include_self=True)), dict(call.arguments)
        with contextlib.ExitStack() as self._undo:
            self._enter_static_mode()
            self._act_as_in_dynamic_mode()
            self._look_as_in_dynamic_mode(answer_mode)
            self._replace(paddle._C_ops, "addmm", _addmm)
            self._replace(paddle._C_ops, "nll_loss", _nll_loss)
            for path, sublayer in sublayers:
                self._stand_in(path, sublayer)
            for name, argument in call.arguments.items():
                call.arguments[name] = map_leaves(self._value, argument, name)
            self._copies = list(_pairs(given, call.arguments))  # Their ids must stay theirs.
            copies = Snapshot(x for _, x in self._copies)
            try:
                self.result = forward(*call.args, **call.kwargs)
            except Exception as error:
                cause = str(error).strip().partition("\n")[0]
                raise InvalidArgumentError(
                    f"layer: has no static program, since {self._open_scopes[-1] or 'forward'} "
                    f"raised {type(error).__name__}: {cause}"
                ) from error
            self._close_scope()
            for held, name, value in self._stand_ins:
                if held.get(name) is not value:
                    raise InvalidArgumentError(
                        f"layer: registers {name} anew, expected it to assign to that attribute"
                    )
        for path, kept in _kept(layer, given):
            if isinstance(kept, Value):
                raise InvalidArgumentError(
                    f"layer: put a tensor into {path}, which holds no data after a trace; "
                    "return it, or assign it to an attribute of a layer"
                )
        self.originals = {id(stand_in): original for original, stand_in in self._copies}
        self.changed: list[tuple[Any, Entries]] = []
        for stand_in, _ in copies.changed():
            original = self.originals[id(stand_in)]
            if sum(x is original for x, _ in self._copies) > 1:
                raise InvalidArgumentError(
                    f"layer: writes to a {type(original).__name__} that its arguments hold twice"
                )
            self.changed.append((original, entries(stand_in)))

    def _enter_static_mode(self) -> None:
        for guard in (
            _dygraph_guard(None),
            paddle.static.program_guard(self.program, paddle.static.Program()),
            to_static_mode_guard(),
            static_op_arg_cast_guard(lambda x: self._value("captured", x)),
            warnings.catch_warnings(),
            # Recording where each op came from would take most of the time.
            _patched(vars(layers), "name_struct", contextlib.nullcontext),
            _patched(vars(sys), "tracebacklimit", 0),
        ):
            self._undo.enter_context(guard)
        warnings.filterwarnings("error", ".*does not perform inplace operation")
        warnings.filterwarnings("ignore", ".*'place' interface for pir")

    def _act_as_in_dynamic_mode(self) -> None:
        """Where static mode would do something else with the same code."""
        set_attribute, flag = paddle.nn.Layer.__setattr__, Value.stop_gradient
        to_tensor, fill = creation._to_tensor_static, paddle._C_ops.full_like

        def assign(sublayer: paddle.nn.Layer, name: str, tree: Any) -> None:
            """Static mode would write to the tensor that the attribute held."""
            values: list[bool] = []
            map_leaves(lambda _, x: values.append(isinstance(x, Value)), tree, name)
            is_buffer = name in vars(sublayer).get("_buffers", ())
            if any(values) or is_buffer or (sublayer, name) in self.assigned:
                self._undo.enter_context(_patched(vars(sublayer), name, tree))
                self.assigned[sublayer, name] = tree
            else:
                set_attribute(sublayer, name, tree)

        def set_flag(value: Value, stops: bool) -> None:
            if stops != value.stop_gradient and not (stops and value.use_empty()):
                self.reflagged.add(value.hash())
            flag.__set__(value, stops)

        def copied(data: Any, *args: Any, **kwargs: Any) -> Value:
            return to_tensor(
                data.detach().clone() if isinstance(data, Value) else data, *args, **kwargs
            )

        def heeding_no_grad(op: Callable[..., Value]) -> Callable[..., Value]:
            return lambda x, *args: op(x if paddle.is_grad_enabled() else x.detach(), *args)

        def full_like(x: Value, number: Any, *args: Any) -> Value:
            return fill(x, 0, *args) + number if _is_rounded(number) else fill(x, number, *args)

        for name in "assign", "assign_out_":  # All other ops do.
            self._replace(paddle._C_ops, name, heeding_no_grad(getattr(paddle._C_ops, name)))
        self._replace(paddle._C_ops, "full_like", full_like)
        self._replace(paddle.nn.Layer, "__setattr__", assign)
        self._replace(Value, "stop_gradient", property(flag.__get__, set_flag))
        self._replace(creation, "_to_tensor_static", copied)
        self._replace(Value, "view", Value.reshape)
        self._replace(Value, "__len__", lambda value: value.shape[0])
        self._replace(Value, "register_hook", _refuse_hook)
        self._replace(paddle, "shape", lambda input: list(map(_Size, input.shape)))
        for name in _EAGER_METHODS:
            method = self._on_values(name)
            self._replace(Value, name, method)
            self._replace(paddle.Tensor, name, method)

    def _look_as_in_dynamic_mode(self, answer_mode: Callable[[], bool]) -> None:
        """To the layer's own code. Paddle's code must go on seeing values and static mode."""
        is_instance, thread = isinstance, threading.get_ident()

        def is_asked_by_layer(depth: int = 2) -> bool:
            package = sys._getframe(depth).f_globals.get("__name__", "").partition(".")[0]
            return package not in ("paddle", "shardplan") and threading.get_ident() == thread

        def tensor_of(value: Value) -> paddle.Tensor:
            return self._stands_for.get(value.hash(), self._activation)

        def instance(x: object, kinds: Any, /) -> bool:
            return is_instance(
                tensor_of(x) if type(x) is Value and is_asked_by_layer() else x, kinds
            )

        def attribute(value: Value, name: str) -> Any:
            if not name.startswith("__") and is_asked_by_layer():
                tensor = tensor_of(value)
                if name in _LABELS or not hasattr(type(tensor), name):
                    return self._value("captured", getattr(tensor, name))
                # A value's `item` gives no number. `hasattr` would swallow an AttributeError.
                if name == "item" or not hasattr(Value, name):
                    raise NotImplementedError(f"a tensor has no `{name}` in static mode")
            return object.__getattribute__(value, name)

        def mode() -> bool:
            return answer_mode() if is_asked_by_layer(3) else _dygraph_tracer() is not None

        self._set(builtins, "isinstance", instance)
        self._set(Value, "__getattribute__", attribute)
        # Modules have imported this function under several names, so it is changed in place.
        self._set(in_dygraph_mode, "__defaults__", (mode,))
        self._set(in_dygraph_mode, "__code__", (lambda mode: mode()).__code__)

    def _set(self, owner: object, name: str, replacement: Any) -> None:
        if isinstance(owner, type) and name not in vars(owner):
            self._undo.callback(delattr, owner, name)
        else:
            self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, replacement)

    def _replace(self, owner: object, name: str, replacement: Any) -> None:
        """Only for this thread: a DataLoader's goes on in dynamic mode."""
        original, thread = getattr(owner, name, replacement), threading.get_ident()

        def either(*args: Any, **kwargs: Any) -> Any:
            return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

        self._set(owner, name, either if callable(replacement) else replacement)

    def _on_values(self, name: str) -> Callable[..., Any]:
        """Takes tensors that are no argument, parameter or buffer, such as global ones."""
        method, is_scale = getattr(Value, name), name.endswith(("add__", "sub__", "mul__"))

        def call(x: Any, *others: Any) -> Any:
            if any(map(_is_rounded, others)) and "int" in from_dtype(x.dtype):
                # Dynamic mode holds the numbers of `scale` in float64, and the others exactly.
                number = int(float(others[0])) if is_scale else others[0]
                with _dygraph_guard(self._tracer):
                    others = (paddle.to_tensor(number).astype(x.dtype),)
            return method(*map_leaves(lambda _, x: self._value("captured", x), (x, *others), ""))

        return call

    def _stand_in(self, path: str, sublayer: paddle.nn.Layer) -> None:
        for held in sublayer._parameters, sublayer._buffers:
            for name, tensor in list(held.items()):
                value = self._value(f"{path}.{name}".lstrip("."), tensor)
                self._undo.enter_context(_patched(held, name, value))
                self._stand_ins.append((held, name, value))

        def enter(*_: object) -> None:
            self._close_scope()
            self._open_scopes.append(path)

        def leave(*_: object) -> None:
            self._close_scope()
            self._open_scopes.pop()

        self._undo.callback(sublayer.register_forward_pre_hook(enter).remove)
        self._undo.callback(sublayer.register_forward_post_hook(leave).remove)

    def _close_scope(self) -> None:
        self.scopes += self._open_scopes[-1:] * (self.program.num_ops() - len(self.scopes))

    def _value(self, name: str, tensor: Any) -> Any:
        if not isinstance(tensor, paddle.Tensor):
            return tensor
        if id(tensor) not in self._values:
            name += f"#{len(self.tensors)}" if name in self.tensors else ""
            value = paddle._pir_ops.data(name, tensor.shape, tensor.dtype, paddle.base.core.Place())
            value.stop_gradient = tensor.stop_gradient
            self.reflagged.discard(value.hash())
            self.tensors[name], self._values[id(tensor)] = tensor, value
            self._stands_for[value.hash()] = tensor
        return self._values[id(tensor)]


class _Size(int):
    """An entry of `paddle.shape`. It is a number, so that all the program's sizes are known."""

    def item(self) -> int:
        return int(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(paddle.full([], int(self), "int64"), name)


def _kept(layer: paddle.nn.Layer, arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """All that the sublayers' attributes hold, and the objects among the arguments and in hooks."""
    reached = list(arguments.items())
    for path, sublayer in layer.named_sublayers(include_self=True):
        for hook in *sublayer._forward_pre_hooks.values(), *sublayer._forward_post_hooks.values():
            for name, held in _variables_of(hook).items():
                reached.append((name, held))
                yield from walk(held, name)
        for name, held in vars(sublayer).items():
            if name not in _LAYER_FIELDS:
                yield from walk(held, f"{path}.{name}".lstrip("."))
    for name, argument in reached:
        for path, x in walk(argument, name):
            is_object = not (callable(x) or inspect.ismodule(x) or isinstance(x, paddle.Tensor))
            yield from walk(getattr(x, "__dict__", x) if is_object else None, path)


def _variables_of(hook: Any) -> dict[str, Any]:
    """Where a hook may keep what it sees."""
    if isinstance(hook, functools.partial):
        return {"args": hook.args, **hook.keywords, **_variables_of(hook.func)}
    if not inspect.isfunction(hook):
        return {"self": getattr(getattr(hook, "__self__", hook), "__dict__", None)}
    variables = {k: hook.__globals__.get(k) for k in hook.__code__.co_names}
    for name, cell in zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            variables[name] = cell.cell_contents
    return {"defaults": hook.__defaults__, **variables}


def _pairs(original: Any, stand_in: Any) -> Iterator[tuple[Any, Any]]:
    """Each part of a tree that `map_leaves` has replaced, with what replaces it."""
    if stand_in is not original:
        yield original, stand_in
        for (_, x), (_, y) in zip(entries(original), entries(stand_in), strict=True):
            yield from _pairs(x, y)


def _is_rounded(number: object) -> bool:
    return type(number) is int and abs(number) > _MOST_EXACT_INTEGER


def _refuse_hook(*_: object) -> None:
    raise NotImplementedError("static mode would drop a tensor's hook")


def _addmm(bias: Value, x: Value, y: Value, beta: float = 1, alpha: float = 1) -> Value:
    """As ops that have rules."""
    return alpha * paddle.matmul(x, y) + beta * bias


def _nll_loss(
    x: Value, label: Value, weight: Value | None, ignore_index: int, reduction: str
) -> tuple[Value, Value]:
    """Reduces apart from the kernel, which would divide by the weight of its own shard."""
    losses, _ = paddle._pir_ops.nll_loss(x, label, weight, ignore_index, "none")
    counts = label != ignore_index
    weights = counts.astype(x.dtype)
    if weight is not None:
        classes = (label * counts.astype(label.dtype)).flatten()
        weights = weights.flatten() * paddle.gather(weight.detach(), classes)
    total = weights.sum()
    if reduction == "mean":
        return losses.sum() / (total + (total == 0).astype(x.dtype)), total
    return losses.sum() if reduction == "sum" else losses, total


@contextlib.contextmanager
def _patched(held: dict[str, Any], key: str, value: object) -> Iterator[None]:
    before = {key: held[key]} if key in held else {}
    held[key] = value
    try:
        yield
    finally:
        held.update(before) if before else held.pop(key)
