"""Prints the CPU time that DTensor takes to place an op that it has not met, on a 4x8 mesh.

Only the propagation is timed: no dispatch, kernel or collective runs. DTensor has no public way to
ask for that alone, so this uses its private propagator.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._op_schema import OpSchema
from torch.distributed.tensor._redistribute import clear_redistribute_planner_cache
from torch.testing._internal.distributed.fake_pg import FakeStore

SAMPLES = 21
BATCH, SEQUENCE, HEADS, HEAD_SIZE, FEED_FORWARD = 32, 4096, 32, 128, 14336
HIDDEN = HEADS * HEAD_SIZE
PROPAGATOR = DTensor._op_dispatcher.sharding_propagator


def op_calls(mesh: DeviceMesh) -> Iterator[tuple[Any, ...]]:
    """Common ops of a transformer layer, each followed by its arguments."""

    def tensor(shape: list[int], *placements: Placement) -> DTensorSpec:
        meta = torch.empty(shape, device="meta", dtype=torch.bfloat16)
        return DTensorSpec(mesh, placements, TensorMeta(meta.shape, meta.stride(), meta.dtype))

    hidden = tensor([BATCH, SEQUENCE, HIDDEN], Shard(0), Shard(2))
    vector = tensor([HIDDEN], Replicate(), Replicate())
    tokens = tensor([BATCH * SEQUENCE, HIDDEN], Shard(0), Replicate())
    weight = tensor([HIDDEN, FEED_FORWARD], Replicate(), Shard(1))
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
    yield clear_redistribute_planner_cache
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


def first_time_microseconds(schema: OpSchema) -> float:
    # Lazy imports happen once per process, so they are no part of an op's cost.
    PROPAGATOR.propagate_op_sharding_non_cached(schema)
    resets = list(cache_resets())
    nanoseconds = []
    for _ in range(SAMPLES):
        for reset in resets:
            reset()
        before = time.thread_time_ns()
        PROPAGATOR.propagate_op_sharding_non_cached(schema)
        nanoseconds.append(time.thread_time_ns() - before)
    return statistics.median(nanoseconds) / 1000


def main() -> None:
    torch.distributed.init_process_group("fake", rank=0, world_size=4 * 8, store=FakeStore())
    times = {
        op.overloadpacket.__name__: first_time_microseconds(schema_of(op, arguments))
        for op, *arguments in op_calls(init_device_mesh("cpu", (4, 8)))
    }
    torch.distributed.destroy_process_group()
    print(f"DTensor of torch {torch.__version__}, first time on 4x8; CPU us per op")
    # service_bench reads the last row.
    for name, microseconds in [*times.items(), ("median", statistics.median(times.values()))]:
        print(f"{name:>18} {microseconds:9.0f}")


if __name__ == "__main__":
    main()
