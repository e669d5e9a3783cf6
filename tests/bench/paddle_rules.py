"""Our answers beside those of Paddle's own rules, on the same calls, in CPU seconds."""

import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from shardplan import Answer, Client, Mesh, Query, Tensor
from tests.bench.processes import fresh_server
from tests.bench.report import Figure, Turns

_ROUNDS, _BATCH_SIZES = 15, range(4, 2004, 4)
_MESH = Mesh.named(dp=4, tp=8)


def _queries(batch: int) -> Iterator[Query]:
    """Common ops of a transformer layer, with attributes in the order of Paddle's rules."""
    hidden, vector = Tensor([batch, 4096, 4096], ["dp", None, "tp"]), Tensor([4096])
    rows, weight = (
        Tensor([batch, 4096, 4096], ["dp", None, None]),
        Tensor([4096, 14336], [-1, "tp"]),
    )
    yield Query("add", _MESH, [hidden, vector], {})
    yield Query("matmul", _MESH, [rows, weight], {"transpose_x": False, "transpose_y": False})
    yield Query(
        "layer_norm", _MESH, [rows, vector, vector], {"epsilon": 1e-6, "begin_norm_axis": 2}
    )
    yield Query("softmax", _MESH, [hidden], {"axis": 2})
    yield Query("sum", _MESH, [hidden], {"axis": [2], "keepdim": False})
    yield Query("reshape", _MESH, [hidden], {"shape": [0, 0, 32, 128]})


def measure(flags: Namespace) -> Iterator[Figure]:
    # The other parts run without Paddle.
    from paddle.base import core

    import shardplan.paddle as sp

    queries = [query for batch in _BATCH_SIZES for query in _queries(batch)]
    calls = [
        (q.op, [*(sp.to_spec(x, _MESH) for x in q.inputs if x), *(q.attrs or {}).values()])
        for q in queries
    ]
    with fresh_server() as server, Client(server.address, cache_size=0) as client:

        def seconds_per_call(work: Callable[[], object]) -> tuple[float, float]:
            """Those of the server, and those of the server and this process together."""
            served, own = server.cpu_seconds(), time.process_time()
            work()
            served, own = server.cpu_seconds() - served, time.process_time() - own
            return served / len(calls), (served + own) / len(calls)

        def call_each(get_rule: Callable[[str], Any]) -> float:
            bound = [(get_rule(op).infer_forward, arguments) for op, arguments in calls]
            return seconds_per_call(lambda: all(infer(*x) for infer, x in bound))[1]

        def ask_batch() -> None:
            if not all(isinstance(answer, Answer) for answer in client.infer_batch(queries)):
                raise RuntimeError("the server refused an item")

        paddles, batched, adapted = [], [], []
        for _ in range(flags.rounds or _ROUNDS):
            paddles.append(call_each(core.get_phi_spmd_rule))
            batched.append(seconds_per_call(ask_batch))
            adapted.append(call_each(lambda op: sp.get_spmd_rule(client, op)))
    for name, ours in (
        ("batched item, server", [served for served, _ in batched]),
        ("batched item, server and Python", [both for _, both in batched]),
        ("get_spmd_rule's call, server and Python", adapted),
    ):
        turns = Turns(ours, paddles)
        yield Figure(f"{name} / Paddle's rule", turns.ratio, "x", None, 0, str(turns))
