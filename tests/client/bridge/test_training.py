"""Whole models, trained on four processes under plans that really cut."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from shardplan.torch import parallelize
from tests.client.bridge import zoo
from tests.client.bridge.meshes import device_mesh
from tests.client.bridge.traffic import Traffic
from tests.client.bridge.training import adamw, check_training, gradients_of, loss_of, plan_of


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


class Vocabulary(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(1024, 4, padding_idx=700), nn.Linear(4, 1024)

    def forward(self, tokens, labels):
        return functional.cross_entropy(self.head(self.embedding(tokens)), labels, ignore_index=700)


def tokens_with_padding():
    tokens = torch.randint(1024, (2, 3))
    tokens[0, 0] = tokens[1, 1] = 700
    return tuple(tokens), {}


def test_a_cut_vocabulary_meets_its_obligations(client, pool):
    case = zoo.Case(Vocabulary, tokens_with_padding)
    plan = plan_of(client, case, (2, 2), pins={"*.weight": [[1, 0], None]})
    owed = {obligation.kind for node in plan.nodes for obligation in node.strategy.obligations}
    assert owed >= {"mask_lookup", "kernel_communicates"}
    check_training(pool, case, plan)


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
