"""Scattering and gathering, on which every other check rests."""

import numpy as np
import pytest

from tests.soundness.simulator import partials
from tests.soundness.simulator.layout import Placement
from tests.soundness.simulator.shards import gather, scatter


@pytest.mark.parametrize(
    ("size", "mesh", "cuts", "want"),
    [
        (10, (4,), (0,), [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]),
        (10, (2, 2), (0, 1), [[0, 1, 2], [3, 4], [5, 6, 7], [8, 9]]),
        (10, (2, 2), (1, 0), [[0, 1, 2], [5, 6, 7], [3, 4], [8, 9]]),
        (5, (4,), (0,), [[0, 1], [2, 3], [4], []]),
        (2, (2, 2), (1,), [[0], [1], [0], [1]]),
    ],
)
def test_cuts_make_nested_ceil_chunks(size, mesh, cuts, want):
    shards = scatter(np.arange(size), Placement((cuts,)), mesh, np.random.default_rng(0))
    assert [shard.tolist() for shard in shards] == want


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [(dtype, kind) for dtype in ("float64", "int64", "bool") for kind in partials.kinds_for(dtype)],
)
def test_partials_are_unequal_terms_that_combine_to_the_value(dtype, kind):
    rng = np.random.default_rng(0)
    value = rng.integers(-1, 2, (7, 20)).astype(dtype)
    mesh, placement = (3, 2, 2), Placement(((1,), ()), ((0, kind), (2, kind)))
    shards = scatter(value, placement, mesh, rng)

    terms_of_first_block = [shards[rank] for rank in (0, 1, 4, 5, 8, 9)]
    assert len({term.tobytes() for term in [value[:4], *terms_of_first_block]}) == 7
    np.testing.assert_allclose(gather(shards, value.shape, placement, mesh), value, atol=1e-12)
