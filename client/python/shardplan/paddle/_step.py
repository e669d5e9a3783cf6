"""Goes through a plan's nodes in order. Paddle's kernels, autograd and `reshard` do the work."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import paddle

from shardplan.errors import FailedPreconditionError
from shardplan.paddle import _kernels
from shardplan.paddle._program import Node
from shardplan.paddle._shards import Shards
from shardplan.paddle._tracing import map_leaves
from shardplan.placement import Tensor
from shardplan.plan import Plan, PlannedNode
from shardplan.reshard import Reshard


@dataclass
class _Task:
    """A node, or else a reshard through the placements of `route`.

    A tensor goes by its name as it is produced, and a copy by that name and its placement.
    """

    reads: Sequence[Hashable]
    writes: Sequence[Hashable]
    node: PlannedNode | None = None
    route: Sequence[Tensor] = ()
    index: int = 0  # Of the node, or of its forward node.
    frees: set[Hashable] = field(default_factory=set)


class Schedule:
    """A plan as the tasks of its two passes.

    Attributes:
        results: What each output of the graph goes by at the end of the forward pass.
        gradients: By input, what its gradient goes by at the end of the backward pass.
        taped: The nodes whose last run, which may be a replay, autograd records for a gradient.
    """

    def __init__(self, plan: Plan, shards: Shards) -> None:
        nodes, outputs = list(plan.nodes), list(plan.outputs)
        self.shards, self.tasks = shards, list[_Task]()
        self.inputs = {x.name: x.tensor for x in plan.inputs}
        self.taped = {x.backward_of: x for x in nodes if x.role == "gradient"}
        self.replayed = {x.backward_of for x in nodes if x.role == "replay"}
        self.given = {
            x.outputs[0]: outputs[x.given_for].name for x in nodes if x.given_for is not None
        }
        self.results: dict[str, Hashable] = {}
        self.gradients: dict[str, Hashable] = {}
        self._produced, self._copies = dict(self.inputs), set[Hashable]()
        count = sum(x.role == "forward" for x in nodes)
        for index, node in enumerate(nodes[:count]):
            self._add(index, node)
        for x in outputs:
            if x.gradient_of is None:
                self.results[x.name] = self._read(x.name, x.reshard, x.tensor)
        self.backward_start = len(self.tasks)
        endings: dict[int | None, list[Any]] = {}
        for x in outputs:
            if x.gradient_of:
                endings.setdefault(x.after_node, []).append(x)
        for index, node in enumerate(nodes[count:], count):
            self._add(node.backward_of or 0, node)
            for x in endings.get(index, ()):
                self.gradients[x.gradient_of] = self._read(x.name, x.reshard, x.tensor)
        needed = {*self.results.values(), *self.gradients.values()}
        for task in reversed(self.tasks):
            task.frees = {*task.reads, *task.writes} - needed
            needed.difference_update(task.writes)
            needed.update(task.reads)

    def _add(self, index: int, node: PlannedNode) -> None:
        operands = zip(node.inputs, node.strategy.reshards, node.strategy.inputs, strict=False)
        is_run = node.role not in ("given", "zeros")
        reads = [self._read(*x) if is_run else None for x in operands]
        self.tasks.append(_Task(reads, node.outputs, node, index=index))
        for name, tensor in zip(node.outputs, node.strategy.outputs, strict=False):
            if name and tensor:
                self._produced[name] = tensor

    def _read(self, name: str | None, reshard: Reshard, wanted: Tensor | None) -> Hashable:
        if name is None or wanted is None or reshard.shape_only:
            return None
        if not (reshard.steps or reshard.reused):
            return name
        if reshard.steps or (name, wanted) not in self._copies:
            stops = [x.result for x in reshard.steps[:-1] if self.shards.is_even(x.result)]
            route = [self._produced[name], *stops, wanted]
            self.tasks.append(_Task([name], [(name, wanted)], route=route))
            self._copies.add((name, wanted))
        return name, wanted


class Step:
    """One call. Every kernel gets plain shards, so Paddle's own SPMD rules have no say.

    A tensor that is not held is None. That is a gradient that no result has led to, or a result
    that only autograd has, such as dropout's mask.
    """

    def __init__(self, schedule: Schedule, nodes: Sequence[Node], seed: int) -> None:
        self._schedule, self._nodes, self._seed = schedule, nodes, seed
        self._shards, self._is_finished = schedule.shards, False
        self._held: dict[Hashable, Any] = {}
        self._tapes: dict[int, tuple[list[Any], dict[Any, Any], list[list[Any]]]] = {}

    def forward(self, inputs: Mapping[str, paddle.Tensor]) -> dict[str, paddle.Tensor]:
        self._held.update(inputs.items())
        self._run(self._schedule.tasks[: self._schedule.backward_start])
        # The caller may change its results, and the backward pass may read them.
        return {name: self._held[key].clone() for name, key in self._schedule.results.items()}

    def check_unfinished(self) -> None:
        if self._is_finished:
            raise FailedPreconditionError("backward: has run already for this call of the layer")

    def backward(self, given: Mapping[str, paddle.Tensor | None]) -> dict[str, Any]:
        self._is_finished = True
        self._held.update((key, given[name]) for key, name in self._schedule.given.items())
        self._run(self._schedule.tasks[self._schedule.backward_start :])
        held, self._held = self._held, {}
        return {name: held.get(key) for name, key in self._schedule.gradients.items()}

    def _run(self, tasks: Iterable[_Task]) -> None:
        for task in tasks:
            self._held.update(self._results(task, [self._held.get(key) for key in task.reads]))
            for key in task.frees:
                self._held.pop(key, None)

    def _results(self, task: _Task, operands: list[Any]) -> Iterable[tuple[Hashable, Any]]:
        present = [x for x in operands if x is not None]
        node = task.node
        if node is not None and node.role in ("forward", "replay"):
            return self._compute(task.index, node, operands).items()
        if node is not None and node.role == "gradient":
            return self._differentiate(task.index, node, operands)
        if not present:
            return ()
        if node is not None:
            return [(task.writes[0], sum(present[1:], present[0]))]
        (shard,) = present
        for source, target in zip(task.route, task.route[1:], strict=False):
            shard = self._shards.move(shard, source, target)
        return [(task.writes[0], shard)]

    def _compute(self, index: int, planned: PlannedNode, operands: list[Any]) -> dict[Any, Any]:
        for slot, (name, tensor) in enumerate(
            zip(planned.inputs, planned.strategy.inputs, strict=False)
        ):
            if name and tensor and operands[slot] is None:  # Only its shape is read.
                operands[slot] = paddle.empty(self._shards.shape(tensor), tensor.dtype)
        gradient = self._schedule.taped.get(index)
        if gradient is None or (planned.role == "forward" and index in self._schedule.replayed):
            return self._call(index, planned, operands)
        leaves: list[Any] = [x if x is None else x.detach() for x in operands]
        for name, tie in zip(gradient.outputs, gradient.output_ties, strict=False):
            if name:
                leaves[tie.index].stop_gradient = False
        boxes: list[list[Any]] = []

        def pack(tensor: paddle.Tensor) -> list[Any]:
            boxes.append([tensor])
            return boxes[-1]

        with paddle.enable_grad(), paddle.autograd.saved_tensors_hooks(pack, lambda box: box[0]):
            roots = self._call(index, planned, leaves)
        results = {name: x.detach() for name, x in roots.items()}
        # Autograd lets go of all that the plan gives to the gradient, and may gather anew for it.
        slots = {}
        for slot, tie in enumerate(gradient.input_ties):
            name = gradient.inputs[slot]
            if name and not gradient.strategy.reshards[slot].shape_only:
                saved = operands[tie.index] if tie.kind == "input" else results.get(name)
                if saved is not None:
                    slots[saved.data_ptr(), _layout(saved)] = slot
        for box in boxes:
            if (slot := slots.get((box[0].data_ptr(), _layout(box[0])), -1)) >= 0:
                box[:] = None, slot, _layout(box[0])
        for tensor in *filter(lambda x: x is not None, leaves), *roots.values():
            tensor._clear_dataptr()
        by_slot = {i: roots[name] for i, name in enumerate(planned.outputs) if name in roots}
        self._tapes[index] = leaves, by_slot, boxes
        return results

    def _call(self, index: int, planned: PlannedNode, operands: list[Any]) -> dict[Any, Any]:
        node, strategy = self._nodes[index], planned.strategy
        present = (x for x in operands if x is not None)
        arguments = map_leaves(lambda _, x: next(present) if x is ... else x, node.arguments, "")
        owed = {x.kind: x.mesh_dims for x in strategy.obligations}
        # Copies draw the same numbers and shards draw others, in a replay as in the first run.
        stream = self._shards.index(owed.get("distinct_seeds", ()))
        with _kernels.seeded(hash((self._seed, index, stream)) % 2**62):
            made = _kernels.call_on_shards(
                node.kernel, arguments, node.written, strategy, self._shards
            )
        results = {name: x for name, x in zip(node.returned, made, strict=False) if name}
        for name, tensor in zip(planned.outputs, strategy.outputs, strict=False):
            if name in results and tensor and results[name].shape != self._shards.shape(tensor):
                raise FailedPreconditionError(
                    f"plan: got a shard of shape {list(results[name].shape)} for {name}, "
                    f"expected {self._shards.shape(tensor)}"
                )
        return results

    def _differentiate(
        self, index: int, planned: PlannedNode, operands: list[Any]
    ) -> Iterable[tuple[Hashable, Any]]:
        leaves, roots, boxes = self._tapes.pop(index)
        incoming = [
            (roots[tie.index], x)
            for tie, x in zip(planned.input_ties, operands, strict=False)
            if tie.kind == "output_gradient" and x is not None
        ]
        if not incoming:
            return ()
        for box in boxes:
            if box[0] is None:
                box[0] = operands[box[1]]
                assert _layout(box[0]) == box[2], "autograd takes only the buffer"
        paddle.autograd.backward(*map(list, zip(*incoming, strict=True)))
        # The gradient of a mean has divided by the count of its own shard.
        owed = {x.kind: x.mesh_dims for x in planned.strategy.obligations}
        count = self._shards.count(owed.get("global_count", ()))
        named = zip(planned.outputs, planned.output_ties, strict=False)
        made = ((name, leaves[tie.index].grad) for name, tie in named if name)
        return [(name, x if x is None or count == 1 else x / count) for name, x in made]


def _layout(tensor: paddle.Tensor) -> Hashable:
    return tuple(tensor.shape), tuple(tensor.strides), tensor.offset, tensor.dtype
