"""Runs kernels that owe BALANCE_QUERIES or ROUTE_TOKENS, around the op's plain kernel.

Data crosses between processes only in the exchanges that the answer lists, in their order.
"""

import itertools
from collections.abc import Callable

import numpy as np

from tests.soundness.simulator.answer import Exchange
from tests.soundness.simulator.costs import busiest_bytes
from tests.soundness.simulator.layout import WrongAnswerError, blocks, processes, spans
from tests.soundness.simulator.process import Launch

# By operand or result, each process's shard.
Results = list[list[np.ndarray | None]]
Run = Callable[[Launch], Results]


def _split(launch: Launch, kind: str) -> tuple[list[Exchange], list[Exchange]]:
    """The exchanges before the plain kernel, and those of its results."""
    listed = [exchange for exchange in launch.exchanges if exchange.owed == kind]
    if not listed:
        raise WrongAnswerError(f"the kernel owes {kind}, but its launch lists no exchange")

    def is_early(exchange: Exchange) -> bool:
        return launch.positions.get(exchange.what, 0) < len(launch.shards)

    before = list(itertools.takewhile(is_early, listed))
    if any(map(is_early, listed[len(before) :])):
        raise WrongAnswerError("an operand is sent after a result that needs it")
    return before, listed[len(before) :]


def _swapped(launch: Launch, exchange: Exchange, shards: list[np.ndarray]) -> list[np.ndarray]:
    """Each process keeps its first half, and gets its mirror's second."""
    group, everyone = launch.obligations["BALANCE_QUERIES"], processes(launch.mesh)
    tensor = launch.tensors[launch.positions[exchange.what]]
    dims = [dim for dim, cuts in enumerate(tensor.placement.cuts) if set(cuts) == set(group)]
    if not dims or (exchange.kind, 2 * exchange.bytes) != (
        "PERMUTE",
        busiest_bytes(tensor, launch.mesh),
    ):
        raise WrongAnswerError(f"{exchange} is no swap of half of {tensor}")
    halves = [np.split(shard, 2, dims[0]) for shard in shards]
    mirrors = (
        tuple(launch.mesh[d] - 1 - c if d in group else c for d, c in enumerate(coords))
        for coords in everyone
    )
    return [
        np.concatenate([own[0], halves[everyone.index(mirror)][1]], dims[0])
        for own, mirror in zip(halves, mirrors, strict=True)
    ]


def _balance_queries(run: Run, launch: Launch) -> Results:
    before, after = _split(launch, "BALANCE_QUERIES")
    shards = list(launch.shards)
    for exchange in before:
        slot = launch.positions[exchange.what]
        shards[slot] = _swapped(launch, exchange, shards[slot])
    results = run(launch._replace(shards=shards))
    for exchange in after:
        slot = launch.positions[exchange.what] - len(shards)
        results[slot] = _swapped(launch, exchange, results[slot])
    return results


class _Routes:
    """The all-to-alls of one launch. A route is a position among a process's flattened ids."""

    def __init__(self, launch: Launch) -> None:
        group, everyone = launch.obligations["ROUTE_TOKENS"], processes(launch.mesh)
        up = launch.tensors[launch.positions["up"]]
        held = spans(up.shape[0], up.placement.cuts[0], launch.mesh)
        self.ids = launch.shards[launch.positions["expert_id"]]
        # By receiver: its senders, each with the routes that it sends, sorted by expert.
        self._sent: list[list[tuple[int, np.ndarray]]] = []
        # By receiver: the expert of each row that arrives, known from the counts alone.
        self.arriving: list[np.ndarray] = []
        counts = [np.bincount(ids.ravel(), minlength=up.shape[0]) for ids in self.ids]
        for receiver, own in zip(everyone, held, strict=True):
            experts = np.arange(own.start, own.stop)
            senders = [
                rank
                for rank, coords in enumerate(everyone)
                if all(d in group or c == receiver[d] for d, c in enumerate(coords))
            ]
            self._sent.append(
                [(s, np.nonzero(self.ids[s].ravel() == experts[:, None])[1]) for s in senders]
            )
            self.arriving.append(np.concatenate([experts.repeat(counts[s][own]) for s in senders]))

    def dispatch(self, per_route: list[np.ndarray]) -> list[np.ndarray]:
        return [np.concatenate([per_route[s][routes] for s, routes in sent]) for sent in self._sent]

    def collect(self, arrived: list[np.ndarray]) -> list[np.ndarray]:
        """[tokens, k, width] for each sender, with zeros where the group lacks the expert."""
        width = arrived[0].shape[1]
        back = [np.zeros((ids.size, width)) for ids in self.ids]
        for rows, sent in zip(arrived, self._sent, strict=True):
            ends = np.cumsum([len(routes) for _, routes in sent])
            for (sender, routes), part in zip(sent, np.split(rows, ends[:-1]), strict=True):
                back[sender][routes] = part
        return [rows.reshape(*ids.shape, width) for rows, ids in zip(back, self.ids, strict=True)]


def _route_tokens(run: Run, launch: Launch) -> Results:
    """Each row that arrives is a token of its own, with one route."""
    (first, *before), after = _split(launch, "ROUTE_TOKENS")
    if (first.kind, first.what) != ("ALL_GATHER", "counts") or any(
        exchange.kind != "ALL_TO_ALL" for exchange in before + after
    ):
        raise WrongAnswerError("rows travel by all-to-all, after their counts are gathered")
    routes, at, shards = _Routes(launch), launch.positions, list(launch.shards)
    weights = launch.shards[at["combine_weights"]]
    shards[at["expert_id"]] = [experts[:, None] for experts in routes.arriving]
    shards[at["combine_weights"]] = [np.ones((len(experts), 1)) for experts in routes.arriving]
    for exchange in before:
        own = launch.shards[at[exchange.what]]
        if exchange.what == "combine_weights":
            per_route = [shard.reshape(-1, 1) for shard in own]
        else:
            per_route = [shard.repeat(weights[0].shape[1], axis=0) for shard in own]
        shards[at[exchange.what]] = routes.dispatch(per_route)

    # Only the size of reserve_space matters.
    reserve = at["reserve_space"]
    if reserve < len(shards):
        shards[reserve] = None
    results = run(launch._replace(shards=shards))
    if reserve >= len(shards):
        shape, _, placement = launch.tensors[reserve]
        stated = blocks(shape, placement, launch.mesh)
        results[reserve - len(shards)] = [np.zeros(shape)[block] for block in stated]

    for exchange in after:
        slot = at[exchange.what] - len(shards)
        back = routes.collect(results[slot])
        if exchange.what == "y":
            back = [rows * weight[..., None] for rows, weight in zip(back, weights, strict=True)]
        results[slot] = [
            rows.sum(2 if exchange.what == "combine_weights_grad" else 1) for rows in back
        ]
    return results


def run_with_exchanges(run: Run, launch: Launch) -> Results:
    """`run` runs the plain kernel on every process."""
    if "BALANCE_QUERIES" in launch.obligations:
        return _balance_queries(run, launch)
    if "ROUTE_TOKENS" in launch.obligations:
        return _route_tokens(run, launch)
    return run(launch)
