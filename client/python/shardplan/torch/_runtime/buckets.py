"""Decides when the collectives of weights and their gradients travel, and which do so together.

A gradient's reduction is put off: it joins a bucket, which starts at the end of a phase, and is
awaited at the end of the next. A weight's gather is the same thing with time running backwards.
Whatever that holds beyond the plan must fit in the room below the plan's peak.

All processes of a stage must reach the same order, so only the first one's sizes count.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from shardplan.torch._runtime.schedule import Action, named
from shardplan.torch._runtime.tape import Shards
from shardplan.torch._runtime.tasks import Leeway, Task, Travel

# A collective of this size is bound by its bytes on any network, so packing it would gain nothing.
_MOST_BYTES = 25 * 2**20

# Even the smallest model gets about so many buckets, so that some travel while kernels run.
_FEWEST_BUCKETS = 3

# A member takes its tensor and its part of the bucket.
_ROOM_PER_BYTE = 2


def in_travelling_order(tasks: Sequence[Task], registers: Iterator[int]) -> list[Action]:
    """The actions of one pass. `registers` gives unused ones."""
    # If both weights and gradients travel, they share the room.
    room_per_byte = _ROOM_PER_BYTE * len({task.travel.leeway for task in tasks if task.travel})
    late = _Postponer(tasks, Leeway.LATE, room_per_byte, registers).run()
    early = _Postponer(late[::-1], Leeway.EARLY, room_per_byte, registers).run()
    return [task.action for task in reversed(early)]


@dataclass(eq=False)
class _Bucket:
    """`overdue_bytes` are of the members that the plan has done with by now."""

    key: Hashable
    overlapped: bool
    members: list[Task] = field(default_factory=list)
    bytes_by_phase: collections.Counter[int] = field(default_factory=collections.Counter)
    overdue_bytes: int = 0
    # Once it is in flight: what ends that, and in which phase it began.
    landing: Sequence[Action] = ()
    phase: int = 0

    @property
    def nbytes(self) -> int:
        return self.bytes_by_phase.total()


class _Postponer:
    """Puts off the collectives that have one kind of leeway, and all that depends on them."""

    def __init__(
        self, tasks: Sequence[Task], leeway: Leeway, room_per_byte: int, registers: Iterator[int]
    ) -> None:
        self._leeway, self._room_per_byte, self._registers = leeway, room_per_byte, registers
        self._phases = [list(run) for _, run in itertools.groupby(tasks, lambda x: x.action.phase)]
        self._small_bytes = collections.Counter[Hashable]()
        for travel in (task.travel for task in tasks):
            if travel and travel.leeway is leeway and travel.collective.nbytes < _MOST_BYTES:
                self._small_bytes[_key(travel)] += travel.collective.nbytes
        self._phase = 0
        self._open: dict[Hashable, _Bucket] = {}
        self._in_flight: list[_Bucket] = []
        self._waiting: list[Task] = []
        self._blocked = collections.Counter[int]()
        self._done: list[Task] = []

    def run(self) -> list[Task]:
        for index, phase in enumerate(self._phases):
            self._phase = index
            for task in phase:
                self._latest = task
                self._make_room(task.room)
                self._offer(task)
            self._end_phase()
        while self._open or self._in_flight:
            while self._open:
                self._take_off(next(iter(self._open.values())))
            while self._in_flight:
                self._land(self._in_flight[0])
        return self._done

    def _ends(self, task: Task) -> tuple[set[int], set[int]]:
        """The registers that tie it to the tasks before it, and to those after it."""
        reads, writes = named(task.action.reads), named(task.action.writes)
        return (reads, writes) if self._leeway is Leeway.LATE else (writes, reads)

    def _offer(self, task: Task) -> None:
        before, after = self._ends(task)
        if any(self._blocked[register] for register in before):
            self._blocked.update(after)
            self._waiting.append(task)
        elif task.travel and task.travel.leeway is self._leeway:
            self._blocked.update(after)
            self._join(task, task.travel)
        else:
            self._add(task)

    def _add(self, task: Task) -> None:
        """It takes the place of the latest task, even if it comes from an earlier phase."""
        if task is not self._latest:
            action = dataclasses.replace(task.action, phase=self._latest.action.phase)
            task = dataclasses.replace(task, action=action, room=self._latest.room)
        self._done.append(task)

    def _join(self, task: Task, travel: Travel) -> None:
        nbytes = travel.collective.nbytes
        key = _key(travel) if nbytes < _MOST_BYTES else task
        bucket = self._open.setdefault(key, _Bucket(key, travel.overlapped))
        bucket.members.append(task)
        bucket.bytes_by_phase[self._phase] += nbytes
        bucket.overdue_bytes += 0 if travel.overlapped else nbytes
        if bucket.nbytes < _MOST_BYTES:
            return
        if bucket.overlapped:  # The plan has no room for it before the phase ends.
            bucket.key = task
            self._open[task] = self._open.pop(key)
        else:
            self._take_off(bucket)

    def _make_room(self, room: int) -> None:
        while overdue := [x for x in (*self._in_flight, *self._open.values()) if x.overdue_bytes]:
            if self._room_per_byte * sum(bucket.overdue_bytes for bucket in overdue) <= room:
                return
            (self._land if overdue[0].landing else self._take_off)(overdue[0])

    def _end_phase(self) -> None:
        for bucket in [x for x in self._in_flight if x.phase < self._phase]:
            self._land(bucket)
        # A bucket that stayed open would be in flight beside these tasks.
        later = self._phases[self._phase + 2 : self._phase + 3]
        room = min((task.room for phase in later for task in phase), default=0)
        for bucket in list(self._open.values()):
            is_small = _FEWEST_BUCKETS * bucket.nbytes < self._small_bytes[bucket.key]
            fits = self._room_per_byte * bucket.nbytes <= room
            if bucket.overlapped and not (is_small and fits):
                self._take_off(bucket)
        for bucket in (*self._in_flight, *self._open.values()):
            if bucket.overlapped:
                bucket.overdue_bytes += bucket.bytes_by_phase[self._phase - 1]

    def _take_off(self, bucket: _Bucket) -> None:
        del self._open[bucket.key]
        starting, waiting = _actions(bucket.members, self._registers)
        late = self._leeway is Leeway.LATE
        leaving, bucket.landing = (starting, waiting) if late else (waiting, starting[::-1])
        bucket.phase = self._phase
        for action in leaving:
            self._add(Task(action, self._latest.during, 0))
        self._in_flight.append(bucket)
        if not bucket.overlapped:
            self._land(bucket)

    def _land(self, bucket: _Bucket) -> None:
        self._in_flight.remove(bucket)
        for action in bucket.landing:
            self._add(Task(action, self._latest.during, 0))
        waiting, self._waiting = self._waiting, []
        for task in bucket.members:
            self._blocked.subtract(self._ends(task)[1])
        for task in waiting:
            self._blocked.subtract(self._ends(task)[1])
            self._offer(task)


def _key(travel: Travel) -> Hashable:
    """What the plan hides must not wait for what it does not."""
    return travel.collective.key, travel.overlapped


def _actions(
    members: Sequence[Task], registers: Iterator[int]
) -> tuple[list[Action], list[Action]]:
    """Those that start a bucket, and those that wait for it."""
    collectives = [task.travel.collective for task in members if task.travel]

    def start(shards: list[torch.Tensor | None]) -> list[Callable[[], Shards]]:
        # A kernel may leave out a result that only its gradient reads.
        slots = [at for at, shard in enumerate(shards) if shard is not None]
        bucket, given = [collectives[at] for at in slots], [x for x in shards if x is not None]
        shards.clear()
        arrival = bucket[0].start(bucket, given) if bucket else list

        def wait() -> Shards:
            arrived = dict(zip(slots, arrival(), strict=True))
            return [arrived.get(at) for at in range(len(members))]

        return [wait]

    # A register outlives the action that reads it, but a list can let go of packed shards at once.
    listed, flying = next(registers), next(registers)
    return [
        Action(lambda *shards: [list(shards)], [x.action.reads[0] for x in members], [listed]),
        Action(start, [listed], [flying]),
    ], [Action(lambda arrival: arrival(), [flying], [x.action.writes[0] for x in members])]
