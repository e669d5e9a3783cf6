"""Turns this process's stage of a plan, and a trace's kernels, into tasks."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from shardplan.placement import Mesh
from shardplan.plan import Plan, PlannedNode, PlannedOutput
from shardplan.reshard import Reshard, Step
from shardplan.torch._headroom import copying_views, rooms
from shardplan.torch._matching import Match
from shardplan.torch._one_f_one_b import Pass
from shardplan.torch._runtime import node_calls
from shardplan.torch._runtime.copies import copying_dims, uneven_dims, with_equal_copies
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.launch import Launch
from shardplan.torch._runtime.node_calls import Run
from shardplan.torch._runtime.reshards import Collective, Move, moves
from shardplan.torch._runtime.schedule import Action
from shardplan.torch._runtime.tape import Shards
from shardplan.torch._runtime.tasks import Leeway, Once, Task, Travel, needed
from shardplan.torch._runtime.ties import Ties, slot_shardings, tie
from shardplan.torch._sharding import Sharding
from shardplan.torch._stages import forward_nodes, stages_of

TURN = 0
"""The register of the microbatch's `Turn`."""

LOSS_GRADIENT = 1
"""The register of the gradient that the loss starts with."""


@dataclass(frozen=True)
class Location:
    """Where a tensor is found."""

    register: int
    sharding: Sharding


@dataclass(frozen=True)
class Output:
    """One of a stage's outputs.

    Attributes:
        source: Its register before any `Once.CLOSING` task.
        during: The pass that completes it.
    """

    location: Location
    source: int
    during: Pass


@dataclass(frozen=True)
class Program:
    """A stage's plan, as the tasks of one microbatch.

    Attributes:
        tensors: By the stage's name for it, each tensor as it is given, received or last produced.
        outputs: As in the stage's plan.
        accumulators: They must hold zeros when a step starts.
        registers: Gives those that no task uses.
        is_random: Whether any kernel of any stage draws random numbers.
    """

    stage: int
    tasks: Sequence[Task]
    tensors: dict[str, Location]
    outputs: Sequence[Output]
    accumulators: Sequence[Location]
    registers: Iterator[int]
    is_random: bool


def compile_plan(grid: Grid, matched: Match) -> Program:
    """It may make process groups, so all processes must call it."""
    return _Compiler(grid, matched).compile()


