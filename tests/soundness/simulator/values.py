"""Random contents for operands, within the domain that each op needs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tests.soundness.simulator.layout import Shape
from tests.soundness.simulator.partials import is_floating

# "" leaves the dtype out of the request, which means float32.
FLOATS = ("", "float32", "float16", "bfloat16", "float64")
INTEGERS = ("int32", "int64")
NUMBERS = FLOATS + INTEGERS
ANY_DTYPE = (*NUMBERS, "bool", "bool")
INDEX_DTYPES = (*INTEGERS, "")


class Context(NamedTuple):
    """The call that an operand belongs to, and the operand's place if it is one of a list."""

    shapes: Mapping[str, Any]
    attrs: Mapping[str, Any]
    item: int


class Values(NamedTuple):
    """How to fill one operand."""

    make: Callable[[np.random.Generator, Shape, Context], np.ndarray]
    # The dtypes of an index, mask or counter. Empty: a value operand, with the call's dtype.
    dtypes: tuple[str, ...] = ()

    def fill(
        self, rng: np.random.Generator, shape: Shape, dtype: str, context: Context
    ) -> np.ndarray:
        array = np.asarray(self.make(rng, shape, context))
        if self.dtypes or is_floating(dtype):
            return array
        if dtype == "bool":
            return np.asarray(array > 0)
        # Rounding away from zero keeps divisors from vanishing.
        return np.asarray(np.sign(array) * np.ceil(np.abs(array) * 2), dtype=np.int64)


def between(low: float, high: float) -> Values:
    return Values(lambda rng, shape, _: rng.uniform(low, high, shape))


def indices(bound: Callable[[Context], Any]) -> Values:
    """Integers from 0 up to a bound, which may differ along the last dim."""
    return Values(lambda rng, shape, c: rng.integers(0, bound(c), shape), INDEX_DTYPES)


def _sparse(rng: np.random.Generator, shape: Shape, _: Context) -> np.ndarray:
    # At an even density, `any` and `all` of a few elements would hardly ever vary.
    density = (0.05, 0.3, 0.7, 0.95)[rng.integers(4)]
    return np.where(rng.random(shape) < density, 1.0, 0.0)


def _distribution(rng: np.random.Generator, shape: Shape, context: Context) -> np.ndarray:
    weights = rng.uniform(0.1, 1, shape)
    return weights / weights.sum(axis=context.attrs.get("axis", -1), keepdims=True)


REALS = between(-3, 3)
POSITIVE = between(0.3, 3)
PROBABILITIES = between(0.05, 0.95)
# Safe to divide by, and a long product of them neither vanishes nor explodes.
NEAR_UNIT = Values(
    lambda rng, shape, _: (
        np.exp(rng.uniform(-0.4, 0.4, shape)) * (rng.integers(0, 2, shape) * 2 - 1)
    )
)
# Few distinct values, for the ops that ties and zeros matter to.
COARSE = Values(lambda rng, shape, _: rng.integers(-1, 3, shape) * 1.0)
SPARSE = Values(_sparse)
DISTRIBUTIONS = Values(_distribution)
FLAGS = Values(lambda rng, shape, _: rng.random(shape) < 0.5, ("bool",))
SEEDS = Values(lambda rng, shape, _: rng.integers(0, 1000, shape), ("int64",))
