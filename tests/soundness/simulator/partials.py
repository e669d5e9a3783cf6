"""Turns a value into the terms of a pending reduction, and back."""

import numpy as np

_COMBINERS = {
    "SUM": np.add,
    "AVG": np.add,
    "MAX": np.maximum,
    "MIN": np.minimum,
    "PROD": np.multiply,
    "ANY": np.logical_or,
    "ALL": np.logical_and,
}
KINDS = tuple(_COMBINERS)


def is_floating(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def kinds_for(dtype: str) -> tuple[str, ...]:
    """The kinds of partial that the contract allows on a dtype."""
    if is_floating(dtype):
        return ("SUM", "AVG", "MAX", "MIN", "PROD")
    if dtype == "bool":
        return ("SUM", "MAX", "MIN", "PROD", "ANY", "ALL")
    return ("SUM", "MAX", "MIN", "PROD")


def combine(terms: np.ndarray, kind: str) -> np.ndarray:
    """Reduces the first axis. On bools a sum is an or, as in PyTorch."""
    result = _COMBINERS[kind].reduce(terms, axis=0, dtype=terms.dtype)
    return np.asarray(result / len(terms) if kind == "AVG" else result)


def split(value: np.ndarray, kind: str, count: int, rng: np.random.Generator) -> np.ndarray:
    """Stacks `count` unequal terms that combine to `value` on a new first axis."""
    shape = (count, *value.shape)
    # Per element, one term settles the result, so that no process is special.
    settles = rng.integers(count, size=value.shape) == np.arange(count).reshape(
        (count,) + (1,) * value.ndim
    )
    if value.dtype == bool:
        coin = rng.random(shape) < 0.5
        is_or = kind in ("SUM", "MAX", "ANY")
        return np.where(settles, value, value & coin if is_or else value | coin)

    is_real = value.dtype.kind == "f"
    magnitude = rng.uniform(0.5, 2.5, shape) if is_real else rng.integers(1, 4, shape)
    if kind == "MAX":
        return np.where(settles, value, value - magnitude)
    if kind == "MIN":
        return np.where(settles, value, value + magnitude)

    sign = np.where(rng.random(shape) < 0.5, -1, 1)
    if kind == "PROD":
        factors = np.where(settles, 1, sign * magnitude if is_real else sign)
        others = factors.prod(axis=0)
        return np.where(settles, value / others if is_real else value * others, factors)

    addends = np.where(settles, 0, sign * magnitude)
    total = value * count if kind == "AVG" else value
    return np.where(settles, total - addends.sum(axis=0), addends)
