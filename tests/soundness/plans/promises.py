"""What a plan owes its request: the same graph, its pins, its budget, its bound and its sums."""

from collections.abc import Sequence

from shardplan.v1 import inference_pb2, placement_pb2
from tests.soundness.plans.memory import memory_at_peak
from tests.soundness.plans.plan import Plan, expect
from tests.soundness.plans.roles import check_roles, tensor_kinds
from tests.soundness.plans.summary import check_summary
from tests.soundness.simulator.answer import Placed, decode_placement
from tests.soundness.simulator.costs import at_most
from tests.soundness.simulator.layout import Placement


def _meets(
    plan: Plan, tensor: Placed, pin: placement_pb2.TensorDistAttr, open_dims: Sequence[int] = ()
) -> bool:
    pinned = decode_placement(placement_pb2.TensorSpec(shape=tensor.shape, dist_attr=pin))
    closed = tuple(1 if d in open_dims else size for d, size in enumerate(plan.mesh))
    return tensor.placement.without_unit_dims(closed) == pinned.without_unit_dims(closed)


def _check_inputs(plan: Plan) -> None:
    asked, given = plan.request.graph.inputs, plan.response.inputs
    expect([i.name for i in asked] == [i.name for i in given], "the inputs are not the graph's")
    has_pin = {pin.tensor for pin in plan.request.graph.pins}
    for mine, theirs in zip(asked, given, strict=True):
        name, spec, tensor = mine.name, mine.tensor, plan.tensors[mine.name]
        expect(
            (tensor.shape, tensor.dtype, theirs.parameter, theirs.frozen)
            == (tuple(spec.shape), spec.dtype or "float32", mine.parameter, mine.frozen),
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
    asked = plan.request.graph.nodes
    expect(len(plan.nodes) >= len(asked), "nodes are missing")
    for position, (mine, theirs) in enumerate(zip(asked, plan.response.nodes, strict=False)):
        node, names = theirs.node, plan.nodes[position].names
        expect(
            (node.op, node.inputs, node.attrs, node.scope)
            == (mine.op, mine.inputs, mine.attrs, mine.scope)
            and all(name in ("", new) for name, new in zip(mine.outputs, names, strict=False))
            and not theirs.HasField("backward_of"),
            f"nodes[{position}] is not the graph's",
        )
    for node in plan.nodes[len(asked) :]:
        expect(plan.request.HasField("training"), f"{node.op} was added without training")
        expect(node.backward_of in range(len(asked)), f"{node.op} serves no forward node")


def _check_outputs(plan: Plan) -> None:
    asked, gradients = plan.request.graph.outputs, plan.gradients()
    expect(len(plan.outputs) == len(asked) + len(gradients), "the outputs are not the graph's")
    for mine, read in zip(asked, plan.outputs, strict=False):
        expect(mine.name == read.name and not read.shape_only, f"output {mine.name!r} is missing")
        if mine.HasField("dist_attr"):
            expect(_meets(plan, read.needed, mine.dist_attr), f"{mine.name!r} misses its pin")
        else:
            expect(not read.needed.placement.partial, f"output {mine.name!r} is partial")
    trained = {i.name for i in plan.request.graph.inputs if i.parameter and not i.frozen}
    for name, read in gradients.items():
        expect(name in trained, f"{name!r} has a gradient, but is not trained")
        expect(read.needed == plan.tensors[name], f"{name!r} and its gradient are placed apart")


def check_promises(plan: Plan) -> None:
    """Raises WrongAnswerError unless the plan is one that the request allows."""
    request, response = plan.request, plan.response
    _check_inputs(plan)
    _check_nodes(plan)
    _check_outputs(plan)
    for pin in request.graph.pins:
        meets = _meets(plan, plan.tensors[pin.tensor], pin.dist_attr, pin.open_mesh_dims)
        expect(meets, f"{pin.tensor!r} misses its pin")

    kinds = tensor_kinds(plan, check_roles(plan))
    memory = memory_at_peak(plan, kinds)
    stated, peak = response.peak_memory_bytes, sum(memory.bytes.values())
    expect(stated == peak, f"peak_memory_bytes is {stated}, expected {peak}")
    expect(peak <= (request.cluster.memory_bytes or peak), f"{peak} bytes exceed the budget")
    searches = request.policy != inference_pb2.PROPAGATE
    expect(response.HasField("lower_bound_seconds") == searches, "only CHEAPEST has a bound")
    expect(at_most(response.lower_bound_seconds, response.cost.seconds), "it beats its bound")
    check_summary(plan, kinds, memory)
