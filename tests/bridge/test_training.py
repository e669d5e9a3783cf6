"""Whole models, trained on four processes under plans that really cut."""

import pytest

from tests.bridge import zoo
from tests.bridge.training import check_training, plan_of


def cutting_dims(tensors):
    return {dim for tensor in tensors if tensor for dims in tensor.cuts for dim in dims}


@pytest.mark.parametrize("mesh_shape", [(4,), (2, 2)], ids=["4", "2x2"])
@pytest.mark.parametrize("name", zoo.CASES)
def test_training_matches_one_process(client, pool, name, mesh_shape):
    plan = plan_of(client, name, mesh_shape)
    every_dim = set(range(len(mesh_shape)))
    assert cutting_dims(given.tensor for given in plan.inputs if given.parameter) == every_dim
    assert cutting_dims(t for node in plan.nodes for t in node.strategy.outputs) == every_dim
    assert plan.cost.bytes_sent > 0
    check_training(pool, name, plan)
