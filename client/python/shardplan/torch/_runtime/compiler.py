"""Turns a plan and a program's kernels into this process's schedules."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardplan.plan import Plan, PlannedOutput
from shardplan.reshard import Reshard, Step
from shardplan.torch._program import Program
from shardplan.torch._runtime.copies import copying_dims, with_equal_copies
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.launch import Launch
from shardplan.torch._runtime.layout import Layout
from shardplan.torch._runtime.reshards import Move, moves
from shardplan.torch._runtime.schedule import Action, Schedule
from shardplan.torch._runtime.tape import Shards, Tape
from shardplan.torch._runtime.ties import Ties, slot_layouts, tie

SEED = 0
"""The register of the number that all of one call's random streams derive from."""

LOSS_GRADIENT = 1
"""The register of the gradient that autograd hands to the loss."""


@dataclass(frozen=True)
class Held:
    """Where a tensor is found."""

    register: int
    layout: Layout


@dataclass(frozen=True)
class Compiled:
    """A plan, ready to run.

    Attributes:
        gradients: By parameter.
        inference: The forward pass, keeping nothing but its outputs.
        forward: The same, leaving what `backward` needs.
        is_random: Whether any kernel draws random numbers.
    """

    inputs: dict[str, Held]
    outputs: dict[str, Held]
    gradients: dict[str, Held]
    inference: Schedule
    forward: Schedule
    backward: Schedule
    is_random: bool


def compile_plan(grid: Grid, plan: Plan, program: Program) -> Compiled:
    """It may make process groups, so all processes must call it."""
    return _Compiler(grid, plan, program).compile()