class _Compiler:
    def __init__(self, grid: Grid, matched: Match) -> None:
        plan, traced = matched.plan, matched.traced
        self._grid, self._whole, self._traced = grid, plan, traced
        self._stage, self._mesh = 0, plan.mesh
        if plan.pipeline:  # Other stages hold no copies of what this one computes.
            dim, shape = plan.response.pipeline.mesh_dim, plan.mesh.shape
            self._stage = grid.coordinate[dim]
            self._mesh = Mesh((*shape[:dim], 1, *shape[dim + 1 :]), plan.mesh.dim_names)
        self._plan = stages_of(plan)[self._stage].plan
        self._nodes = tuple(self._plan.nodes)
        self._messages = traced.graph.request(plan.mesh).graph.nodes
        self._shardings = [slot_shardings(node, self._mesh) for node in self._nodes]
        # By forward node: its index in the trace, and what its gradient node reads.
        self._in_trace = {
            x.position: matched.nodes[at]
            for at, x in enumerate(forward_nodes(plan))
            if x.stage == self._stage
        }
        self._ties = {
            node.backward_of: tie(self._nodes[node.backward_of], node, self._mesh)
            for node in self._nodes
            if node.backward_of is not None and node.role == "gradient"
        }
        self._replayed = {node.backward_of for node in self._nodes if node.role == "replay"}
        # A kernel settles its gradient's too, so it counts as repeated if either one is.
        self._repeated = {
            index if node.backward_of is None else node.backward_of
            for index, node in enumerate(self._nodes)
            if any(map(copying_dims, self._shardings[index][len(node.inputs) :]))
        }
        self._uneven: dict[int | None, set[int]] = collections.defaultdict(set)  # By segment.
        for node, shardings in zip(self._nodes, self._shardings, strict=True):
            for sharding in filter(None, shardings):
                self._uneven[node.segment].update(uneven_dims(sharding))
        self._parameters = {given.name for given in self._plan.inputs if given.parameter}
        self._leeway = _leeway(self._plan, self._nodes)
        self._rooms = rooms(self._plan)
        chunks = plan.pipeline.chunks if plan.pipeline else ()
        self._chunks = {x: index for index, chunk in enumerate(chunks) for x in chunk.segments}
        self._copying_views = {node.outputs[0] for node in copying_views(self._nodes)}

        self._registers = itertools.count(LOSS_GRADIENT + 1)
        self._produced: dict[str, Location] = {}
        self._copies: dict[tuple[str, Sharding], int] = {}
        self._moves: dict[tuple[Sharding, tuple[Step, ...]], list[Move]] = {}
        self._operands: dict[int, list[int | None]] = {}
        self._remakes: dict[str, Action] = {}
        self._tapes: dict[int, int] = {}
        self._is_pure: dict[int, bool] = {}
        self._accumulators: list[Location] = []
        self._tasks: list[Task] = []
        self._pass, self._phase, self._room = Pass(self._stage, backward=False), 0, 0
        # Of the node that is being added: its segment, and the mesh dims that repeat its kernel.
        self._segment: int | None = None
        self._copying: set[int] = set()

    def compile(self) -> Program:
        for given in self._plan.inputs:
            self._produce(given.name, Sharding.of(given.tensor, self._mesh))
        due: dict[int | None, list[tuple[int, PlannedOutput]]] = collections.defaultdict(list)
        for slot, output in enumerate(self._plan.outputs):
            due[output.after_node].append((slot, output))
        outputs = {}
        for index in (None, *range(len(self._nodes))):
            if index is not None:
                self._add_node(index)
            outputs.update({slot: self._add_output(output) for slot, output in due[index]})
        return Program(
            self._stage,
            self._tasks,
            self._produced,
            [outputs[slot] for slot in range(len(outputs))],
            self._accumulators,
            self._registers,
            is_random=bool(self._traced.random_nodes) or _owes_seeds(self._whole),
        )

    def _action(
        self, run: Run, reads: Sequence[int | None], writes: Sequence[int | None], is_pure: bool
    ) -> Action:
        # Shards of other shapes are compiled to other kernels, whose copies would round otherwise.
        is_pure = is_pure and self._copying.isdisjoint(self._uneven[self._segment])
        return Action(run, reads, writes, is_pure, self._phase, is_repeated=bool(self._copying))

    def _add(
        self,
        run: Run,
        reads: Sequence[int | None],
        writes: Sequence[int | None],
        is_pure: bool = True,
        plain: Action | None = None,
    ) -> None:
        action = self._action(run, reads, writes, is_pure)
        self._tasks.append(Task(action, self._pass, self._room, plain))

    def _produce(self, name: str, sharding: Sharding) -> Location:
        self._produced[name] = Location(next(self._registers), sharding)
        return self._produced[name]

    def _add_output(self, output: PlannedOutput) -> Output:
        sharding, first = Sharding.of(output.tensor, self._mesh), len(self._tasks)
        closes = output.gradient_of in self._parameters
        register = self._read(output.name, sharding, output.reshard, closes)
        location, during = Location(register, sharding), self._pass
        if closes and first < len(self._tasks):
            return Output(location, self._produced[output.name].register, during)
        if output.gradient_of is None and during.backward:
            # The plan reshards a result after its last reader, but the caller gets it before that.
            during = self._finish_in_forward_pass(register)
        return Output(location, register, during)

    def _finish_in_forward_pass(self, register: int) -> Pass:
        forward = self._pass._replace(backward=False)
        moved = needed([task for task in self._tasks if task.during.backward], [register])
        end = max(index for index, task in enumerate(self._tasks) if task.during == forward) + 1
        phase = self._tasks[end - 1].action.phase
        self._tasks[end:] = [
            *(Task(dataclasses.replace(x.action, phase=phase), forward, 0) for x in moved),
            *(task for task in self._tasks[end:] if task not in moved),
        ]
        return forward

    def _read(self, name: str, sharding: Sharding, reshard: Reshard, closes: bool = False) -> int:
        """Adds what it takes to have a tensor in this sharding, and returns its register."""
        if reshard.reused:
            return self._copies[name, sharding]
        if reshard.shape_only:
            return self._add_zeros(sharding)
        if self._pass.backward and name in self._remakes:
            self._remake(name)
        source = self._produced[name]
        key, register = (source.sharding, reshard.steps), source.register
        if key not in self._moves:
            self._moves[key] = moves(self._grid, self._mesh, *key)
        once = Once.CLOSING if closes else Once.OPENING if reshard.once else None
        leeway = self._leeway.get(name)
        for move in self._moves[key]:
            reads, register = [register], next(self._registers)
            is_local, travel = not isinstance(move, Collective), None
            if leeway and isinstance(move, Collective):
                travel = Travel(move, leeway, reshard.overlapped)
            action = self._action(functools.partial(_moved, move), reads, [register], is_local)
            self._tasks.append(Task(action, self._pass, self._room, once=once, travel=travel))
        self._copies[name, sharding] = register
        return register

    def _remake(self, name: str) -> None:
        """The plan saves what a view is of. A copy that stood for the view would come on top."""
        action = self._remakes.pop(name)
        place = self._produce(name, self._produced[name].sharding)
        self._add(action.run, action.reads, [place.register], action.is_pure)

    def _add_zeros(self, sharding: Sharding) -> int:
        register = next(self._registers)
        self._add(node_calls.zeros(self._local(sharding)), [], [register])
        return register

    def _local(self, sharding: Sharding | None) -> node_calls.Local:
        assert sharding is not None
        return sharding.block(self._grid.coordinate).shape, sharding.dtype, self._grid.device

    def _add_node(self, index: int) -> None:
        node, before = self._nodes[index], self._nodes[max(index - 1, 0)]
        during = Pass(self._chunks.get(node.segment, 0), backward=node.role != "forward")
        self._phase += during != self._pass or node.segment != before.segment
        self._pass, self._room = during, self._rooms[index]
        shardings = self._shardings[index]
        results = shardings[len(node.inputs) :]
        reads = [
            None if name is None or sharding is None else self._read(name, sharding, reshard)
            for name, sharding, reshard in zip(
                node.inputs, shardings, node.strategy.reshards, strict=False
            )
        ]
        writes = [
            None if name is None or sharding is None else self._produce(name, sharding).register
            for name, sharding in zip(node.outputs, results, strict=False)
        ]
        served = index if node.backward_of is None else node.backward_of
        self._segment = node.segment
        self._copying = {dim for sharding in results for dim in copying_dims(sharding)}
        match node.role:
            case "forward" | "replay":
                is_last_run = node.role == "replay" or index not in self._replayed
                self._add_kernel(served, shardings, reads, writes, is_last_run)
            case "gradient":
                self._add_gradient(served, results, reads, writes)
            case "sum":
                self._add(node_calls.add_up, reads, writes)
            case "accumulate":
                assert results[0] is not None
                self._accumulators.append(Location(next(self._registers), results[0]))
                self._add(node_calls.accumulate, [self._accumulators[-1].register, *reads], writes)
            case "zeros":
                self._add(node_calls.zeros(self._local(results[0])), [], writes)
            case "seed":
                shape, dtype, _ = self._local(results[0])
                self._add(lambda seed: [seed.to(dtype).expand(shape)], [LOSS_GRADIENT], writes)
            case "given":
                pass  # Another stage sends it.
        self._copying = set()

    def _launch(self, index: int, shardings: Sequence[Sharding | None]) -> Launch:
        traced, at = self._traced, self._in_trace[index]
        may_draw, varies = at in traced.random_nodes, at in traced.microbatches.varying
        node, kernel = self._nodes[index], traced.kernels[at]
        return Launch(self._grid, self._mesh, node, kernel, shardings, may_draw, varies)

    def _with_equal_copies(self, index: int, run: Run, results: Sequence[Sharding | None]) -> Run:
        if index not in self._repeated:
            return run
        is_foreign = self._in_trace[index] in self._traced.random_nodes
        return with_equal_copies(self._grid, run, results, is_foreign)

    def _add_kernel(
        self,
        index: int,
        shardings: Sequence[Sharding | None],
        reads: list[int | None],
        writes: list[int | None],
        is_last_run: bool,
    ) -> None:
        launch, ties = self._launch(index, shardings), self._ties.get(index)
        self._operands[index], self._is_pure[index] = reads, launch.is_pure
        # Any other result serves only a gradient op. Autograd saves what it needs of those itself.
        named = self._messages[self._in_trace[index]].outputs
        run = node_calls.forward(launch, [slot for slot, name in enumerate(named) if name])
        results, reads = shardings[len(reads) :], [TURN, *reads]
        plain = self._with_equal_copies(index, run, results)
        without_tape = self._action(plain, reads, writes, launch.is_pure)
        name = self._nodes[index].outputs[0]
        if name and name in self._copying_views and index not in self._replayed:
            self._remakes[name] = without_tape
        if ties is None or ties.reruns or not is_last_run:
            self._add(plain, reads, writes, launch.is_pure)
            return
        self._tapes[index] = next(self._registers)
        record = self._with_equal_copies(
            index, node_calls.recording(run, ties, launch.is_pure), [None, *results]
        )
        self._add(record, reads, [self._tapes[index], *writes], launch.is_pure, without_tape)

    def _add_gradient(
        self,
        index: int,
        results: Sequence[Sharding | None],
        reads: list[int | None],
        writes: list[int | None],
    ) -> None:
        ties = self._ties[index]
        wanted, writes = [results[at] for at in ties.wanted], [writes[at] for at in ties.wanted]
        shards = list(map(self._local, wanted))
        if ties.is_widened and self._nodes[index].op == "cast":
            # Its kernel narrows whatever it is given, and its gradient would be rounded with it.
            (at,), ((_, dtype, _),) = ties.result_gradients.values(), shards
            self._add(lambda gradient: [gradient.to(dtype)], [reads[at]], writes)
            return
        if ties.reruns:
            self._add_rerun(index, ties, reads)
        run = self._with_equal_copies(index, node_calls.gradient(ties, shards), wanted)
        used = {*ties.values.values(), *ties.result_gradients.values()}  # A tape knows shapes.
        reads = [register if at in used else None for at, register in enumerate(reads)]
        self._add(run, [self._tapes[index], *reads], writes, self._is_pure[index])

    def _add_rerun(self, index: int, ties: Ties, gradient_reads: list[int | None]) -> None:
        launch = self._launch(index, ties.shardings)
        handed = ties.values | ties.shapes
        reads = [
            gradient_reads[handed[slot]] if slot in handed else register
            for slot, register in enumerate(self._operands[index])
        ]
        if ties.is_widened:
            operands = ties.shardings[: len(reads)]
            reads = [None if x is None else self._add_zeros(x) for x in operands]
        self._tapes[index], self._is_pure[index] = next(self._registers), launch.is_pure
        record = node_calls.recording(node_calls.forward(launch, ()), ties, launch.is_pure)
        run = self._with_equal_copies(index, record, [])
        self._add(run, [TURN, *reads], [self._tapes[index]], launch.is_pure)


