"""What `plan` and a new sequence length cost a rank, beside a forward pass on fake tensors."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from shardplan import Client
from shardplan.torch._tracing.stand_ins import without_weights
from tests.bench.processes import fresh_server
from tests.bench.report import Figure, Turns
from tests.client.bridge import full_size, live_bytes

_LENGTH_STEP = 32


def measure(rounds: int) -> Iterator[Figure]:
    """No round meets a length that an earlier one has, so none gains from the other's caches."""
    passes, plans, new, cached = [], [], [], []
    with (
        fresh_server() as server,
        closing(Client(server.address)) as client,
        live_bytes.fake_mesh(full_size.MESH) as mesh,
    ):
        client.wait_until_ready()
        for turn in range(rounds):
            length = full_size.LENGTH + (3 * turn + 1) * _LENGTH_STEP
            model = full_size.model_on_meta(full_size.LLAMA)
            passes.append(_fake_pass_seconds(model, length))
            before = time.process_time()
            plan = full_size.plan_training(client, model, length=length)
            plans.append(time.process_time() - before)
            with live_bytes.parallel_fakes(model, plan, mesh):
                forward: Any = model.forward
                # Its check is all that a call does before its first kernel. About every second
                # new length sets off a full garbage collection, so a round takes the mean of two.
                batches = [_batch(length + step * _LENGTH_STEP) for step in (1, 2)]
                checks = [functools.partial(forward.check, (), batch) for batch in batches]
                new.append(statistics.mean(map(_seconds, checks)))
                cached.append(statistics.mean(map(_seconds, checks)))
    for name, seconds, most in (
        ("plan", plans, 10),
        ("a new length", new, 3),
        ("a cached length", cached, 0.02),  # Only the guards, which every call checks.
    ):
        turns = Turns(seconds, passes)
        label = f"{full_size.LLAMA}: {name} / fake pass"
        yield Figure(label, turns.ratio, "x", "at most", most, str(turns))


def _fake_pass_seconds(model: torch.nn.Module, length: int) -> float:
    """Of the second one, which finds every op in PyTorch's cache."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with without_weights(model, mode, None), mode:
        call = functools.partial(model, **_batch(length))
        call()
        return _seconds(call)


def _batch(length: int) -> dict[str, torch.Tensor]:
    tokens = torch.zeros(full_size.BATCH, length, dtype=torch.int64)
    return {"input_ids": tokens, "labels": tokens}


def _seconds(work: Callable[[], Any]) -> float:
    before = time.process_time()
    work()
    return time.process_time() - before
