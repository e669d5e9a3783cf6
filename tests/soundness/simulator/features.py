"""Names what an executed answer put to the test, so that a run can show that it was not vacuous."""

from tests.soundness.simulator import partials
from tests.soundness.simulator.answer import Answer
from tests.soundness.simulator.layout import UNKNOWN_SIZE, Mesh, spans

CUT = "cut"
OBLIGATIONS = (
    "MASK_LOOKUP",
    "DISTINCT_SEEDS",
    "KERNEL_COMMUNICATES",
    "GLOBAL_COUNT",
    "LOCAL_SHAPE",
)
ALL_FEATURES = (
    CUT,
    "cut in reverse",
    "uneven shards",
    "empty shard",
    "several cuts on a dim",
    "unknown size cut",
    "cut on a mesh with a dim of size 1",
    "size-1 dim",
    "scalar",
    "SUM with AVG",
    *(f"{side} {kind}" for side in ("input", "output") for kind in partials.KINDS),
    *OBLIGATIONS,
)


def features_of(answer: Answer, mesh: Mesh, is_reverse: bool) -> set[str]:
    found = {kind for kind, dims in answer.obligations.items() if any(mesh[d] > 1 for d in dims)}
    for side, tensors in (("input", answer.inputs), ("output", answer.outputs)):
        for tensor in filter(None, tensors):
            kinds = {kind for d, kind in tensor.placement.partial if mesh[d] > 1}
            found.update(f"{side} {kind}" for kind in kinds)
            if len(kinds) > 1:
                found.add("SUM with AVG")
            if not tensor.shape:
                found.add("scalar")
            for size, cuts in zip(tensor.shape, tensor.placement.cuts, strict=True):
                if size == 1:
                    found.add("size-1 dim")
                if cuts:
                    found.update(_cut_features(size, tuple(d for d in cuts if mesh[d] > 1), mesh))
    if CUT in found and is_reverse:
        found.add("cut in reverse")
    if CUT in found and 1 in mesh:
        found.add("cut on a mesh with a dim of size 1")
    return found


def _cut_features(size: int, cuts: tuple[int, ...], mesh: Mesh) -> list[str]:
    if not cuts:
        return []
    found = [CUT, "several cuts on a dim"] if len(cuts) > 1 else [CUT]
    if size == UNKNOWN_SIZE:
        return [*found, "unknown size cut"]
    lengths = {part.stop - part.start for part in spans(size, cuts, mesh)}
    if len(lengths) > 1:
        found.append("empty shard" if 0 in lengths else "uneven shards")
    return found
