"""Meshes whose ranks do not ascend, and meshes on a part of the world."""

import copy
import datetime
import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from shardplan import ShardplanError
from shardplan.torch import parallelize
from shardplan.torch._runtime.grid import Grid
from tests.client.bridge import zoo
from tests.client.bridge.meshes import device_mesh, device_type
from tests.client.bridge.pool import Pool
from tests.client.bridge.training import (
    assert_close,
    assert_same_training,
    gradients_of,
    plan_of,
    train,
    whole,
)

TIMEOUT = datetime.timedelta(seconds=77)


def train_on(ranks, plan):
    mesh = device_mesh(plan.mesh.shape, ranks)
    if mesh.get_coordinate() is None:
        return None
    model = zoo.CASES["mlp"].model(seed=dist.get_rank() - min(ranks))
    return train(parallelize(model, plan, mesh), "mlp")


@pytest.mark.parametrize(
    "mesh_shape, ranks",
    [((2, 2), (0, 2, 1, 3)), ((3,), (1, 2, 3)), ((3,), (3, 1, 2)), ((1,), (2,))],
)
def test_a_mesh_that_is_transposed_or_part_of_the_world(client, pool, mesh_shape, ranks):
    runs = pool.run(train_on, ranks, plan_of(client, "mlp", mesh_shape))
    assert_same_training([runs[rank] for rank in ranks], train(zoo.CASES["mlp"].model(), "mlp"))


class Net(zoo.Mlp):
    def forward(self, x, labels):
        logits = self.layers(x)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def net():
    return Net(8, 14, 3)


def rows():
    return zoo.labelled(8, 8, classes=3)


NET = zoo.Case(net, rows)
FULL = StateDictOptions(full_state_dict=True)


def new_mesh(ranks):
    """Not a shared one, which an earlier test may have put in order."""
    names = ("a", "b")[: torch.tensor(ranks).ndim]
    return DeviceMesh(device_type(), ranks, mesh_dim_names=names)


def penalised(model, x, labels):
    returned = model(x, labels)
    weight = model.layers[3].weight
    (returned["loss"] + (weight[:5] * weight[5:10]).sum()).backward()
    return whole(returned["logits"]), gradients_of(model)


def use_in_every_way(ranks, plan, folder):
    mesh, ((x, labels), _) = new_mesh(ranks), NET.batch()
    last_dim = mesh[mesh.mesh_dim_names[-1]]
    if mesh.ndim > 1:
        mesh._flatten()  # DTensor then gathers over both dims at once.
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "device_mesh")
        model = parallelize(NET.model(), plan, mesh)
    columns = x.chunk(last_dim.size(), 1)[mesh.get_coordinate()[-1]]
    results = []
    for given in (
        x,
        distribute_tensor(x, mesh, [Shard(0)] * mesh.ndim),  # As planned.
        distribute_tensor(x, mesh, [Shard(1)] * mesh.ndim, src_data_rank=None),
        DTensor.from_local(columns, mesh, [*[Replicate()] * (mesh.ndim - 1), Shard(1)]),
        DTensor.from_local(columns, last_dim, [Shard(1)]),
    ):
        model.zero_grad()
        results.append(penalised(model, given, labels))

    states = [copy.deepcopy(get_model_state_dict(model, options=FULL))]
    dcp.save(model.state_dict(), checkpoint_id=folder)
    resumed = parallelize(NET.model(seed=1), plan, device_mesh(mesh.shape), checkpoint=folder)
    states.append(get_model_state_dict(resumed, options=FULL))
    set_model_state_dict(model, NET.model(seed=2).state_dict(), options=FULL)
    return results, states, get_model_state_dict(model, options=FULL)


@pytest.mark.parametrize("ranks", [[3, 2, 1, 0], [[3, 1], [0, 2]], [[0, 2], [1, 3]]], ids=str)
def test_ranks_need_not_ascend(client, pool, tmp_path, ranks):
    shape = tuple(torch.tensor(ranks).shape)
    dims = list(range(len(shape)))
    pins = {"x": [dims, None], "layers.0.weight": [None, dims], "layers.3.weight": [dims, None]}
    plan = plan_of(client, NET, shape, pins=pins)
    expected = (
        [penalised(NET.model(), *NET.batch()[0])] * 5,
        [NET.model().state_dict()] * 2,
        NET.model(seed=2).state_dict(),
    )
    assert_close(pool.run(use_in_every_way, ranks, plan, tmp_path), [expected] * 4)


