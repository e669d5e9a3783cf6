"""The kernels that trade queries or tokens with their peers, beside one process."""

import itertools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

from shardplan.torch._lowering.balanced_attention import attend_balanced
from shardplan.torch._lowering.expert_kernel import run_experts
from shardplan.torch._lowering.expert_routes import Routes
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.peers import GroupPeers
from shardplan.torch._sharding import Sharding, shard_of
from tests.client.bridge import fake_cuda
from tests.client.bridge.memory import Memory
from tests.client.bridge.meshes import device_mesh

SHUFFLED = (2, 0, 3, 1)  # The order of a process group is then not the mesh's.


def placed(grid, tensor, axis=0, dims=()):
    cuts = tuple(dims if at == axis else () for at in range(tensor.ndim))
    return Sharding(grid.shape, tuple(tensor.shape), tensor.dtype, cuts)


def own_part(grid, tensor, sharding):
    return shard_of(tensor.detach(), sharding.block(grid.coordinate)).to(grid.device, copy=True)


def joined(grid, shard, sharding):
    """The sum of what all processes hold."""
    whole = shard.new_zeros(sharding.shape, dtype=torch.float64)
    shard_of(whole, sharding.block(grid.coordinate)).copy_(shard.detach())
    return grid.everyone.all_reduce(whole, "sum").cpu()


def run_cut(grid, kernel, operands, shardings, seed):
    """The whole result, which is cut as the first operand is, and the whole gradients."""
    shards = [
        own_part(grid, x, sharding).requires_grad_(x.requires_grad)
        for x, sharding in zip(operands, shardings, strict=True)
    ]
    result = kernel(*shards)
    like_first = Sharding(grid.shape, tuple(seed.shape), seed.dtype, shardings[0].cuts)
    result.backward(own_part(grid, seed, like_first))
    trained = [(x.grad, at) for x, at in zip(shards, shardings, strict=True) if x.requires_grad]
    return [joined(grid, *pair) for pair in ((result, like_first), *trained)]


def run_whole(function, operands, seed):
    wide = [x.double() if x.is_floating_point() else x for x in operands]
    result = function(*wide)
    trained = [x for x in wide if x.requires_grad]
    return [result, *torch.autograd.grad(result, trained, seed.double(), materialize_grads=True)]


def assert_close(actual, expected, dtype):
    tolerance = 0.03 if dtype == torch.bfloat16 else 1e-5
    for got, wanted in zip(actual, expected, strict=True):
        scale = max(wanted.abs().max().item(), 1)
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * scale)


def balanced(grid, dims, operands, seed, dropout=0.0, scale=None):
    q, k, v = operands
    shardings = [placed(grid, q, 2, dims), placed(grid, k), placed(grid, v)]
    peers = GroupPeers(grid, dims, shardings)
    return run_cut(
        grid, lambda *x: attend_balanced(peers, *x, dropout, scale), operands, shardings, seed
    )


def heads(dtype, key_heads=2, value_width=8, length=144, width=8):
    """A chunk has more queries than one band of the plain kernel."""
    torch.manual_seed(0)
    shapes = (4, length, width), (key_heads, length, width), (key_heads, length, value_width)
    operands = [torch.randn(2, *shape, dtype=dtype, requires_grad=True) for shape in shapes]
    return operands, torch.randn(2, 4, length, value_width, dtype=dtype)


def _attention_matches(shape, ranks, dims):
    grid = Grid(device_mesh(shape, ranks))
    dtypes = torch.float32, torch.bfloat16
    for dtype, key_heads, value_width in itertools.product(dtypes, (4, 2), (8, 3)):
        operands, seed = heads(dtype, key_heads, value_width)
        scale = 0.2 if key_heads == 2 else None
        if key_heads == 4:  # Fused kernels misread a last dim that is not dense.
            operands = [x.mT.contiguous().mT for x in operands]

        def whole(*x, scale=scale):
            return functional.scaled_dot_product_attention(
                *x, is_causal=True, scale=scale, enable_gqa=True
            )

        got = balanced(grid, dims, operands, seed, scale=scale)
        assert_close(got, run_whole(whole, operands, seed), dtype)


@pytest.mark.parametrize(
    "shape, ranks, dims", [((4,), None, (0,)), ((2, 2), SHUFFLED, (1, 0))], ids=["line", "shuffled"]
)
def test_balanced_attention_matches_one_process(pool, shape, ranks, dims):
    pool.run(_attention_matches, shape, ranks, dims)


def _dropout_is_repeated(dtype):
    """With the identity for values, the result shows the mask."""
    grid = Grid(device_mesh((4,)))
    (q, k, _), seed = heads(dtype, width=144, value_width=144)
    operands = q, k, torch.eye(144, dtype=dtype).repeat(2, 2, 1, 1).requires_grad_()
    got = balanced(grid, (0,), operands, seed, dropout=0.25)
    kept, seen = got[0] != 0, torch.ones(144, 144, dtype=torch.bool).tril()
    assert kept[..., seen].float().mean().item() == pytest.approx(0.75, abs=0.02)

    def whole(q, k, v):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        weights = (q @ k.mT / 144**0.5).masked_fill(~seen, -torch.inf).softmax(3)
        return (weights * kept / 0.75) @ v

    assert_close(got, run_whole(whole, operands, seed), dtype)


# On a GPU the two take different kernels.
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_balanced_attention_drops_the_same_weights_in_both_passes(pool, dtype):
    pool.run(_dropout_is_repeated, dtype)


