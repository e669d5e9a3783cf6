"""The steps that `./dev bench gpu` times and weighs, in mixed precision on one real GPU."""

import contextlib
import functools
import gc
import math
import os
import statistics
import time
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardplan.torch
from tests.client.bridge import full_size

_WARMUP_STEPS, _TIMED_STEPS = 2, 5
_PLANNING_SECONDS = 900
_NODE_SIZE = 8
_VOCABULARY = 32000  # No model has fewer tokens.


class Run(NamedTuple):
    """The peak is that of the forward and backward passes, with AdamW's state."""

    seconds: float
    peak_bytes: int
    losses: list


@dataclass(frozen=True)
class Job:
    """On a mesh of several, the GPU plays the first rank, and its collectives send nothing."""

    model: str
    layers: int
    batch: tuple[int, int]
    mesh: tuple[int, ...] = (1,)
    options: dict = field(default_factory=dict)

    @property
    def is_alone(self):
        return math.prod(self.mesh) == 1

    def plain(self):
        model = self._model().to_empty(device="cuda")
        model.tie_weights()
        torch.manual_seed(0)
        model.apply(model._init_weights)
        return _train(model, self._batch())

    def planned(self, client):
        """The plan and its run. Between them, on one GPU, is the plan at the rates of `measure`."""
        model, batch = self._model(), self._batch()
        options = {"training": True, "timeout_seconds": _PLANNING_SECONDS} | self.options
        with self._mesh() as mesh:
            ask = functools.partial(shardplan.torch.plan, client, model, (), batch, mesh=mesh)
            with _autocast():
                plan = ask(**options)
                measured = self.is_alone and ask(cluster=shardplan.torch.measure(mesh), **options)
            torch.manual_seed(0)
            shardplan.torch.parallelize(model, plan, mesh, init=model._init_weights)
            return plan, measured, _train(model, batch)

    def _model(self):
        gc.collect()  # The last job's tensors would be counted.
        return full_size.model_on_meta(self.model, self.layers, torch.float32)

    def _batch(self):
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(_VOCABULARY, self.batch, generator=generator).to("cuda")
        return {"input_ids": tokens, "labels": tokens, "use_cache": False}

    @contextlib.contextmanager
    def _mesh(self):
        size = math.prod(self.mesh)
        backend, store = ("nccl", dist.HashStore()) if self.is_alone else ("fake", FakeStore())
        dist.init_process_group(backend, rank=0, world_size=size, store=store)
        try:
            with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(min(size, _NODE_SIZE))):
                yield init_device_mesh("cuda", self.mesh)
        finally:
            dist.destroy_process_group()


JOBS = {
    "Llama-3.2-1B": Job(full_size.LLAMA_1B, 16, (4, 2048)),
    "Llama-3.2-1B on few tokens": Job(full_size.LLAMA_1B, 16, (1, 512)),
    "a layer of Mixtral-8x7B": Job(full_size.MIXTRAL, 1, (4, 2048)),
    "Llama-3-8B on 8": Job(full_size.LLAMA, 32, (8, 8192), (8,)),
    "Llama-3-70B on 8x8": Job(full_size.LLAMA_70B, 80, (16, 8192), (8, 8), {"microbatches": 2}),
}


def _autocast():
    return torch.autocast("cuda", torch.bfloat16)


def _train(model, batch):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    times, losses = [], []
    for _ in range(_WARMUP_STEPS + _TIMED_STEPS):
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        with _autocast():
            loss = model(**batch).loss
        loss.backward()
        peak_bytes = torch.cuda.max_memory_allocated()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # This waits for the device.
        times.append(time.perf_counter() - start)
    return Run(statistics.median(times[_WARMUP_STEPS:]), peak_bytes, losses)
