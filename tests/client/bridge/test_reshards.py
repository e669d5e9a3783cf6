"""The server's reshards, run as real collectives and compared with the simulator's steps."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset

from shardplan import Mesh, Tensor
from shardplan.torch._runtime.dtensors import placements
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.reshards import moves
from shardplan.torch._sharding import Sharding
from tests.client.bridge.meshes import device_mesh
from tests.client.bridge.pool import Pool
from tests.client.bridge.traffic import Traffic
from tests.soundness.simulator.layout import Placement, blocks, processes
from tests.soundness.simulator.shards import gather, scatter

ALL_KINDS = {
    "all_gather", "all_reduce", "all_to_all", "make_partial", "permute", "reduce_scatter", "slice"
}  # fmt: skip
EVEN, UNEVEN, WITH_EMPTY = (8, 16), (7, 10), (3, 1)


def all_placements(mesh_shape, shape, reduce="sum", dtype="float64"):
    """Each mesh dim cuts the rows, cuts the columns, is partial or copies; in every order."""
    found = set()
    for order in itertools.permutations(range(len(mesh_shape))):
        for roles in itertools.product(range(4), repeat=len(order)):
            rows, columns, partial = ([d for d in order if roles[d] == role] for role in range(3))
            found.add(Tensor(shape, [rows, columns], dict.fromkeys(partial, reduce), dtype))
    return sorted(found, key=repr)


def simulated(tensor):
    return Placement(tensor.cuts, tuple((dim, kind.upper()) for dim, kind in tensor.partial))


def run_reshards(mesh_shape, ranks, jobs, scatters_natively):
    mesh = device_mesh(mesh_shape, ranks)
    if mesh.get_coordinate() is None:
        return None
    grid, results = Grid(mesh), []
    position = processes(mesh_shape).index(grid.coordinate)
    for source, steps, shards in jobs:
        sharding = Sharding.of(source, Mesh(mesh_shape))
        given = torch.tensor(shards[position]).to(sharding.dtype).to(grid.device)
        shard, kept = given, given.clone()
        for step in steps:
            if step.kind == "reduce_scatter":
                grid.group(step.mesh_dims).scatters_natively = scatters_natively
        steps = moves(grid, Mesh(mesh_shape), sharding, steps)
        with Traffic() as traffic:
            for move in steps:
                shard = move(shard)
        assert shard.dtype == sharding.dtype and shard.is_contiguous()
        assert given.view(-1).tolist() == kept.view(-1).tolist()
        wide = shard if shard.dtype == torch.bool else shard.double()
        results.append((wide.cpu().numpy(), traffic.bytes_sent))
    return position, results


def check_reshards(client, pool, mesh_shape, pairs, *, ranks=None, scatters_natively=False):
    """Returns each reshard, with the most bytes that any process sent for it."""
    rng, jobs, wholes, reshards = np.random.default_rng(0), [], [], []
    for source, target in pairs:
        reshards.append(client.plan_reshard(Mesh(mesh_shape), source, target))
        # Small integers are exact in every dtype.
        whole = rng.integers(4, 8, source.shape)
        kinds = {kind for _, kind in source.partial}
        if source.dtype == "bool":
            whole = whole > 5
        elif source.dtype == "float64" or "avg" in kinds:
            whole = whole.astype(float)
        wholes.append(whole)
        jobs.append(
            (source, reshards[-1].steps, scatter(whole, simulated(source), mesh_shape, rng))
        )
    replies = pool.run(run_reshards, mesh_shape, ranks, jobs, scatters_natively)
    by_process = [results for _, results in sorted(filter(None, replies), key=lambda r: r[0])]
    most_sent = []
    for index, ((source, target), whole) in enumerate(zip(pairs, wholes, strict=True)):
        shards, sent = zip(*(results[index] for results in by_process), strict=True)
        actual = gather(list(shards), target.shape, simulated(target), mesh_shape)
        np.testing.assert_allclose(actual, whole, err_msg=f"{source} to {target}")
        most_sent.append(max(sent))
    return list(zip(reshards, most_sent, strict=True))


def all_pairs(*args, **kwargs):
    return list(itertools.permutations(all_placements(*args, **kwargs), 2))


def kinds_in(results):
    return {step.kind for reshard, _ in results for step in reshard.steps}


def test_every_reshard_of_even_shards_sends_what_it_costs(client, pool):
    results = check_reshards(client, pool, (2, 2), all_pairs((2, 2), EVEN))
    assert kinds_in(results) == ALL_KINDS
    assert any(len(step.mesh_dims) == 2 for reshard, _ in results for step in reshard.steps)
    for reshard, sent in results:
        assert sent == reshard.cost.bytes_sent, reshard


@pytest.mark.parametrize("scatters_natively", [False, True])
@pytest.mark.parametrize("shape", [UNEVEN, WITH_EMPTY])
@pytest.mark.parametrize("mesh_shape", [(4,), (2, 2)])
def test_uneven_and_empty_shards(client, pool, mesh_shape, shape, scatters_natively):
    pairs = all_pairs(mesh_shape, shape)
    if scatters_natively:  # Only a reduction depends on it.
        pairs = [(source, target) for source, target in pairs if source.partial]
    results = check_reshards(client, pool, mesh_shape, pairs, scatters_natively=scatters_natively)
    assert "reduce_scatter" in kinds_in(results)


@pytest.mark.parametrize(
    "mesh_shape, ranks",
    [((2, 2), (3, 1, 0, 2)), ((4,), (2, 0, 3, 1)), ((3,), (3, 0, 2)), ((1, 4), None)],
    ids=["permuted 2x2", "permuted 4", "part of the world", "a dim of size 1"],
)
def test_odd_meshes(client, pool, mesh_shape, ranks):
    results = check_reshards(client, pool, mesh_shape, all_pairs(mesh_shape, UNEVEN), ranks=ranks)
    assert kinds_in(results) >= ALL_KINDS - {"permute"}


def test_groups_that_the_device_mesh_lacks(client):
    """Some of a mesh's dims together, and a whole mesh that is not the whole world."""
    pool = Pool(8)
    try:
        pairs = random.Random(0).sample(all_pairs((2, 2, 2), UNEVEN), 60)
        results = check_reshards(client, pool, (2, 2, 2), pairs)
        assert any(len(s.mesh_dims) == 2 and s.cost.bytes_sent for r, _ in results for s in r.steps)
        pair = Tensor(UNEVEN, partial={0: "sum", 1: "sum"}), Tensor(UNEVEN, [[1, 0], None])
        ((reshard, _),) = check_reshards(client, pool, (2, 2), [pair], ranks=(1, 3, 4, 6))
        assert reshard.steps[0].mesh_dims == (1, 0)
    finally:
        pool.close()


