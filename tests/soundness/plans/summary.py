"""A plan's summary, summed again from its steps."""

import collections
import re
from collections.abc import Hashable, Iterator, Mapping

from shardplan.v1.summary_pb2 import PlanSummary
from tests.soundness.plans.memory import Peak
from tests.soundness.plans.plan import Plan, Read, Response, expect, times
from tests.soundness.plans.timing import costs_by_kind, sends
from tests.soundness.simulator.answer import Placed, decode_tensor
from tests.soundness.simulator.costs import Cost, check_cost, total
from tests.soundness.simulator.kernel_costs import VIEWS
from tests.soundness.simulator.reshards import Reshard


def _collectives(plan: Plan) -> Iterator[tuple[Hashable, Cost]]:
    for read in plan.reads():
        for step, cost in zip(read.steps, read.step_costs, strict=True):
            key = Reshard.Step.Kind.Value(step.kind), "", tuple(sorted(step.mesh_dims))
            yield key, times(plan.repeats(read), cost)
    for node in plan.nodes:
        exchanges = node.answer.exchanges
        mesh_dims = node.answer.obligations[exchanges[0].owed] if exchanges else ()
        cost = node.kernel_cost._replace(compute_seconds=0)
        yield (0, node.op, mesh_dims), times(plan.microbatches, cost)


def _check_traffic(plan: Plan) -> None:
    costs = collections.defaultdict(list)
    for key, cost in _collectives(plan):
        if cost.collectives:
            costs[key].append(cost)
    traffic = plan.response.summary.traffic
    keys = [(row.kind, row.op, tuple(row.mesh_dims)) for row in traffic]
    is_whole = collections.Counter(keys) == collections.Counter(costs.keys())
    expect(is_whole, f"the traffic has the rows {keys}, expected {list(costs)}")
    for key, row in zip(keys, traffic, strict=True):
        check_cost(f"the traffic {key}", row.cost, total(costs[key]))
    seconds = [row.cost.seconds for row in traffic]
    expect(seconds == sorted(seconds, reverse=True), "the slowest traffic is not first")


def _check_time(plan: Plan, kinds: Mapping[str, str]) -> None:
    costs = collections.defaultdict(list)
    for kind, cost in costs_by_kind(plan, kinds):
        costs[kind].append(cost)
    for kind in PlanSummary.Time.DESCRIPTOR.fields_by_name:
        check_cost(f"time.{kind}", getattr(plan.response.summary.time, kind), total(costs[kind]))


def _check_replays(plan: Plan) -> None:
    costs = collections.defaultdict(list)
    for node in plan.nodes:
        if node.role == Response.REPLAY and node.target.name not in VIEWS:
            costs[node.op].append(times(plan.microbatches, node.kernel_cost))
    rows = plan.response.summary.replays
    stated, counts = (
        sorted((r.op, r.count) for r in rows),
        sorted((op, len(c)) for op, c in costs.items()),
    )
    expect(stated == counts, f"the replays are {stated}, expected {counts}")
    for row in rows:
        check_cost(f"the replays of {row.op}", row.cost, total(costs[row.op]))


def _check_memory(memory: PlanSummary.Memory, peak: Peak) -> None:
    for kind in "weights", "gradients", "optimizer_state", "activations", "copies", "buffers":
        stated, held = getattr(memory, f"{kind}_bytes"), peak.bytes[kind]
        expect(stated == held, f"memory.{kind}_bytes is {stated}, expected {held}")
    node = memory.node if memory.HasField("node") else None
    expect(node == peak.node, f"memory.node is {node}, expected {peak.node}")


def _expanded(pattern: str) -> list[str]:
    """As a shell would expand it, but that commas may also stand between ranges."""
    found = re.search(r"\{([\d.,]+)\}", pattern)
    if not found:
        return [pattern]
    numerals = []
    for part in found[1].split(","):
        first, last, step = [*part.split(".."), "", ""][:3]
        numbers = range(int(first), int(last or first) + 1, int(step or 1))
        numerals += [str(number).zfill(len(first)) for number in numbers]
    rests = _expanded(pattern[found.end() :])
    return [pattern[: found.start()] + numeral + rest for numeral in numerals for rest in rests]


class _Traits:
    """All that is planned for each input and node, without any name."""

    def __init__(self, plan: Plan) -> None:
        endings = collections.defaultdict(list)
        for read in plan.outputs:
            endings[read.name].append(self._move(read))
        self.read_as: dict[str, list[Placed]] = collections.defaultdict(list)
        for read in (read for node in plan.nodes for read in node.reads if read):
            if not read.shape_only and read.needed not in self.read_as[read.name]:
                self.read_as[read.name].append(read.needed)
        self.inputs = [
            (plan.tensors[i.name], i.parameter, i.frozen, self.read_as[i.name], endings[i.name])
            for i in plan.response.inputs
        ]
        self.nodes = [
            (
                node.op,
                [self._move(read) for read in node.reads if read and not read.shape_only],
                [result for result in node.answer.outputs if result],
                [endings[name] for name in node.names if endings[name]],
            )
            for node in plan.nodes
        ]

    @staticmethod
    def _move(read: Read) -> Read:
        """A layer at the end of a pass overlaps less, but is not planned otherwise for that."""
        return read._replace(name="", overlapped=False)


