"""Fits the constants of core/job/accuracy.cc to published runs, through PlanJob's `sustained`."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Json = dict[str, Any]
Rates = dict[str, float]  # The fields of a Sustained.
Vector = NDArray[np.float64]

_GENERATIONS = {"a100": "A100", "h100": "H100", "b200": "B200"}
_NUDGE = 0.05  # Of a constant's logarithm.
_USUAL_ERROR = 0.1  # A run that is much further off counts for little.
_PULL = 0.02  # Towards the constants of the same kind. It decides only where no run does.


@dataclass(frozen=True)
class Constant:
    kind: str
    case: str = ""

    def __str__(self) -> str:
        return f"{self.kind}, {self.case}" if self.case else self.kind


def constants_of(request: Json) -> dict[str, list[Constant]]:
    """The constants whose product is each field."""
    generation = _GENERATIONS[request["hardware"]["device"][:4]]
    arithmetic = Constant("arithmetic", generation)
    tuned = request["trainer"]["name"] == "megatron"
    kernels = [] if tuned else [Constant("PyTorch's kernels")]
    return {
        "memory_share": kernels,
        "matmul_share": [*kernels, arithmetic],
        "attention_share": [arithmetic if tuned else Constant("PyTorch's attention", generation)],
        "network_share": [Constant("links between nodes")],
        "launch_seconds": [Constant("launch seconds")],
    }


def rates_of(request: Json, values: dict[Constant, float]) -> Rates:
    fields = constants_of(request).items()
    return {field: math.prod(values[c] for c in factors) for field, factors in fields}


class Fit:
    """A robust regression of log step times, on their slopes at the server's own constants."""

    def __init__(
        self, runs: Sequence[Json], own: Sequence[Rates], predict: Callable[[Json, Rates], float]
    ) -> None:
        self.own: dict[Constant, float] = {}
        slopes: list[dict[Constant, float]] = []
        misses = []
        for run, rates in zip(runs, own, strict=True):
            seconds = predict(run, rates)
            misses.append(math.log(run["step_seconds"] / seconds))
            slopes.append(defaultdict(float))
            for field, factors in constants_of(run["request"]).items():
                if not factors:
                    continue
                self.own[factors[-1]] = rates[field] / math.prod(self.own[c] for c in factors[:-1])
                nudged = predict(run, {**rates, field: rates[field] * math.exp(_NUDGE)})
                for constant in factors:
                    slopes[-1][constant] += math.log(nudged / seconds) / _NUDGE
        self._sources = [run["source"] for run in runs]
        self._misses = np.array(misses)
        self._slopes = np.array([[row[c] for c in self.own] for row in slopes])

    def solve(self, without: str | None = None) -> dict[Constant, float]:
        # Runs of one source share their software's quirks, so many of them say little more.
        counts = Counter(self._sources)
        weights = np.array([(s != without) / math.sqrt(counts[s]) for s in self._sources])
        alike = np.array([[a.kind == b.kind for b in self.own] for a in self.own], dtype=float)
        spread = np.eye(len(self.own)) - alike / alike.sum(axis=1, keepdims=True)
        logs = np.log(list(self.own.values()))
        change: Vector = np.zeros(len(self.own))
        for _ in range(50):
            left = self._misses - self._slopes @ change
            roots = np.sqrt(weights / (1 + (left / _USUAL_ERROR) ** 2))
            change = np.linalg.lstsq(
                np.vstack([roots[:, None] * self._slopes, _PULL * spread]),
                np.concatenate([roots * self._misses, -_PULL * spread @ logs]),
            )[0].astype(np.float64)
        return dict(zip(self.own, np.exp(logs + change).tolist(), strict=True))
