"""A plan by its stages. One without a pipeline is its own only stage."""

import collections
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from shardplan.plan import Plan, PlannedInput, PlannedOutput, Stage
from shardplan.torch._sharding import Sharding, Stages
from shardplan.v1.graph_pb2 import Graph, PlanGraphResponse


def stages_of(plan: Plan) -> tuple[Stage, ...]:
    return plan.pipeline.stages if plan.pipeline else (Stage(plan, 0, {}),)


def given_inputs(plan: Plan) -> Iterator[tuple[int, PlannedInput]]:
    """By stage, the inputs that no other stage sends, under their names in the graph."""
    pipeline = plan.response.pipeline
    received = {(pipeline.chunks[x.to_chunk].stage, x.name) for x in pipeline.transfers}
    for index, stage in enumerate(stages_of(plan)):
        for given in stage.plan.inputs:
            if (index, given.name) not in received:
                name = stage.aliases.get(given.name, given.name)
                yield index, dataclasses.replace(given, name=name)


def kept_outputs(plan: Plan) -> Iterator[tuple[int, int, PlannedOutput]]:
    """By stage and index, the results and gradients that go to no other chunk, named likewise."""
    pipeline = plan.response.pipeline
    sent = {(pipeline.chunks[x.from_chunk].stage, x.output) for x in pipeline.transfers}
    for index, stage in enumerate(stages_of(plan)):
        for slot, output in enumerate(stage.plan.outputs):
            if (index, slot) not in sent:
                name = stage.aliases.get(output.name, output.name)
                of = output.gradient_of and stage.aliases.get(
                    output.gradient_of, output.gradient_of
                )
                yield index, slot, dataclasses.replace(output, name=name, gradient_of=of)


class ForwardNode(NamedTuple):
    """One of the graph's nodes, with the graph's names, and where it is in which stage's plan."""

    stage: int
    position: int
    node: Graph.Node


def forward_nodes(plan: Plan) -> list[ForwardNode]:
    """In the graph's order."""
    found = [
        (planned.segment, ForwardNode(index, position, _renamed(planned.node, stage.aliases)))
        for index, stage in enumerate(stages_of(plan))
        for position, planned in enumerate(stage.plan.response.nodes)
        if planned.role == PlanGraphResponse.FORWARD
    ]
    return [node for _, node in sorted(found, key=lambda entry: entry[0])]


def _renamed(node: Graph.Node, aliases: Mapping[str, str]) -> Graph.Node:
    if aliases.keys().isdisjoint(node.inputs):
        return node
    renamed = copy.deepcopy(node)
    renamed.inputs[:] = [aliases.get(name, name) for name in node.inputs]
    return renamed


def input_shardings(plan: Plan) -> dict[str, Sharding]:
    """Of each of the graph's inputs, as the first stage that holds it does."""
    holders, first = collections.defaultdict(set), dict[str, Sharding]()
    for stage, given in given_inputs(plan):
        holders[given.name].add(stage)
        first.setdefault(given.name, Sharding.of(given.tensor, plan.mesh))
    return {name: held_by(plan, holders[name], sharding) for name, sharding in first.items()}


def stored_shardings(plan: Plan, dtypes: Mapping[str, str]) -> dict[str, Sharding]:
    """Likewise, in the `dtypes` of those that are stored in another than the plan reads."""
    shardings = input_shardings(plan)
    for name, dtype in dtypes.items():
        shardings[name] = dataclasses.replace(shardings[name], dtype=getattr(torch, dtype))
    return shardings


def held_by(plan: Plan, stages: set[int], sharding: Sharding) -> Sharding:
    if len(stages) == len(stages_of(plan)):
        return sharding
    held = Stages(plan.response.pipeline.mesh_dim, tuple(sorted(stages)))
    return dataclasses.replace(sharding, stages=held)
