"""What the presets predict for kernels and collectives, beside published timings."""

import csv
import math
import statistics
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from shardplan import Client, Cluster, Hardware, Mesh, MeshDim, Reduce, Tensor
from tests.bench.processes import fresh_server
from tests.bench.report import Figure, print_table

Row = dict[str, str]

_LARGE_MATMULS = "matmuls of 2 GFLOP and more"
_WITHIN_A_NODE = "collectives within a node"
_MOST_PERCENT = {_LARGE_MATMULS: 10, _WITHIN_A_NODE: 15}
_PRESETS = {"A100": "a100-80gb", "H100": "h100", "H200": "h200", "B200": "b200"}
# Where a data sheet gives another network than the preset's: here 400 Gb/s for eight devices.
_NETWORK_BYTES_PER_SECOND = {"AWS p4de.24xlarge (A100)": 6.25e9}


def measure(flags: Namespace) -> Iterator[Figure]:
    if not (flags.timings / "gemm.tsv").is_file():
        print(f"No timings to compare with: there is no {flags.timings}/gemm.tsv; see --timings")
        return
    errors: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with fresh_server() as server, Client(server.address) as client:
        for table, column, predict in (
            ("gemm.tsv", "microseconds", _matmul),
            ("attention.tsv", "forward_microseconds", _attention),
            ("collectives.tsv", "microseconds", _collective),
        ):
            for row in _read(flags.timings / table):
                kind, seconds = predict(client, row)
                errors[kind][_preset(row)].append(100 * abs(1e6 * seconds / float(row[column]) - 1))
    rows = []
    for kind, by_preset in errors.items():
        every = [error for some in by_preset.values() for error in some]
        columns = [every, *(by_preset.get(preset) for preset in _PRESETS.values())]
        medians = [f"{statistics.median(some):.1f}%" if some else "" for some in columns]
        rows.append([kind, str(len(every)), *medians])
        if target := _MOST_PERCENT.get(kind):
            median, basis = statistics.median(every), f"{len(every)} timings"
            yield Figure(f"{kind}: median error", median, "%", "at most", target, basis)
    print_table(["Median error of", "Timings", "All", *_PRESETS.values()], rows)


def _read(table: Path) -> list[Row]:
    with table.open(newline="") as lines:
        return list(csv.DictReader(lines, delimiter="\t"))


def _preset(row: Row) -> str:
    return next(preset for name, preset in _PRESETS.items() if name in row["hardware"])


def _kernel_seconds(
    client: Client, row: Row, op: str, shapes: list[list[int]], attrs: dict[str, bool]
) -> float:
    inputs = [Tensor(shape, dtype="bfloat16") for shape in shapes]
    cluster = Cluster(hardware=Hardware(_preset(row)))
    answer = client.infer(op, Mesh([1]), inputs, attrs=attrs, policy="cheapest", cluster=cluster)
    assert answer.cost is not None
    return answer.cost.seconds


def _matmul(client: Client, row: Row) -> tuple[str, float]:
    m, n, k = (int(row[size]) for size in "mnk")
    kind = _LARGE_MATMULS if 2 * m * n * k >= 2e9 else "smaller matmuls"
    return kind, _kernel_seconds(client, row, "matmul", [[m, k], [k, n]], {})


def _attention(client: Client, row: Row) -> tuple[str, float]:
    shapes = [
        [int(row[size]) for size in ("batch", "seq", heads, "head_dim")]
        for heads in ("heads", "kv_heads", "kv_heads")
    ]
    return "causal attention", _kernel_seconds(client, row, "flash_attn", shapes, {"causal": True})


def _collective(client: Client, row: Row) -> tuple[str, float]:
    """Asks for the reshard that this collective does. A row's bytes are its whole buffer's."""
    devices, nodes, size = (int(row[column]) for column in ("gpus", "nodes", "bytes"))
    # The mesh, the tensor's shape, its cuts and partials before, and its cuts after.
    moves: dict[str, tuple[list[int], list[int], list[int], dict[MeshDim, Reduce], list[int]]] = {
        "all_gather": ([devices], [size], [0], {}, [-1]),
        "reduce_scatter": ([devices], [size], [-1], {0: "sum"}, [0]),
        "all_reduce": ([devices], [size], [-1], {0: "sum"}, [-1]),
        "all_to_all": ([devices], [devices, size], [0, -1], {}, [-1, 0]),
        "send_recv": ([2, 2], [2 * size], [0], {}, [1]),
    }
    mesh, shape, before, partial, after = moves[row["op"]]
    hardware = Hardware(
        _preset(row),
        devices_per_node=math.prod(mesh) // nodes,
        network_bytes_per_second=_NETWORK_BYTES_PER_SECOND.get(row["hardware"]),
    )
    reshard = client.plan_reshard(
        Mesh(mesh),
        Tensor(shape, before, partial, "int8"),
        Tensor(shape, after, dtype="int8"),
        cluster=Cluster(hardware=hardware),
    )
    return _WITHIN_A_NODE if nodes == 1 else "collectives across nodes", reshard.cost.seconds
