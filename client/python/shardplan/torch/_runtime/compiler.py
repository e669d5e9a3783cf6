"""Turns a plan and a trace's kernels into this process's schedules."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardplan.plan import PlannedOutput
from shardplan.reshard import Reshard, Step
from shardplan.torch._matching import Match
from shardplan.torch._runtime.copies import copying_dims, with_equal_copies
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.launch import Launch, Turn
from shardplan.torch._runtime.reshards import Move, moves
from shardplan.torch._runtime.schedule import Action, Schedule
from shardplan.torch._runtime.tape import Shards, Tape
from shardplan.torch._runtime.ties import Ties, slot_shardings, tie
from shardplan.torch._sharding import Sharding

SEED = 0
"""The register of the number that all of one call's random streams derive from."""

LOSS_GRADIENT = 1
"""The register of the gradient that autograd hands to the loss."""


@dataclass(frozen=True)
class Location:
    """Where a tensor is found."""

    register: int
    sharding: Sharding


@dataclass(frozen=True)
class Compiled:
    """A plan, ready to run. Its tensors go by the trace's names.

    Attributes:
        gradients: By parameter.
        inference: The forward pass, keeping nothing but its outputs.
        forward: The same, leaving what `backward` needs.
        is_random: Whether any kernel draws random numbers.
    """

    inputs: dict[str, Location]
    outputs: dict[str, Location]
    gradients: dict[str, Location]
    inference: Schedule
    forward: Schedule
    backward: Schedule
    is_random: bool


def compile_plan(grid: Grid, matched: Match) -> Compiled:
    """It may make process groups, so all processes must call it."""
    return _Compiler(grid, matched).compile()