def _moved(move: Move, shard: torch.Tensor | None) -> Shards:
    """Without a shard, the kernel left this result out, on every process."""
    return [None if shard is None else move(shard)]


def _owes_seeds(plan: Plan) -> bool:
    nodes = (node for stage in stages_of(plan) for node in stage.plan.response.nodes)
    return any(x.kind == x.DISTINCT_SEEDS for node in nodes for x in node.strategy.obligations)


def _leeway(plan: Plan, nodes: Sequence[PlannedNode]) -> dict[str | None, Leeway]:
    """Of each weight, and of each gradient of one."""
    found: dict[str | None, Leeway] = {x.name: Leeway.EARLY for x in plan.inputs if x.parameter}
    for node in nodes:
        reads = zip(node.inputs, node.strategy.reshards, strict=False)
        kinds = {found.get(name) for name, reshard in reads if name and not reshard.shape_only}
        if node.role == "gradient":
            assert node.backward_of is not None
            operands = nodes[node.backward_of].inputs
            ties = zip(node.outputs, node.output_ties, strict=True)
            found.update(
                {x: Leeway.LATE for x, tied in ties if x and operands[tied.index] in found}
            )
        elif len(kinds) == 1 and (kind := kinds.pop()):
            found.update(dict.fromkeys(filter(None, node.outputs), kind))
    return found
