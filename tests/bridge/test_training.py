"""Whole models, trained on four processes under plans that really cut."""

import pytest
import torch

from shardplan.torch import parallelize
from tests.bridge import zoo
from tests.bridge.meshes import device_mesh
from tests.bridge.traffic import Traffic
from tests.bridge.training import adamw, check_training, gradients_of, loss_of, plan_of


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


def bfloat16_llama():
    return zoo.llama().bfloat16()


BFLOAT16_LLAMA = zoo.Case(bfloat16_llama, zoo.text)


def bfloat16_step(plan):
    model = parallelize(BFLOAT16_LLAMA.model(), plan, device_mesh(plan.mesh.shape))
    with Traffic() as traffic:
        loss = loss_of(model, BFLOAT16_LLAMA)
        loss.backward()
    adamw(model).step()
    return loss.item(), gradients_of(model), traffic.bytes_sent


def test_bfloat16_stays_within_its_rounding(client, pool):
    plan = plan_of(client, BFLOAT16_LLAMA, (2, 2))
    exact = BFLOAT16_LLAMA.model().float()
    exact_loss = loss_of(exact, BFLOAT16_LLAMA)
    exact_loss.backward()
    losses, gradients, sent = zip(*pool.run(bfloat16_step, plan), strict=True)
    assert losses == pytest.approx([exact_loss.item()] * 4, rel=1e-3)
    assert max(sent) == pytest.approx(plan.cost.bytes_sent, rel=0.05)
    for name, expected in gradients_of(exact).items():
        assert gradients[0][name].dtype == torch.bfloat16
        assert (gradients[0][name] - expected).norm() < 0.03 * expected.norm(), name
