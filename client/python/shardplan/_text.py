"""Figures, tables and paragraphs, written as the command line writes them."""

import textwrap
from collections.abc import Iterable, Sequence

_COLUMNS = 100


def seconds(value: float) -> str:
    return _quantity(value * 1e9, ("ns", "us", "ms", "s"))


def size(count: float) -> str:
    return f"{count:.0f} B" if count < 1000 else _quantity(count / 1e3, ("kB", "MB", "GB", "TB"))


def _quantity(number: float, units: Sequence[str]) -> str:
    """Three significant digits. The thresholds allow for rounding."""
    if number >= 999.5 and len(units) > 1:
        return _quantity(number / 1000, units[1:])
    decimals = 0 if number >= 99.95 else 1 if number >= 9.995 else 2
    return f"{number:.{decimals}f} {units[0]}"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Indented lines."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [_printable("  ".join(["", *map(str.ljust, row, widths)]).rstrip()) for row in rows]


def paragraphs(texts: Iterable[str]) -> list[str]:
    """Indented lines. Those that continue a paragraph are indented further."""
    wrapper = textwrap.TextWrapper(
        _COLUMNS, "  ", "    ", break_long_words=False, break_on_hyphens=False
    )
    return [line for text in texts for line in wrapper.wrap(_printable(text))]


def _printable(text: str) -> str:
    """A model's name must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
