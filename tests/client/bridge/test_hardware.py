"""What `plan` takes from a mesh's devices, the mesh that it chooses, and `measure`."""

import contextlib
import math
import re
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardplan.torch
from shardplan import Cluster, FailedPreconditionError, Hardware, InvalidArgumentError, Pipeline
from shardplan.torch import _captures
from shardplan.torch._devices import with_defaults
from shardplan.torch._runtime import measure
from shardplan.v1.cost_pb2 import Cluster as ClusterMessage
from tests.client.bridge.meshes import device_mesh

GIB = 2**30
H100 = "NVIDIA H100 80GB HBM3", 79 * GIB


class Stack(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.sum()


def plan_of(client, rows=8, width=8, layers=2, **options):
    with torch.device("meta"):
        model, x = Stack(width, layers), torch.empty(rows, width)
    return shardplan.torch.plan(client, model, (x,), **{"training": True} | options)


def h100s(devices, memory_bytes=0, **overrides):
    return Cluster(hardware=Hardware("h100", devices, **overrides), memory_bytes=memory_bytes)


@contextlib.contextmanager
def gpus(*devices, local_size=None):
    """The devices of this rank's node, each as a name and its bytes."""
    found = [SimpleNamespace(name=name, total_memory=size) for name, size in devices]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_properties", found.__getitem__)
        patch.setattr(torch.cuda, "device_count", found.__len__)
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.cuda, "is_initialized", lambda: True)  # Or the mesh would pick one.
        patch.setenv("LOCAL_WORLD_SIZE", str(local_size or ""))
        yield


@contextlib.contextmanager
def world(size, rank=0):
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def defaults(mesh, **given):
    return with_defaults(mesh, ClusterMessage(**given))


@pytest.mark.parametrize(
    ("name", "gib", "preset", "link"),
    [
        ("NVIDIA A100-SXM4-40GB", 39, "a100-40gb", 0),
        ("NVIDIA A100 80GB PCIe", 79, "a100-80gb", 32e9),
        ("NVIDIA H100 NVL", 93, "h100", 64e9),
        ("NVIDIA H200", 139, "h200", 0),
        ("NVIDIA B200", 178, "b200", 0),
        ("NVIDIA GB200", 184, "gb200", 0),
        ("AMD Instinct MI300X", 191, "mi300x", 0),
    ],
)
def test_a_device_gives_its_preset_and_its_own_memory(name, gib, preset, link):
    with gpus(*[(name, gib * GIB)] * 4), world(8):
        hardware = defaults(init_device_mesh("cuda", (8,)))[1].hardware
    assert (hardware.device, hardware.node_bytes_per_second) == (preset, link)
    assert (hardware.memory_bytes, hardware.devices_per_node) == (gib * GIB, 4)


@pytest.mark.parametrize(
    ("cluster", "described", "budget"),
    [
        (None, "8 h100 devices of 79 GiB, 4 to a node", 0.9 * 79 * GIB),
        ({"memory_bytes": GIB}, "8 h100 devices of 79 GiB, 4 to a node", GIB),
        (Cluster(flops_per_second=1e12), "8 devices of 1 TFLOP/s", 0.9 * 79 * GIB),
        ({"hardware": {"device": "b200"}}, "8 b200 devices of 180 GiB", 0.9 * 180 * GIB),
    ],
)
def test_the_devices_fill_in_what_the_cluster_leaves_out(client, cluster, described, budget):
    with gpus(*[H100] * 8, local_size=4), world(8):
        plan = plan_of(client, mesh=init_device_mesh("cuda", (2, 4)), cluster=cluster)
    assert described in plan.description.hardware
    assert plan.memory_budget_bytes == pytest.approx(budget)


@pytest.mark.parametrize("name", ["NVIDIA RTX A1000", "NVIDIA A100-SXM4-40GB MIG 1g.10gb"])
def test_a_device_without_a_preset_still_gives_the_budget(name):
    with gpus(*[(name, 10**10)] * 2), world(4), pytest.warns(UserWarning, match=r"measure\(mesh"):
        _, cluster = defaults(init_device_mesh("cuda", (2, 2)))
    assert (cluster.HasField("hardware"), cluster.memory_bytes) == (False, 9 * 10**9)
    assert cluster.links[0].bytes_per_second < cluster.links[1].bytes_per_second


