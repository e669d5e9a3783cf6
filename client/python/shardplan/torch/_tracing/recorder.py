"""Writes down the ATen ops that a call runs on tensors without values.

With autograd's dispatch keys switched off, an op such as `linear` reaches a dispatch mode whole.
The recorder switches them on again to run it, so the model's tensors behave as usual.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey, DispatchKeySet, _functorch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.effects import has_effects
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from shardplan._unsupported import unsupported_ops_error
from shardplan.errors import InvalidArgumentError
from shardplan.torch._lowering import operators

aten = torch.ops.aten

Run = Callable[[OpOverload, Sequence[Any], Mapping[str, Any]], Any]
Handler = Callable[[Run, OpOverload, Sequence[Any], Mapping[str, Any]], Any]

_DEVICE_OF = torch.ops.prim.device.default
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ABOVE_BACKENDS = {DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd}
_AUTOGRAD = functools.reduce(
    operator.or_,
    map(
        DispatchKeySet,
        (DispatchKey.AutogradFunctionality, DispatchKey.AutogradOther, DispatchKey.ADInplaceOrView),
    ),
)


class _Traits(NamedTuple):
    """Of an op.

    Attributes:
        in_parts: What runs in its place, if its schema does not tell what it changes and aliases.
        written: The position and name of each argument that it changes.
        reads_values: Whether it gives Python a tensor's value.
        has_effect: Whether it does something that its results do not show.
    """

    name: str
    in_parts: Callable[..., Any] | None
    written: Sequence[tuple[int, str]]
    reads_values: bool
    has_effect: bool


class Recorder(TorchDispatchMode):
    """Makes a graph that may still have mutations. A node's "val" is its result, without values.

    Attributes:
        constants: By placeholder, the tensors that were read but neither given nor computed.
        notes: What the `meta` of each new node starts from. "module" is the path of its caller.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph()
        self.constants: dict[Node, torch.Tensor] = {}
        self.notes: dict[str, Any] = {"module": ""}
        self._nodes: dict[int, tuple[torch.Tensor, list[Node]]] = {}  # Held, to keep its id.
        self._origins: dict[object, Node] = {}  # Of the symbols for numbers that values decide.
        self._handle: Run = self._record
        self._functions = _Functions()
        self._count = 0
        self._left_behind: set[int] = set()  # They share values, but no gradient, with another.

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Goes within the stand-ins' fake mode."""
        self._keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )
        with torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD), self._functions, self:
            yield

    @contextmanager
    def intercepting(self, handler: Handler) -> Iterator[None]:
        """Gives `handler` each call, after a function that runs one and puts it in the graph.

        The recorder is off while a handler runs.
        """
        inner = self._handle
        self._handle = functools.partial(handler, inner)
        try:
            yield
        finally:
            self._handle = inner

    @contextmanager
    def noting(self, **notes: Any) -> Iterator[None]:
        before, self.notes = self.notes, self.notes | notes
        try:
            yield
        finally:
            self.notes = before

    def placeholder(self, tensor: torch.Tensor) -> Node:
        node = self._add("placeholder", f"input{self._count}", (), {}, tensor)
        self.bind(tensor, node)
        return node

    def bind(self, tensor: torch.Tensor, node: Node) -> None:
        self._nodes.setdefault(id(tensor), (tensor, []))[1].append(node)

    def node_of(self, tensor: torch.Tensor) -> Node:
        """The one that last gave it. A change through another view of it is not in there yet."""
        if id(tensor) in self._left_behind:
            raise InvalidArgumentError(
                "model: writes a trained value into a detached tensor, and then uses the tensor "
                "that it was detached from. Change a clone instead"
            )
        if known := self._nodes.get(id(tensor)):
            return known[1][-1]
        node = self.placeholder(tensor)
        self.constants[node] = tensor
        return node

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _DEVICE_OF and isinstance(args[0], FakeTensor):
            return args[0].fake_device
        with torch._C.DisableTorchFunction():
            return self._handle(op, args, kwargs or {})

    def _record(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not isinstance(op, OpOverload):  # A branch or loop, which lowering refuses if it counts.
            operands = [x for x in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x)]
            return self._note(op, self._argument(operands), {}, self._run(op, args, kwargs))
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if op is aten.detach_.default and not args[0].requires_grad:
            return args[0]  # As in `torch.tensor`. Gradients may flow into it later.
        traits = _traits(op)
        if traits.in_parts:
            with (
                self.noting(part_of=self.notes.get("part_of", traits.name)),
                self.intercepting(lambda _, *call: self._record(*call)),
                self,
            ):
                result = traits.in_parts(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if traits.has_effect:
            cause = f"{op} with an effect besides its results"
            raise unsupported_ops_error({}, {cause: [self.notes["module"]]})
        if traits.reads_values and not any(isinstance(x, FakeTensor) for x in args):
            with unset_fake_temporarily():
                return op(*args, **kwargs)
        if op is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            with _disable_current_modes():  # It may share an array that the model goes on changing.
                args = [args[0].clone()]
        given = self._argument(args)
        keywords = {name: self._argument(x) for name, x in kwargs.items()}
        untrained = []
        for position, name in traits.written:
            written = args[position] if position < len(args) else kwargs.get(name)
            for tensor in pytree.tree_leaves(written):
                self._before_change(tensor)
                untrained += [tensor] if tensor is not None and not tensor.requires_grad else []
        result = self._run(op, args, kwargs)
        for tensor in untrained:
            if tensor.requires_grad:
                self._attach(tensor)
        if op is aten.lift_fresh.default:
            op = aten.lift_fresh_copy.default
        elif op is aten.detach.default and self._is_fresh(given[0]):
            op = aten.alias.default
        return self._note(op, given, keywords, result)

    def _is_fresh(self, node: Node) -> bool:
        """A factory detaches its result since we hold that. Gradients may flow into it later."""
        is_last = node.next.op == "root" and not node.meta["val"].requires_grad
        return is_last and not self._functions.running.startswith("detach")

    def _attach(self, tensor: torch.Tensor) -> None:
        """As after `y = x.detach(); y += weight`, where that detach must not stop the gradient."""
        node, memory = self.node_of(tensor), tensor.untyped_storage()._cdata
        is_detached = False
        while sources := [x for x in node.all_input_nodes if memory in memories_of(x)]:
            if node.target is aten.detach.default:
                node.target, is_detached = aten.alias.default, True
            node = sources[0]
        if is_detached:
            for key, (other, nodes) in self._nodes.items():
                if memory in memories_of(nodes[-1]) and not other.requires_grad:
                    self._left_behind.add(key)

    def _run(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with torch._C._ForceDispatchKeyGuard(*self._keys):
            # Only Python's kernels can do without values and known sizes in all cases.
            needs_python = self._origins or op.py_kernels.keys() & _ABOVE_BACKENDS
            with enable_python_dispatcher() if needs_python else nullcontext():
                return op(*args, **kwargs)

    def _note(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        if result is None or isinstance(result, (torch.Tensor, list, tuple, *_SYMBOLS)):
            self._gives(self._add("call_function", op, args, kwargs, result))
        return result  # A plain value is the same in every call.

    def _gives(self, node: Node) -> None:
        result = node.meta["val"]
        numbers = [result]
        if isinstance(result, list | tuple):
            node.meta["val"] = list(result)
            for at, item in enumerate(result):
                if item is not None:
                    self._gives(self._add("call_function", operator.getitem, (node, at), {}, item))
        elif isinstance(result, torch.Tensor):
            self.bind(result, node)
            numbers = list(result.shape) if result._has_symbolic_sizes_strides else []
        for number in numbers:
            for symbol in _symbols_in(number):
                self._origins.setdefault(symbol, node)

    def _add(self, kind: str, target: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Node:
        node = self.graph.create_node(kind, target, tuple(args), kwargs, f"n{self._count}")
        self._count += 1
        node.meta.update(self.notes, val=result)
        return node

    def _argument(self, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return self.node_of(x)
        if isinstance(x, list | tuple):
            return [self._argument(item) for item in x]
        if isinstance(x, _SYMBOLS):
            origins = [self._origins[s] for s in _symbols_in(x) if s in self._origins]
            return self._add("call_function", number_that_values_decide, origins, {}, x)
        if isinstance(x, torch.Generator | torch.ScriptObject):
            raise InvalidArgumentError(
                f"model: passes a {type(x).__name__} to an op, expected tensors and plain values"
            )
        return x

    def _before_change(self, tensor: torch.Tensor | None) -> None:
        """Its nodes keep the shape that it has now."""
        if tensor is None:
            return
        if not isinstance(tensor, FakeTensor):  # PyTorch would change its values for real.
            raise ChangesConstant(tensor)
        unchanged, (_, nodes) = tensor.detach(), self._nodes[id(tensor)]
        for node in (x for x in nodes if x.meta["val"] is tensor):
            node.meta["val"] = unchanged
            if node.target is operator.getitem:
                node.all_input_nodes[0].meta["val"][node.args[1]] = unchanged
        del nodes[:-1]


class ChangesConstant(Exception):
    """Holds a tensor that is no argument, parameter or buffer, and that the model would change."""


def number_that_values_decide(*origins: object) -> None:
    """Stands in the graph for a size or number that an op is given. No plan can hold one."""


def memories_of(node: Node) -> set[int]:
    """The identities of its results' storages."""
    example = node.meta.get("val")
    return {
        x.untyped_storage()._cdata
        for x in (example if isinstance(example, list) else [example])
        if isinstance(x, torch.Tensor) and x.layout == torch.strided
    }


def _symbols_in(number: Any) -> list[object]:
    return list(number.node._expr.free_symbols) if type(number) in _SYMBOLS else []


@functools.cache
def _traits(op: OpOverload) -> _Traits:
    arguments = op._schema.arguments
    written = [
        (i, x.name) for i, x in enumerate(arguments) if x.alias_info and x.alias_info.is_write
    ]
    in_parts: Callable[..., Any] | None
    if operators.is_composite(op):
        is_vague = torch.Tag.maybe_aliasing_or_mutating in op.tags
        is_vague |= op is aten.native_batch_norm.default
        in_parts = op.decompose if is_vague or any(x.alias_info for x in arguments) else None
    else:
        in_parts = op.py_kernels.get(DispatchKey.Autograd)
    return _Traits(
        str(op),
        in_parts,
        written,
        reads_values=torch.Tag.data_dependent_output in op.tags or op is aten.is_nonzero.default,
        has_effect=op.namespace == "c10d"
        or has_effects(op)
        or (bool(written) and op.namespace != "aten"),
    )


class _Functions(TorchFunctionMode):
    """Meets calls before they become ops.

    Attributes:
        running: The name of the function that is being called. Without one, a detach is meant.
    """

    running = "detach"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._assert and args and torch.is_tensor(args[0]):
            return None  # A plan keeps no assertion, and so needs no value for one.
        if func is torch.Tensor.backward or func is torch.autograd.backward:
            raise InvalidArgumentError(
                "model: calls backward(), which a planned model would not repeat. Return the loss"
            )
        if func is torch.autograd.grad and not kwargs.get("create_graph"):
            # Autograd computes them without gradients, where no mode sees that.
            return tuple(x if x is None else x.detach() for x in func(*args, **kwargs))
        if torch._C._are_functorch_transforms_active():
            # All others need autograd's keys, and would give zeros without them.
            kinds = {x.key() for x in _functorch.get_interpreter_stack()}
            if kinds != {_functorch.TransformType.Vmap}:
                raise InvalidArgumentError(
                    "model: uses a transform of torch.func other than vmap, which cannot be "
                    "traced. Take gradients outside the model"
                )
        self.running = getattr(func, "__name__", "")
        try:
            return func(*args, **kwargs or {})
        finally:
            self.running = "detach"
