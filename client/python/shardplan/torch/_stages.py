"""A plan by its stages. One without a pipeline is its own only stage."""

import collections
import dataclasses
from collections.abc import Iterator

from shardplan.plan import Plan, PlannedInput, Stage
from shardplan.torch._sharding import Sharding, Stages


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


def input_shardings(plan: Plan) -> dict[str, Sharding]:
    """Of each of the graph's inputs, as the first stage that holds it does."""
    holders, first = collections.defaultdict(set), dict[str, Sharding]()
    for stage, given in given_inputs(plan):
        holders[given.name].add(stage)
        first.setdefault(given.name, Sharding.of(given.tensor, plan.mesh))
    return {name: held_by(plan, holders[name], sharding) for name, sharding in first.items()}


def held_by(plan: Plan, stages: set[int], sharding: Sharding) -> Sharding:
    if len(stages) == len(stages_of(plan)):
        return sharding
    held = Stages(plan.response.pipeline.mesh_dim, tuple(sorted(stages)))
    return dataclasses.replace(sharding, stages=held)