def _peak_of_attention(length, dropout):
    operands, seed = heads(torch.float32, length=length)
    with Memory() as memory:
        balanced(Grid(device_mesh((4,))), (0,), operands, seed, dropout)
    return memory.peak


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_the_memory_of_balanced_attention_grows_as_its_length(pool, dropout):
    short, long = (max(pool.run(_peak_of_attention, n, dropout)) for n in (256, 1024))
    assert long < 4.2 * short


@pytest.mark.parametrize("dtype, kernel", [(torch.bfloat16, "flash"), (torch.float32, "efficient")])
def test_balanced_attention_runs_on_fake_gpus(dtype, kernel):
    with fake_cuda.one_rank_of_four() as grid, FakeTensorMode(), fake_cuda.Ops() as ops:
        q = torch.empty(2, 4, 36, 8, dtype=dtype, device="cuda", requires_grad=True)
        k, v = (q.new_empty(2, 2, 144, 8, requires_grad=True) for _ in range(2))
        whole = Sharding(grid.shape, (2, 4, 144, 8), dtype, ((), (), (0, 1), ()))
        out = attend_balanced(GroupPeers(grid, (0, 1), [whole]), q, k, v, 0.1, None)
        gradients = torch.autograd.grad(out, [q, k, v], [torch.empty_like(out)])
    for got, like in zip((out, *gradients), (q, q, k, v), strict=True):
        assert (got.shape, got.dtype, got.device) == (like.shape, like.dtype, like.device)
    # Of 8 chunks this process has the third and the sixth, and no other has more blocks.
    name = f"_scaled_dot_product_{kernel}_attention"
    assert ops.counts[name] == ops.counts[f"{name}_backward"] == 3 + 6


def gated(rows):
    gate, value = rows.chunk(2, -1)
    return functional.silu(gate) * value


def dense_experts(x, up, down, weights, up_bias, down_bias, ids):
    rows = gated(x @ up + up_bias[:, None]) @ down + down_bias[:, None]
    shares = (ids == torch.arange(len(up))[:, None, None]) * weights
    return (rows * shares.sum(2, keepdim=True)).sum(0)


def mixture(ids, experts, dtype=torch.float32, frozen=(), features=6, width=4):
    torch.manual_seed(0)
    shapes = [(len(ids), features), (experts, features, 2 * width), (experts, width, features)]
    shapes += [ids.shape, (experts, 2 * width), (experts, features)]
    operands = [
        (torch.randn(shape, dtype=dtype) / 2).requires_grad_(slot not in frozen)
        for slot, shape in enumerate(shapes)
    ]
    return [*operands, ids], torch.randn(len(ids), features, dtype=dtype)


def routed_kernel(grid, operands, token_dims, expert_dims):
    dims = [token_dims if slot in (0, 3, 6) else expert_dims for slot in range(7)]
    shardings = [placed(grid, x, 0, cuts) for x, cuts in zip(operands, dims, strict=True)]
    peers = GroupPeers(grid, tuple({*token_dims} & {*expert_dims}), shardings)

    def kernel(*shards):
        routes = Routes(shards[-1], shardings[1].block(grid.coordinate), peers)
        return run_experts(gated, routes, *shards[:-1])

    return kernel, shardings


def _experts_match(shape, ranks, token_dims, expert_dims):
    grid = Grid(device_mesh(shape, ranks))
    torch.manual_seed(0)
    spread = torch.rand(23, 8).topk(2).indices
    for ids, experts, options in (
        (spread, 8, {}),
        (spread, 8, {"dtype": torch.bfloat16}),
        (spread, 8, {"frozen": (1, 2, 4, 5)}),
        (spread, 8, {"frozen": (0, 3)}),
        (spread - 1, 5, {}),  # Some routes lead nowhere, and a process has no experts.
        (spread[:2], 8, {}),  # Some have no tokens.
        (spread[:1] % 2, 2, {}),  # Some have neither.
        (torch.full((400, 1), 6), 8, {}),  # One expert takes its routes in turns.
    ):
        operands, seed = mixture(ids, experts, **options)
        kernel, shardings = routed_kernel(grid, operands, token_dims, expert_dims)
        got = run_cut(grid, kernel, operands, shardings, seed)
        assert_close(got, run_whole(dense_experts, operands, seed), seed.dtype)


@pytest.mark.parametrize(
    "shape, ranks, token_dims, expert_dims",
    [
        ((4,), None, (0,), (0,)),
        ((2, 2), SHUFFLED, (0, 1), (1, 0)),
        ((2, 2), SHUFFLED, (0,), (0, 1)),
        ((2, 2), None, (0, 1), (1,)),
    ],
    ids=["line", "crossed", "one dim cuts only experts", "one dim cuts only tokens"],
)
def test_routed_experts_match_one_process(pool, shape, ranks, token_dims, expert_dims):
    pool.run(_experts_match, shape, ranks, token_dims, expert_dims)


def _held_by_experts(ids):
    """Between the passes, and at most."""
    grid = Grid(device_mesh((4,)))
    operands, _ = mixture(ids, 4, features=2, width=128)
    kernel, shardings = routed_kernel(grid, operands, (0,), (0,))
    shards = [own_part(grid, *pair) for pair in zip(operands, shardings, strict=True)]
    shards[0].requires_grad_()
    with Memory() as memory:
        y = kernel(*shards)
        between = memory.now
        y.sum().backward()
    return between, memory.peak


def test_an_expert_that_gets_every_token_holds_little_more_than_its_share(pool):
    even = pool.run(_held_by_experts, torch.arange(1024)[:, None] % 4)
    skewed = pool.run(_held_by_experts, torch.zeros(1024, 1, dtype=torch.int64))
    assert max(x for x, _ in skewed) < 1.1 * max(x for x, _ in even)
    assert max(x for _, x in skewed) < 1.3 * max(x for _, x in even)