def cut_in_an_uncertain_order(plan):
    mesh, ((x, labels), _) = new_mesh([2, 3, 0, 1]), NET.batch()
    early = distribute_tensor(x, mesh, [Shard(0)])
    with pytest.raises(ShardplanError, match=r"before parallelize: is cut over ranks \[2, 3, 0, 1"):
        parallelize(NET.model(), plan, mesh)
    assert_close(whole(early), x)
    del early
    model = parallelize(NET.model(), plan, mesh)
    with pytest.raises(ShardplanError, match=r"x: is cut over ranks \[2, 3, 0, 1\]"):
        model(distribute_tensor(x, new_mesh([2, 3, 0, 1]), [Shard(0)]), labels)


def test_a_dtensor_that_was_cut_in_an_uncertain_order_is_refused(client, pool):
    pool.run(cut_in_an_uncertain_order, plan_of(client, NET, (4,)))


@pytest.fixture(scope="module")
def large_pool(pytestconfig):
    processes = Pool(8, on_gpus=pytestconfig.getoption("gpu"))
    yield processes
    processes.close()


@functools.cache
def first_world():
    return dist.get_rank(), dist.get_backend(), Grid(device_mesh((8,))).device


def restart(folder, size, binds_gpu=False):
    """Makes the first ranks a new world. Gives the device type on those, and else None."""
    rank, backend, device = first_world()
    if dist.is_initialized():
        dist.destroy_process_group()
    if rank >= size:
        return None
    bound = device if binds_gpu and device.type != "cpu" else None
    dist.init_process_group(backend, f"file://{folder}/store", TIMEOUT, size, rank, device_id=bound)
    return device.type


def make_another_group(device):
    """A group's name comes from counts that each process keeps, so this waits if those differ."""
    total = torch.ones((), device=device)
    dist.all_reduce(total, group=dist.new_group(timeout=TIMEOUT))
    assert total == dist.get_world_size()


def train_on_four_of_five(folder, plan):
    if (device := restart(folder, 5)) is None:
        return None
    mesh, run = DeviceMesh(device, [[0, 1], [2, 3]]), None
    if mesh.get_coordinate() is not None:
        run = train(parallelize(zoo.CASES["mlp"].model(), plan, mesh), "mlp")
    make_another_group(device)
    return run


def test_two_dims_on_a_part_of_the_world(client, large_pool, tmp_path):
    runs = large_pool.run(train_on_four_of_five, tmp_path, plan_of(client, "mlp", (2, 2)))
    assert_same_training(runs[:4], train(zoo.CASES["mlp"].model(), "mlp"))


def meet_in_halves(folder, are_submeshes):
    device = restart(folder, 8)
    if are_submeshes:
        meshes = [
            dist.init_device_mesh(device, (2, 2, 2), mesh_dim_names=("a", "b", "c"))["a", "c"]
        ]
    else:
        meshes = [DeviceMesh(device, half) for half in ([[0, 1], [4, 5]], [[7, 3], [2, 6]])]
    (mesh,) = (mesh for mesh in meshes if mesh.get_coordinate() is not None)
    dist.new_group([0, 2])  # The members of a mesh need not have the same past.
    for _ in range(2 if 0 in mesh.mesh else 1):  # Nor need the meshes be used equally often.
        met = list(Grid(mesh).collect(None))
    make_another_group(device)
    return met


@pytest.mark.parametrize("are_submeshes", [False, True])
def test_each_half_of_the_world_has_a_mesh(large_pool, tmp_path, are_submeshes):
    first, second = [0, 1, 4, 5], [2, 3, 6, 7]
    met = large_pool.run(meet_in_halves, tmp_path, are_submeshes)
    assert met == [first, first, second, second] * 2


def meet_in_a_bound_world(folder):
    if (device := restart(folder, 5, binds_gpu=True)) is None:
        return None
    mesh, world, met = DeviceMesh(device, [[0, 1], [2, 3]]), dist.group.WORLD, None
    given = world.bound_device_id
    if mesh.get_coordinate() is not None:
        # Gloo stands in for NCCL, which would wait for the fifth rank to split the world too.
        bound = world.bound_device_id = given or torch.device("cuda", 0)
        with mock.patch.object(
            dist.distributed_c10d, "_get_split_source", side_effect=TimeoutError
        ):
            met = list(Grid(mesh).collect(None))
        assert world.bound_device_id == bound
        world.bound_device_id = given
    make_another_group(device)
    return met


def test_a_world_that_is_bound_to_devices_is_not_split(large_pool, tmp_path):
    assert large_pool.run(meet_in_a_bound_world, tmp_path)[:4] == [[0, 1, 2, 3]] * 4


def timeouts(folder):
    device = restart(folder, 8)
    grid = Grid(dist.init_device_mesh(device, (2, 2, 2)))
    handles = (grid.group(dims).handle for dims in [(0, 2), (1,)])
    return {handle._get_backend(grid.device).options._timeout for handle in handles}


def test_our_groups_have_the_timeout_of_the_world(large_pool, tmp_path):
    assert large_pool.run(timeouts, tmp_path) == [{TIMEOUT}] * 8
