"""The gradients of float32 weights that a model reads in 16 bits are summed in float32."""

import pytest
import torch
from torch import nn

import shardplan.torch
from tests.client.bridge import zoo
from tests.client.bridge.meshes import device_mesh
from tests.client.bridge.traffic import Traffic
from tests.client.bridge.training import AGREEMENT_BYTES, gradients_of, whole

# Each rank's share of every element of the gradient. The shares and their sum fit the dtype, but
# the sum of the first two does not.
SHARES = {torch.bfloat16: [256, 1, 1, -256], torch.float16: [40960, 40960, -40960, -39936]}
SLOW = {"flops_per_second": 1e6}


class Autocast(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.weight = dtype, nn.Parameter(torch.zeros(64, 8))

    def forward(self, x):
        with torch.autocast(x.device.type, self.dtype):
            return nn.functional.linear(x, self.weight).float().sum()


class Rearranged(Autocast):
    def forward(self, x):
        weight = self.weight.to(self.dtype).view(8, 8, 8).permute(2, 0, 1).reshape(8, 64)
        return (x.to(self.dtype) @ weight).float().sum()


def batch(dtype):
    x = torch.zeros(256, 8)
    x[::64] = torch.tensor(SHARES[dtype])[:, None]
    return x


def gradient_of_weight(kind, dtype, plan):
    model = shardplan.torch.parallelize(kind(dtype), plan, device_mesh(plan.mesh.shape))
    model(batch(dtype)).backward()
    return whole(model.weight.grad)


def assert_exact(pool, kind, dtype, plan):
    for gradient in pool.run(gradient_of_weight, kind, dtype, plan):
        assert gradient.dtype == torch.float32
        assert gradient.unique().tolist() == [sum(SHARES[dtype])]


@pytest.mark.parametrize("dtype", SHARES, ids=str)
@pytest.mark.parametrize("kind", [Autocast, Rearranged])
def test_shares_are_summed_exactly(client, pool, kind, dtype):
    options = {"training": True, "cluster": SLOW, "pins": {"x": [0, None], "weight": None}}
    plan = shardplan.torch.plan(client, kind(dtype), batch(dtype), mesh=4, **options)
    assert_exact(pool, kind, dtype, plan)


class Twice(Rearranged):
    """Its two readers' gradients meet in a sum that the dtype cannot hold."""

    def forward(self, x):
        weight = self.weight.to(self.dtype).view(8, 8, 8).permute(2, 0, 1).reshape(8, 64)
        x = x.to(self.dtype)
        return (x @ weight).float().sum() + (x.flip(1) @ weight).float().sum()


def test_ops_between_the_cast_and_its_readers_round_nothing(client, pool):
    dtype = torch.float16
    options = {"training": True, "cluster": SLOW, "pins": {"x": [0, None], "weight": None}}
    plan = shardplan.torch.plan(client, Twice(dtype), batch(dtype), mesh=4, **options)
    for gradient in pool.run(gradient_of_weight, Twice, dtype, plan):
        assert gradient.unique().tolist() == [2 * sum(SHARES[dtype])]


class AutocastLlama(nn.Module):
    def __init__(self, **sizes):
        super().__init__()
        self.llama = zoo.llama(**sizes)

    def forward(self, **batch):
        with torch.autocast(batch["input_ids"].device.type, torch.bfloat16):
            return self.llama(**batch).loss


LLAMA = zoo.Case(AutocastLlama, zoo.text)


def llama_step(plan):
    model = shardplan.torch.parallelize(LLAMA.model(), plan, device_mesh(plan.mesh.shape))
    with Traffic() as traffic:
        model(**LLAMA.batch(0)[1]).backward()
    return gradients_of(model), traffic.bytes_sent - AGREEMENT_BYTES


def test_a_llama_under_autocast_sends_what_was_planned(client, pool):
    cluster = zoo.slow_cluster((2, 2))
    plan = shardplan.torch.plan(client, *LLAMA.build(), mesh=(2, 2), training=True, cluster=cluster)
    alone = LLAMA.model()
    alone(**LLAMA.batch(0)[1]).backward()
    gradients, sent = zip(*pool.run(llama_step, plan), strict=True)
    assert max(sent) == pytest.approx(plan.cost.bytes_sent, rel=0.05)
    for name, expected in gradients_of(alone).items():
        assert gradients[0][name].dtype == torch.float32
        assert (gradients[0][name] - expected).norm() < 0.03 * expected.norm(), name