def _zero_levels(plan: Plan, kinds: Mapping[str, str]) -> dict[str, int]:
    """By trained parameter. It counts as gathered if a weight that is computed from it is."""
    levels, reduced = collections.Counter(), set()
    for node in reversed(plan.nodes):
        for read in node.reads:
            if read and not read.shape_only and kinds[read.name] == "weights":
                own = (1 if read.once else 3) if read.cost.collectives else 0
                levels[read.name] = max(own, *(levels[name] for name in (read.name, *node.names)))
        if node.role == Response.ACCUMULATE and node.reads[0].cost.collectives:
            reduced.update(node.names)
    return {
        name: levels[name]
        + (levels[name] == 1 and read.name in reduced and not read.cost.collectives)
        for name, read in plan.trained().items()
        if plan.microbatches > 1
    }


def _check_input_groups(plan: Plan, traits: _Traits, levels: Mapping[str, int]) -> None:
    indices = {given.name: index for index, given in enumerate(plan.response.inputs)}
    groups = plan.response.summary.input_groups
    members = [_expanded(group.names) for group in groups]
    named = sorted(name for names in members for name in names)
    expect(named == sorted(indices), "not every input is in one input group")
    for group, names in zip(groups, members, strict=True):
        own, what = [indices[name] for name in names], f"the input group {group.names!r}"
        expect((group.count, group.input) == (len(own), min(own)), f"{what} is miscounted")
        is_alike = all(traits.inputs[index] == traits.inputs[group.input] for index in own)
        expect(is_alike, f"{what} is not planned alike")
        read_as = traits.read_as[names[0]]
        expected = [] if read_as == [plan.tensors[names[0]]] else read_as
        stated = [decode_tensor(spec, plan.mesh) for spec in group.read_as]
        expect(stated == expected, f"{what} has read_as {stated}, expected {expected}")
        level = group.zero_level if group.HasField("zero_level") else None
        wanted = {levels.get(name) for name in names}
        expect({level} == wanted, f"{what} has zero_level {level}, expected {wanted}")


def _check_sections(plan: Plan, traits: _Traits) -> None:
    groups, inputs = plan.response.summary.section_groups, plan.response.inputs
    sections = [section for group in groups for section in group.sections]
    forward = [n for s in sections for n in range(s.first_node, s.first_node + s.node_count)]
    is_whole = sorted(forward) == list(range(len(plan.stage.positions)))
    expect(is_whole, "not every node is in one section")
    runs = [
        plan.nodes[s.first_node : s.first_node + s.node_count] for s in sections if s.node_count
    ]
    segments = sorted(segment for run in runs for segment in {node.segment for node in run})
    expect(len(set(segments)) == len(segments) == len(runs), "the sections are not the segments")
    owned = sorted(index for section in sections for index in section.inputs)
    expect(owned == list(range(len(inputs))), "not every input is in one section")

    serving = collections.defaultdict(list)
    for position, node in enumerate(plan.nodes):
        serving[position if node.backward_of is None else node.backward_of].append(position)
    endings = collections.defaultdict(list)
    for output, read, send in zip(plan.response.outputs, plan.outputs, sends(plan), strict=True):
        optimizer = Cost(compute_seconds=output.optimizer_seconds)
        endings[read.name] += [times(plan.repeats(read), read.cost), optimizer, send]

    def nodes_of(section: PlanSummary.Section) -> list[int]:
        own = range(section.first_node, section.first_node + section.node_count)
        return sorted(position for served in own for position in serving[served])

    def cost_of(section: PlanSummary.Section) -> Cost:
        nodes = [plan.nodes[position] for position in nodes_of(section)]
        names = [inputs[i].name for i in section.inputs]
        names += [name for node in nodes if node.role != Response.REPLAY for name in node.names]
        costs = [times(plan.microbatches, node.kernel_cost) for node in nodes]
        costs += [times(plan.repeats(r), r.cost) for node in nodes for r in node.reads if r]
        return total(costs + [cost for name in names for cost in endings[name]])

    def content_of(section: PlanSummary.Section) -> list[object]:
        own: list[object] = [traits.inputs[index] for index in section.inputs]
        return own + [traits.nodes[position] for position in nodes_of(section)]

    for group in groups:
        what, content = f"the section group {group.name!r}", content_of(group.sections[0])
        is_alike = all(content_of(section) == content for section in group.sections[1:])
        expect(is_alike, f"{what} is not planned alike")
        costs = [cost_of(section) for section in group.sections]
        has_usual = group.HasField("usual_group")
        usual = content_of(groups[group.usual_group].sections[0]) if has_usual else content
        for section, cost in zip(group.sections, costs, strict=True):
            check_cost(f"the section {section.name!r}", section.cost, cost)
            unusual = (
                [i for i in section.inputs if has_usual and traits.inputs[i] not in usual],
                [n for n in nodes_of(section) if has_usual and traits.nodes[n] not in usual],
            )
            stated = list(section.unusual_inputs), list(section.unusual_nodes)
            expect(stated == unusual, f"{what} calls {stated} unusual, expected {unusual}")
        check_cost(what, group.cost, total(costs))


def check_summary(plan: Plan, kinds: Mapping[str, str], peak: Peak) -> None:
    """Raises WrongAnswerError unless its sums are right, and its groups are whole and alike."""
    _check_traffic(plan)
    _check_time(plan, kinds)
    _check_replays(plan)
    _check_memory(plan.response.summary.memory, peak)
    traits = _Traits(plan)
    _check_input_groups(plan, traits, _zero_levels(plan, kinds))
    _check_sections(plan, traits)
