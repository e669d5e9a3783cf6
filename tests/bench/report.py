"""Figures, each beside its target."""

import operator
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

_IS_MET = {"at most": operator.le, "at least": operator.ge, "under": operator.lt}


@dataclass(frozen=True)
class Figure:
    """`basis` says what the value was worked out from. Without a `bound` there is no target."""

    name: str
    value: float
    unit: str
    bound: Literal["at most", "at least", "under"] | None
    target: float
    basis: str

    @property
    def is_met(self) -> bool:
        return not self.bound or bool(_IS_MET[self.bound](self.value, self.target))


@dataclass(frozen=True)
class Turns:
    """The CPU seconds of two contenders that took turns, round by round."""

    first: Sequence[float]
    second: Sequence[float]

    @property
    def ratio(self) -> float:
        """A machine's speed drifts, so each round gives its own ratio, and this is their median."""
        return statistics.median(self._ratios())

    def __str__(self) -> str:
        times = " and ".join(duration(statistics.median(s)) for s in (self.first, self.second))
        ratios = self._ratios()
        return f"{times}; rounds from {_number(min(ratios))}x to {_number(max(ratios))}x"

    def _ratios(self) -> list[float]:
        return [first / second for first, second in zip(self.first, self.second, strict=True)]


def duration(seconds: float) -> str:
    unit, scale = ("us", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1.0)
    return f"{_number(seconds * scale)} {unit}"


def print_figures(figures: Iterable[Figure]) -> None:
    print_table(
        ["Figure", "Measured", "Target", "Result", "From"],
        [
            [
                figure.name,
                f"{_number(figure.value)}{figure.unit}",
                f"{figure.bound} {figure.target:g}{figure.unit}" if figure.bound else "none",
                "" if not figure.bound else "met" if figure.is_met else "MISSED",
                figure.basis,
            ]
            for figure in figures
        ],
    )


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print()
    for row in header, *rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _number(value: float) -> str:
    return f"{value:.{2 if abs(value) < 10 else 1 if abs(value) < 100 else 0}f}"
