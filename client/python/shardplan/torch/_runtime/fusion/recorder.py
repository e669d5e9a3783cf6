"""Records what actions do to tensors without values, as a graph of ATen ops."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from shardplan.torch._runtime.copies import always_repeats
from shardplan.torch._runtime.fusion.draws import Layout, describe, tensors_in
from shardplan.torch._runtime.launch import Launch, Turn
from shardplan.torch._runtime.schedule import Action, Registers
from shardplan.torch._runtime.tape import Tape

aten = torch.ops.aten

# What they give depends on how memory is laid out, which is a compiler's to choose.
_BOUND_TO_MEMORY = (aten.as_strided.default, aten._efficientzerotensor.default)


class Source(NamedTuple):
    """A register's tensor, or the one that `pick` gets from the register's value."""

    register: int
    pick: Callable[[Any], torch.Tensor] | None = None


Result = int | tuple[Tape, list[int]] | Source | None
"""An output's position, or a tape and the positions of what it keeps, or an input passed on."""


@dataclass(frozen=True)
class Recording:
    """The graph takes a list of tensors and empties it, so that each is freed at its last read.

    Attributes:
        examples: The inputs, without values.
        results: By register.
        computes: Whether the graph has any op but views.
    """

    graph: GraphModule
    sources: Sequence[Source]
    examples: list[torch.Tensor]
    results: Mapping[int, Result]
    computes: bool


@dataclass(eq=False)
class _Value:
    """An input, if it has a `source`, and else what a call gives."""

    example: Any
    source: Source | None = None
    target: Any = None
    arguments: Any = field(default_factory=lambda: ((), {}))
    has_effect: bool = False


class _Untraceable(Exception):
    pass


