"""Times the kernels and collectives of a real mesh, to give the rates that price its plans.

Each probe is work of a kind that a step has, and is timed twice: at a size that takes some
milliseconds, and at one that takes next to none. With the cost model's count of its flops or bytes,
those two times give a rate and a fixed cost.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from shardplan import _checks
from shardplan.cost import Cluster, Link, Overheads
from shardplan.errors import FailedPreconditionError
from shardplan.torch._devices import own_node

_ROUNDS = 9
# Sizes grow until a probe takes this long, so that neither slow nor fast devices take much longer.
_LONG_ENOUGH_SECONDS = 0.012
_LAYERS = 8
_HEAD = 64
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


class _Probe(NamedTuple):
    run: Callable[[], object]
    work: float  # In flops or in bytes.
    count: int  # Of launches, parameters or collectives.


def measure(mesh: DeviceMesh, *, dtype: torch.dtype | None = None) -> Cluster:
    """Gives the `cluster` for `plan`, in a few seconds. Every rank of the mesh must call this.

    All of them get the same answer, which is that of the slowest. On GPUs, its budget is that of
    the device with the least memory. It is a plain value that you can keep, for meshes of the same
    shape on the same machines.

    Args:
        mesh: The devices to time, which should have nothing else to do.
        dtype: In which the model computes. By default it is autocast's, and without autocast
            PyTorch's default dtype.
    """
    _checks.instance("mesh", mesh, DeviceMesh)
    if dtype is None:
        autocast = torch.is_autocast_enabled(mesh.device_type)
        dtype = torch.get_autocast_dtype(mesh.device_type) if autocast else None
        dtype = dtype or torch.get_default_dtype()
    if dtype not in _FLOATS:
        raise _checks.mismatch("dtype", dtype, f"one of {', '.join(map(str, _FLOATS))}")
    if mesh.get_coordinate() is None:
        raise FailedPreconditionError(f"mesh: does not have this rank, which is {dist.get_rank()}")
    if dist.get_backend(mesh.get_group(0)) == "fake":
        raise FailedPreconditionError("mesh: has the fake backend, which sends nothing to time")
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(mesh.device_type, enabled=False),
    ):
        return _measure(_Bench(mesh, dtype))


def _measure(bench: "_Bench") -> Cluster:
    mesh = bench.mesh
    # Kernels on a GPU are larger from the start, and leave its caches behind.
    scale = 1 if mesh.device_type == "cpu" else 4
    probes = {
        "matmul": bench.grown(bench.matmuls, 64 * scale, 1024 * scale),
        "attention": bench.grown(bench.attention, scale, 8 * scale),
        "memory": bench.grown(bench.pointwise, 2**16 * scale**2, 2**20 * scale**2),
        "optimizer": bench.grown(bench.optimizer, 2**16 * scale**2, 2**19 * scale**2),
        "launch": bench.pointwise(_HEAD),
        "update": bench.optimizer(_HEAD),
    }
    linked = [dim for dim in range(mesh.ndim) if mesh.size(dim) > 1]
    for dim in linked:
        probes[f"link {dim}"] = bench.grown(
            lambda size, dim=dim: bench.collectives(dim, size), 2**16, 2**20 * scale**2
        )
        probes[f"latency {dim}"] = bench.collectives(dim, 1)
    seconds = bench.seconds(probes, _ROUNDS)

    def fixed(name: str) -> float:
        return seconds[name] / probes[name].count

    def rate(name: str, start: str) -> float:
        rest = seconds[name] - probes[name].count * fixed(start)
        # A GPU runs one kernel while the host launches the next, so starts may be hidden.
        return probes[name].work / max(rest, seconds[name] / 2)

    flops, memory = rate("matmul", "launch"), rate("memory", "launch")
    return Cluster(
        [
            Link(rate(f"link {dim}", f"latency {dim}"), fixed(f"latency {dim}"))
            if dim in linked
            else Link()
            for dim in range(mesh.ndim)
        ],
        flops_per_second=flops,
        memory_bytes_per_second=memory,
        memory_bytes=bench.least_budget_bytes(),
        overheads=Overheads(
            attention_share=_within(1e-3, rate("attention", "launch") / flops, 4),
            optimizer_share=_within(1e-3, rate("optimizer", "update") / memory, 4),
            launch_seconds=min(fixed("launch"), 1),
            update_seconds=min(fixed("update"), 1),
            contention=bench.contention(probes, seconds, linked),
        ),
    )


def _within(least: float, value: float, most: float) -> float:
    return min(max(value, least), most)


class _Bench:
    """Makes probes and times them. Whatever it decides, all ranks decide alike."""

    def __init__(self, mesh: DeviceMesh, dtype: torch.dtype) -> None:
        self.mesh, self._dtype = mesh, dtype
        self._module = torch.get_device_module(mesh.device_type)
        self._device = torch.device(mesh.device_type)
        self._generator = torch.Generator(self._device)  # The caller's random numbers stay.

    def matmuls(self, width: int) -> _Probe:
        """Linear layers, forward and backward."""
        x, weights = self._new(2 * width, width), [self._new(width, width) for _ in range(2)]
        step = _trained(lambda: F.linear(F.linear(x, weights[0]), weights[1]), x, *weights)
        return _Probe(step, 2 * 6 * x.numel() * width, 2 * 3)

    def attention(self, heads: int) -> _Probe:
        length = 256 if self._device.type == "cpu" else 4096
        qkv = [self._new(1, length, heads, _HEAD).transpose(1, 2) for _ in range(3)]
        step = _trained(lambda: F.scaled_dot_product_attention(*qkv, is_causal=True), *qkv)
        return _Probe(step, 12 * heads * _HEAD * length * length / 2, 2)

    def pointwise(self, elements: int) -> _Probe:
        """What lies between matmuls. As in a step, results are kept for the backward pass."""
        first, gate = (self._new(elements // _HEAD, _HEAD) for _ in range(2))

        def forward() -> torch.Tensor:
            x = first
            for _ in range(_LAYERS):
                x = F.layer_norm(F.silu(x) * gate + x, (_HEAD,))
            return x

        # The passes over a tensor: silu 2 + 3, mul 3 + 5, add 3 + 3, norm 2 + 3, two sums 3 each.
        step = _trained(forward, first, gate)
        return _Probe(step, _LAYERS * 30 * first.nbytes, _LAYERS * 10)

    def optimizer(self, elements: int) -> _Probe:
        """AdamW as a parallelized model has it: on DTensors, in float32."""

        def placed() -> DTensor:
            local = self._new(elements).detach().float()
            return DTensor.from_local(local, self.mesh, [Replicate()] * self.mesh.ndim)

        parameters = [torch.nn.Parameter(placed()) for _ in range(_LAYERS)]
        for parameter in parameters:
            parameter.grad = placed()
        # It reads a gradient, and reads and writes a weight and two moments.
        return _Probe(torch.optim.AdamW(parameters).step, _LAYERS * 7 * 4 * elements, _LAYERS)

    def collectives(self, dim: int, elements: int) -> _Probe:
        """A sum and an exchange, each into a new buffer as a plan's steps are."""
        group, size = self.mesh.get_group(dim), self.mesh.size(dim)
        sent = torch.zeros(-(-elements // size) * size, dtype=torch.float32, device=self._device)

        def run() -> None:
            for _ in range(2):
                dist.all_reduce(sent.clone(), group=group)
                dist.all_to_all_single(torch.empty_like(sent), sent.clone(), group=group)

        return _Probe(run, 2 * 3 * sent.nbytes * (size - 1) / size, 4)

    def contention(
        self, probes: Mapping[str, _Probe], seconds: Mapping[str, float], linked: list[int]
    ) -> float:
        """How much of an all-reduce's time is lost by matmuls that run beside it."""
        if not linked:
            return 0
        group = self.mesh.get_group(linked[0])
        # So much that it takes about half as long as the matmuls.
        rate = probes[f"link {linked[0]}"].work / seconds[f"link {linked[0]}"]
        elements = int(_within(1, rate * seconds["matmul"] / 16, 2**26))
        sent = torch.zeros(elements, dtype=torch.float32, device=self._device)

        def run(*kernels: Callable[[], object]) -> None:
            pending = dist.all_reduce(sent.clone(), group=group, async_op=True)
            for kernel in kernels:
                kernel()
            pending.wait()

        matmuls = probes["matmul"]
        both = _Probe(lambda: run(matmuls.run), 0, 0)
        took = self.seconds({"matmul": matmuls, "both": both, "sum": _Probe(run, 0, 0)}, _ROUNDS)
        return _within(0.01, (took["both"] - took["matmul"]) / took["sum"], 1)

    def least_budget_bytes(self) -> int:
        node = own_node(self.mesh.device_type)
        return -int(self._most([-node.budget_bytes if node else 0])[0])

    def grown(self, make: Callable[[int], _Probe], size: int, most: int) -> _Probe:
        probe = make(size)
        while size < most and self.seconds({"": probe}, 1)[""] < _LONG_ENOUGH_SECONDS:
            size *= 2
            probe = make(size)
        return probe

    def seconds(self, probes: Mapping[str, _Probe], rounds: int) -> dict[str, float]:
        """The slowest rank's median. The probes take turns, so that a stall spoils none of them."""
        times = []
        for probe in [*probes.values()] * (1 + rounds):
            self._most([0])  # The ranks start together, as they compete in a step.
            start = time.perf_counter()
            probe.run()
            self._module.synchronize()
            times.append(time.perf_counter() - start)
        slowest = self._most(times[len(probes) :])  # The first round only warms up.
        return {name: statistics.median(slowest[i :: len(probes)]) for i, name in enumerate(probes)}

    def _most(self, numbers: list[float]) -> list[float]:
        most = torch.tensor(numbers, dtype=torch.float64, device=self._device)
        for dim in range(self.mesh.ndim):
            dist.all_reduce(most, dist.ReduceOp.MAX, group=self.mesh.get_group(dim))
        return most.tolist()

    def _new(self, *shape: int) -> torch.Tensor:
        values = torch.randn(
            shape, dtype=self._dtype, device=self._device, generator=self._generator
        )
        return values.requires_grad_()


def _trained(forward: Callable[[], torch.Tensor], *inputs: torch.Tensor) -> Callable[[], object]:
    def step() -> object:
        result = forward()
        return torch.autograd.grad(result, inputs, result.detach())

    return step
