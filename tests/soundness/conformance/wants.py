"""Compares an answer with a case's `want`."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardplan.v1 import inference_pb2
from tests.soundness.simulator.answer import Answer, Placed, decode_placement
from tests.soundness.simulator.layout import Placement

Entry = Mapping[str, Any] | None


def _placement_entry(placement: Placement) -> dict[str, Any]:
    return {
        "dims": [list(cuts) for cuts in placement.cuts],
        "partial": {str(mesh_dim): kind for mesh_dim, kind in placement.partial},
    }


def _as_entry(tensor: Placed | None) -> dict[str, Any]:
    if tensor is None:
        return {"absent": True}
    return {"absent": False, "shape": list(tensor.shape), **_placement_entry(tensor.placement)}


def _side_differences(
    side: str, wanted: Sequence[Entry], tensors: Sequence[Placed | None]
) -> list[str]:
    if len(wanted) != len(tensors):
        return [f"got {len(tensors)} {side}, want {len(wanted)}"]
    return [
        f"{side}[{position}].{key}: got {_as_entry(tensor).get(key)}, want {value}"
        for position, (entry, tensor) in enumerate(zip(wanted, tensors, strict=True))
        for key, value in (entry or {}).items()
        if _as_entry(tensor).get(key) != value
    ]


def differences(want: Mapping[str, Any], answer: Answer) -> list[str]:
    """A null entry or a missing key is not compared."""
    return [
        difference
        for side, tensors in (("inputs", answer.inputs), ("outputs", answer.outputs))
        if want.get(side) is not None
        for difference in _side_differences(side, want[side], tensors)
    ]


def needless_moves(
    want: Mapping[str, Any], request: inference_pb2.InferSpmdRequest, answer: Answer
) -> list[int]:
    """The inputs that `want` leaves as they were given, but that the answer moves."""
    moved = []
    entries = want.get("inputs") or ()
    for position, (entry, spec, tensor) in enumerate(
        zip(entries, request.inputs, answer.inputs, strict=False)
    ):
        if entry and tensor:
            given = decode_placement(spec)
            is_left_alone = all(entry.get(k, v) == v for k, v in _placement_entry(given).items())
            if is_left_alone and tensor.placement != given:
                moved.append(position)
    return moved
