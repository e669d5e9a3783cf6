"""Instances of the 2025 contest on intra-operator parallelism (github.com/google/iopddl)."""

import gzip
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Instance:
    """Each node takes one choice. It uses memory from its interval's start until before its end."""

    node_costs: list[list[int]]
    usages: list[list[int]]
    intervals: list[list[int]]
    edges: list[list[int]]
    edge_costs: list[list[int]]  # A row per choice of the edge's first node.
    usage_limit: int

    @classmethod
    def read(cls, path: Path) -> "Instance":
        problem = json.loads(gzip.decompress(path.read_bytes()))["problem"]
        nodes, edges = problem["nodes"], problem["edges"]
        return cls(
            node_costs=nodes["costs"],
            usages=nodes["usages"],
            intervals=nodes["intervals"],
            edges=edges["nodes"],
            edge_costs=edges["costs"],
            usage_limit=problem["usage_limit"],
        )

    def numbers(self) -> Iterator[int]:
        """In the order in which solver_bench reads them."""
        yield from (len(self.node_costs), len(self.edges), self.usage_limit)
        for interval, costs, usages in zip(
            self.intervals, self.node_costs, self.usages, strict=True
        ):
            yield from (*interval, len(costs), *costs, *usages)
        for nodes, costs in zip(self.edges, self.edge_costs, strict=True):
            yield from (*nodes, *costs)

    def checked_cost(self, choices: Sequence[int]) -> int:
        """By the contest's rules, sharing no code with the solver. Raises if they are broken."""
        counts = [len(costs) for costs in self.node_costs]
        if len(choices) != len(counts) or any(
            choice not in range(count) for choice, count in zip(choices, counts, strict=True)
        ):
            raise RuntimeError("the answer does not give each node one of its choices")
        changes: Counter[int] = Counter()
        for (start, end), usages, choice in zip(self.intervals, self.usages, choices, strict=True):
            if start < end:
                changes[start] += usages[choice]
                changes[end] -= usages[choice]
        peak = max(itertools.accumulate(changes[time] for time in sorted(changes)), default=0)
        if peak > self.usage_limit:
            raise RuntimeError(f"the answer uses {peak}, but the limit is {self.usage_limit}")
        of_nodes = sum(costs[i] for costs, i in zip(self.node_costs, choices, strict=True))
        return of_nodes + sum(
            costs[choices[a] * counts[b] + choices[b]]
            for (a, b), costs in zip(self.edges, self.edge_costs, strict=True)
        )
