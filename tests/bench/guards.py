"""What a parallelized model checks before each call, beside the step that follows."""

import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from shardplan import Client, Cluster
from tests.bench.processes import fresh_server
from tests.bench.report import Figure, Turns

_ROUNDS = 40
# As in examples/train_llama.py.
_SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_BATCH, _LENGTH = 16, 32
_CLUSTER = Cluster(flops_per_second=20e9, memory_bytes_per_second=5e9)


def _build() -> tuple[Any, dict[str, Any]]:
    import torch  # The other parts need not wait for PyTorch to load.
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(**_SIZES, num_attention_heads=4, use_cache=False)
    tokens = torch.randint(config.vocab_size, (_BATCH, _LENGTH))
    return transformers.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens}


def _time_rounds(plan: Any, rounds: int) -> list[tuple[float, float, float]]:
    """CPU seconds, of all threads: the guards, those with the ranks' exchange, and the step."""
    import torch
    from torch.distributed.device_mesh import init_device_mesh

    from shardplan.torch import parallelize
    from shardplan.torch._runtime.batch import Batch

    model, batch = _build()
    parallelize(model, plan, init_device_mesh("cpu", plan.mesh.shape))
    forward, optimizer = model.forward, torch.optim.AdamW(model.parameters())

    def step_after(check: Any) -> tuple[float, float]:
        """A check is timed where it really runs, with caches that a step has just filled."""
        start = time.process_time()
        check()
        checked = time.process_time()
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return checked - start, time.process_time() - checked

    def one_round() -> tuple[float, float, float]:
        guards, _ = step_after(
            lambda: forward.check_alone(Batch(forward._grid, forward._bind((), batch)))
        )
        return guards, *step_after(lambda: forward.check((), batch))

    one_round()
    return [one_round() for _ in range(rounds)]


def measure(flags: Namespace) -> Iterator[Figure]:
    import shardplan.torch
    from tests.client.bridge.pool import Pool

    model, batch = _build()
    with fresh_server() as server, Client(server.address) as client:
        options: Any = {"mesh": (2, 2), "training": True, "cluster": _CLUSTER}
        plan = shardplan.torch.plan(client, model, (), batch, **options)
    with closing(Pool()) as pool:
        by_rank = pool.run(_time_rounds, plan, flags.rounds or _ROUNDS)
    guards, checks, steps = (
        [sum(times[kind] for times in ranks) for ranks in zip(*by_rank, strict=True)]
        for kind in range(3)
    )
    for name, seconds in (("guards", guards), ("guards and the exchange", checks)):
        turns = Turns(seconds, steps)
        basis = str(turns).partition(";")[0] + ", on all four ranks"
        yield Figure(f"{name} / small Llama's step", 100 * turns.ratio, "%", "under", 1, basis)
