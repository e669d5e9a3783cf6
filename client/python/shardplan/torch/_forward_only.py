"""Plans a forward pass with microbatches or stages, which the server has only for training.

So it is asked for a step in which all parameters are frozen, and whose loss is a number that
nothing else reads. That step saves no activation. The number is then taken out of the plan.
"""

from collections.abc import Collection

from shardplan.plan import Plan
from shardplan.torch._stages import given_inputs, stages_of
from shardplan.v1.graph_pb2 import Graph, PlanGraphResponse

_NUMBER = "#number"
LOSS = "#loss"


def add_loss(graph: Graph) -> None:
    for given in graph.inputs:
        given.frozen = given.parameter
    graph.inputs.add(name=_NUMBER, needs_gradient=True).tensor.dtype = "float32"
    scope = graph.nodes[-1].scope if graph.nodes else ""  # So that it makes no segment.
    graph.nodes.add(op="scale", inputs=[_NUMBER], outputs=[LOSS], scope=scope)


def remove_loss(plan: Plan) -> None:
    """Its nodes and its gradient are the last of their stage, so no other's index changes."""
    for stage in stages_of(plan):
        response = stage.plan.response
        ours = [i for i, x in enumerate(response.nodes) if x.node.outputs[:1] == [LOSS]]
        if ours:
            del response.nodes[ours[0] :]
            assert response.outputs.pop().gradient_of == _NUMBER
            _set_inputs(response, [x for x in response.inputs if x.name != _NUMBER])


def hold_like(plan: Plan, step: Plan, stored: Collection[str]) -> str | None:
    """Has each stage hold what it does in `step`, or names a tensor that one reads and lacks."""
    held = {(stage, x.name) for stage, x in given_inputs(step) if x.name in stored}
    entries = {x.name: x for stage in stages_of(plan) for x in stage.plan.response.inputs}
    wanted = []
    for index, stage in enumerate(stages_of(plan)):
        response = stage.plan.response
        read = {name for x in response.nodes for name in x.node.inputs}
        read.update(x.name for x in response.outputs)
        names = {x.name: stage.aliases.get(x.name, x.name) for x in response.inputs}
        foreign = [x for x, name in names.items() if name in stored and (index, name) not in held]
        if lacking := next((names[x] for x in foreign if x in read), None):
            return lacking
        unread = sorted(name for at, name in held if at == index and name not in names.values())
        if foreign or unread:  # The server gives the first stage whatever nothing reads.
            own = [x for x in response.inputs if x.name not in foreign]
            wanted.append((response, [*own, *(entries[name] for name in unread)]))
    for response, inputs in wanted:
        _set_inputs(response, inputs)
    return None


def _set_inputs(response: PlanGraphResponse, inputs: list[Graph.Input]) -> None:
    copies = PlanGraphResponse(inputs=inputs).inputs
    del response.inputs[:]
    response.inputs.extend(copies)
    # These go by the inputs' and the nodes' indices.
    del response.summary.input_groups[:], response.summary.section_groups[:]
