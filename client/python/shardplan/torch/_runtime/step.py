"""One run of a sweep: this process's passes, and what it sends and receives between them."""

import dataclasses
from collections.abc import Collection, Sequence

import torch

from shardplan.torch._lowering.kernel import Block, widened
from shardplan.torch._one_f_one_b import Pass
from shardplan.torch._runtime.collectives import Pending
from shardplan.torch._runtime.compiler import LOSS_GRADIENT, TURN
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.inputs import Inputs
from shardplan.torch._runtime.launch import Turn
from shardplan.torch._runtime.reshards import gathered
from shardplan.torch._runtime.schedule import Registers, Runner, Schedule
from shardplan.torch._runtime.sweep import Message, Sweep
from shardplan.torch._runtime.tape import Tape
from shardplan.torch._sharding import Sharding, overlap


class Step:
    """All processes must make and run theirs together."""

    def __init__(self, grid: Grid, sweep: Sweep, inputs: Inputs, seed: int, runner: Runner) -> None:
        self._grid, self._sweep, self._inputs, self._seed = grid, sweep, inputs, seed
        self._runner = runner
        self._stages = grid.group(() if sweep.stage_dim is None else [sweep.stage_dim])
        self._shared: Registers = {
            place.register: inputs.state[name].to(place.sharding.dtype)
            for name, place in sweep.inputs
            if name in inputs.state
        }
        for place in sweep.program.accumulators if sweep.trains else ():
            shape, dtype = place.sharding.block(grid.coordinate).shape, place.sharding.dtype
            self._shared[place.register] = torch.zeros(shape, dtype=dtype, device=grid.device)
        self._by_microbatch: dict[int, Registers] = {}
        self._inbox: dict[tuple[int, int], Pending] = {}
        self._results: dict[str, torch.Tensor] = {}

    def run(
        self,
        *,
        backward: Collection[bool] = (False, True),
        loss_gradient: torch.Tensor | None = None,
        given: dict[str, torch.Tensor] | None = None,
        closes: bool = True,
    ) -> None:
        """Runs the passes in these directions. Unless it `closes`, gradients stay unreduced.

        It empties `given`, which has the shards of the other results' gradients.
        """
        sweep, last = self._sweep, self._sweep.microbatches.count - 1
        self._shared[LOSS_GRADIENT] = loss_gradient
        for name, place in sweep.given.items():
            if given and name in given:
                self._by_microbatch[0][place.register] = given.pop(name)
        # A later stage waits at both ends of a step. Within a pass, it would make the others wait.
        is_aside = sweep.program.stage > 0 and last > 0
        if is_aside:
            self._run_shared(sweep.opening, sweep.lasting)
        for during, microbatch in sweep.order:
            if during.backward not in backward:
                continue
            if sweep.is_own(during):
                is_first, is_last = (not is_aside and microbatch == end for end in (0, last))
                self._run_pass(during, microbatch, is_first, is_last and closes)
            else:
                for message in sweep.expected[during]:
                    self._inbox[message.number, microbatch] = self._start_receiving(message)
        if is_aside and closes:
            self._run_shared(sweep.closing, sweep.gradient_registers(closed=True))

    def held_inputs(self) -> list[torch.Tensor]:
        """The shards of arguments that a backward pass is yet to read."""
        held = self._by_microbatch.get(0, {})
        return [held[x.register] for _, x in self._sweep.inputs if x.register in held]

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether a backward pass may yet read its memory."""
        values = (*self._shared.values(), *self._by_microbatch.get(0, {}).values())
        held = (x for value in values for x in (value.kept if isinstance(value, Tape) else [value]))
        storage = tensor.untyped_storage()
        return any(torch.is_tensor(x) and x.untyped_storage() is storage for x in held)

    def take_results(self, shared: Collection[str]) -> dict[str, torch.Tensor]:
        """The whole call's shards. In other stages they are empty, unless they are `shared`."""
        results, self._results = self._results, {}
        for name, result in self._sweep.results.items():
            if name not in results:
                block = whole_call(self._sweep, name).block(self._grid.coordinate)
                shape, dtype = block.shape if name in shared else (0,), result.sharding.dtype
                results[name] = torch.empty(shape, dtype=dtype, device=self._grid.device)
            results[name] = results[name].to(result.sharding.dtype)
            if name in shared and self._sweep.stage_count > 1:
                results[name] = results[name].contiguous()
                self._stages.broadcast(results[name], self._stages.rank(self._member(result.stage)))
        return results

    def take_gradients(self, closed: bool) -> list[torch.Tensor]:
        """One for each of the sweep's. Nothing else of the step is kept."""
        shared, self._shared = self._shared, {}
        return [shared[register] for register in self._sweep.gradient_registers(closed)]

    def _run_shared(self, schedule: Schedule, written: Collection[int]) -> None:
        registers = {register: self._shared[register] for register in schedule.needs}
        self._runner(schedule, registers)
        self._shared.update({register: registers[register] for register in written})

    def _run_pass(self, during: Pass, microbatch: int, opens: bool, closes: bool) -> None:
        sweep = self._sweep
        schedule = sweep.schedule(during, opens, closes)
        if microbatch not in self._by_microbatch:
            self._by_microbatch[microbatch] = self._feed(microbatch)
        registers = self._by_microbatch[microbatch]
        for message in sweep.received[during]:
            registers[message.location.register] = self._inbox.pop((message.number, microbatch))()
        registers.update({x: self._shared[x] for x in schedule.needs if x not in registers})

        self._runner(schedule, registers)

        for message in sweep.sent[during]:
            self._send(message, microbatch, registers[message.location.register])
        for name, result in sweep.results.items():
            if result.during == during and result.register is not None:
                self._collect(name, microbatch, registers[result.register])
        lasting = sweep.lasting.union(sweep.gradient_registers(closes))
        self._shared.update({x: registers[x] for x in lasting.intersection(registers)})
        for register in registers.keys() - sweep.carried[during]:
            del registers[register]

    def _feed(self, microbatch: int) -> Registers:
        registers: Registers = {TURN: Turn(self._seed, microbatch)}
        for name, place in self._sweep.inputs:
            if place.register not in self._shared:
                registers[place.register] = self._inputs.shard(name, place.sharding, microbatch)
        return registers

    def _member(self, stage: int) -> int:
        dim = self._sweep.stage_dim or 0
        return [coordinate[dim] for coordinate in self._stages.members].index(stage)

    def _start_receiving(self, message: Message) -> Pending:
        sharding = message.location.sharding
        shape = sharding.block(self._grid.coordinate).shape
        return self._stages.start_receive(shape, sharding.dtype, self._member(message.peer))

    def _send(self, message: Message, microbatch: int, shard: torch.Tensor) -> None:
        if message.peer == self._sweep.program.stage:
            self._inbox[message.number, microbatch] = lambda: shard
        else:
            self._stages.send(shard, self._member(message.peer))

    def _collect(self, name: str, microbatch: int, shard: torch.Tensor) -> None:
        microbatches, results = self._sweep.microbatches, self._results
        if name in microbatches.cuts:
            self._put_part(name, microbatches.cuts[name], microbatch, shard)
        elif name in microbatches.summed and name in results:
            wide = widened(shard.dtype) if shard.is_floating_point() else shard.dtype
            results[name] = results[name].to(wide) + shard
        else:
            results[name] = shard

    def _put_part(self, name: str, dim: int, microbatch: int, shard: torch.Tensor) -> None:
        """A microbatch's rows are cut among the processes, but so are the whole call's."""
        grid, sharding = self._grid, self._sweep.results[name].sharding
        own = whole_call(self._sweep, name).block(grid.coordinate)
        if name not in self._results:
            self._results[name] = shard.new_empty(own.shape)
        rows = gathered(grid, sharding, shard, along=dim) if sharding.cuts[dim] else shard
        offset = _replaced(own.offset, dim, microbatch * sharding.shape[dim])
        part = Block(offset, tuple(rows.shape), own.global_shape)
        self._results[name][overlap(own, part)] = rows[overlap(part, own)]


def whole_call(sweep: Sweep, name: str) -> Sharding:
    """How a result of all the microbatches together is placed within its stage."""
    sharding, cuts = sweep.results[name].sharding, sweep.microbatches.cuts
    if name not in cuts:
        return sharding
    size = sharding.shape[cuts[name]] * sweep.microbatches.count
    return dataclasses.replace(sharding, shape=_replaced(sharding.shape, cuts[name], size))


def _replaced(sizes: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*sizes[:dim], size, *sizes[dim + 1 :])
