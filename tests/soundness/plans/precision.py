"""The dtypes in which a request has its weights read, stored and reduced."""

import math

from shardplan.v1 import graph_pb2
from tests.soundness.plans.plan import Plan, Request
from tests.soundness.simulator.answer import Placed
from tests.soundness.simulator.costs import busiest_bytes, busiest_shape
from tests.soundness.simulator.layout import Placement
from tests.soundness.simulator.partials import is_floating

Input = graph_pb2.Graph.Input


def element_bytes(dtype: str) -> int:
    return busiest_bytes(Placed((), dtype, Placement(())), (1,))


def read_dtype(request: Request, given: Input) -> str:
    dtype = given.tensor.dtype or "float32"
    is_cast = given.parameter and is_floating(dtype)
    return (is_cast and request.training.compute_dtype) or dtype


def master_dtypes(plan: Plan) -> dict[str, str]:
    """By each parameter of the plan that is not frozen."""
    declared = {given.name: given.tensor.dtype or "float32" for given in plan.request.graph.inputs}
    return {
        given.name: plan.request.training.master_dtype or declared[plan.stage.in_graph(given.name)]
        for given in plan.response.inputs
        if given.parameter and not given.frozen
    }


def state_bytes(plan: Plan) -> dict[str, float]:
    """By trained parameter, its optimizer state with any master copy."""
    training, masters, state = plan.request.training, master_dtypes(plan), {}
    rate = 8 if training.master_dtype or training.compute_dtype else 12
    if training.HasField("optimizer_bytes_per_element"):
        rate = training.optimizer_bytes_per_element
    for name in plan.trained():
        tensor = plan.tensors[name]
        master = element_bytes(masters[name]) * (masters[name] != tensor.dtype)
        state[name] = (rate + master) * math.prod(busiest_shape(tensor, plan.mesh))
    return state


def total_state_bytes(plan: Plan) -> int:
    return sum(map(math.ceil, state_bytes(plan).values()))


def _widest(dtypes: set[str]) -> str:
    """Neither 16-bit dtype holds the other."""
    both = {"float32"} if {"float16", "bfloat16"} <= dtypes else set()
    return max(sorted(dtypes | both), key=element_bytes)


def gradient_dtypes(plan: Plan, kinds: dict[str, str]) -> dict[str, str]:
    """By weight."""
    sources = {name: [dtype] for name, dtype in master_dtypes(plan).items()}
    # A weight that another stage computes shows by its gradient, which that stage checks.
    inputs = {given.name: given for given in plan.response.inputs if not given.parameter}
    sources |= {
        output.gradient_of: [output.tensor.dtype]
        for index, output in enumerate(plan.response.outputs)
        if index in plan.stage.sent
        and output.gradient_of in inputs
        and output.tensor.dtype != inputs[output.gradient_of].tensor.dtype
    }
    for node in plan.nodes[: len(plan.stage.positions)]:
        read = [r.name for r in node.reads if r and not r.shape_only]
        masters = list(dict.fromkeys(dtype for name in read for dtype in sources.get(name, ())))
        if read and all(name in sources or kinds.get(name) == "weights" for name in read):
            sources.update({name: masters for name in node.names if name})
    stated = plan.request.training.reduce_dtype
    return {
        name: stated or _widest({plan.tensors[name].dtype, *masters})
        for name, masters in sources.items()
    }
