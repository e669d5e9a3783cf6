"""What a plan owes its request: the same graph, its pins, its budget, its bound and its sums."""

import collections
from collections.abc import Sequence

from shardplan.v1 import inference_pb2, placement_pb2
from tests.soundness.plans.memory import memory_at_peak
from tests.soundness.plans.plan import Plan, Read, blaming, expect
from tests.soundness.plans.precision import read_dtype
from tests.soundness.plans.replays import check_replays
from tests.soundness.plans.roles import check_roles
from tests.soundness.plans.stages import check_stages
from tests.soundness.plans.summary import check_summary
from tests.soundness.plans.timeline import Timeline
from tests.soundness.plans.timing import StageTime, check_pipeline_time, check_time
from tests.soundness.simulator.answer import Placed, decode_placement
from tests.soundness.simulator.costs import at_most
from tests.soundness.simulator.layout import Placement

_INPUT_FLAGS = ("parameter", "frozen", "needs_gradient")


def _meets(
    plan: Plan, tensor: Placed, pin: placement_pb2.TensorDistAttr, open_dims: Sequence[int] = ()
) -> bool:
    pinned = decode_placement(placement_pb2.TensorSpec(shape=tensor.shape, dist_attr=pin))
    closed = tuple(1 if d in open_dims else size for d, size in enumerate(plan.mesh))
    return tensor.placement.without_unit_dims(closed) == pinned.without_unit_dims(closed)


def _check_inputs(plan: Plan) -> None:
    asked = {given.name: given for given in plan.request.graph.inputs}
    has_pin = {pin.tensor for pin in plan.request.graph.pins}
    for theirs in plan.response.inputs:
        name, tensor = plan.stage.in_graph(theirs.name), plan.tensors[theirs.name]
        if theirs.name in plan.stage.received:
            continue
        expect(name in asked, f"nothing sends the input {name!r}")
        mine, spec = asked[name], asked[name].tensor
        expect(
            (tensor.shape, tensor.dtype) == (tuple(spec.shape), read_dtype(plan.request, mine))
            and all(getattr(mine, flag) == getattr(theirs, flag) for flag in _INPUT_FLAGS),
            f"input {name!r} is not the graph's",
        )
        if spec.HasField("dist_attr"):
            expect(tensor.placement == decode_placement(spec), f"input {name!r} misses its pin")
        elif name not in has_pin:
            expect(not tensor.placement.partial, f"the unpinned input {name!r} is partial")
            is_replicated = tensor.placement == Placement.replicated(len(tensor.shape))
            searches = plan.request.policy != inference_pb2.PROPAGATE
            expect(searches or is_replicated, f"PROPAGATE cuts the unpinned input {name!r}")


def _check_nodes(plan: Plan) -> None:
    asked = [plan.request.graph.nodes[position] for position in plan.stage.positions]
    expect(len(plan.nodes) >= len(asked), "nodes are missing")
    for position, (mine, theirs) in enumerate(zip(asked, plan.response.nodes, strict=False)):
        node, names = theirs.node, plan.nodes[position].names
        expect(
            (node.op, list(map(plan.stage.in_graph, node.inputs)), node.attrs, node.scope)
            == (mine.op, list(mine.inputs), mine.attrs, mine.scope)
            and all(name in ("", new) for name, new in zip(mine.outputs, names, strict=False))
            and not theirs.HasField("backward_of"),
            f"nodes[{position}] is not the graph's",
        )
    for node in plan.nodes[len(asked) :]:
        expect(plan.request.HasField("training"), f"{node.op} was added without training")
        expect(node.backward_of in range(len(asked)), f"{node.op} serves no forward node")


def _check_gradients(plan: Plan) -> None:
    wanting = {
        i.name for i in plan.response.inputs if i.needs_gradient or (i.parameter and not i.frozen)
    }
    for name, read in plan.gradients().items():
        expect(name in wanting, f"{name!r} has a gradient, but is not trained")
        is_alike = read.needed.placement == plan.tensors[name].placement
        expect(is_alike, f"{name!r} and its gradient are placed apart")


