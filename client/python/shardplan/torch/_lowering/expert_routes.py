"""Brings the rows of tokens to their experts, on this process or, by ROUTE_TOKENS, on its peers."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from shardplan.torch._lowering.kernel import Block, Peers

# Smaller batches would save little memory, and read an expert's matrices again and again.
_LEAST_BATCH = 64

Compute = Callable[..., Sequence[Tensor]]
"""Takes an expert's index on its process, and some rows of each operand, which it may overwrite.
Its results have the shapes and dtypes of the first operands' rows."""

Take = Callable[[Tensor, Tensor], object]
"""Takes some routes to one expert, and their rows of a result."""


class Routes:
    """One call's routes. Each goes by its position among the flattened ids.

    Attributes:
        planned: How many routes the plan expects at this process's experts.
    """

    def __init__(self, ids: Tensor, stack: Block, peers: Peers | None, turns: int = 1) -> None:
        """`stack` is this process's part of the experts. A route that no peer holds is skipped.

        An expert takes an even share of the routes in `turns` batches.
        """
        self._peers, (self._tokens, self._choices) = peers, ids.shape
        stacks, experts = peers.blocks(1) if peers else [stack], stack.global_shape[0]
        self._held = [range(x.offset[0], x.offset[0] + x.shape[0]) for x in stacks]
        self._index = peers.index if peers else 0
        tokens = sum(x.shape[0] for x in peers.blocks(0)) if peers else self._tokens
        share = -(-tokens * self._choices // experts)
        self.planned, self._batch = share * stack.shape[0], -(-share // turns)

        # A route to no expert at all sorts last.
        ids, order = ids.flatten().where(ids.flatten() >= 0, experts).sort(stable=True)
        self._counts = torch.searchsorted(ids, torch.arange(experts + 1, device=ids.device)).diff()
        self._table: list[list[int]] | None = self._tally()
        own = self._table[self._index]
        bounds = [0, *itertools.accumulate(own)]
        self._order = torch.cat([order[bounds[x.start] : bounds[x.stop]] for x in self._held])
        self._lengths = [own[expert] for held in self._held for expert in held]

    def visit(
        self, operands: Sequence[Tensor], compute: Compute, takers: Sequence[Take | None]
    ) -> None:
        """Every visit calls `compute` on the same batches of routes, in the same order.

        Args:
            operands: Matrices with a row for each token, or vectors with an entry for each route.
            takers: By result, or None if it is not needed.
        """
        if self._peers is not None:
            self._travel(self._peers, operands, compute, takers)
            return
        for expert, routes in self._batches(_split(self._order, self._lengths)):
            _hand(takers, routes, compute(expert, *(self._rows(x, routes) for x in operands)))

    def _travel(
        self,
        peers: Peers,
        operands: Sequence[Tensor],
        compute: Compute,
        takers: Sequence[Take | None],
    ) -> None:
        table, self._table = self._table or self._tally(), None
        own = self._held[self._index]
        sent = [sum(table[self._index][expert] for expert in held) for held in self._held]
        coming = [counts[own.start : own.stop] for counts in table]
        received = list(map(sum, coming))
        arrived = [peers.all_to_all(self._rows(x, self._order), sent, received) for x in operands]

        # The rows come sorted by peer and then by expert, and their results take their places.
        places = torch.arange(sum(received), device=self._order.device)
        spans = _split(places, list(itertools.chain(*coming)))
        by_expert = (torch.cat(spans[expert :: len(own)]) for expert in range(len(own)))
        puts = [functools.partial(rows.index_copy_, 0) for rows in arrived[: len(takers)]]
        for expert, at in self._batches(by_expert):
            _hand(puts, at, compute(expert, *(rows.index_select(0, at) for rows in arrived)))
        del arrived[len(takers) :]

        for take, results in zip(takers, arrived, strict=True):
            if take is not None:
                returned = _split(peers.all_to_all(results, received, sent), self._lengths)
                # An expert at a time, as a GPU would add a token's results in any order.
                for routes, rows in zip(_split(self._order, self._lengths), returned, strict=True):
                    take(routes, rows)

    def _tally(self) -> list[list[int]]:
        """By peer, its routes to each expert. It waits for the device."""
        counts = self._peers.all_gather(self._counts) if self._peers else self._counts[None]
        return counts.tolist()

    def _batches(self, by_expert: Iterable[Tensor]) -> Iterator[tuple[int, Tensor]]:
        """An expert that has more than its share of the routes takes them in turns."""
        room = self.planned
        for expert, routes in enumerate(by_expert):
            room -= len(routes)
            # Products that cannot be saved have to fit in the scratch space.
            most = max(self._batch if room >= 0 else self._batch // 2, _LEAST_BATCH)
            if len(routes):
                yield from ((expert, x) for x in routes.chunk(-(-len(routes) // most)))

    def _rows(self, operand: Tensor, routes: Tensor) -> Tensor:
        return operand.index_select(0, routes // self._choices if operand.ndim > 1 else routes)


def _split(tensor: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
    return tensor.split_with_sizes(lengths) if lengths else ()


def _hand(takers: Sequence[Take | None], routes: Tensor, results: Sequence[Tensor]) -> None:
    for take, rows in zip(takers, results, strict=True):
        if take is not None:
            take(routes, rows)
