"""Upgrades a plan file of format 1, whose server stated no roles, ties or summary.

Only here are they worked out from the names of ops and tensors, as that server gave them.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf import json_format

from shardplan._attrs import decode_attrs, encode_attrs
from shardplan.torch._lowering.images import rounded_as_in_paddle
from shardplan.v1.cost_pb2 import Cost
from shardplan.v1.graph_pb2 import Graph
from shardplan.v1.graph_pb2 import PlanGraphResponse as Response
from shardplan.v1.reshard_pb2 import Reshard
from shardplan.v1.summary_pb2 import PlanSummary


def upgraded(content: dict[str, Any]) -> dict[str, Any]:
    """The content of a file of format 1, as format 2 has it."""
    content = content | {
        "custom_calls": None,
        "options": content.get("options", {}) | {"version": 1},
    }
    for key in ("response", "evaluation"):
        if content[key] is not None:
            plan = json_format.ParseDict(content[key], Response())
            _add_roles(plan)
            _restate_pools(plan)
            _add_sums(plan)
            _add_sections(plan)
            content[key] = json_format.MessageToDict(plan)
    return content


def _add_roles(plan: Response) -> None:
    last: dict[str, int] = {}
    for index, planned in enumerate(plan.nodes):
        node = planned.node
        last.update(dict.fromkeys((*node.inputs, *node.outputs), index))
        if not planned.HasField("backward_of"):
            planned.role = Response.FORWARD
        elif node.op == "add_n":
            planned.role = Response.SUM
        elif node.op == "full_like":
            planned.role = Response.SEED if node.attrs["value"] else Response.ZEROS
        else:
            planned.role = Response.GRADIENT
            forward = plan.nodes[planned.backward_of].node
            planned.input_ties.extend(_ties(node.inputs, forward.inputs, forward.outputs))
            planned.output_ties.extend(_ties(node.outputs, forward.inputs, ()))
    for output in plan.outputs:
        if output.name in last:
            output.after_node = last[output.name]


def _restate_pools(plan: Response) -> None:
    """That server counted a pool's windows as PyTorch does."""
    for planned in plan.nodes:
        if planned.role == Response.FORWARD and "ceil_mode" in planned.node.attrs:
            shapes = planned.strategy.inputs[0].shape, planned.strategy.outputs[0].shape
            attrs = rounded_as_in_paddle(decode_attrs(planned.node.attrs), *shapes)
            planned.node.attrs.CopyFrom(encode_attrs(attrs))


def _ties(
    names: Sequence[str], inputs: Sequence[str], outputs: Sequence[str]
) -> Iterator[Response.Tie]:
    """A tensor that is read twice, as in x @ x, is tied in order. An absent one is not tied."""
    tie = Response.Tie
    values = [(x, tie(kind=tie.INPUT, index=i)) for i, x in enumerate(inputs)]
    values += [(x, tie(kind=tie.OUTPUT, index=i)) for i, x in enumerate(outputs)]
    kind = tie.OUTPUT_GRADIENT if outputs else tie.INPUT_GRADIENT
    gradients = [(x, tie(kind=kind, index=i)) for i, x in enumerate(outputs or inputs)]
    for name in names:
        is_value = name in inputs or name in outputs
        free, of = (values, name) if is_value else (gradients, _differentiated(name))
        yield free.pop([x for x, _ in free].index(of))[1] if name else tie()


def _differentiated(name: str) -> str:
    """The tensor that this is the gradient of, or a share of that. Empty if there is none."""
    return name.rpartition("@GRAD")[0]


def _add_sums(plan: Response) -> None:
    time, traffic = plan.summary.time, dict[tuple[Any, str, tuple[int, ...]], Cost]()
    weights = {given.name for given in plan.inputs if given.parameter}

    for field in time.DESCRIPTOR.fields:
        getattr(time, field.name).SetInParent()

    def add_reshard(name: str, reshard: Reshard) -> None:
        others = time.gradients if _differentiated(name) in weights else time.activations
        _add(time.weights if name in weights else others, reshard.cost)
        for step in reshard.steps:
            key = step.kind, "", tuple(sorted(step.mesh_dims))
            _add(traffic.setdefault(key, Cost()), step.cost)

    for planned in plan.nodes:
        node, strategy = planned.node, planned.strategy
        reads = list(zip(node.inputs, strategy.reshards, strict=False))
        values = {name for name, reshard in reads if name and not reshard.shape_only}
        if planned.role == Response.FORWARD and values and values <= weights:
            weights.update(filter(None, node.outputs))
        kernels = time.forward if planned.role == Response.FORWARD else time.backward
        seconds = strategy.cost.compute_seconds
        _add(kernels, Cost(seconds=seconds, compute_seconds=seconds))
        for owed in strategy.obligations:
            key = 0, node.op, tuple(sorted(owed.mesh_dims))
            _add(kernels, owed.cost)
            _add(traffic.setdefault(key, Cost()), owed.cost)
        for name, reshard in reads:
            add_reshard(name, reshard)
    for output in plan.outputs:
        add_reshard(output.name, output.reshard)
    for (kind, op, dims), cost in sorted(traffic.items(), key=lambda entry: -entry[1].seconds):
        if cost.collectives:
            plan.summary.traffic.add(kind=kind, op=op, mesh_dims=dims, cost=cost)


def _add_sections(plan: Response) -> None:
    """One to a group. A tensor's name starts with the path of the module that made it."""
    forward = [x.node for x in plan.nodes if x.role == Response.FORWARD]
    unread = {given.name: index for index, given in enumerate(plan.inputs) if given.parameter}
    groups = plan.summary.section_groups
    data = groups.add(sections=[{}])  # For the inputs that no other has.
    by_node: list[PlanSummary.SectionGroup] = []
    for (name, family), run in itertools.groupby(forward, _layer):
        nodes = list(run)
        inputs = sorted(unread.pop(x) for node in nodes for x in node.inputs if x in unread)
        group = groups.add(name=name, family=family)
        group.sections.add(name=name, first_node=len(by_node), node_count=len(nodes), inputs=inputs)
        by_node += [group] * len(nodes)
    data.sections[0].inputs.extend(
        index for index, x in enumerate(plan.inputs) if not x.parameter or x.name in unread
    )
    by_tensor: dict[str, PlanSummary.SectionGroup] = {}
    for index, planned in enumerate(plan.nodes):
        group = by_node[index if planned.role == Response.FORWARD else planned.backward_of]
        by_tensor.update(dict.fromkeys(planned.node.outputs, group))
        _add(group.cost, planned.strategy.cost)
    for output in plan.outputs:
        _add(by_tensor.get(output.name, data).cost, output.reshard.cost)
    for group in groups:
        _add(group.cost, Cost())
        _add(group.sections[0].cost, group.cost)


def _layer(node: Graph.Node) -> tuple[str, str | None]:
    """The path up to its first number, and the family, which lacks that number."""
    found = re.match(r"((?:[^.]+\.)*?)\d+(?=\.)", max(node.outputs))
    return (found[0], found[1]) if found else ("", None)


def _add(total: Cost, cost: Cost) -> None:
    total.SetInParent()
    for field, value in cost.ListFields():
        setattr(total, field.name, getattr(total, field.name) + value)
