"""How a value follows from a call's integer arguments, taken out of a graph that is being made."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.fx import Graph, Node, map_arg
from torch.utils import _pytree as pytree

from shardplan.torch._lowering import operators
from shardplan.torch._lowering.masks import UNINITIALIZED
from shardplan.torch._lowering.patterns import example_of
from shardplan.torch._lowering.values import is_inexact
from shardplan.torch._tracing.autocast import autocast_state
from shardplan.torch._tracing.functional import written_by
from shardplan.torch._tracing.recorder import Recorder
from shardplan.torch._tracing.recording import outside_the_trace

aten = torch.ops.aten

# The operand of which an op reads only the shape and dtype.
_LIKE = {
    **dict.fromkeys((aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like), 0),
    **dict.fromkeys((aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty), 0),
    aten.type_as: 1,
}


class NoValue(RuntimeError):
    """It depends on a parameter, a buffer, a random draw, or an argument that is not at hand."""


@dataclass(frozen=True)
class Recipe:
    """A graph whose inputs are a call's tensors, by their positions.

    Attributes:
        arguments: The positions of those that it reads.
        key: Equal for two that were taken from the same nodes.
    """

    graph: Graph
    arguments: frozenset[int]
    key: object

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        if any(tensors[position].is_meta for position in self.arguments):
            raise NoValue
        values: dict[Node, Any] = {}
        with outside_the_trace(), torch.no_grad(), autocast_state({"cpu": None}):
            for node in self.graph.nodes:
                if node.op == "placeholder":
                    given = node.meta["source"]
                    given = tensors[given] if isinstance(given, int) else given
                    values[node] = result = given.to("cpu", copy=True).contiguous()
                    continue
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = result = node.target(*args, **kwargs)
                if getattr(node.target, "overloadpacket", None) in UNINITIALIZED:
                    result.zero_()
        return result


@dataclass(frozen=True)
class Condition:
    """A trace is only that of the calls for which a recipe gives this answer.

    Attributes:
        is_check: Whether the model would raise otherwise, so that a trace needs no value for it.
    """

    recipe: Recipe
    answer: object
    is_check: bool

    @classmethod
    def of(cls, recipe: Recipe, answer: object, is_check: bool) -> "Condition":
        return cls(recipe, _plain(answer), is_check)

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Tensors on the meta device pass a check, and meet no other condition."""
        try:
            return bool(_plain(self.recipe(tensors)) == self.answer)
        except NoValue:
            return self.is_check
        except (RuntimeError, IndexError):  # A size in the recipe does not fit these values.
            return False


def _plain(answer: object) -> object:
    """A copy, since the model may change a list that it is given."""
    with outside_the_trace(), torch.no_grad():
        return pytree.tree_map(lambda x: x.tolist() if hasattr(x, "tolist") else x, answer)


class Recipes:
    """Follows a graph as it grows. It may still have mutations."""

    def __init__(self, recorder: Recorder, arguments: Sequence[torch.Tensor]) -> None:
        self._recorder = recorder
        self._arguments = {
            recorder.node_of(x): position
            for position, x in enumerate(arguments)
            if not is_inexact(x.dtype)
        }
        self._order: dict[Node, int] = {}
        self._writes: defaultdict[object, list[Node]] = defaultdict(list)

    def of(
        self, question: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Recipe:
        """For a call of `question` at this point. Raises NoValue."""
        call = pytree.tree_map_only(torch.Tensor, self._recorder.node_of, (args, dict(kwargs)))
        self._catch_up()
        needed = self._needed(_nodes_in(call))
        graph, copies = Graph(), dict[Node, Node]()
        for node in needed:
            if node.op == "placeholder":
                copies[node] = graph.placeholder(node.name)
                source = self._recorder.constants.get(node, self._arguments.get(node))
                copies[node].meta["source"] = source
                continue
            operands = list(map_arg(tuple(_read_by(node)), copies.__getitem__))
            if (position := _like_position(node)) is not None:
                like = example_of(cast(Node, node.args[position]))
                operands[position] = graph.call_function(_blank, (tuple(like.shape), like.dtype))
            keywords = map_arg(node.kwargs, copies.__getitem__)
            copies[node] = graph.create_node(node.op, node.target, tuple(operands), keywords)
        graph.call_function(question, *map_arg(call, copies.__getitem__))
        read = frozenset(self._arguments[x] for x in needed if x in self._arguments)
        return Recipe(graph, read, (question, repr(call), *needed))

    def _catch_up(self) -> None:
        new = []
        for node in reversed(self._recorder.graph.nodes):
            if node in self._order:
                break
            new.append(node)
        for node in reversed(new):
            self._order[node] = len(self._order)
            for written in written_by(node):
                self._writes[_memory(written)].append(node)

    def _needed(self, operands: Sequence[Node]) -> list[Node]:
        """In the graph's order. An operand needs every change to its memory before it was read."""
        needed: set[Node] = set()
        reads = [(x, len(self._order)) for x in operands]
        while reads:
            operand, when = reads.pop()
            writes = self._writes.get(_memory(operand), ())
            for node in (operand, *(x for x in writes if self._order[x] < when)):
                if node not in needed:
                    self._check(node)
                    needed.add(node)
                    reads += [
                        (x, self._order[node]) for x in _nodes_in(_read_by(node), node.kwargs)
                    ]
        return sorted(needed, key=self._order.__getitem__)

    def _check(self, node: Node) -> None:
        if not callable(node.target):
            constant = self._recorder.constants.get(node)
            is_known = node in self._arguments or type(constant) is torch.Tensor
        else:
            is_known = node.target is operator.getitem or operators.is_repeatable(node.target)
        if not is_known:
            raise NoValue


def _like_position(node: Any) -> int | None:
    packet: Any = getattr(node.target, "overloadpacket", None)
    position = _LIKE.get(packet)
    is_fixed = position is not None and operators.has_known_shape(example_of(node.args[position]))
    return position if is_fixed else None


def _read_by(node: Node) -> list[Any]:
    """Its positional arguments, with None for one whose values it does not read."""
    like = _like_position(node)
    return [None if position == like else x for position, x in enumerate(node.args)]


def _nodes_in(*arguments: object) -> list[Node]:
    return [x for x in pytree.tree_leaves(arguments) if isinstance(x, Node)]


def _blank(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty((), dtype=dtype, device="cpu").expand(shape)


def _memory(node: Node) -> object:
    example = node.meta["val"]
    is_dense = isinstance(example, torch.Tensor) and example.layout == torch.strided
    return example.untyped_storage()._cdata if is_dense else node
