"""The real server's presets, against the formulas and tables of docs/reference/cost-model.md."""

import math
import re
from pathlib import Path
from typing import Any

import pytest

from shardplan import Client, Cluster, Hardware, InvalidArgumentError, Mesh, Tensor

_PAGE = (Path(__file__).parents[3] / "docs/reference/cost-model.md").read_text()


def _rows(first_cell: str) -> dict[str, list[str]]:
    rows = re.findall(rf"^\| ({first_cell}) \| (.*) \|$", _PAGE, re.MULTILINE)
    return {name.strip("`"): cells.split(" | ") for name, cells in rows}


PRESETS = _rows(r"`[a-z]+\d[-\w]+`")
_FITS = _rows(r"[A-Z]\w+ [-\w ]+ \((?:µs|share)\)|Relative [-\w ]+|Peer links")
_COLUMNS = {"a100": 0, "h100": 1, "h200": 1, "b200": 2, "gb200": 2, "mi300x": 3}


def _fit(device: str, row: str) -> float:
    value = float(_FITS[row][_COLUMNS[device.split("-")[0]]])
    return value * 1e-6 if "µs" in row else value


def _sheet(device: str) -> list[float]:
    """Devices in a node, memory, its rate, flops, the node's link and the network's."""
    units = (1, 2**30, 1e12, 1e12, 1e9, 1e9)
    return [float(c.replace(",", "")) * u for c, u in zip(PRESETS[device], units, strict=False)]


def _kernel(client: Client, device: str, op: str, *inputs: Tensor) -> float:
    cluster = Cluster(hardware=Hardware(device))
    cost = client.infer(op, Mesh([1]), inputs, policy="cheapest", cluster=cluster).cost
    assert cost is not None
    return cost.seconds


def test_the_page_lists_every_preset(client: Client) -> None:
    with pytest.raises(InvalidArgumentError, match=f"the presets are {', '.join(PRESETS)}$"):
        _kernel(client, "abacus", "relu", Tensor([1]))


@pytest.mark.parametrize("device", PRESETS)
def test_kernels(client: Client, device: str) -> None:
    _, _, memory_rate, flops_rate, _, _ = _sheet(device)

    def seconds(kind: str, flops: float, size: float) -> Any:
        computing = flops / (_fit(device, f"{kind} flops (share)") * flops_rate)
        moving = size / (_fit(device, f"{kind} memory (share)") * memory_rate)
        start = _fit(device, f"{kind} start (µs)")
        return pytest.approx(start + math.hypot(computing, moving), rel=0.01)

    for dtype, size, speed in (
        ("float8_e4m3fn", 1, _fit(device, "Relative rate of 8-bit matmuls")),
        ("bfloat16", 2, 1),
        ("float32", 4, 0.5),
        ("float64", 8, _fit(device, "Relative rate of 64-bit matmuls")),
    ):
        for n in 128, 1024, 8192:
            x = Tensor([n, n], dtype=dtype)
            want = seconds("Matmul", 2 * n**3 / speed, 3 * size * n**2)
            assert _kernel(client, device, "matmul", x, x) == want
    q = Tensor([2, 512, 16, 128], dtype="bfloat16")
    want = seconds("Attention", 4 * 512 * math.prod(q.shape), 4 * 2 * math.prod(q.shape))
    assert _kernel(client, device, "flash_attn", q, q, q) == want
    streaming = _fit(device, "Matmul start (µs)") + 8e6 / (0.85 * memory_rate)
    assert _kernel(client, device, "relu", Tensor([10**6])) == pytest.approx(streaming)


@pytest.mark.parametrize("device", PRESETS)
@pytest.mark.parametrize(("n", "k"), [(2, 2), (8, 8), (4, 1), (8, 2), (32, 8)])
@pytest.mark.parametrize("size", [2**12, 2**28])
def test_collectives(client: Client, device: str, n: int, k: int, size: int) -> None:
    _, _, _, _, node, network = _sheet(device)
    peers, share = _fit(device, "Peer links"), _fit(device, "Collective link (share)")
    start, hop = _fit(device, "Collective start (µs)"), _fit(device, "Collective hop (µs)")
    inside = node * min(max(k - 1, 1), peers) / peers * (n - 1) / (n - 0.75)
    card = 0.8 * network if k < n else math.inf
    leaving = (n - k) / (n - 1) or 1
    way = hop * (k - 1) + 20e-6 * math.log2(n / k)
    reducing = _fit(device, "Collective all-reduce among 8 (share)") if k >= 8 else share
    shape = [n, size]
    rows, whole = Tensor(shape, [0, None]), Tensor(shape)
    summed = Tensor(shape, partial={0: "sum"})
    # The ids put k neighbours into each node of 8.
    mesh = Mesh([n], process_ids=[i // k * 8 + i % k for i in range(n)])
    cluster = Cluster(hardware=Hardware(device, devices_per_node=8))
    for source, target, latency, rate in (
        (rows, whole, way, min(share * inside, k * card)),
        (summed, rows, way, min(share * inside, k * card)),
        (summed, whole, 2 * way, min(reducing * inside, k * card / leaving)),
        (
            rows,
            Tensor(shape, [None, 0]),
            20e-6 if k < n else hop,
            min(share * inside, card / leaving),
        ),
    ):
        cost = client.plan_reshard(mesh, source, target, cluster=cluster).cost
        sending = cost.bytes_sent / rate
        ramp = min(sending, 150e-6 if k < n else 30e-6)
        assert cost.seconds == pytest.approx(start + latency + sending + ramp)


def test_overrides_turn_one_preset_into_another(client: Client) -> None:
    def cost(hardware: Hardware) -> object:
        x, cluster = Tensor([4096, 4096], [0, 1]), Cluster(hardware=hardware)
        listed = client.list_strategies("matmul", Mesh([4, 8]), [x, x], cluster=cluster)
        return [strategy.cost for strategy in listed.strategies]

    rack = Hardware("b200", 32, devices_per_node=72, flops_per_second=2500e12)
    assert cost(rack) == cost(Hardware("gb200")) != cost(Hardware("b200"))
    assert cost(Hardware("h100", memory_bytes_per_second=4.8e12)) == cost(Hardware("h200"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Hardware(100), "device: got 100"),  # type: ignore[arg-type]
        (lambda: Hardware("h100", devices_per_node=2**31), "devices_per_node: got 2147483648"),
        (lambda: Hardware("h100", memory_bytes=0.5), "memory_bytes: got 0.5"),
        (lambda: Cluster(hardware="h100"), "expected a Hardware"),  # type: ignore[arg-type]
    ],
)
def test_bad_values_name_their_field(make: Any, message: str) -> None:
    with pytest.raises(InvalidArgumentError, match=message):
        make()
