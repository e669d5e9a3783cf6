"""Finds, among a plan and its variants, one that can run a call."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from shardplan.errors import InvalidArgumentError
from shardplan.placement import Tensor
from shardplan.plan import Plan
from shardplan.torch._arguments import Arguments
from shardplan.torch._matching import Match, Mismatch, match
from shardplan.torch._model_plan import ModelPlan
from shardplan.torch._stages import forward_nodes, given_inputs, stages_of
from shardplan.torch._tracing.trace import Capture, Seeds
from shardplan.torch._variant import Variant, shapes_of
from shardplan.v1.graph_pb2 import Graph

Draws = Mapping[str, tuple[object, Tensor]]
"""By the first result of each random node: what decides its streams, and how it is placed."""


@dataclass(frozen=True)
class Found:
    """A plan for a call.

    Attributes:
        variant: None for the plan itself.
        trains: Whether its backward pass is the call's.
        lacks_results: Whether the call trains nothing, and might keep more than the plan does.
    """

    variant: Variant | None
    matched: Match
    trains: bool
    lacks_results: bool


@dataclass(frozen=True)
class Question:
    """What a call needs a plan for.

    Attributes:
        seeds: Empty if no backward pass is to follow. Any plan of the graph then serves.
        is_guess: Whether the forward pass is yet to run, so that other seeds are as good.
        draws: If it has run under another plan, how that drew its random numbers.
    """

    call: Arguments
    captured: Capture
    seeds: Seeds
    is_guess: bool = False
    draws: Draws = field(default_factory=dict)


def look_up(plan: ModelPlan, question: Question) -> Found | None:
    for variant in _candidates(plan, question):
        with contextlib.suppress(Mismatch):
            return try_variant(plan, variant, question)
    return None


def try_variant(plan: ModelPlan, variant: Variant | None, question: Question) -> Found:
    """Raises Mismatch."""
    stated, captured, needs_backward = variant or plan, question.captured, bool(question.seeds)
    if not captured.has(stated.seeds):
        raise Mismatch("it lacks a result that the plan has a gradient for")
    try:
        traced = captured.trace(stated.seeds)
    except InvalidArgumentError as error:  # It may lack only a gradient that it does not need.
        if needs_backward or not stated.seeds:
            raise
        raise Mismatch(error.message) from None
    rewritten = stated.rewrite.apply(traced)
    matched = match(variant.plan(plan.mesh) if variant else plan, rewritten)
    _check_custom_calls(traced.custom_calls, stated.custom_calls)
    trains = bool(stated.seeds) and trained_by(matched.plan) == captured.trained
    if needs_backward:
        if not trains:
            raise Mismatch("it trains other parameters")
        _check_checkpoints(matched, plan.options.version)
    if question.draws and draws_of(matched) != question.draws:
        raise Mismatch("it would draw other random numbers than its forward pass did")
    lacks = any(
        isinstance(x, str) > isinstance(y, str)
        for x, y in zip(traced.results, rewritten.results, strict=True)
    )
    return Found(variant, matched, trains, lacks and bool(stated.seeds) and not needs_backward)


def trained_by(plan: Plan) -> set[str]:
    return {x.name for _, x in given_inputs(plan) if x.parameter and not x.frozen}


def draws_of(matched: Match) -> Draws:
    stages, draws = stages_of(matched.plan), {}
    for at, forward in enumerate(forward_nodes(matched.plan)):
        node = stages[forward.stage].plan.nodes[forward.position]
        owed = [x.mesh_dims for x in node.strategy.obligations if x.kind == "distinct_seeds"]
        if owed or matched.nodes[at] in matched.traced.random_nodes:
            slot, name = next((slot, name) for slot, name in enumerate(node.outputs) if name)
            result = node.strategy.outputs[slot]
            assert result is not None
            draws[matched.names.get(name, name)] = (node.outputs, owed), result
    return draws


def _candidates(plan: ModelPlan, question: Question) -> Iterator[Variant | None]:
    seeds, shapes = question.seeds, shapes_of(question.call.args, question.call.kwargs)
    own = [None] if shapes_of(plan.args, plan.kwargs) == shapes else []
    listed = [*own, *(x for x in plan.variants if x.shapes == shapes)]
    yield from (x for x in listed if (x or plan).seeds == seeds)
    if question.is_guess or not seeds:
        yield from (x for x in listed if (x or plan).seeds not in (seeds, ()))


def _check_custom_calls(calls: Sequence[str], planned: tuple[str, ...] | None) -> None:
    """The user stated each rule for the calls that were planned, and it may not fit others."""
    for call in calls:
        if planned is None:
            warnings.warn(
                f"plan: was saved by 0.1.0, so it cannot show that its custom rule was given "
                f"for {call}. If those arguments changed, results may be wrong; plan again",
                stacklevel=2,
            )
        elif call not in planned:
            raise Mismatch(f"it calls {call}, for which the custom rule was not given")


def _check_checkpoints(matched: Match, version: int) -> None:
    """A plan fits a trace whatever that checkpoints, but would recompute something else."""
    if not matched.traced.shows_checkpoints:
        return
    traced = matched.traced.graph.request(matched.plan.mesh).graph.nodes
    forward = [x.node for x in forward_nodes(matched.plan)]
    for at, index in sorted(matched.nodes.items()):
        is_planned = forward[at].recompute == Graph.Node.ALWAYS
        if is_planned == (traced[index].recompute == Graph.Node.ALWAYS):
            continue
        if version == 1 and isinstance(matched.plan, ModelPlan):
            warnings.warn(
                "plan: was saved by 0.1.0, which ignored activation checkpointing. Plan again to "
                "save that memory",
                stacklevel=2,
            )
            return
        raise Mismatch(
            f"it has activation checkpointing {'off' if is_planned else 'on'} for "
            f"{forward[at].outputs[0]!r}, but was planned with it {'on' if is_planned else 'off'}"
        )