@pytest.mark.parametrize(
    ("shape", "dims", "per_node"),
    [
        ((4, 8), "a", 1),
        ((4, 8), "b", 8),
        ((8, 4), "a", 2),
        ((4, 6), "b", 2),  # The first replica is within a node, but the second is not.
        ((2, 4, 4), "bc", 8),
        ((4, 2, 4), "ac", 4),
    ],
)
@pytest.mark.parametrize("rank", [0, 9])
def test_a_submesh_is_priced_by_its_real_ranks(shape, dims, per_node, rank):
    with gpus(*[H100] * 8), world(math.prod(shape), rank):
        whole = init_device_mesh("cuda", shape, mesh_dim_names=tuple("abc"[: len(shape)]))
        mesh, cluster = defaults(whole[tuple(dims)])
    assert (cluster.hardware.devices_per_node, mesh.process_ids) == (per_node, ())


def test_a_transposed_mesh_has_its_fast_links_first(client):
    with gpus(H100, H100), world(6):
        mesh = DeviceMesh("cuda", torch.arange(6).view(3, 2).T)
        plan = plan_of(client, mesh=mesh)
        assert plan.device_mesh("cuda").mesh.tolist() == [[0, 2, 4], [1, 3, 5]]


def test_the_smallest_device_of_a_node_counts():
    with gpus(H100, ("NVIDIA A100-SXM4-40GB", 39 * GIB)), world(2):
        assert defaults(init_device_mesh("cuda", (2,)))[1].hardware.device == "a100-40gb"


def _defaults_on_unequal_nodes():
    rank = dist.get_rank()
    with gpus((H100[0], H100[1] - rank * 2**20)):
        mesh = DeviceMesh("cuda", torch.arange(4), _init_backend=False)
        if rank == 2:
            defaults(mesh)  # It waits for nobody.
        dist.barrier()
        return defaults(mesh)[1].hardware.memory_bytes


def test_ranks_on_unequal_nodes_agree(pool):
    assert pool.run(_defaults_on_unequal_nodes) == [H100[1] - 2 * 2**20] * 4


def test_cpus_share_the_work_that_fast_accelerators_would_repeat(client):
    with world(2):
        mesh = init_device_mesh("cpu", (2,))
        on_cpus = plan_of(client, 1024, 128, mesh=mesh, cluster={"memory_bytes": GIB})
    assert on_cpus.memory_budget_bytes == GIB
    assert on_cpus.cost.bytes_sent > 0 == plan_of(client, 1024, 128, mesh=(2,)).cost.bytes_sent


@pytest.mark.filterwarnings("ignore:.*(CUDA|GPU)")
@pytest.mark.parametrize(
    ("autocast", "cluster", "device_type"),
    [
        (None, None, "cpu"),
        (None, h100s(2), "cuda"),
        ("cuda", None, "cuda"),
        ("cpu", h100s(2), "cpu"),
    ],
)
def test_a_shape_takes_its_device_from_autocast_or_hardware(client, autocast, cluster, device_type):
    with torch.autocast(autocast, torch.bfloat16) if autocast else contextlib.nullcontext():
        options = plan_of(client, layers=1, mesh=2, cluster=cluster, training=False).options
    assert (options.device_type, options.autocast_dtype) == (device_type, autocast and "bfloat16")


def _measure_briefly():
    mesh = device_mesh((2, 1, 2))
    torch.manual_seed(0)
    before = torch.get_rng_state()
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        patch.setattr(measure, "_ROUNDS", 1)
        patch.setattr(measure, "_LONG_ENOUGH_SECONDS", 0)
        patch.setattr(measure, "_CPU_ELEMENTS", 2**12)
        with torch.autocast(mesh.device_type, torch.bfloat16):
            cluster = shardplan.torch.measure(mesh)
    assert torch.equal(before, torch.get_rng_state())
    return cluster


def test_every_rank_measures_the_same_cluster(pool, client, ranks_device):
    cluster, *others = pool.run(_measure_briefly)
    assert others == [cluster] * 3
    assert [link.latency_seconds > 0 for link in cluster.links] == [True, False, True]
    # A GPU works while its host launches more.
    hidden = {"launch_seconds", "update_seconds"} if ranks_device == "cuda" else set()
    assert {name for name, x in vars(cluster.overheads).items() if x <= 0} == hidden
    assert cluster.flops_per_second > 0
    plan = plan_of(client, mesh=(2, 1, 2), cluster=cluster)
    assert plan.cost.seconds > 4 * cluster.overheads.update_seconds


