"""A Llama's training step on two gloo ranks, beside DDP, FSDP2 and tensor parallelism."""

import statistics
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from tests.bench.processes import fresh_server
from tests.bench.report import Figure, Turns, duration, print_table

if TYPE_CHECKING:
    from tests.bench.contenders import Outcome

_ROUNDS = 20
_RANKS = 2
SIZES = {
    "vocab_size": 2048,
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}
# Its kernels take next to no time, which leaves the cost of calling them.
TINY_SIZES = SIZES | {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 44}

_ByRank = Sequence[Mapping[str, "Outcome"]]


def measure(flags: Namespace) -> Iterator[Figure]:
    # The other parts need not wait for PyTorch to load.
    from tests.bench.contenders import PEERS, take_turns
    from tests.client.bridge.pool import Pool

    rounds = flags.rounds or _ROUNDS
    with fresh_server() as server, closing(Pool(_RANKS)) as pool:
        full = pool.run(take_turns, server.address, SIZES, rounds, searches=True)
        tiny = pool.run(take_turns, server.address, TINY_SIZES, rounds, searches=False)

    rows = []
    for peer in PEERS:
        ours = f"like {peer}"
        turns, tiny_turns = (
            Turns(*(_seconds(run, name, "passes_cpu") for name in (ours, peer)))
            for run in (full, tiny)
        )
        count, peers_count = (max(r[name].collectives for r in full) for name in (ours, peer))
        most_cpu, most_count = (1.1, 8) if peer == "DDP" else (1.0, peers_count)
        yield Figure(f"CPU / {peer}'s", turns.ratio, "x", "at most", most_cpu, str(turns))
        basis = f"{peer} has {peers_count}"
        yield Figure(f"collectives at {peer}'s layout", count, "", "at most", most_count, basis)
        counts = " and ".join(str(tiny[0][name].collectives) for name in (ours, peer))
        rows.append([peer, f"{tiny_turns.ratio:.2f}x", counts, str(tiny_turns)])
    print_table(["At hidden size 16, against", "CPU", "Collectives", "From"], rows)
    yield from _searched(full, list(PEERS))


def _searched(by_rank: _ByRank, peers: Sequence[str]) -> Iterator[Figure]:
    """Whole steps, with the optimizer's."""
    for clock, field in (("CPU", "step_cpu"), ("time", "step_wall")):
        best = min(peers, key=lambda peer: statistics.median(_seconds(by_rank, peer, field)))
        turns = Turns(*(_seconds(by_rank, name, field) for name in ("searched", best)))
        name = f"searched plan: {clock} / the best peer's"
        yield Figure(name, turns.ratio, "x", "at most", 1, f"{best}; {turns}")
    for_layouts = (_seconds(by_rank, f"like {peer}", "step_wall") for peer in peers)
    turns = Turns(
        _seconds(by_rank, "searched", "step_wall"), min(for_layouts, key=statistics.median)
    )
    name = "searched plan: time / the best pinned plan's"
    yield Figure(name, turns.ratio, "x", "at most", 1, str(turns))
    predicted = by_rank[0]["searched"].predicted_seconds
    assert predicted is not None
    measured = statistics.median(_seconds(by_rank, "searched", "step_wall"))
    error = 100 * abs(predicted / measured - 1)
    basis = f"{duration(predicted)} predicted, {duration(measured)} measured"
    yield Figure("searched plan: error of its time", error, "%", "at most", 25, basis)


def _seconds(by_rank: _ByRank, name: str, field: str) -> list[float]:
    """Round by round: the ranks' mean CPU, or the time of the slower one."""
    combine = max if field == "step_wall" else statistics.mean
    rounds = zip(*(outcomes[name].rounds for outcomes in by_rank), strict=True)
    return [combine([getattr(times, field) for times in ranks]) for ranks in rounds]
