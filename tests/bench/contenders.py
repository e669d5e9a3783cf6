"""One Llama on two ranks, under PyTorch's wrappers and under plans. Every rank runs all of this."""

import copy
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import shardplan.torch
from shardplan import Client

_BATCH, _LENGTH = 8, 128
_WARM_UP_STEPS = 3  # DDP orders its buckets anew in its second step.
_COLUMNS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_ROWS = ("o_proj", "down_proj")
_NO_COLLECTIVES = ("wait_tensor", "_wrap_tensor")
_CUT_BATCH = {"input_ids": [Shard(0)], "labels": [Shard(0)]}


@dataclass(frozen=True)
class Times:
    """The seconds of one step on one rank. CPU is that of all its threads."""

    passes_cpu: float
    step_cpu: float
    step_wall: float


@dataclass(frozen=True)
class Outcome:
    """What one contender did on one rank."""

    collectives: int
    rounds: list[Times]
    predicted_seconds: float | None


class _Collectives(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Counts them at the dispatcher, which they pass whether Python, DTensor or DDP calls them."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # DTensor then makes its own collectives, and those come here.
        self.count += "c10d" in func.namespace and not func.__name__.startswith(_NO_COLLECTIVES)
        return func(*args, **(kwargs or {}))


class Contender:
    """A model that is ready to train on its `tokens`."""

    def __init__(self, model: Any, tokens: torch.Tensor, predicted: float | None = None) -> None:
        self.model, self._tokens, self.predicted_seconds = model, tokens, predicted
        self._optimizer = torch.optim.AdamW(model.parameters())

    def passes(self) -> torch.Tensor:
        loss: torch.Tensor = self.model(input_ids=self._tokens, labels=self._tokens).loss
        loss.backward()  # type: ignore[no-untyped-call]
        return loss.detach()

    def step(self) -> Times:
        dist.barrier()
        wall, cpu = time.perf_counter(), time.process_time()
        self.passes()
        passes_cpu = time.process_time() - cpu
        self._optimizer.step()
        self._optimizer.zero_grad()
        return Times(passes_cpu, time.process_time() - cpu, time.perf_counter() - wall)

    def count_collectives(self) -> int:
        with _Collectives() as seen:  # type: ignore[no-untyped-call]
            self.passes()
        self._optimizer.zero_grad()
        return int(seen.count)

    def loss_and_gradients(self) -> list[torch.Tensor]:
        """Of the whole batch, whose rows have equally many labels."""
        loss = self.passes().clone()
        dist.all_reduce(loss)
        gradients = [parameter.grad for parameter in self.model.parameters()]
        self._optimizer.zero_grad()
        whole = [x.full_tensor() if isinstance(x, DTensor) else x for x in gradients]
        return [loss / dist.get_world_size(), *whole]


def _own_rows(tokens: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    return tokens.chunk(mesh.size())[mesh.get_local_rank()]


def _ddp(model: Any, tokens: torch.Tensor, mesh: DeviceMesh) -> Contender:
    return Contender(DistributedDataParallel(model), _own_rows(tokens, mesh))


def _fsdp(model: Any, tokens: torch.Tensor, mesh: DeviceMesh) -> Contender:
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return Contender(model, _own_rows(tokens, mesh))


def _tensor_parallel(model: Any, tokens: torch.Tensor, mesh: DeviceMesh) -> Contender:
    styles: dict[str, Any] = {name: ColwiseParallel() for name in _COLUMNS}
    styles |= {name: RowwiseParallel() for name in _ROWS}
    for name, module in list(model.named_modules()):
        if style := styles.get(name.rpartition(".")[2]):
            parallelize_module(module, mesh, style)
    return Contender(model, tokens)


PEERS: dict[str, Callable[[Any, torch.Tensor, DeviceMesh], Contender]] = {
    "DDP": _ddp,
    "FSDP2": _fsdp,
    "tensor parallelism": _tensor_parallel,
}


def pins_like(peer: str, model: Any) -> dict[str, Any]:
    """Where that peer keeps each parameter and the batch."""
    if peer != "tensor parallelism":
        return {"*": None if peer == "DDP" else [Shard(0)], **_CUT_BATCH}
    cuts = {name: [Shard(0)] for name in _COLUMNS} | {name: [Shard(1)] for name in _ROWS}
    weights = {name: cuts.get(name.split(".")[-2]) for name, _ in model.named_parameters()}
    return weights | dict.fromkeys(_CUT_BATCH)


def planned(
    client: Client, model: Any, tokens: torch.Tensor, mesh: DeviceMesh, **options: Any
) -> Contender:
    batch = {"input_ids": tokens, "labels": tokens}
    plan = shardplan.torch.plan(client, model, (), batch, mesh=mesh, training=True, **options)
    return Contender(shardplan.torch.parallelize(model, plan, mesh), tokens, plan.cost.seconds)


def build(sizes: Mapping[str, int]) -> tuple[Any, torch.Tensor]:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, use_cache=False)
    tokens = torch.randint(config.vocab_size, (_BATCH, _LENGTH))
    return transformers.LlamaForCausalLM(config), tokens


def take_turns(
    address: str, sizes: Mapping[str, int], rounds: int, searches: bool
) -> dict[str, Outcome]:
    """By contender: each peer, a plan "like" each, and the "searched" plan if it `searches`."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model, tokens = build(sizes)
    contenders = {}
    with Client(address) as client:
        for peer, wrap in PEERS.items():
            contenders[peer] = wrap(copy.deepcopy(model), tokens, mesh)
            contenders[f"like {peer}"] = planned(
                client, copy.deepcopy(model), tokens, mesh, pins=pins_like(peer, model)
            )
        if searches:
            contenders["searched"] = planned(
                client, copy.deepcopy(model), tokens, mesh, cluster=shardplan.torch.measure(mesh)
            )

    expected = Contender(model, tokens).loss_and_gradients()
    for name, contender in contenders.items():
        message = f"{name} differs from one process: {{}}".format
        torch.testing.assert_close(contender.loss_and_gradients(), expected, msg=message)
        for _ in range(_WARM_UP_STEPS):
            contender.step()
    times: dict[str, list[Times]] = {name: [] for name in contenders}
    for index in range(rounds):
        # Each leaves the caches and the allocator to the next, so none is always the later one.
        for name in reversed(contenders) if index % 2 else contenders:
            times[name].append(contenders[name].step())
    return {
        name: Outcome(contender.count_collectives(), times[name], contender.predicted_seconds)
        for name, contender in contenders.items()
    }
