"""PlanReshard's steps, executed and priced, and compared with an exhaustive search."""

import collections
import random

import numpy as np
import pytest

from tests.soundness.simulator import notation
from tests.soundness.simulator.answer import Placed
from tests.soundness.simulator.collectives import Step
from tests.soundness.simulator.costs import Cluster, random_cluster
from tests.soundness.simulator.layout import WrongAnswerError
from tests.soundness.simulator.reshard_search import ReshardSearch
from tests.soundness.simulator.reshards import STEP_KINDS, check_steps, plan_reshard, read_reshard


def check_pairs(server, mesh, shape, dtype, sample=None):
    """Checks all pairs, or `sample` targets from each of `sample` sources. Counts the steps."""
    rng, values = random.Random(f"{mesh}{shape}{dtype}"), np.random.default_rng(0)
    cluster = random_cluster(mesh, rng)
    search = ReshardSearch(shape, dtype, mesh, cluster)

    def placements():
        if sample is None:
            return search.placements
        # Most placements are partial, and those are the easier ones.
        weights = [1 if placement.partial else 5 for placement in search.placements]
        return rng.choices(search.placements, weights, k=sample)

    kinds = collections.Counter()
    for source in placements():
        given, cheapest = Placed(shape, dtype, source), search.cheapest_from(source)
        for target in placements():
            reshard = plan_reshard(server.stub, given, target, mesh, cluster)
            try:
                steps, cost = read_reshard(reshard, given, target, mesh, cluster)
                check_steps(steps, given, mesh, values)
            except WrongAnswerError as error:
                pytest.fail(f"{source} to {target}: {error}\n{reshard}")
            assert (cost.seconds, len(steps)) == pytest.approx(cheapest[target]), (source, steps)
            kinds.update(step.kind for step in steps)
    return kinds


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
@pytest.mark.parametrize("shape", [(), (12,), (12, 12), (5, 7), (2, 1, 9), (0, 4)], ids=str)
@pytest.mark.parametrize("processes", [1, 2, 3, 4])
def test_all_pairs_on_a_line(server, processes, shape, dtype):
    assert check_pairs(server, (processes,), shape, dtype)


@pytest.mark.parametrize(
    ("mesh", "shape", "dtype"),
    [
        ((2, 2), (8, 4), "bfloat16"),
        ((2, 2), (5, 3), "bool"),
        ((2, 3), (6, 12), "int32"),
        ((3, 2), (10, 5), "float32"),
        ((2, 4), (9,), "float64"),
        ((1, 3), (4, 3), "int64"),
    ],
    ids=str,
)
def test_all_pairs_on_a_grid(server, mesh, shape, dtype):
    kinds = check_pairs(server, mesh, shape, dtype)
    if mesh == (2, 2):
        assert kinds.keys() == set(STEP_KINDS)


@pytest.mark.parametrize(
    ("mesh", "shape", "dtype"),
    [
        ((2, 2, 2), (8, 8), "float32"),
        ((2, 2, 2), (5, 3, 6), "int64"),
        ((2, 3, 2), (12, 7), "float16"),
        ((4, 2, 2), (16, 10), "int32"),
        ((2, 1, 2), (3, 4), "bool"),
    ],
    ids=str,
)
def test_a_sample_on_three_dims(server, mesh, shape, dtype):
    assert check_pairs(server, mesh, shape, dtype, sample=22).keys() == set(STEP_KINDS)


MESH = (2, 2)
VALUES, SHAPE = "values differ", "local shape"


def step(kind, mesh_dims, result, **dims):
    return Step(kind, mesh_dims, notation.placed(result).placement, **dims)


# Why: the given tensor, a right step, what makes it wrong, and the fault reported.
WRONG_STEPS = {
    "gathers an outer cut": (
        "8 [01]",
        step("ALL_GATHER", (1,), "8 [0]", gathered_dim=0),
        {"mesh_dims": (0,), "result": notation.placed("8 [1]").placement},
        VALUES,
    ),
    "gathers in another order": (
        "8 [10]",
        step("ALL_GATHER", (1, 0), "8", gathered_dim=0),
        {"mesh_dims": (0, 1)},
        VALUES,
    ),
    "gathers another dim": (
        "4x4 [0,-]",
        step("ALL_GATHER", (0,), "4x4", gathered_dim=0),
        {"gathered_dim": 1},
        SHAPE,
    ),
    "slices what needs reducing": (
        "6 SUM(0)",
        step("REDUCE_SCATTER", (0,), "6 [0]", scattered_dim=0),
        {"kind": "SLICE"},
        VALUES,
    ),
    "reduces too few mesh dims": (
        "6 SUM(0) AVG(1)",
        step("ALL_REDUCE", (0, 1), "6"),
        {"mesh_dims": (0,)},
        "copies along",
    ),
    "reduces copies": (
        "6 MAX(0)",
        step("ALL_REDUCE", (0,), "6"),
        {"mesh_dims": (0, 1)},
        "not all partial",
    ),
    "reorders the cuts that it moves": (
        "8x8 [01,-]",
        step("ALL_TO_ALL", (0, 1), "8x8 [-,01]", gathered_dim=0, scattered_dim=1),
        {"result": notation.placed("8x8 [-,10]").placement},
        VALUES,
    ),
    "permutes across groups": (
        "4x4 [0,1]",
        step("PERMUTE", (0, 1), "4x4 [1,0]"),
        {"mesh_dims": (0,)},
        "no shard of its group",
    ),
    "permutes into other chunks": (
        "4x4 [0,-]",
        step("PERMUTE", (0, 1), "4x4 [1,-]"),
        {"result": notation.placed("4x4 [-,1]").placement},
        "no shard of its group",
    ),
    "changes a partial's kind": (
        "6 AVG(0)",
        step("MAKE_PARTIAL", (1,), "6 AVG(0) SUM(1)"),
        {"mesh_dims": (0,), "result": notation.placed("6 SUM(0)").placement},
        VALUES,
    ),
}


@pytest.mark.parametrize("why", WRONG_STEPS)
def test_rejects_wrong_step(why):
    given, right, change, fault = WRONG_STEPS[why]
    given, rng = notation.placed(given), np.random.default_rng(0)
    check_steps([right], given, MESH, rng)
    with pytest.raises(WrongAnswerError, match=fault):
        check_steps([right._replace(**change)], given, MESH, rng)


@pytest.mark.parametrize(
    ("corrupt", "fault"),
    [
        (lambda r: r.steps.pop(), "the steps end at"),
        (lambda r: r.steps[0].ClearField("scattered_dim"), "states the tensor dims"),
        (lambda r: r.steps[0].mesh_dims.append(2), "dims of the mesh"),
        (lambda r: r.steps[-1].cost.ClearField("bytes_sent"), "has cost.bytes_sent"),
        (lambda r: r.cost.ClearField("collectives"), "the reshard has cost.collectives"),
        (lambda r: r.cost.ClearField("seconds"), "the reshard has cost.seconds"),
    ],
)
def test_rejects_corrupted_reshard(server, corrupt, fault):
    given, target = notation.placed("8x8 SUM(0)"), notation.placed("8x8 [1,-]").placement
    cluster = Cluster(links=[{"bytes_per_second": 10, "latency_seconds": 1}] * 2)
    reshard = plan_reshard(server.stub, given, target, MESH, cluster)
    read_reshard(reshard, given, target, MESH, cluster)
    corrupt(reshard)
    with pytest.raises(WrongAnswerError, match=fault):
        read_reshard(reshard, given, target, MESH, cluster)
