"""The cost model of docs/reference/cost-model.md, for kernels and what they owe."""

from collections.abc import Mapping
from typing import Any

from shardplan.v1 import inference_pb2
from tests.soundness.simulator.answer import Answer, Placed
from tests.soundness.simulator.calls import Target
from tests.soundness.simulator.costs import (
    Cluster,
    Cost,
    busiest_bytes,
    busiest_shape,
    check_cost,
    step_cost,
    total,
)
from tests.soundness.simulator.kernel_buffers import exchanges
from tests.soundness.simulator.layout import Mesh, Placement, WrongAnswerError
from tests.soundness.simulator.rules import Attrs, by_name, each, flatten

_REORDERINGS = ("flatten", "reshape", "squeeze", "transpose", "unsqueeze")
VIEWS = {
    *_REORDERINGS,
    *(op + "_grad" for op in _REORDERINGS),
    "expand",
    "expand_as",
    "stop_gradient",
}


def _flops(
    target: Target, attrs: Attrs, inputs: Mapping[str, Any], outputs: Mapping[str, Any], mesh: Mesh
) -> float:
    arithmetic = target.op.arithmetic
    if arithmetic is None:
        return 0
    # A gradient op has a result's gradient in place of the result.
    operands = inputs if target.is_gradient else {**inputs, **outputs}
    shapes = {
        name.removesuffix("_grad"): each(lambda tensor: busiest_shape(tensor, mesh), entry)
        for name, entry in operands.items()
    }
    whole = [tensor.shape for tensor in flatten(inputs.values()) if tensor]
    forward_shapes = whole[: len(target.kernel_rule.inputs)]
    points = arithmetic.points(shapes, target.complete(attrs) | {"input_shapes": forward_shapes})
    if not arithmetic.multiplied:
        return points * (8 if target.is_gradient else 4)
    if not target.is_gradient:
        return points * 2
    gradients = flatten(outputs[name + "_grad"] for name in arithmetic.multiplied)
    return points * 2 * sum(gradient is not None for gradient in gradients)


def kernel_cost(
    target: Target,
    attrs: Attrs,
    answer: Answer,
    mesh: Mesh,
    cluster: Cluster,
    *,
    in_graph: bool = False,
) -> Cost:
    """Its communication is that of its exchanges. A graph skips shape-only operands."""
    if target.name in VIEWS:
        return Cost()
    inputs = by_name(target.rule.inputs, answer.inputs)
    outputs = by_name(target.rule.outputs, answer.outputs)
    marked = zip(answer.inputs, target.are_shape_only(answer.inputs), strict=True)
    touched = [tensor for tensor, is_shape_only in marked if not (in_graph and is_shape_only)]
    touched += answer.outputs
    seconds = max(
        _flops(target, attrs, inputs, outputs, mesh) / cluster.flops_per_second,
        sum(busiest_bytes(t, mesh) for t in touched if t) / cluster.memory_bytes_per_second,
    )
    costs = [Cost(compute_seconds=seconds)]
    expected = exchanges(target, answer, mesh)
    if answer.exchanges and list(answer.exchanges) != expected:
        raise WrongAnswerError(f"the exchanges are {answer.exchanges}, expected {expected}")
    for owed, kind, _, sent in expected:
        payload = Placed((int(sent),), "uint8", Placement.replicated(1))
        costs.append(step_cost(kind, answer.obligations[owed], payload, mesh, cluster))
    return total(costs)


def check_strategy_cost(
    strategy: inference_pb2.Strategy | inference_pb2.InferSpmdResponse, kernel: Cost, moves: Cost
) -> Cost:
    """Raises WrongAnswerError unless the stated costs are those of this kernel and reshards."""
    for obligation in strategy.obligations:
        owed = kernel._replace(compute_seconds=0) if obligation.exchanges else Cost()
        check_cost("an obligation", obligation.cost, owed)
    cost = total([kernel, moves])
    check_cost("the strategy", strategy.cost, cost)
    return cost