@pytest.mark.parametrize(
    "dtype, kinds",
    [
        ("float64", "avg max min prod"),
        ("bool", "sum prod any all"),
        ("bfloat16", "sum max"),
        ("float16", "sum"),
        ("float8_e4m3fn", "max min"),
        ("int16", "sum prod max"),
        ("uint32", "min"),
        ("int64", "sum min"),
    ],
)
def test_every_kind_of_partial(client, pool, dtype, kinds):
    pairs = []
    for kind in kinds.split():
        partial = Tensor(UNEVEN, partial={0: kind, 1: kind}, dtype=dtype)
        others = [Tensor(UNEVEN, cuts, dtype=dtype) for cuts in (None, [None, [1, 0]], [0, 1])]
        pairs += [(partial, other) for other in others] + [(other, partial) for other in others]
    assert {"all_reduce", "reduce_scatter", "make_partial", "all_gather"} <= kinds_in(
        check_reshards(client, pool, (2, 2), pairs)
    )


def test_a_sum_mixes_with_an_average(client, pool):
    mixed = Tensor(EVEN, partial={0: "sum", 1: "avg"}, dtype="float64")
    targets = [Tensor(EVEN, None, partial, "float64") for partial in ({}, {0: "sum"}, {1: "avg"})]
    check_reshards(client, pool, (2, 2), [(mixed, target) for target in targets])


@pytest.mark.parametrize("mesh_shape", [(2, 2), (4, 2), (3, 4), (2, 3, 2)])
def test_a_placement_is_expressible_where_dtensor_finds_the_same_blocks(mesh_shape):
    mesh, verdicts = Mesh(mesh_shape), set()
    for size, dims in itertools.product(
        range(1, 2 * math.prod(mesh_shape) + 2), itertools.permutations(range(len(mesh_shape)))
    ):
        tensor = Tensor([size], [dims])
        as_dtensor = placements(Sharding.of(tensor, mesh))
        agrees = True
        for at, (span,) in zip(
            processes(mesh_shape), blocks((size,), simulated(tensor), mesh_shape), strict=True
        ):
            (length,), (start,) = _compute_local_shape_and_global_offset(
                (size,), mesh_shape, list(at), as_dtensor
            )
            agrees &= range(start, start + length) == range(span.start, span.stop)
        assert Sharding.of(tensor, mesh).fits_dtensor == agrees, tensor
        verdicts.add(agrees)
    assert (False in verdicts) == (max(mesh_shape) > 2)