class Recorder(TorchDispatchMode):
    """Unlike `make_fx`, it can take back an action that turns out not to be traceable.

    Attributes:
        read: The registers that the actions need from before.
        is_repeated: Whether other processes must get the very same results from any of them.
    """

    def __init__(self, registers: Registers) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.read: list[int] = []
        self.is_repeated = False
        # A kernel that reads a value must fail. Without any shapes, Inductor would cache nothing.
        shapes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.fake_mode = FakeTensorMode(shape_env=shapes, static_shapes=True)
        self._real, self._fake = registers, Registers()
        self._values: list[_Value] = []
        self._by_id: dict[int, tuple[torch.Tensor, _Value]] = {}
        self._must_repeat = False
        self._seeds: list[torch.Tensor] | None = None

    def add(self, action: Action) -> bool:
        """Records an action if it can. If not, nothing more may be added."""
        count, fake = len(self._values), self._fake
        new = [x for x in dict.fromkeys(action.reads) if x is not None and x not in fake]
        self._must_repeat = action.is_repeated
        try:
            fake.update({register: self._stand_in(register) for register in new})
            with self.fake_mode, self:
                results = action.run(*[None if x is None else fake[x] for x in action.reads])
                self._as_values([x.kept if isinstance(x, Tape) else x for x in results])
        except Exception:  # A kernel's own fault comes again, when it runs on real tensors.
            del self._values[count:]
            return False
        fake.update({x: y for x, y in zip(action.writes, results, strict=False) if x is not None})
        self.read += new
        self.is_repeated |= action.is_repeated
        return True

    def finish(self, kept: Sequence[int]) -> Recording:
        """Ends the graph with what these registers hold. Equal work gives equal code."""
        outputs: dict[_Value, int] = {}

        def position(tensor: torch.Tensor) -> int:
            return outputs.setdefault(self._value(tensor), len(outputs))

        results: dict[int, Result] = dict.fromkeys(kept)
        for register in kept:
            held = self._fake[register]
            if isinstance(held, Tape):
                results[register] = held.keeping([]), list(map(position, held.kept))
            elif held is not None:
                results[register] = self._value(held).source or position(held)

        live = set(outputs)
        for value in reversed(self._values):
            if value in live or value.has_effect:
                leaves = pytree.tree_leaves(value.arguments)
                live.update([value, *(leaf for leaf in leaves if isinstance(leaf, _Value))])
        inputs = [value for value in self._values if value in live and value.source]
        calls = [value for value in self._values if value in live and not value.source]
        return Recording(
            _graph(inputs, calls, list(outputs)),
            [value.source for value in inputs if value.source],
            [value.example for value in inputs],
            results,
            computes=any(isinstance(x.target, OpOverload) and not x.target.is_view for x in calls),
        )

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":  # How a fake tensor is asked for its device.
            return op(*args, **kwargs)
        arguments = self._as_values((args, kwargs))
        result = op(*args, **kwargs)
        if result is not None and not tensors_in(result):  # It is about shapes or dtypes.
            return result
        if op is aten.detach.default:
            self._name(result, arguments[0][0])
        elif self._seeds is not None and torch.Tag.nondeterministic_seeded in op.tags:
            self._add_draw(op, args, kwargs, result)
        elif op in _BOUND_TO_MEMORY or (self._must_repeat and not always_repeats(op)):
            raise _Untraceable
        elif op is aten.view.dtype and (args[0].dtype, args[1]) == (torch.bool, torch.uint8):
            # As of a GPU's dropout mask. The Inductor of PyTorch 2.11 has no such view.
            self._add_call(aten._to_copy.default, (arguments[0][:1], {"dtype": args[1]}), result)
        elif torch.Tag.inplace_view in op.tags:
            self._add_call(_out_of_place(op), arguments, result)
        elif op._schema.is_mutable or result is None:
            self._values.append(_Value(result, None, op, arguments, has_effect=True))
        else:
            self._add_call(op, arguments, result)
        return result

    @contextlib.contextmanager
    def drawing(self, register: int, launch: Launch) -> Iterator[None]:
        """Around a kernel that draws from its stream of the `Turn` in a register."""
        source = Source(register, lambda turn: torch.tensor(launch.seed(turn), device="cpu"))
        with torch._C._DisableTorchDispatch():
            self._seeds = [
                self._add_input(torch.empty((), dtype=torch.int64, device="cpu"), source)
            ]
        try:
            yield
        finally:
            self._seeds = None

    def _stand_in(self, register: int) -> object:
        real = self._real[register]
        if isinstance(real, Turn):
            return _TracedTurn(functools.partial(self.drawing, register))
        if isinstance(real, Tape) and real.formula is not None:
            picks = (functools.partial(_kept, at) for at in range(len(real.kept)))
            sources = (Source(register, pick) for pick in picks)
            return real.keeping(list(map(self._add_input, real.kept, sources)))
        return None if real is None else self._add_input(real, Source(register))

    def _add_input(self, real: object, source: Source) -> torch.Tensor:
        if not isinstance(real, torch.Tensor) or real.is_conj() or real.is_neg():
            raise _Untraceable
        with self.fake_mode:
            example = Layout.of(real).empty()
        self._values.append(_Value(example, source))
        self._name(example, self._values[-1])
        return example

    def _add_call(self, target: Any, arguments: object, result: object) -> None:
        call = _Value(result, None, target, arguments)
        self._values.append(call)
        if isinstance(result, torch.Tensor):
            self._name(result, call)
        for at, part in enumerate(result if isinstance(result, list | tuple) else ()):
            if isinstance(part, torch.Tensor):
                self._add_call(operator.getitem, ((call, at), {}), part)

    def _add_draw(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not self._seeds:  # The stream cannot be taken up where an earlier op left it.
            raise _Untraceable
        changed = self._value(args[0]) if op._schema.is_mutable else None
        call = describe(_out_of_place(op) if changed else op, (args, kwargs), result)
        given = self._as_values((call, self._seeds.pop(), tensors_in((args, kwargs))))
        self._add_call(torch.ops.shardplan.draw.default, (given, {}), tensors_in(result))
        if changed:
            copying: Any = (changed, self._value(result)), {}
            self._values.append(_Value(result, None, aten.copy_.default, copying, has_effect=True))
            self._name(result, changed)

    def _name(self, tensor: torch.Tensor, value: _Value) -> None:
        self._by_id[id(tensor)] = tensor, value  # Held, so that no other tensor gets its id.

    def _value(self, tensor: torch.Tensor) -> _Value:
        if id(tensor) not in self._by_id:  # A constant that the kernel holds.
            raise _Untraceable
        return self._by_id[id(tensor)][1]

    def _as_values(self, tree: object) -> Any:
        return pytree.tree_map_only(torch.Tensor, self._value, tree)


class _TracedTurn:
    """Stands in for every `Turn`, so a kernel that asks for its microbatch fails."""

    microbatch = None

    def __init__(self, drawing: Callable[[Launch], contextlib.AbstractContextManager[None]]):
        self.drawing = drawing


def _kept(at: int, tape: Tape) -> torch.Tensor:
    return tape.kept[at]


def _out_of_place(op: Any) -> Any:
    if op is aten.bernoulli_.float:
        return aten.bernoulli.p
    name, overload = op.__name__.split(".")
    return getattr(getattr(aten, name.removesuffix("_")), overload)


def _graph(inputs: Sequence[_Value], calls: Sequence[_Value], outputs: list[_Value]) -> GraphModule:
    graph = Graph()
    given = graph.placeholder("inputs")
    given.meta["steal_arg"] = True  # The way in which compiled autograd hands over its list.
    nodes: dict[_Value, Node] = {
        value: graph.call_function(operator.getitem, (given, at)) for at, value in enumerate(inputs)
    }
    graph.call_method("clear", (given,))
    for call in calls:
        args, kwargs = pytree.tree_map_only(_Value, nodes.__getitem__, call.arguments)
        nodes[call] = graph.call_function(call.target, tuple(args), kwargs)
    for value, node in nodes.items():
        node.meta["example_value"] = value.example
    graph.output(tuple(nodes[value] for value in outputs))
    return GraphModule({}, graph)
