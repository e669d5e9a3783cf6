"""The check of the solver's answers."""

import pytest

from tests.bench.iopddl import Instance

# The second node starts as the first ends, and the third overlaps both.
INSTANCE = Instance(
    node_costs=[[1, 2], [10, 20, 30], [100, 200]],
    usages=[[5, 1], [5, 1, 6], [5, 0]],
    intervals=[[0, 2], [2, 4], [1, 3]],
    edges=[[1, 0]],
    edge_costs=[[1000, 2000, 3000, 4000, 5000, 10**19]],
    usage_limit=10,
)


@pytest.mark.parametrize(
    ("choices", "cost"), [([0, 0, 0], 1111), ([0, 1, 0], 3121), ([1, 2, 1], 10**19 + 232)]
)
def test_cost_sums_nodes_and_edges(choices, cost):
    assert INSTANCE.checked_cost(choices) == cost


@pytest.mark.parametrize(
    ("choices", "words"),
    [([0, 2, 0], "uses 11"), ([0, 0], "each node"), ([2, 0, 0], "each"), ([0, -1, 1], "each")],
)
def test_answer_that_breaks_the_rules_is_refused(choices, words):
    with pytest.raises(RuntimeError, match=words):
        INSTANCE.checked_cost(choices)
