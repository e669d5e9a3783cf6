"""What a right answer to each kind of trap must be like, beyond being sound.

A trap's name starts with its kind. Where a kind's check does not know the op, or the kind is
unknown, soundness is all that is asked.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from google.protobuf import json_format

from shardplan.v1 import inference_pb2
from tests.soundness.simulator.answer import Answer, decode_placement
from tests.soundness.simulator.layout import MeshDims, Placement

Request = inference_pb2.InferSpmdRequest


class _Trap(NamedTuple):
    request: Request
    answer: Answer
    # For the checks that compare with the answer to a related request.
    ask: Callable[[Request], Answer]

    def attr(self, name: str, default: Any) -> Any:
        return json_format.MessageToDict(self.request.attrs).get(name, default)

    def given(self, position: int) -> Placement:
        return decode_placement(self.request.inputs[position])

    def needs(self, position: int) -> Placement:
        return self.answer.inputs[position].placement

    def yields(self, position: int = 0) -> Placement:
        return self.answer.outputs[position].placement

    def axis_cuts(self, default_axis: int) -> MeshDims:
        """The cuts that the first input keeps on the op's axis."""
        return self.needs(0).cuts[int(self.attr("axis", default_axis))]

    def parts(self, cuts: MeshDims) -> int:
        return math.prod(self.request.process_mesh.shape[d] for d in cuts)

    def owes(self, kind: str, cuts: MeshDims) -> bool:
        return set(cuts) <= set(self.answer.obligations.get(kind, ()))

    def variant(self) -> Request:
        request = Request()
        request.CopyFrom(self.request)
        return request


def _pending(placement: Placement, kind: str) -> set[int]:
    return {mesh_dim for mesh_dim, pending in placement.partial if pending == kind}


def _sum_is_resolved_first(trap: _Trap) -> bool:
    return not _pending(trap.needs(0), "SUM") and not _pending(trap.yields(), "SUM")


def _constant_counts_once(trap: _Trap) -> bool:
    if trap.request.op == "scale":
        return trap.attr("bias", 0) == 0 or not _pending(trap.needs(0), "SUM")
    return _pending(trap.needs(0), "SUM") == _pending(trap.needs(1), "SUM")


def _no_sum_meets_an_extremum(trap: _Trap) -> bool:
    return not any(_pending(tensor.placement, "SUM") for tensor in trap.answer.tensors())


def _mean_weighs_by_count(trap: _Trap) -> bool:
    shape, cuts = trap.answer.inputs[0].shape, trap.needs(0).cuts
    axes = [int(axis) for axis in trap.attr("axis", [])] or range(len(shape))
    uneven = tuple(d for a in axes if shape[a] % trap.parts(cuts[a]) for d in cuts[a])
    return trap.owes("GLOBAL_COUNT", uneven) and set(uneven) <= _pending(trap.yields(), "SUM")


def _indices_are_global(trap: _Trap) -> bool:
    if trap.request.op == "embedding":
        rows = trap.needs(1).cuts[0]
        return trap.owes("MASK_LOOKUP", rows) and set(rows) <= _pending(trap.yields(), "SUM")
    is_resolved = not any(tensor.placement.partial for tensor in trap.answer.outputs)
    return is_resolved and trap.owes("KERNEL_COMMUNICATES", trap.axis_cuts(-1))


def _axis_is_whole(trap: _Trap) -> bool:
    return not trap.axis_cuts(-1)


def _misleading_cut_is_dropped(trap: _Trap) -> bool:
    """No block of the output is made of the elements that such a cut gives a process."""
    return all(
        not given or kept != given
        for given, kept in zip(trap.given(0).cuts, trap.needs(0).cuts, strict=True)
    )


def _only_global_ones_vanish(trap: _Trap) -> bool:
    shape = trap.answer.inputs[0].shape
    looks_like_one = tuple(
        d
        for size, cuts in zip(shape, trap.needs(0).cuts, strict=True)
        if size < 2 * trap.parts(cuts)
        for d in cuts
    )
    squeezed = tuple(size for size in shape if size != 1)
    return trap.answer.outputs[0].shape == squeezed and trap.owes("LOCAL_SHAPE", looks_like_one)


