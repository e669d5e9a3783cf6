"""The runs of the part `finetune`. Every rank runs all of this, apart from the download."""

import ctypes
import time
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import transformers
from huggingface_hub import snapshot_download
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils._python_dispatch import TorchDispatchMode

import shardplan.torch
from shardplan import Client
from tests.bench.report import duration

aten = torch.ops.aten

MODEL = "distilbert/distilgpt2"
_BATCH, _LENGTH = 4, 32
_LEARNING_RATE = 5e-5
_PRECISION: dict[str, Any] = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}


class _QuickMatmuls(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Multiplies bfloat16 as an accelerator does: it sums in float32, and rounds once.

    On a CPU without bfloat16 instructions, PyTorch's own kernels take up to 70 times as long.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        if func in (aten.mm.default, aten.addmm.default) and args[0].dtype == torch.bfloat16:
            return func(*(x.float() for x in args), **(kwargs or {})).bfloat16()
        return func(*args, **(kwargs or {}))


def _keep_freed_memory() -> None:
    """Otherwise malloc maps each large tensor anew, and page faults take half of a step."""
    trim_threshold, mmap_max = -1, -4  # As malloc.h numbers them.
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def download() -> str:
    return snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])


def _load(folder: str, steps: int) -> tuple[Any, torch.Tensor]:
    """The model without dropout, and each step's batch of Python's language reference."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False
    )
    # Many topics quote others, and a model would learn what it has seen twice by heart.
    paragraphs = dict.fromkeys(
        " ".join(p.split()) for t in topics.values() for p in t.split("\n\n")
    )
    text = "\n".join(paragraphs)
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids)
    rows = tokens.unfold(0, _LENGTH, _LENGTH)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return model.train(), rows[order[torch.arange(steps * _BATCH).view(steps, _BATCH) % len(rows)]]


def _train(name: str, model: Any, batches: torch.Tensor) -> torch.Tensor:
    """Each step's loss, as this rank has it."""
    _keep_freed_memory()
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)
    losses, start = [], time.perf_counter()
    for tokens in batches:
        with _QuickMatmuls():  # type: ignore[no-untyped-call]
            loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if dist.get_rank() == 0:
        print(f"{name} took {duration(time.perf_counter() - start)}", flush=True)
    return torch.tensor(losses)


def under_plan(folder: str, steps: int, address: str) -> list[float]:
    """With FSDP2's layout as pins."""
    model, batches = _load(folder, steps)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    batch = dict.fromkeys(("input_ids", "labels"), batches[0])
    pins = {name: [Shard(0)] for name in ("*", *batch)}
    with Client(address) as client:
        plan = shardplan.torch.plan(
            client, model, (), batch, mesh=mesh, training=True, pins=pins, **_PRECISION
        )
    return _train("shardplan", shardplan.torch.parallelize(model, plan, mesh), batches).tolist()


def under_fsdp(folder: str, steps: int) -> list[float]:
    model, batches = _load(folder, steps)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(**_PRECISION))
    losses = _train("FSDP2", model, batches.chunk(mesh.size(), 1)[mesh.get_local_rank()])
    dist.all_reduce(losses)  # All rows have equally many labels.
    return (losses / mesh.size()).tolist()


@torch.no_grad()
def untrained(folder: str, steps: int, count: int) -> list[float]:
    """The pretrained model's losses on the last `count` batches."""
    model, batches = _load(folder, steps)
    return [model(input_ids=tokens, labels=tokens).loss.item() for tokens in batches[-count:]]
