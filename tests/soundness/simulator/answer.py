"""An InferSpmd answer as plain values, checked against the contract's form."""

import functools
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from shardplan.v1 import inference_pb2, placement_pb2, reshard_pb2
from tests.soundness.simulator import partials
from tests.soundness.simulator.layout import Mesh, MeshDims, Placement, Shape, WrongAnswerError

_KIND_NAMES = {number: name for name, number in placement_pb2.TensorDistAttr.Partial.Reduce.items()}
_OBLIGATION_NAMES = {number: name for name, number in inference_pb2.Obligation.Kind.items()}

_STEP_NAMES = {number: name for name, number in reshard_pb2.Reshard.Step.Kind.items()}


class Placed(NamedTuple):
    """A tensor's global shape, dtype and placement."""

    shape: Shape
    dtype: str
    placement: Placement


class Exchange(NamedTuple):
    """A collective that a kernel runs itself, over the mesh dims of the obligation `owed`."""

    owed: str
    kind: str
    what: str
    bytes: float


class Answer(NamedTuple):
    """Absent operands are None. Obligations map a kind's name to its mesh dims."""

    inputs: tuple[Placed | None, ...]
    outputs: tuple[Placed | None, ...]
    obligations: dict[str, MeshDims]
    # Only an answer with a cost lists them.
    exchanges: tuple[Exchange, ...] = ()

    def tensors(self) -> list[Placed]:
        return [tensor for tensor in self.inputs + self.outputs if tensor]

    def without_unit_dims(self, mesh: Mesh) -> Hashable:
        """Equal for answers that differ only along mesh dims of size 1."""
        placements = (t and t.placement.without_unit_dims(mesh) for t in self.inputs + self.outputs)
        owed = (
            (kind, tuple(d for d in dims if mesh[d] > 1)) for kind, dims in self.obligations.items()
        )
        return tuple(placements), frozenset((kind, dims) for kind, dims in owed if dims)


@functools.cache
def encode_placement(placement: Placement) -> placement_pb2.TensorDistAttr:
    """The message is shared between callers: copy it, never change it."""
    message = placement_pb2.TensorDistAttr()
    if any(len(cuts) > 1 for cuts in placement.cuts):
        for cuts in placement.cuts:
            message.multi_dims_mapping.add(mesh_dims=cuts)
    else:
        message.dims_mapping.extend(cuts[0] if cuts else -1 for cuts in placement.cuts)
    for mesh_dim, kind in placement.partial:
        message.partial.add(mesh_dim=mesh_dim, reduce=kind)
    return message


def encode_tensor(tensor: Placed) -> placement_pb2.TensorSpec:
    dist_attr = encode_placement(tensor.placement)
    return placement_pb2.TensorSpec(shape=tensor.shape, dtype=tensor.dtype, dist_attr=dist_attr)


def decode_placement(spec: placement_pb2.TensorSpec) -> Placement:
    """Reads any form that a request may use."""
    message = spec.dist_attr
    if message.multi_dims_mapping:
        cuts = tuple(tuple(dim.mesh_dims) for dim in message.multi_dims_mapping)
    elif message.dims_mapping:
        cuts = tuple(() if d == -1 else (d,) for d in message.dims_mapping)
    else:
        cuts = ((),) * len(spec.shape)
    partial = [(p.mesh_dim, _KIND_NAMES[p.reduce] if p.reduce else "SUM") for p in message.partial]
    return Placement(cuts, tuple(sorted(partial)))


def decode_answer(
    response: inference_pb2.InferSpmdResponse | inference_pb2.Strategy, mesh: Mesh
) -> Answer:
    """Raises WrongAnswerError if the response is not well formed."""
    return Answer(
        _decode_tensors("inputs", response.inputs, mesh),
        _decode_tensors("outputs", response.outputs, mesh),
        _decode_obligations(response.obligations, mesh),
        tuple(
            Exchange(_OBLIGATION_NAMES[owed.kind], _STEP_NAMES[sent.kind], sent.what, sent.bytes)
            for owed in response.obligations
            for sent in owed.exchanges
        ),
    )


def _decode_tensors(
    field: str, specs: Iterable[placement_pb2.TensorSpec], mesh: Mesh
) -> tuple[Placed | None, ...]:
    tensors = []
    for position, spec in enumerate(specs):
        try:
            tensors.append(decode_tensor(spec, mesh))
        except WrongAnswerError as error:
            raise WrongAnswerError(f"{field}[{position}]: {error}") from None
    return tuple(tensors)


def decode_tensor(spec: placement_pb2.TensorSpec, mesh: Mesh) -> Placed | None:
    """Raises WrongAnswerError if a response's tensor is not well formed."""
    return _decode_tensor(spec.SerializeToString(), mesh)


# Answers for one call repeat most of their tensors.
@functools.lru_cache(maxsize=1024)
def _decode_tensor(serialized: bytes, mesh: Mesh) -> Placed | None:
    spec = placement_pb2.TensorSpec.FromString(serialized)
    if spec.absent:
        if spec != placement_pb2.TensorSpec(absent=True):
            raise WrongAnswerError("an absent tensor has other fields set")
        return None
    placement = decode_placement(spec)
    used = placement.used_dims()
    kinds = {kind for _, kind in placement.partial}
    if len(placement.cuts) != len(spec.shape):
        raise WrongAnswerError("the mapping's rank is not the shape's")
    if len(set(used)) != len(used) or not all(0 <= d < len(mesh) for d in used):
        raise WrongAnswerError(f"mesh dims {used} repeat or are out of range")
    if len(kinds) > 1 and kinds != {"SUM", "AVG"}:
        raise WrongAnswerError(f"partial kinds {sorted(kinds)} are mixed")
    if not kinds.issubset(partials.kinds_for(spec.dtype)):
        raise WrongAnswerError(f"a {spec.dtype} tensor cannot be partial {sorted(kinds)}")
    if spec.dist_attr != encode_placement(placement):
        raise WrongAnswerError("the dist attr is not in the form that responses use")
    return Placed(tuple(spec.shape), spec.dtype, placement)


def _decode_obligations(
    obligations: Iterable[inference_pb2.Obligation], mesh: Mesh
) -> dict[str, MeshDims]:
    owed: dict[str, MeshDims] = {}
    for obligation in obligations:
        kind, mesh_dims = _OBLIGATION_NAMES[obligation.kind], tuple(obligation.mesh_dims)
        if not obligation.kind or kind in owed:
            raise WrongAnswerError(f"obligation {kind} is unspecified or repeated")
        if mesh_dims != tuple(d for d in range(len(mesh)) if d in mesh_dims):
            raise WrongAnswerError(f"{kind}: {mesh_dims} are not ascending dims of the mesh")
        if not mesh_dims and kind != "DISTINCT_SEEDS":
            raise WrongAnswerError(f"{kind} names no mesh dim")
        owed[kind] = mesh_dims
    return owed