def test_measure_refuses_what_it_cannot_time():
    with pytest.raises(InvalidArgumentError, match=r"^mesh: got \(2,\), expected a DeviceMesh"):
        shardplan.torch.measure((2,))
    with world(2):
        mesh = init_device_mesh("cpu", (2,))
        with pytest.raises(InvalidArgumentError, match=r"^dtype: got torch.int8"):
            shardplan.torch.measure(mesh, dtype=torch.int8)
        with pytest.raises(FailedPreconditionError, match="fake backend"):
            shardplan.torch.measure(mesh)


def test_the_chosen_mesh_is_the_quickest_and_is_traced_once(client, monkeypatch):
    options = {"rows": 2**14, "width": 2**13, "cluster": h100s(8, devices_per_node=4)}
    named = [plan_of(client, mesh=shape, **options) for shape in [(8,), (2, 4), (4, 2)]]
    traces, trace = [], _captures.Capture
    monkeypatch.setattr(_captures, "Capture", lambda *a: traces.append(a) or trace(*a))
    plan = plan_of(client, **options)
    assert plan.cost.seconds <= 1.011 * min(x.cost.seconds for x in named)
    assert (math.prod(plan.mesh.shape), plan.mesh.dim_names[-1]) == (8, "tp")
    assert len(traces) == 1


def test_stages_are_chosen_where_the_network_is_slow(client):
    cluster = h100s(4, 2 * GIB, devices_per_node=2, network_bytes_per_second=1e9)
    plan = plan_of(client, 64, 2**13, 4, cluster=cluster, microbatches=8, pipeline="stage")
    assert (plan.mesh.dim_names[0], len(plan.pipeline.stages)) == ("stage", 2)


def test_pins_name_the_chosen_dims(client):
    plan = plan_of(client, cluster=h100s(4), pins={"*.weight": ["tp", "dp"]})
    assert plan.mesh.dim_names == ("dp", "tp")


def test_the_least_memory_is_named_if_no_mesh_fits(client):
    def least(**options):
        with pytest.raises(FailedPreconditionError, match=r"^cluster.memory_bytes") as caught:
            plan_of(client, 6, 6, cluster=h100s(4, 100), **options)
        return int(re.search(r"reached is (\d+) bytes", caught.value.message)[1])

    assert least() == min(least(mesh=(4,)), least(mesh=(2, 2)))


def _step_on_own_mesh(path):
    plan = shardplan.torch.load_plan(path)
    mesh = plan.device_mesh()
    torch.manual_seed(0)
    model, x = Stack(8, 2), torch.ones(8, 8)
    expected = model(x)
    loss = shardplan.torch.parallelize(model, plan, mesh)(x.to(mesh.device_type))
    loss.backward()
    torch.testing.assert_close(loss.cpu(), expected)
    return mesh.mesh_dim_names


def test_a_loaded_plan_makes_its_mesh(pool, client, tmp_path):
    plan = plan_of(client, cluster=h100s(4))
    plan.save(tmp_path / "plan.json")
    assert pool.run(_step_on_own_mesh, tmp_path / "plan.json") == [("dp", "tp")] * 4
    for size in (2, 8):
        with world(size), pytest.raises(FailedPreconditionError, match=f"{size}, expected 4"):
            plan.device_mesh()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "mesh: got None, expected a mesh, or hardware"),
        ({"cluster": h100s(0)}, "cluster.hardware.devices: got 0"),
        ({"cluster": {"hardware": {"device": "z80", "devices": 4}}}, "cluster.hardware.device: "),
        ({"cluster": h100s(4), "pipeline": 0}, "pipeline: got 0, expected a name"),
        ({"cluster": h100s(4), "pipeline": "tp"}, "pipeline: got 'tp', expected a name"),
        (
            {"cluster": h100s(4), "pipeline": Pipeline("pp", chunk_segments=[1, 1, 1])},
            "pipeline.chunk_segments: got",
        ),
        ({"mesh": {"dp": 2}, "pipeline": "pp"}, "pipeline: got 'pp', expected a mesh dim"),
        ({"mesh": 2, "pipeline": 0, "training": False}, "pipeline: needs training=True"),
        ({"mesh": 2, "microbatches": 2, "training": False}, "microbatches: needs training=True"),
        ({"mesh": 2, "param_dtype": "bfloat16"}, "param_dtype: got 'bfloat16', expected one of"),
        ({"mesh": 2, "reduce_dtype": torch.int32}, "reduce_dtype: got torch.int32"),
    ],
)
def test_a_mistake_is_named(client, options, message):
    with pytest.raises(InvalidArgumentError, match="^" + re.escape(message)):
        plan_of(client, **options)