def _broadcast_dim_is_whole_and_summed_back(trap: _Trap) -> bool:
    gradient = trap.variant()
    gradient.op += "_grad"
    out = gradient.inputs.add(shape=trap.answer.outputs[0].shape)
    for cuts in trap.yields().cuts:
        out.dist_attr.multi_dims_mapping.add(mesh_dims=cuts)
    backward = trap.ask(gradient)
    out_cuts = backward.inputs[-1].placement.cuts
    return all(
        not tensor.placement.cuts[dim] and set(out_cuts[dim]) <= _pending(grad.placement, "SUM")
        for tensor, grad in zip(trap.answer.inputs, backward.outputs, strict=True)
        for dim in range(-len(tensor.shape), 0)
        if tensor.shape[dim] == 1
    )


def _axis_counts_output_dims(trap: _Trap) -> bool:
    axis = int(trap.attr("axis", 0)) % len(trap.answer.outputs[0].shape)
    from_the_front = trap.variant()
    from_the_front.attrs["axis"] = axis
    cuts = trap.needs(0).cuts
    is_inserted = trap.yields().cuts == (*cuts[:axis], (), *cuts[axis:])
    return is_inserted and trap.ask(from_the_front) == trap.answer


def _seeds_differ_exactly_where_cut(trap: _Trap) -> bool:
    cutting = tuple(sorted(trap.yields().cutting_dims()))
    return trap.answer.obligations.get("DISTINCT_SEEDS") == cutting


def _heads_stay_with_their_group(trap: _Trap) -> bool:
    query, key, value = (trap.needs(position).cuts[2] for position in range(3))
    key_heads, parts = trap.answer.inputs[1].shape[2], trap.parts(key)
    is_aligned = key == value == query[: len(key)] and key_heads % parts == 0
    return is_aligned and (query == key or parts == key_heads)


def _each_element_counts_once(trap: _Trap) -> bool:
    axis = int(trap.attr("axis", 0))
    return not any(t.placement.cuts[axis] or t.placement.partial for t in trap.answer.tensors())


def _moves_nothing(trap: _Trap) -> bool:
    return all(
        tensor.placement == trap.given(position)
        for position, tensor in enumerate(trap.answer.inputs)
        if tensor
    )


def _one_factor_stays_partial(trap: _Trap) -> bool:
    pending = _pending(trap.given(0), "SUM")
    both_partial = trap.variant()
    both_partial.inputs[1].CopyFrom(trap.request.inputs[0])
    x, y = (_pending(tensor.placement, "SUM") for tensor in trap.ask(both_partial).inputs)
    return _moves_nothing(trap) and pending <= _pending(trap.yields(), "SUM") and not x & y


# By kind, and then by op.
_CHECKS: dict[str, dict[str, Callable[[_Trap], bool]]] = {
    "attribute-misread": {"stack": _axis_counts_output_dims},
    "constant-added-to-partial": dict.fromkeys(("scale", "add", "subtract"), _constant_counts_once),
    "degenerate-shape": {
        "multiply": _broadcast_dim_is_whole_and_summed_back,
        "squeeze": _only_global_ones_vanish,
    },
    "global-index-on-local-shard": dict.fromkeys(
        ("argmax", "argmin", "topk", "embedding"), _indices_are_global
    ),
    "grouped-heads-misaligned": {"flash_attn": _heads_stay_with_their_group},
    "mean-of-unequal-shards": {"mean": _mean_weighs_by_count},
    "mixed-partial-kinds": dict.fromkeys(("maximum", "minimum"), _no_sum_meets_an_extremum),
    "needless-communication": {"multiply": _one_factor_stays_partial, "reshape": _moves_nothing},
    "partial-through-nonlinear": dict.fromkeys(("p_norm", "max", "relu"), _sum_is_resolved_first),
    "random-on-replicas": dict.fromkeys(("dropout", "bernoulli"), _seeds_differ_exactly_where_cut),
    "reduction-lost-or-repeated": {"concat": _each_element_counts_once},
    "reshape-moves-elements": {"reshape": _misleading_cut_is_dropped},
    "whole-axis-op-on-shard": dict.fromkeys(("cumsum", "softmax", "log_softmax"), _axis_is_whole),
}


def is_right(name: str, request: Request, answer: Answer, ask: Callable[[Request], Answer]) -> bool:
    """Whether an answer that is known to be sound also avoids the trap."""
    check = _CHECKS.get(name.split("/")[0], {}).get(request.op)
    return check is None or check(_Trap(request, answer, ask))