def _check_once(plan: Plan) -> None:
    """Only a parameter is the same in every microbatch. Only an accumulator has them all."""
    several, parameters = plan.microbatches > 1, plan.parameters()
    accumulators = {read.name for read in plan.trained().values()}
    for read in plan.reads():
        may = several and (read.name in accumulators or (read.name in parameters and read.steps))
        must = may and read.name in accumulators and read.steps
        expect(may if read.once else not must, f"{read.name!r} should not have once {read.once}")
    stated = plan.response.microbatches or 1
    expect(stated == plan.microbatches, f"it is for {stated} microbatches")


def _check_graph(plan: Plan) -> None:
    """The stages, between them, have the graph's inputs and outputs, and meet its pins."""
    graph, inputs = plan.request.graph, []
    outputs: dict[str, list[Read]] = collections.defaultdict(list)
    for part in plan.parts():
        stage, names = part.stage, []
        inputs += [
            stage.in_graph(i.name) for i in part.response.inputs if i.name not in stage.received
        ]
        for index, (output, read) in enumerate(
            zip(part.response.outputs, part.outputs, strict=True)
        ):
            if not output.gradient_of and index not in stage.sent:
                names.append(stage.in_graph(read.name))
                outputs[names[-1]].append(read)
        in_order = plan.stages or names == [read.name for read in plan.outputs[: len(names)]] == [
            o.name for o in graph.outputs
        ]
        expect(in_order, "the outputs are not the graph's")
        pins = collections.defaultdict(list)
        for pin in graph.pins:
            pins[pin.tensor].append(pin)
        for name, tensor in part.tensors.items():
            for pin in pins[stage.in_graph(name)] if name not in stage.received else ():
                meets = _meets(plan, tensor, pin.dist_attr, pin.open_mesh_dims)
                expect(meets, f"{name!r} misses its pin")
    asked = [given.name for given in graph.inputs]
    is_whole = set(inputs) == set(asked) if plan.stages else inputs == asked
    expect(is_whole, "the inputs are not the graph's")

    for mine in graph.outputs:
        expect(bool(outputs[mine.name]), f"output {mine.name!r} is missing")
        read = outputs[mine.name].pop(0)
        expect(not read.shape_only, f"output {mine.name!r} is missing")
        if mine.HasField("dist_attr"):
            expect(_meets(plan, read.needed, mine.dist_attr), f"{mine.name!r} misses its pin")
        else:
            expect(not read.needed.placement.partial, f"output {mine.name!r} is partial")
    expect(not any(outputs.values()), "the outputs are not the graph's")


def _check_stage(plan: Plan) -> StageTime:
    _check_inputs(plan)
    _check_nodes(plan)
    _check_gradients(plan)
    timeline = Timeline(plan, check_roles(plan))
    _check_once(plan)
    check_replays(timeline)
    time, memory = check_time(timeline), memory_at_peak(timeline)
    stated, peak = plan.response.peak_memory_bytes, memory.bytes.total()
    expect(stated == peak, f"peak_memory_bytes is {stated}, expected {peak}")
    check_summary(plan, timeline.kinds, memory)
    return time


def check_promises(plan: Plan) -> None:
    """Raises WrongAnswerError unless the plan is one that the request allows."""
    request, response = plan.request, plan.response
    if plan.stages:
        check_stages(plan)
        times = []
        for stage in plan.stages:
            with blaming(f"stages[{stage.stage.index}]"):
                times.append(_check_stage(stage))
        check_pipeline_time(plan, times)
    else:
        _check_stage(plan)
    _check_graph(plan)

    stated = response.peak_memory_bytes
    peak = max(part.response.peak_memory_bytes for part in plan.parts())
    expect(stated == peak, f"peak_memory_bytes is {stated}, expected {peak}")
    budget = request.cluster.memory_bytes or response.memory_budget_bytes
    expect(peak <= (budget or peak), f"{peak} bytes exceed the budget")
    has_budget = bool(request.cluster.memory_bytes) or request.cluster.HasField("hardware")
    is_stated = response.memory_budget_bytes == budget and bool(budget) == has_budget
    expect(is_stated, f"memory_budget_bytes is {response.memory_budget_bytes}")
    searches = request.policy != inference_pb2.PROPAGATE
    expect(response.HasField("lower_bound_seconds") == searches, "only CHEAPEST has a bound")
    expect(at_most(response.lower_bound_seconds, response.cost.seconds), "it beats its bound")
