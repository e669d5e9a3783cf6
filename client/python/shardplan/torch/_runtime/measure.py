"""Times the kernels and collectives of a real mesh, to give the rates that price its plans.

Each probe is work of a kind that a step has. One that takes some milliseconds gives a rate, by the
cost model's count of its flops or bytes. One on tiny tensors gives the fixed cost of such work.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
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
from shardplan.torch._runtime.collectives import Group
from shardplan.torch._runtime.model_tensor import adopted

_ROUNDS = 7
# Sizes grow until a probe takes this long, so that neither slow nor fast devices take much longer.
_LONG_ENOUGH_SECONDS = 0.012
_CPU_ELEMENTS = 2**20
_LAYERS = 8
_HEAD = 64
# The weights of a layer share a bucket, but some that lie outside the layers travel alone.
_TENSORS_PER_BUCKET = 5
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


class _Probe(NamedTuple):
    run: Callable[[], object]
    work: float = 0  # In flops or in bytes.
    starts: int = 0  # Of launches, parameters or collectives.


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
    scale = 1 if mesh.device_type == "cpu" else 4
    # As in a step, the tensors together outgrow the caches and what the allocator keeps at hand.
    elements = _CPU_ELEMENTS * scale**2
    probes = {
        "matmul": bench.grown(bench.matmuls, 128 * scale, 1024 * scale),
        "attention": bench.grown(bench.attention, scale, 8 * scale),
        "memory": bench.pointwise(elements),
        "optimizer": bench.optimizer(elements),
    }
    # An accelerator runs one kernel while the host launches the next, so launches add nothing.
    if mesh.device_type == "cpu":
        probes |= {"launch": bench.launches(), "update": bench.optimizer(_HEAD)}
    linked = [dim for dim in range(mesh.ndim) if mesh.size(dim) > 1]
    for dim in linked:
        tiny = probes[f"latency {dim}"] = bench.collectives(dim, 1)
        # A probe that is mostly latency says little of the rate.
        enough = max(_LONG_ENOUGH_SECONDS, 8 * bench.roughly(tiny))
        probes[f"link {dim}"] = bench.grown(
            partial(bench.collectives, dim), 2**17, elements, enough
        )
    seconds = bench.seconds(probes, _ROUNDS)

    def fixed(name: str) -> float:
        return seconds[name] / probes[name].starts if name in probes else 0

    def rate(name: str, start: str) -> float:
        rest = seconds[name] - probes[name].starts * fixed(start)
        # Noise can leave little.
        return probes[name].work / max(rest, seconds[name] / 2)

    # These probes are few large kernels, which the runtime does not launch.
    flops, attention, memory = (
        probes[name].work / seconds[name] for name in ("matmul", "attention", "memory")
    )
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
            attention_share=_within(1e-3, attention / flops, 4),
            optimizer_share=_within(1e-3, rate("optimizer", "update") / memory, 4),
            launch_seconds=min(fixed("launch"), 1),
            update_seconds=min(fixed("update"), 1),
            contention=bench.contention(probes, seconds, linked),
            bucket_share=1 / _TENSORS_PER_BUCKET,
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
        return _Probe(step, 2 * 6 * x.numel() * width)

    def attention(self, heads: int) -> _Probe:
        length = 256 if self._device.type == "cpu" else 4096
        q, k, v = (self._new(1, length, heads, _HEAD).transpose(1, 2) for _ in range(3))
        step = _trained(lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True), q, k, v)
        return _Probe(step, 12 * heads * _HEAD * length * length / 2)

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
        return _Probe(step, _LAYERS * 30 * first.nbytes)

    def launches(self) -> _Probe:
        """A layer's kernels. As in the runtime, each gradient is a call of autograd of its own."""
        x, y, weight = self._new(1, 2, 4, 8), self._new(1, 2, 4, 8), self._new(8, 8)
        kernels: list[tuple[Callable[..., torch.Tensor], Sequence[torch.Tensor]]] = [
            (lambda x, y: F.rms_norm(x, (8,)) * y, (x, y)),
            (lambda x, y: x * y + torch.cat(x.chunk(2, -1)[::-1], -1), (x, y)),
            (lambda x, y: F.scaled_dot_product_attention(x, y, y, is_causal=True), (x, y)),
            (F.linear, (x, weight)),
            (F.silu, (x,)),
            (torch.mul, (x, y)),
            (torch.add, (x, y)),
        ]
        steps = [_trained(partial(kernel, *inputs), *inputs) for kernel, inputs in kernels]
        # A matmul's gradient is two launches.
        return _Probe(lambda: [step() for step in 2 * steps], starts=2 * (2 * len(steps) + 1))

    def optimizer(self, elements: int) -> _Probe:
        """AdamW as a parallelized model has it: on DTensors in float32, with new gradients."""
        values = self._new(elements).detach().float()

        def placed() -> DTensor:
            return DTensor.from_local(values.clone(), self.mesh, [Replicate()] * self.mesh.ndim)

        parameters = [adopted(torch.nn.Parameter(placed())) for _ in range(_LAYERS)]
        adam = torch.optim.AdamW(parameters)

        def run() -> None:
            for parameter in parameters:
                parameter.grad = adopted(placed())
            adam.step()
            adam.zero_grad()

        # It reads a gradient, and reads and writes a weight and two moments.
        return _Probe(run, _LAYERS * 7 * values.nbytes, _LAYERS)

    def collectives(self, dim: int, elements: int) -> _Probe:
        """The three that most plans consist of, as the runtime sends them."""
        handle, size = self.mesh.get_group(dim), self.mesh.size(dim)
        group = Group(handle, [(i,) for i in range(size)], (handle.rank(),), self._device)
        sent = torch.zeros(size, -(-elements // size), dtype=torch.float32, device=self._device)

        def run() -> None:
            for _ in range(2):
                group.all_reduce(sent, "sum")
                group.all_gather(group.reduce_scatter(sent.unbind(), "sum"), sent.shape[1])

        return _Probe(run, 2 * 4 * sent.nbytes * (size - 1) / size, 2 * 3)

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
        both = _Probe(lambda: run(matmuls.run))
        took = self.seconds({"matmul": matmuls, "both": both, "sum": _Probe(run)}, _ROUNDS)
        return _within(0.01, (took["both"] - took["matmul"]) / took["sum"], 1)

    def least_budget_bytes(self) -> int:
        node = own_node(self.mesh.device_type)
        return -int(self._most([-node.budget_bytes if node else 0])[0])

    def roughly(self, probe: _Probe) -> float:
        """The least of a few times, so that a stall is not taken for work."""
        return min(self.seconds({"": probe}, 1)[""] for _ in range(3))

    def grown(
        self,
        make: Callable[[int], _Probe],
        size: int,
        most: int,
        enough_seconds: float = _LONG_ENOUGH_SECONDS,
    ) -> _Probe:
        probe = make(size)
        while size < most and self.roughly(probe) < enough_seconds:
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
