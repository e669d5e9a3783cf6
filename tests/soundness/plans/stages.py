"""What joins the stages of a pipeline: the split, the transfers and the tied parameters."""

import collections

from tests.soundness.plans.plan import Plan, Response, Transfer, blaming, expect, stated_cost
from tests.soundness.plans.schedule import warmup
from tests.soundness.simulator.costs import Cost, check_cost, price_step


def chunk_of_output(stage: Plan, index: int) -> int:
    node = stage.nodes[stage.response.outputs[index].after_node]
    served = node if node.backward_of is None else stage.nodes[node.backward_of]
    return stage.stage.chunk_of(served.segment)


def _check_split(plan: Plan) -> None:
    asked, pipeline = plan.request.training.pipeline, plan.response.pipeline
    count, chunks = plan.request.process_mesh.shape[asked.mesh_dim], pipeline.chunks
    expect((pipeline.mesh_dim, len(plan.stages)) == (asked.mesh_dim, count), "stages are missing")
    owners = list(range(count)) * (asked.virtual_stages or 1)
    expect([chunk.stage for chunk in chunks] == owners, "the chunks do not go round the stages")
    sizes = [chunk.segment_count for chunk in chunks]
    firsts = [sum(sizes[:number]) for number in range(len(sizes))]
    expect(min(sizes) > 0 and [c.first_segment for c in chunks] == firsts, "the split has gaps")
    expect(list(asked.chunk_segments) in ([], sizes), "the split is not the given one")
    held = sum(len(stage.stage.positions) for stage in plan.stages)
    expect(held == len(plan.request.graph.nodes), "nodes are missing")
    for stage, message in zip(plan.stages, pipeline.stages, strict=True):
        wanted = warmup(stage.stage, plan.microbatches)
        expect(message.warmup == wanted, f"a warmup is {message.warmup}, expected {wanted}")
        tensors = [*stage.tensors.values(), *(read.needed for read in stage.reads())]
        used = {d for tensor in tensors for d in tensor.placement.used_dims()}
        used.update(d for read in stage.reads() for step in read.steps for d in step.mesh_dims)
        expect(asked.mesh_dim not in used, "a stage uses the pipeline's mesh dim")


def _check_send(plan: Plan, sender: Plan, index: int, kind: str, stages: int) -> None:
    """It is priced as a step along the pipeline's mesh dim, if that had so many stages."""
    dim, cluster = plan.response.pipeline.mesh_dim, plan.request.cluster
    mesh = tuple(stages if d == dim else size for d, size in enumerate(plan.mesh))
    send = sender.response.outputs[index].send
    cost = price_step(send, kind, (dim,), sender.outputs[index].needed, mesh, cluster)
    check_cost(f"the send of {sender.outputs[index].name!r}", send, cost)


def _check_transfer(plan: Plan, transfer: Transfer) -> None:
    chunks = plan.response.pipeline.chunks
    sender, receiver = (
        plan.stages[chunks[c].stage] for c in (transfer.from_chunk, transfer.to_chunk)
    )
    output, name = sender.response.outputs[transfer.output], transfer.name
    expect(
        chunk_of_output(sender, transfer.output) == transfer.from_chunk, "another chunk makes it"
    )
    expect(sender.outputs[transfer.output].needed == receiver.tensors[name], "it arrives otherwise")
    if transfer.from_chunk < transfer.to_chunk:
        is_input = any(given.name == name for given in receiver.response.inputs)
        is_same = sender.stage.in_graph(output.name) == receiver.stage.in_graph(name)
        expect(is_input and is_same, "it is received as another tensor")
    else:
        forth = sender.stage.received.get(output.gradient_of)
        given_for = [
            message.given_for
            for message in receiver.response.nodes
            if message.role == Response.GIVEN and name in message.node.outputs
        ]
        is_answer = forth and (forth.from_chunk, [forth.output]) == (transfer.to_chunk, given_for)
        expect(is_answer, "it is not the gradient of what went the other way")
    _check_send(plan, sender, transfer.output, "PERMUTE", len({id(sender), id(receiver)}))


def _check_ties(plan: Plan) -> None:
    gradients = collections.defaultdict(list)
    for stage in plan.stages:
        trained = stage.trained()
        for index, output in enumerate(stage.response.outputs):
            if output.gradient_of in trained:
                gradients[stage.stage.in_graph(output.gradient_of)].append((stage, index))
            elif index not in stage.stage.sent:
                expect(stated_cost(output.send) == Cost(), f"{output.name!r} is sent nowhere")
    wanted = [
        (given.name, sorted(chunk_of_output(*copy) for copy in gradients[given.name]))
        for given in plan.request.graph.inputs
        if len(gradients[given.name]) > 1
    ]
    stated = [(tied.name, list(tied.chunks)) for tied in plan.response.pipeline.tied_parameters]
    expect(stated == wanted, f"the tied parameters are {stated}, expected {wanted}")
    for name, copies in gradients.items():
        stored = [
            stage.tensors[given.name]
            for stage in plan.stages
            for given in stage.response.inputs
            if stage.stage.in_graph(given.name) == name and copies
        ]
        is_alike = len(stored) == len(copies) and len(set(stored)) <= 1
        expect(is_alike, f"the copies of {name!r} are not stored and trained alike")
        for stage, index in copies:
            _check_send(plan, stage, index, "ALL_REDUCE", len({id(s) for s, _ in copies}))


def check_stages(plan: Plan) -> None:
    response, transfers = plan.response, plan.response.pipeline.transfers
    is_bare = not (response.inputs or response.nodes or response.outputs)
    expect(is_bare, "a pipeline has inputs, nodes or outputs beside its stages'")
    _check_split(plan)
    are_gradients = [transfer.to_chunk < transfer.from_chunk for transfer in transfers]
    expect(are_gradients == sorted(are_gradients), "a gradient comes before an activation")
    for index, transfer in enumerate(transfers):
        with blaming(f"transfers[{index}]"):
            _check_transfer(plan, transfer)
    _check_ties(plan)
