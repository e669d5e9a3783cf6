"""The cheapest reshards by a plain search over every placement and every step."""

import heapq
import itertools
from collections.abc import Iterator

from tests.soundness.simulator import partials
from tests.soundness.simulator.answer import Placed
from tests.soundness.simulator.costs import Cluster, step_cost
from tests.soundness.simulator.layout import Mesh, MeshDims, Placement, Shape
from tests.soundness.simulator.reshards import changed_roles

# Breaks ties towards fewer steps: above rounding errors, and below any real difference.
_SECONDS_PER_STEP = 1e-9


def _can_mix(partial: tuple[tuple[int, str], ...]) -> bool:
    kinds = {kind for _, kind in partial}
    return len(kinds) < 2 or kinds == {"SUM", "AVG"}


def all_placements(rank: int, dtype: str, mesh: Mesh) -> list[Placement]:
    placements = []
    for roles in itertools.product(
        [None, *range(rank), *partials.kinds_for(dtype)], repeat=len(mesh)
    ):
        partial = tuple((d, role) for d, role in enumerate(roles) if isinstance(role, str))
        if _can_mix(partial):
            cutting = [[d for d, role in enumerate(roles) if role == dim] for dim in range(rank)]
            orders = itertools.product(*map(itertools.permutations, cutting))
            placements += [Placement(cuts, partial) for cuts in orders]
    return placements


def _chunks(size: int, cuts: MeshDims, mesh: Mesh) -> list[int]:
    lengths = [size]
    for count in (mesh[d] for d in cuts):
        lengths = [
            max(0, min(-(-length // count), length + (-length // count) * piece))
            for length in lengths
            for piece in range(count)
        ]
    return lengths


def _step_between(
    a: Placement, b: Placement, shape: Shape, mesh: Mesh
) -> Iterator[tuple[str, MeshDims]]:
    """The kind and mesh dims of each single step that turns one placement into another."""
    if a.partial == b.partial and all(
        _chunks(size, old, mesh) == _chunks(size, new, mesh)
        for size, old, new in zip(shape, a.cuts, b.cuts, strict=True)
    ):
        yield "PERMUTE", changed_roles(a, b, mesh)

    changes = [(old, new) for old, new in zip(a.cuts, b.cuts, strict=True) if old != new]
    lost = [old[len(new) :] for old, new in changes if old[: len(new)] == new]
    gained = [new[len(old) :] for old, new in changes if new[: len(old)] == old]
    if len(lost) + len(gained) != len(changes):
        return
    reduced, made = (
        tuple(d for d, _ in sorted(set(x.partial) - set(y.partial))) for x, y in ((a, b), (b, a))
    )
    match len(lost), len(gained), bool(reduced), bool(made):
        case 1, 0, False, False:
            yield "ALL_GATHER", lost[0]
        case 0, 1, False, False:
            yield "SLICE", gained[0]
        case 1, 1, False, False if lost == gained:
            yield "ALL_TO_ALL", lost[0]
        case 0, 0, True, False:
            yield "ALL_REDUCE", reduced
        case 0, 1, True, False if set(reduced) == set(gained[0]):
            yield "REDUCE_SCATTER", gained[0]
        case 0, 0, False, True:
            yield "MAKE_PARTIAL", made


class ReshardSearch:
    """Shortest paths between the placements of one tensor."""

    def __init__(self, shape: Shape, dtype: str, mesh: Mesh, cluster: Cluster) -> None:
        self.placements = all_placements(len(shape), dtype, mesh)
        self._steps_from = {
            a: [
                (b, step_cost(kind, mesh_dims, Placed(shape, dtype, a), mesh, cluster).seconds)
                for b in self.placements
                for kind, mesh_dims in _step_between(a, b, shape, mesh)
            ]
            for a in self.placements
        }

    def cheapest_from(self, source: Placement) -> dict[Placement, tuple[float, int]]:
        """The seconds and the number of steps to every placement."""
        found: dict[Placement, tuple[float, int]] = {}
        queue = [(0.0, 0.0, 0, source)]
        while queue:
            _, seconds, steps, placement = heapq.heappop(queue)
            if placement not in found:
                found[placement] = seconds, steps
                for after, more in self._steps_from[placement]:
                    key = seconds + more + (steps + 1) * _SECONDS_PER_STEP
                    heapq.heappush(queue, (key, seconds + more, steps + 1, after))
        return found
