"""Models that name their device, and kernels on GPUs: fake ones, and real ones with --gpu."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import shardplan.torch
from tests.client.bridge import fake_cuda, zoo
from tests.client.bridge.meshes import device_mesh, device_type
from tests.client.bridge.operators import Around
from tests.client.bridge.traces import trace
from tests.client.bridge.training import gradients_of, loss_of, parallel_model, plan_of

X = torch.linspace(-1, 1, 20).view(5, 4)


def _on_own_device(self, x):
    with torch.device(self.device):
        ones = torch.ones(4)
    moved = [torch.ones(4).to(self.device), x.to(device=self.device), x.to(self.device, x.dtype)]
    made = [torch.arange(4, device=self.device), torch.tensor(2.0, device=self.device), ones]
    return (self.linear(x) * sum(moved) * sum(made)).sum()


def _on_cuda(self, x):
    return _on_own_device(self, x.cuda().to(0).type(torch.cuda.FloatTensor))


@pytest.mark.parametrize(
    "body, device",
    [(_on_own_device, "meta"), (_on_own_device, torch.device("cuda", 1)), (_on_cuda, "cuda")],
)
def test_a_model_may_name_its_device(body, device):
    named, plain = Around(body), Around(_on_own_device)
    named.device, plain.device = device, "cpu"
    got, expected = (trace(model, (X,), {}, training=True) for model in (named, plain))
    assert got.digest == expected.digest
    assert [x.tolist() for x in got.constants.values()] == [
        x.tolist() for x in expected.constants.values()
    ]


class Autocasting(nn.Module):
    """By the CPU's rules, each norm gets bfloat16 input and float32 weights."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(8), nn.GroupNorm(2, 4), nn.BatchNorm1d(4)])
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return sum(norm(self.linear(x)).float().sin().mean() for norm in self.norms)


def signals():
    return (torch.randn(8, 4, 8),), {}


AUTOCASTING = zoo.Case(Autocasting, signals)
CASES = {name: case for name, case in zoo.CASES.items() if case.divides} | {"norms": AUTOCASTING}


class NoQuadraticAttention(TorchFunctionMode):
    """A fake GPU has only the math kernel, so this states when a real one would take that."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is functional.scaled_dot_product_attention and kwargs["enable_gqa"]:
            assert args[0].itemsize == 2 and args[3] is None
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", CASES)
def test_a_step_runs_on_fake_gpus(client, name):
    plan = plan_of(client, CASES[name], (2, 2))
    traced = trace(*CASES[name].build(), plan.options, training=True)
    with fake_cuda.one_rank_of_four() as grid, NoQuadraticAttention():
        results = fake_cuda.run_step(grid, plan, traced)
    assert len(results) == len(plan.outputs)
    for tensor, sharding in results:
        shape = sharding.block(grid.coordinate).shape
        assert (tensor.device.type, tensor.dtype, tensor.shape) == ("cuda", sharding.dtype, shape)


def autocast_step(address):
    """With a server, the model and its batch are planned on the ranks' own device."""
    model, (x,), _ = AUTOCASTING.build()
    if address:
        mesh, x = device_mesh((2, 2)), x.to(device_type())
        options = {"mesh": mesh, "training": True, "cluster": zoo.slow_cluster((2, 2))}
        with shardplan.Client(address) as client:
            plan = shardplan.torch.plan(client, model.to(device_type()), x, **options)
        shardplan.torch.parallelize(model, plan, mesh)
    model(x).backward()
    return gradients_of(model)


def test_norms_take_what_autocast_leaves(server_address, pool):
    got, *_ = pool.run(autocast_step, server_address)
    torch.testing.assert_close(got, autocast_step(None), rtol=0.05, atol=0.005)


LENGTH = 8192


def long_llama():
    return zoo.llama(hidden_size=256, max_position_embeddings=LENGTH)


def long_text():
    return zoo.text(batch=4, length=LENGTH)


LONG_LLAMA = zoo.Case(long_llama, long_text)


def peak_of_a_long_step(plan):
    model = parallel_model(LONG_LLAMA, plan)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss_of(model, LONG_LLAMA).backward()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
def test_grouped_attention_in_float32_holds_no_square_of_scores(client, pool):
    scores_bytes = 4 * LENGTH**2 * 4  # Of the four heads of one row, which is a rank's share.
    peaks = pool.run(peak_of_a_long_step, plan_of(client, LONG_LLAMA, (4,)))
    assert max(peaks) < scores_bytes / 2
