"""Random requests for one call: meshes, placements, directions and unknown sizes."""

import math
import random
from collections.abc import Sequence
from typing import TypeVar

from google.protobuf.message import Message

from shardplan.v1 import inference_pb2, placement_pb2
from tests.soundness.simulator import partials
from tests.soundness.simulator.answer import encode_placement
from tests.soundness.simulator.calls import Call
from tests.soundness.simulator.layout import UNKNOWN_SIZE, Mesh, Placement
from tests.soundness.simulator.rules import by_name

Request = inference_pb2.InferSpmdRequest
AnyRequest = TypeVar("AnyRequest", bound=Message)

# Small meshes come up most: the cost of executing an answer grows with its processes.
MESHES: tuple[Mesh, ...] = (
    *[(2,), (3,), (4,), (2, 2)] * 3,
    *[(2, 2), (2, 3), (3, 2), (2, 2, 2), (2, 1, 2)] * 2,
    *[(1,), (5,), (1, 2), (3, 1), (4, 2), (2, 4), (1, 3, 2)],
)
_PARTIAL_KINDS = ("SUM", "SUM", "SUM", *partials.KINDS)


def changed(request: AnyRequest, **fields: object) -> AnyRequest:
    """A copy, with these fields merged into it."""
    copy = type(request)()
    copy.CopyFrom(request)
    copy.MergeFrom(type(request)(**fields))
    return copy


def base_request(call: Call, mesh: Mesh) -> Request:
    """The call with every output stated and nothing placed."""
    request = Request(op=call.target.rule.op, custom_rules=call.custom_rules)
    request.process_mesh.shape.extend(mesh)
    request.attrs.update(call.attrs)
    for specs, tensors in ((request.inputs, call.inputs), (request.outputs, call.trial.outputs)):
        for tensor in tensors:
            if tensor is None:
                specs.add(absent=True)
            else:
                specs.add(shape=tensor.shape, dtype=tensor.dtype)
    return request


def random_base_request(call: Call, mesh: Mesh, rng: random.Random) -> Request:
    """At times some of its sizes are unknown."""
    request = base_request(call, mesh)
    if rng.random() < 0.25:
        _hide_sizes(request, call, mesh, rng)
    return request


def _hide_sizes(request: Request, call: Call, mesh: Mesh, rng: random.Random) -> None:
    """Sends as -1 only sizes that are not broadcast and that every possible cut divides."""
    positions = by_name(call.target.rule.inputs, range(len(request.inputs)))
    needed = {
        (positions[name], dim % len(request.inputs[positions[name]].shape))
        for name, dim in call.target.op.must_know(call.target.complete(call.attrs)).items()
        if name in positions
    }
    process_count, probability = math.prod(mesh), rng.choice((0.5, 1.0))
    for position, spec in enumerate([*request.inputs, *request.outputs]):
        for dim, size in enumerate(spec.shape):
            can_hide = size > 1 and size % process_count == 0 and (position, dim) not in needed
            if can_hide and rng.random() < probability:
                spec.shape[dim] = UNKNOWN_SIZE


def _random_placement(
    spec: placement_pb2.TensorSpec,
    mesh: Mesh,
    shared_partials: dict[int, str],
    cut_probability: float,
    rng: random.Random,
) -> Placement:
    rank = len(spec.shape)
    allowed = partials.kinds_for(spec.dtype or "float32")
    cuts: list[tuple[int, ...]] = [()] * rank
    partial = []
    for mesh_dim in range(len(mesh)):
        kind = shared_partials.get(mesh_dim)
        if kind in allowed and rng.random() < 0.8:
            partial.append((mesh_dim, kind))
        elif rank and rng.random() < (cut_probability / 4 if kind else cut_probability):
            dim = int(rng.random() * rank)
            outer = rng.random() < 0.5
            cuts[dim] = (mesh_dim, *cuts[dim]) if outer else (*cuts[dim], mesh_dim)
    return Placement(tuple(cuts), tuple(partial))


def _draw_partials(mesh: Mesh, dtype: str, rng: random.Random) -> dict[int, str]:
    """A kind for some mesh dims: the same one, or SUM mixed with AVG."""
    allowed = partials.kinds_for(dtype or "float32")
    while (kind := rng.choice(_PARTIAL_KINDS)) not in allowed:
        pass
    mixable = ("SUM", "AVG") if kind in ("SUM", "AVG") and "AVG" in allowed else (kind,)
    certain = rng.randrange(len(mesh))
    return {
        mesh_dim: kind if mesh_dim == certain else rng.choice(mixable)
        for mesh_dim in range(len(mesh))
        if mesh_dim == certain or rng.random() < 0.4
    }


def place(specs: Sequence[placement_pb2.TensorSpec], mesh: Mesh, rng: random.Random) -> None:
    """Gives some or all of the tensors a random placement."""
    present = [spec for spec in specs if not spec.absent]
    if not present:
        return
    # Operands mostly share their partials, since that is when a linear op may keep them.
    has_partials, are_shared = rng.random() < 0.4, rng.random() < 0.7
    shared = _draw_partials(mesh, rng.choice(present).dtype, rng) if has_partials else {}
    cut_probability = rng.choice((0.4, 0.7, 1.0))
    # A lone placed operand is followed; several compete.
    leader = rng.choice(present) if rng.random() < 0.35 else None
    for spec in present:
        if leader is None or spec is leader:
            if has_partials and not are_shared:
                shared = _draw_partials(mesh, spec.dtype, rng)
            placement = _random_placement(spec, mesh, shared, cut_probability, rng)
            spec.dist_attr.CopyFrom(encode_placement(placement))


def place_randomly(request: Request, call: Call, mesh: Mesh, rng: random.Random) -> None:
    """Turns a copy of the base request into a random one. A few are left with nothing placed."""
    is_reverse, is_placed = rng.random() < 0.3, rng.random() < 0.96
    needs_outputs = call.target.op.reads_output_shapes
    if is_reverse:
        request.direction = Request.REVERSE
        if len(request.outputs) > 1 and not needs_outputs and rng.random() < 0.3:
            rng.choice(request.outputs).CopyFrom(placement_pb2.TensorSpec(absent=True))
    elif not needs_outputs and rng.random() < 0.9:
        del request.outputs[:]
    if is_placed:
        place(request.outputs, mesh, rng)
        if not is_reverse or rng.random() < 0.5:
            place(request.inputs, mesh, rng)
