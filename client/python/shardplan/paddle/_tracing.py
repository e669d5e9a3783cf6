"""Runs a layer's Python code in static mode, which gives Paddle's program for one call."""

import contextlib
import copy
import dataclasses
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import paddle
from paddle.base.dygraph.base import to_static_mode_guard
from paddle.base.framework import _dygraph_guard
from paddle.nn.layer import layers
from paddle.pir import Value
from paddle.pir.core import static_op_arg_cast_guard
from paddle.tensor import creation

from shardplan.errors import InvalidArgumentError

_LAYER_FIELDS = frozenset(vars(paddle.nn.Layer()))
_OPERATORS = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"
# A tensor's own versions of these crash the process in static mode.
_EAGER_METHODS = (
    *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")),
    *(f"__{name}__" for name in ("lt", "le", "gt", "ge", "eq", "ne", "getitem")),
    *("clone", "contiguous", "detach"),
)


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


class Trace:
    """One call of `forward`, which is the layer's own. The layer's tensors are left as they were.

    Attributes:
        tensors: What each `data` op of the program stands for, by that op's name.
        result: What `forward` returned.
        assigned: By sublayer and attribute, the values that `forward` stored there.
        scopes: For each op of the program, the path of the sublayer that called it.
        reflagged: The hashes of values whose `stop_gradient` is not what all their readers saw.
    """

    def __init__(
        self,
        layer: paddle.nn.Layer,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        self.program = paddle.static.Program()
        self.tensors: dict[str, paddle.Tensor] = {}
        self.assigned: dict[tuple[paddle.nn.Layer, str], Any] = {}
        self.scopes: list[str] = []
        self.reflagged: set[int] = set()
        self._values: dict[int, Value] = {}
        self._open_scopes = [""]
        if paddle.base.core._get_amp_attrs()._amp_level != paddle.base.core.AmpLevel.O0:
            raise InvalidArgumentError("layer: is called under auto_cast, which is not supported")
        try:
            call = inspect.signature(forward).bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidArgumentError(f"args and kwargs: do not fit forward: {error}") from None
        sublayers = list(layer.named_sublayers(include_self=True))
        with contextlib.ExitStack() as self._undo:
            self._enter_static_mode()
            self._act_as_in_dynamic_mode()
            for path, sublayer in sublayers:
                self._stand_in(path, sublayer)
            for name, argument in call.arguments.items():
                call.arguments[name] = map_leaves(self._value, argument, name)
            try:
                self.result = forward(*call.args, **call.kwargs)
            except Exception as error:
                cause = str(error).strip().partition("\n")[0]
                raise InvalidArgumentError(
                    f"layer: has no static program, since {self._open_scopes[-1] or 'forward'} "
                    f"raised {type(error).__name__}: {cause}"
                ) from error
            self._close_scope()
        for path, sublayer in sublayers:
            for name, held in vars(sublayer).items():
                if name not in _LAYER_FIELDS:
                    map_leaves(_refuse_kept, held, f"{path}.{name}".lstrip("."))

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
        set_attribute, item, flag = paddle.nn.Layer.__setattr__, Value.item, Value.stop_gradient
        to_tensor = creation._to_tensor_static

        def assign(sublayer: paddle.nn.Layer, name: str, tree: Any) -> None:
            """Static mode would write to the tensor that the attribute held."""
            values: list[bool] = []
            map_leaves(lambda _, x: values.append(isinstance(x, Value)), tree, name)
            if any(values) or (sublayer, name) in self.assigned:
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

        self._replace(paddle.nn.Layer, "__setattr__", assign)
        self._replace(Value, "stop_gradient", property(flag.__get__, set_flag))
        self._replace(creation, "_to_tensor_static", copied)
        self._replace(Value, "item", lambda *args: item(*args).detach())
        self._replace(Value, "view", Value.reshape)
        self._replace(paddle, "shape", lambda input: input.shape)  # So that all sizes are known.
        for name in _EAGER_METHODS:
            method = self._on_values(getattr(Value, name))
            self._replace(Value, name, method)
            self._replace(paddle.Tensor, name, method)

    def _replace(self, owner: object, name: str, replacement: Any) -> None:
        """Only for this thread: a DataLoader's goes on in dynamic mode."""
        original, thread = getattr(owner, name), threading.get_ident()

        def either(*args: Any, **kwargs: Any) -> Any:
            return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

        self._undo.callback(setattr, owner, name, original)
        setattr(owner, name, either if callable(replacement) else replacement)

    def _on_values(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """For a tensor that is no argument, parameter or buffer, such as a global one."""
        return lambda *args: method(*(self._value("captured", x) for x in args))

    def _stand_in(self, path: str, sublayer: paddle.nn.Layer) -> None:
        for held in sublayer._parameters, sublayer._buffers:
            for name, tensor in list(held.items()):
                value = self._value(f"{path}.{name}".lstrip("."), tensor)
                self._undo.enter_context(_patched(held, name, value))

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
        return self._values[id(tensor)]


def _refuse_kept(path: str, leaf: object) -> None:
    if isinstance(leaf, Value):
        raise InvalidArgumentError(
            f"layer: put a tensor into {path}, which holds no data after a trace; "
            "return it, or assign it to an attribute"
        )


@contextlib.contextmanager
def _patched(entries: dict[str, Any], key: str, value: object) -> Iterator[None]:
    before = {key: entries[key]} if key in entries else {}
    entries[key] = value
    try:
        yield
    finally:
        entries.update(before) if before else entries.pop(key)
