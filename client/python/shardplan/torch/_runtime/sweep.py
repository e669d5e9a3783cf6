"""The part of a plan that some of its outputs need, as this process's schedules."""

import collections
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardplan.pipeline import Transfer
from shardplan.torch._matching import Match
from shardplan.torch._one_f_one_b import Pass, ends_of, finishing_order
from shardplan.torch._runtime.buckets import in_travelling_order
from shardplan.torch._runtime.compiler import Location, Output, Program
from shardplan.torch._runtime.schedule import Schedule, named
from shardplan.torch._runtime.tasks import Once, Task, needed
from shardplan.torch._sharding import Sharding
from shardplan.torch._stages import forward_nodes, kept_outputs, stages_of


@dataclass(frozen=True)
class Result:
    """One microbatch's output. It has a `register` only in the stage that computes it."""

    stage: int
    sharding: Sharding
    register: int | None
    during: Pass | None


class Message(NamedTuple):
    """A transfer, as one of its ends sees it. `peer` is the stage at the other."""

    number: int
    location: Location
    peer: int


class Sweep:
    """Runs over all microbatches, forward and, if it `trains`, backward.

    Tensors go by the trace's names.

    Attributes:
        order: The passes of all stages.
        inputs: Those that this stage reads. It has one for each of its chunks that does.
        gradients: Likewise, by parameter.
        given: By result, where the caller's gradient for it goes.
        sent: By pass, what it sends at its end.
        expected: By pass of any stage, what it sends to this one.
        received: By pass, what it waits for.
        lasting: The registers of the copies that all microbatches share.
        carried: By pass, the registers that a microbatch's later passes read.
    """

    def __init__(
        self, program: Program, matched: Match, wanted: Collection[str], trains: bool
    ) -> None:
        plan, names = matched.plan, matched.names
        self.program, self.stage_count = program, len(stages_of(plan))
        self.stage_dim = plan.response.pipeline.mesh_dim if plan.pipeline else None
        self.microbatches, self.trains = matched.traced.microbatches, trains
        self.results: dict[str, Result] = {}
        self.gradients: list[tuple[str, Output]] = []
        for stage, slot, output in kept_outputs(plan):
            own = program.outputs[slot] if stage == program.stage else None
            if output.gradient_of is None and names[output.name] in wanted:
                place = (own.location.register, own.during) if own else (None, None)
                sharding = Sharding.of(output.tensor, plan.mesh)
                self.results[names[output.name]] = Result(stage, sharding, *place)
            elif output.gradient_of and own and trains:
                self.gradients.append((names[output.gradient_of], own))

        self.given = {
            names[plan.response.outputs[x.given_for].name]: program.tensors[x.node.outputs[0]]
            for x in plan.response.nodes
            if x.HasField("given_for")
        }

        transfers: Sequence[Transfer] = plan.pipeline.transfers if plan.pipeline else ()
        if not trains:
            transfers = _transfers_for(matched, wanted, transfers)
        self.order = finishing_order(plan, transfers, trains)
        self.sent: dict[Pass, list[Message]] = collections.defaultdict(list)
        self.expected: dict[Pass, list[Message]] = collections.defaultdict(list)
        self.received: dict[Pass, list[Message]] = collections.defaultdict(list)
        for number, transfer in enumerate(transfers):
            self._add_transfer(number, transfer)

        ends: dict[Pass | None, set[int]] = collections.defaultdict(set)
        for result in self.results.values():
            ends[result.during] |= named([result.register])
        for during, messages in self.sent.items():
            ends[during].update(message.location.register for message in messages)
        self._ends = ends
        roots = {output.location.register for _, output in self.gradients}.union(*ends.values())
        tasks = program.tasks if trains else [task.without_backward() for task in program.tasks]
        self._tasks = needed(tasks, roots)

        own_stage = stages_of(plan)[program.stage]
        arriving = {x.location.register for messages in self.received.values() for x in messages}
        fed = (roots | _reads(self._tasks)) - arriving
        self.inputs = [
            (names[own_stage.aliases.get(x.name, x.name)], program.tensors[x.name])
            for x in own_stage.plan.response.inputs
            if program.tensors[x.name].register in fed
        ]
        self._opening = [task for task in self._tasks if task.once is Once.OPENING]
        self.lasting = _writes(self._opening) & (
            roots | _reads([task for task in self._tasks if task.once is not Once.OPENING])
        )
        self.carried: dict[Pass, set[int]] = {}
        later: set[int] = set()
        for during in reversed([x for x, index in self.order if index == 0 and self.is_own(x)]):
            self.carried[during] = later
            later = later | ends[during] | _reads([x for x in self._tasks if x.during == during])
        self.schedule = functools.cache(self._schedule)

    def is_own(self, during: Pass) -> bool:
        return during.chunk % self.stage_count == self.program.stage

    @functools.cached_property
    def opening(self) -> Schedule:
        """Makes the `lasting` copies."""
        return self._ordered(self._opening, self.lasting)

    @functools.cached_property
    def closing(self) -> Schedule:
        """Takes the gradients from their sources to their places."""
        tasks = [task for task in self._tasks if task.once is Once.CLOSING]
        return self._ordered(tasks, self.gradient_registers(closed=True))

    def gradient_registers(self, closed: bool) -> list[int]:
        return [x.location.register if closed else x.source for _, x in self.gradients]

    def _schedule(self, during: Pass, opens: bool, closes: bool) -> Schedule:
        """Of one pass, with or without the work that runs once in a step."""
        runs = {None: True, Once.OPENING: opens, Once.CLOSING: closes}
        tasks = [task for task in self._tasks if task.during == during and runs[task.once]]
        shared = self.lasting.union(self.gradient_registers(closes))
        kept = self.carried[during] & (_reads(tasks) | _writes(tasks)) | shared & _writes(tasks)
        return self._ordered(tasks, kept | self._ends[during])

    def _ordered(self, tasks: Sequence[Task], kept: Collection[int]) -> Schedule:
        return Schedule(in_travelling_order(tasks, self.program.registers), kept)

    def _add_transfer(self, number: int, transfer: Transfer) -> None:
        sender, receiver = ends_of(transfer)
        if self.is_own(sender):
            location = self.program.outputs[transfer.output].location
            self.sent[sender].append(Message(number, location, receiver.chunk % self.stage_count))
        if self.is_own(receiver):
            location = self.program.tensors[transfer.name]
            message = Message(number, location, sender.chunk % self.stage_count)
            self.expected[sender].append(message)
            self.received[receiver].append(message)


def _transfers_for(
    matched: Match, wanted: Collection[str], transfers: Sequence[Transfer]
) -> list[Transfer]:
    """Those of the forward pass that the wanted outputs depend on."""
    live = {planned for planned, name in matched.names.items() if name in wanted}
    for _, _, node in reversed(forward_nodes(matched.plan)):
        if not live.isdisjoint(node.outputs):
            live.update(filter(None, node.inputs))
    stages = stages_of(matched.plan)
    return [
        x
        for x in transfers
        if x.from_chunk < x.to_chunk
        and stages[x.to_chunk % len(stages)].aliases.get(x.name, x.name) in live
    ]


def _reads(tasks: Sequence[Task]) -> set[int]:
    return named(register for task in tasks for register in task.action.reads)


def _writes(tasks: Sequence[Task]) -> set[int]:
    return named(register for task in tasks for register in task.action.writes)
