"""Times PyTorch's DTensor on a fake process group, in CPU seconds and with its caches emptied.

No dispatch, kernel or collective runs. DTensor has no public way to ask for a decision alone, so
this uses its private propagator and redistribution planner.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, _redistribute
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._op_schema import OpSchema
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.bench.peers.serving import serve

PROCESSES = 64
BATCH, SEQUENCE, HEADS, HEAD_SIZE, FEED_FORWARD = 32, 4096, 32, 128, 14336
HIDDEN = HEADS * HEAD_SIZE
PROPAGATOR = DTensor._op_dispatcher.sharding_propagator


def propagation(mesh: list[int], samples: int) -> dict[str, float]:
    """Per op, the time to place it for the first time."""
    propagate = PROPAGATOR.propagate_op_sharding_non_cached
    return {
        op.overloadpacket.__name__: cold_seconds(
            functools.partial(propagate, schema_of(op, arguments)), samples
        )
        for op, *arguments in op_calls(device_mesh(*mesh))
    }


def reshard(mesh: list[int], shape: list[int], source: list[Any], target: list[Any]) -> float:
    """The time of one search. Each mesh dim has a tensor dim that it cuts, "sum" or None."""

    def placed(roles: list[Any]) -> DTensorSpec:
        uncut = {None: Replicate(), "sum": Partial()}
        placements = (uncut[role] if role in uncut else Shard(role) for role in roles)
        return spec(device_mesh(*mesh), shape, *placements)

    search = functools.partial(
        _redistribute._gen_transform_infos_non_cached,
        placed(source),
        placed(target),
        use_graph_based_transform=True,
    )
    return cold_seconds(search, samples=1)


@functools.cache
def device_mesh(*shape: int) -> DeviceMesh:
    return init_device_mesh("cpu", shape)


def spec(mesh: DeviceMesh, shape: list[int], *placements: Placement) -> DTensorSpec:
    """Placements beyond the mesh's dims are left out."""
    meta = torch.empty(shape, device="meta", dtype=torch.bfloat16)
    tensor_meta = TensorMeta(meta.shape, meta.stride(), meta.dtype)
    return DTensorSpec(mesh, placements[: mesh.ndim], tensor_meta)


def op_calls(mesh: DeviceMesh) -> Iterator[tuple[Any, ...]]:
    """Common ops of a transformer layer, each followed by its arguments."""
    hidden = spec(mesh, [BATCH, SEQUENCE, HIDDEN], Shard(0), Shard(2), Shard(1))
    vector = spec(mesh, [HIDDEN], Replicate(), Replicate(), Replicate())
    tokens = spec(mesh, [BATCH * SEQUENCE, HIDDEN], Shard(0), Replicate(), Shard(1))
    weight = spec(mesh, [HIDDEN, FEED_FORWARD], Replicate(), Shard(1), Shard(0))
    aten = torch.ops.aten
    yield aten.add.Tensor, hidden, vector
    yield aten.mm.default, tokens, weight
    yield aten.native_layer_norm.default, hidden, [HIDDEN], vector, vector, 1e-6
    yield aten._softmax.default, hidden, 2, False
    yield aten.sum.dim_IntList, hidden, [2]
    yield aten.view.default, hidden, [BATCH, SEQUENCE, HEADS, HEAD_SIZE]


def schema_of(op: Any, arguments: list[Any]) -> OpSchema:
    # Newer versions of torch keep some ops in a second table.
    newer_infos = getattr(PROPAGATOR, "op_to_schema_info_for_single_dim_strategy", {})
    info = newer_infos.get(op) or PROPAGATOR.op_to_schema_info.get(op)
    return OpSchema(op, tuple(arguments), {}, info)


def cache_resets() -> Iterator[Callable[[], None]]:
    """The functions that make DTensor forget what it has worked out."""
    yield _redistribute.clear_redistribute_planner_cache
    for name, module in list(sys.modules.items()):
        if not name.startswith("torch.distributed.tensor"):
            continue
        own = [item for item in vars(module).values() if getattr(item, "__module__", "") == name]
        methods = [
            item for owner in own if isinstance(owner, type) for item in vars(owner).values()
        ]
        for item in own + methods:
            if hasattr(item, "cache_clear") and not isinstance(item, type):
                yield item.cache_clear


def cold_seconds(work: Callable[[], object], samples: int) -> float:
    work()  # Lazy imports happen once per process, so they are no part of the cost.
    resets = list(cache_resets())
    seconds = []
    for _ in range(samples):
        for reset in resets:
            reset()
        before = time.thread_time()
        work()
        seconds.append(time.thread_time() - before)
    return statistics.median(seconds)


if __name__ == "__main__":
    torch.distributed.init_process_group("fake", rank=0, world_size=PROCESSES, store=FakeStore())
    serve(f"torch {torch.__version__}", propagation, reshard)
    torch.distributed.destroy_process_group()