class _Compiler:
    def __init__(self, grid: Grid, plan: Plan, program: Program) -> None:
        self._grid, self._plan, self._program = grid, plan, program
        self._traced = program.graph.request(plan.mesh).graph.nodes
        self._mesh, self._nodes = plan.mesh, tuple(plan.nodes)
        self._registers = itertools.count(LOSS_GRADIENT + 1)
        self._produced: dict[str, Held] = {}
        self._copies: dict[tuple[str, Layout], int] = {}
        self._moves: dict[tuple[Layout, tuple[Step, ...]], list[Move]] = {}
        self._inference: list[Action] = []
        self._forward: list[Action] = []
        self._backward: list[Action] = []
        self._in_backward = False
        self._is_random = False
        # By forward node.
        self._ties = {
            node.backward_of: tie(self._nodes[node.backward_of], node, self._mesh)
            for node in self._nodes
            if node.backward_of is not None and node.op.endswith("_grad")
        }
        # A kernel settles its gradient's too, so it counts as repeated if either one is.
        self._repeated = {
            index if node.backward_of is None else node.backward_of
            for index, node in enumerate(self._nodes)
            if any(map(copying_dims, slot_layouts(node, self._mesh)[len(node.inputs) :]))
        }
        self._operands: dict[int, list[int | None]] = {}
        self._tapes: dict[int, int] = {}

    def compile(self) -> Compiled:
        inputs = {
            given.name: self._produce(given.name, Layout.of(given.tensor, self._mesh))
            for given in self._plan.inputs
        }
        outputs: dict[str, Held] = {}
        gradients: dict[str, Held] = {}
        due = self._outputs_by_node()
        for index in range(-1, len(self._nodes)):
            if index >= 0:
                self._add_node(index)
            for output in due[index]:
                layout = Layout.of(output.tensor, self._mesh)
                held = Held(self._read(output.name, layout, output.reshard), layout)
                if output.gradient_of is None:
                    outputs[output.name] = held
                else:
                    gradients[output.gradient_of] = held

        # The plan reshards an output after its last reader, but the caller gets it before backward.
        returned = {held.register for held in outputs.values()}
        late = [action for action in self._backward if returned.intersection(action.writes)]
        rest = [action for action in self._backward if returned.isdisjoint(action.writes)]
        backward = Schedule(rest, [held.register for held in gradients.values()])
        return Compiled(
            inputs,
            outputs,
            gradients,
            inference=Schedule(self._inference + late, returned),
            forward=Schedule(self._forward + late, returned | backward.needs),
            backward=backward,
            is_random=self._is_random,
        )

    def _outputs_by_node(self) -> dict[int, list[PlannedOutput]]:
        """Each goes after the last node that names it, and at -1 if none does."""
        last = {
            name: index
            for index, node in enumerate(self._nodes)
            for name in (*node.inputs, *node.outputs)
        }
        due = collections.defaultdict(list)
        for output in self._plan.outputs:
            due[last.get(output.name, -1)].append(output)
        return due

    def _add(self, action: Action, recording: Action | None = None) -> None:
        if self._in_backward:
            self._backward.append(action)
        else:
            self._inference.append(action)
            self._forward.append(recording or action)

    def _produce(self, name: str, layout: Layout) -> Held:
        self._produced[name] = Held(next(self._registers), layout)
        return self._produced[name]

    def _read(self, name: str, layout: Layout, reshard: Reshard) -> int:
        """Adds what it takes to have a tensor in this layout, and returns its register."""
        if reshard.reused:
            return self._copies[name, layout]
        source = self._produced[name]
        if not reshard.steps and not reshard.shape_only:
            return source.register
        register = next(self._registers)
        if reshard.shape_only:
            self._add(Action(functools.partial(_zeros, *self._local(layout)), [], [register]))
            return register
        key = source.layout, reshard.steps
        if key not in self._moves:
            self._moves[key] = moves(self._grid, self._mesh, *key)
        run = functools.partial(_reshard, self._moves[key])
        self._add(Action(run, [source.register], [register]))
        self._copies[name, layout] = register
        return register

    def _local(self, layout: Layout | None) -> tuple[tuple[int, ...], torch.dtype, torch.device]:
        assert layout is not None
        return layout.block(self._grid.coordinate).shape, layout.dtype, self._grid.device

    def _add_node(self, index: int) -> None:
        node = self._nodes[index]
        self._in_backward = node.backward_of is not None
        layouts = slot_layouts(node, self._mesh)
        results = layouts[len(node.inputs) :]
        reads = [
            None if name is None or layout is None else self._read(name, layout, reshard)
            for name, layout, reshard in zip(
                node.inputs, layouts, node.strategy.reshards, strict=False
            )
        ]
        writes = [
            None if name is None or layout is None else self._produce(name, layout).register
            for name, layout in zip(node.outputs, results, strict=False)
        ]
        if node.backward_of is None:
            self._add_forward(index, layouts, reads, writes)
        elif node.op == "add_n":
            self._add(Action(_sum, reads, writes))
        elif node.op != "full_like":
            self._add_gradient(node.backward_of, results, reads, writes)
        elif node.attrs["value"] == 0:
            self._add(Action(functools.partial(_zeros, *self._local(results[0])), [], writes))
        else:
            shape, _, _ = self._local(results[0])
            self._add(Action(lambda seed: [seed.expand(shape)], [LOSS_GRADIENT], writes))

    def _launch(self, index: int, layouts: Sequence[Layout | None]) -> Launch:
        kernel, may_draw = self._program.kernels[index], index in self._program.random_nodes
        return Launch(self._grid, self._mesh, self._nodes[index], kernel, layouts, may_draw)

    def _with_equal_copies(
        self, index: int, run: Callable[..., Sequence[Any]], results: Sequence[Layout | None]
    ) -> Callable[..., Sequence[Any]]:
        if index not in self._repeated:
            return run
        return with_equal_copies(self._grid, run, results, index in self._program.random_nodes)

    def _add_forward(
        self,
        index: int,
        layouts: Sequence[Layout | None],
        reads: list[int | None],
        writes: list[int | None],
    ) -> None:
        launch, ties = self._launch(index, layouts), self._ties.get(index)
        self._is_random |= launch.is_random
        self._operands[index] = reads
        # Any other result serves only a gradient op. Autograd saves what it needs of those itself.
        checked = [slot for slot, name in enumerate(self._traced[index].outputs) if name]

        def run(seed: int, *operands: torch.Tensor | None) -> Shards:
            results = launch(seed, operands)
            launch.check(results, checked)
            return results

        results = layouts[len(reads) :]
        plain = Action(self._with_equal_copies(index, run, results), [SEED, *reads], writes)
        if ties is None or ties.reruns:
            self._add(plain)
            return

        def record(seed: int, *operands: torch.Tensor | None) -> Sequence[Any]:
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
        results: Sequence[Layout | None],
        reads: list[int | None],
        writes: list[int | None],
    ) -> None:
        ties = self._ties[index]
        shards = [self._local(results[result]) for result in ties.wanted]
        writes = [writes[result] for result in ties.wanted]

        def differentiate(tape: Tape, *operands: torch.Tensor) -> Shards:
            gradients = tape.gradients(
                {slot: operands[at] for slot, at in ties.values.items()},
                {slot: operands[at] for slot, at in ties.result_gradients.items()},
                list(ties.wanted.values()),
            )
            return [
                # Some formulas, as that of sgn, give zeros that have no memory at all.
                _zeros(*shard)[0] if gradient is None or gradient._is_zerotensor() else gradient
                for gradient, shard in zip(gradients, shards, strict=True)
            ]

        if ties.reruns:
            self._add_rerun(index, ties, reads)
        run = self._with_equal_copies(index, differentiate, [results[at] for at in ties.wanted])
        self._add(Action(run, [self._tapes[index], *reads], writes))

    def _add_rerun(self, index: int, ties: Ties, gradient_reads: list[int | None]) -> None:
        launch = self._launch(index, ties.layouts)
        handed = ties.values | ties.shapes
        reads = [
            gradient_reads[handed[slot]] if slot in handed else register
            for slot, register in enumerate(self._operands[index])
        ]

        def rerun(seed: int, *operands: torch.Tensor | None) -> Sequence[Tape]:
            tape = Tape()
            tape.record(
                functools.partial(launch, seed), operands, ties.wanted.values(), ties.values
            )
            return [tape]

        self._tapes[index] = next(self._registers)
        run = self._with_equal_copies(index, rerun, [])
        self._add(Action(run, [SEED, *reads], [self._tapes[index]]))


def _reshard(steps: Sequence[Move], shard: torch.Tensor | None) -> Shards:
    if shard is not None:  # Else the kernel left this result out, on every process.
        for move in steps:
            shard = move(shard)
    return [shard]


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """They take no memory."""
    return [torch.zeros((), dtype=dtype, device=device).expand(shape)]


def _sum(*terms: torch.Tensor) -> Shards:
    total = terms[0] + terms[1]
    for term in terms[2:]:
        total += term
    return [total]