class _Compiler:
    def __init__(self, grid: Grid, matched: Match) -> None:
        plan, traced = matched.plan, matched.traced
        self._grid, self._plan, self._names = grid, plan, matched.names
        messages = traced.graph.request(plan.mesh).graph.nodes
        self._kernels = {at: traced.kernels[index] for at, index in matched.nodes.items()}
        self._results = {at: messages[index].outputs for at, index in matched.nodes.items()}
        self._random = {at for at, index in matched.nodes.items() if index in traced.random_nodes}
        self._mesh, self._nodes = plan.mesh, tuple(plan.nodes)
        self._registers = itertools.count(LOSS_GRADIENT + 1)
        self._produced: dict[str, Location] = {}
        self._copies: dict[tuple[str, Sharding], int] = {}
        self._moves: dict[tuple[Sharding, tuple[Step, ...]], list[Move]] = {}
        self._inference: list[Action] = []
        self._forward: list[Action] = []
        self._backward: list[Action] = []
        self._in_backward = False
        self._is_random = False
        # By forward node.
        self._ties = {
            node.backward_of: tie(self._nodes[node.backward_of], node, self._mesh)
            for node in self._nodes
            if node.backward_of is not None and node.role == "gradient"
        }
        # A kernel settles its gradient's too, so it counts as repeated if either one is.
        self._repeated = {
            index if node.backward_of is None else node.backward_of
            for index, node in enumerate(self._nodes)
            if any(map(copying_dims, slot_shardings(node, self._mesh)[len(node.inputs) :]))
        }
        self._operands: dict[int, list[int | None]] = {}
        self._tapes: dict[int, int] = {}

    def compile(self) -> Compiled:
        inputs = {
            self._names[x.name]: self._produce(x.name, Sharding.of(x.tensor, self._mesh))
            for x in self._plan.inputs
        }
        outputs: dict[str, Location] = {}
        gradients: dict[str, Location] = {}
        due: dict[int | None, list[PlannedOutput]] = collections.defaultdict(list)
        for output in self._plan.outputs:
            due[output.after_node].append(output)
        for index in (None, *range(len(self._nodes))):
            if index is not None:
                self._add_node(index)
            for output in due[index]:
                sharding = Sharding.of(output.tensor, self._mesh)
                place = Location(self._read(output.name, sharding, output.reshard), sharding)
                if output.gradient_of is None:
                    outputs[self._names[output.name]] = place
                else:
                    gradients[output.gradient_of] = place

        # The plan reshards an output after its last reader, but the caller gets it before backward.
        returned = {place.register for place in outputs.values()}
        late = [action for action in self._backward if returned.intersection(action.writes)]
        rest = [action for action in self._backward if returned.isdisjoint(action.writes)]
        backward = Schedule(rest, [place.register for place in gradients.values()])
        return Compiled(
            inputs,
            outputs,
            gradients,
            inference=Schedule(self._inference + late, returned),
            forward=Schedule(self._forward + late, returned | backward.needs),
            backward=backward,
            is_random=self._is_random,
        )

    def _add(self, action: Action, recording: Action | None = None) -> None:
        if self._in_backward:
            self._backward.append(action)
        else:
            self._inference.append(action)
            self._forward.append(recording or action)

    def _produce(self, name: str, sharding: Sharding) -> Location:
        self._produced[name] = Location(next(self._registers), sharding)
        return self._produced[name]

    def _read(self, name: str, sharding: Sharding, reshard: Reshard) -> int:
        """Adds what it takes to have a tensor in this sharding, and returns its register."""
        if reshard.reused:
            return self._copies[name, sharding]
        source = self._produced[name]
        if not reshard.steps and not reshard.shape_only:
            return source.register
        if reshard.shape_only:
            return self._add_zeros(sharding)
        register = next(self._registers)
        key = source.sharding, reshard.steps
        if key not in self._moves:
            self._moves[key] = moves(self._grid, self._mesh, *key)
        run = functools.partial(_reshard, self._moves[key])
        self._add(Action(run, [source.register], [register]))
        self._copies[name, sharding] = register
        return register

    def _add_zeros(self, sharding: Sharding) -> int:
        register = next(self._registers)
        self._add(Action(functools.partial(_zeros, *self._local(sharding)), [], [register]))
        return register

    def _local(
        self, sharding: Sharding | None
    ) -> tuple[tuple[int, ...], torch.dtype, torch.device]:
        assert sharding is not None
        return sharding.block(self._grid.coordinate).shape, sharding.dtype, self._grid.device

    def _add_node(self, index: int) -> None:
        node = self._nodes[index]
        self._in_backward = node.role != "forward"
        shardings = slot_shardings(node, self._mesh)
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
        if node.role == "forward":
            self._add_forward(index, shardings, reads, writes)
        elif node.role == "sum":
            self._add(Action(_sum, reads, writes))
        elif node.role == "gradient":
            assert node.backward_of is not None
            self._add_gradient(node.backward_of, results, reads, writes)
        elif node.role == "zeros":
            self._add(Action(functools.partial(_zeros, *self._local(results[0])), [], writes))
        else:
            shape, _, _ = self._local(results[0])
            self._add(Action(lambda seed: [seed.expand(shape)], [LOSS_GRADIENT], writes))

    def _launch(self, index: int, shardings: Sequence[Sharding | None]) -> Launch:
        kernel, may_draw = self._kernels[index], index in self._random
        return Launch(self._grid, self._mesh, self._nodes[index], kernel, shardings, may_draw)

    def _with_equal_copies(
        self, index: int, run: Callable[..., Sequence[Any]], results: Sequence[Sharding | None]
    ) -> Callable[..., Sequence[Any]]:
        if index not in self._repeated:
            return run
        return with_equal_copies(self._grid, run, results, index in self._random)

    def _add_forward(
        self,
        index: int,
        shardings: Sequence[Sharding | None],
        reads: list[int | None],
        writes: list[int | None],
    ) -> None:
        launch, ties = self._launch(index, shardings), self._ties.get(index)
        self._is_random |= launch.is_random
        self._operands[index] = reads
        # Any other result serves only a gradient op. Autograd saves what it needs of those itself.
        checked = [slot for slot, name in enumerate(self._results[index]) if name]

        def run(seed: Turn, *operands: torch.Tensor | None) -> Shards:
            results = launch(seed, operands)
            launch.check(results, checked)
            return results

        results = shardings[len(reads) :]
        plain = Action(self._with_equal_copies(index, run, results), [SEED, *reads], writes)
        if ties is None or ties.reruns:
            self._add(plain)
            return

        def record(seed: Turn, *operands: torch.Tensor | None) -> Sequence[Any]:
            tape = Tape()
            wanted = ties.wanted.values()
            return tape, *tape.record(
                lambda given: run(seed, *given), operands, wanted, ties.values
            )

        self._tapes[index] = next(self._registers)
        recording = self._with_equal_copies(index, record, [None, *results])
        self._add(plain, Action(recording, plain.reads, [self._tapes[index], *writes]))

    def _add_gradient(
        self,
        index: int,
        results: Sequence[Sharding | None],
        reads: list[int | None],
        writes: list[int | None],
    ) -> None:
        ties = self._ties[index]
        shards = [self._local(results[result]) for result in ties.wanted]
        writes = [writes[result] for result in ties.wanted]
        if ties.is_widened and self._nodes[index].op == "cast":
            # Its kernel narrows whatever it is given, and its gradient would be rounded with it.
            (at,), ((_, dtype, _),) = ties.result_gradients.values(), shards
            self._add(Action(lambda gradient: [gradient.to(dtype)], [reads[at]], writes))
            return

        def differentiate(tape: Tape, *operands: torch.Tensor) -> Shards:
            gradients = tape.gradients(
                {slot: operands[at] for slot, at in ties.values.items()},
                {slot: operands[at] for slot, at in ties.result_gradients.items()},
                list(ties.wanted.values()),
            )
            return [_as_planned(x, *shard) for x, shard in zip(gradients, shards, strict=True)]

        if ties.reruns:
            self._add_rerun(index, ties, reads)
        run = self._with_equal_copies(index, differentiate, [results[at] for at in ties.wanted])
        self._add(Action(run, [self._tapes[index], *reads], writes))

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

        def rerun(seed: Turn, *operands: torch.Tensor | None) -> Sequence[Tape]:
            tape = Tape()
            tape.record(
                functools.partial(launch, seed), operands, ties.wanted.values(), ties.values
            )
            return [tape]

        self._tapes[index] = next(self._registers)
        run = self._with_equal_copies(index, rerun, [])
        self._add(Action(run, [SEED, *reads], [self._tapes[index]]))


def _reshard(route: Sequence[Move], shard: torch.Tensor | None) -> Shards:
    if shard is not None:  # Else the kernel left this result out, on every process.
        for move in route:
            shard = move(shard)
    return [shard]


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """They take no memory."""
    return [torch.zeros((), dtype=dtype, device=device).expand(shape)]


def _as_planned(
    gradient: torch.Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    # Some formulas, as that of sgn, give zeros that have no memory at all.
    if gradient is None or gradient._is_zerotensor():
        return _zeros(shape, dtype, device)[0]
    return gradient.to(dtype)  # That of a cast weight is summed in the weight's own dtype.


def _sum(*terms: torch.Tensor) -> Shards:
    total = terms[0] + terms[1]
    for term in terms[2:]:
        total += term
    return [total]
