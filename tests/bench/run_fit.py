"""Fits the constants of core/job/accuracy.cc to published runs, through PlanJob's `sustained`."""

import math
from collections import Counter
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


def constants_of(request: Json) -> dict[str, Constant]:
    """The constant that sets each field."""
    trainer = request["trainer"]
    generation = _GENERATIONS[request["hardware"]["device"][:4]]
    arithmetic = Constant("arithmetic", generation)
    tuned = trainer["name"] == "megatron"
    return {
        "matmul_share": arithmetic,
        "attention_share": arithmetic if tuned else Constant("portable attention", generation),
        "memory_share": Constant("memory"),
        "network_share": Constant("links between nodes"),
        "launch_seconds": Constant("launch seconds"),
    }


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
            slopes.append({})
            for field, constant in constants_of(run["request"]).items():
                self.own[constant] = rates[field]
                nudged = predict(run, {**rates, field: rates[field] * math.exp(_NUDGE)})
                slope = math.log(nudged / seconds) / _NUDGE
                slopes[-1][constant] = slopes[-1].get(constant, 0) + slope
        self._sources = [run["source"] for run in runs]
        self._misses = np.array(misses)
        self._slopes = np.array([[row.get(c, 0) for c in self.own] for row in slopes])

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
