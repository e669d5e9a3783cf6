"""Random shapes and attributes for the generators of calls."""

import math
import random
from typing import Any

from tests.soundness.simulator.layout import Shape
from tests.soundness.simulator.rules import Rule

# Sizes that small meshes divide, and sizes that leave short and empty shards.
_SIZES = (1, 1, 2, 2, 2, 3, 3, 4, 4, 4, 4, 5, 6, 6, 7, 8, 8, 12)
# Some calls use these alone, so that many dims at once take nested cuts or can be sent as -1.
_EVEN_SIZES = (2, 2, 4, 4, 8)
_MAX_ELEMENTS = 400


class Draw(random.Random):
    """The choices behind one random call of `rule`."""

    def __init__(self, seed: str, rule: Rule) -> None:
        super().__init__(seed)
        self._rule = rule
        self._sizes = _EVEN_SIZES if self.flag(0.2) else _SIZES
        # The dtype of the call's value operands.
        self.dtype = "float32"

    def takes(self, attr: str) -> bool:
        """Aliases and gradients share a generator with their op, but not all its attributes."""
        return any(attr in known.spellings() for known in self._rule.attrs)

    def reads(self, operand: str) -> bool:
        return any(known.name == operand for known in self._rule.inputs)

    @property
    def is_gradient(self) -> bool:
        return self._rule.op.endswith("_grad")

    def flag(self, probability: float = 0.5) -> bool:
        return self.random() < probability

    def pick(self, *options: Any) -> Any:
        return self.choice(options)

    def size(self, largest: int = 12) -> int:
        return self.choice([size for size in self._sizes if size <= largest] or [1])

    def shape(self, min_rank: int = 0, max_rank: int = 4, elements: int = _MAX_ELEMENTS) -> Shape:
        rank = self.randint(min_rank, max_rank)
        if rank == 0:
            # Scalars cannot be cut, so they get less than their share.
            rank = self.randint(0, max_rank)
        while math.prod(shape := tuple(self.size() for _ in range(rank))) > elements:
            pass
        return shape

    def shape_or_empty(self) -> Shape:
        """Now and then a shape with no elements."""
        shape = self.shape()
        return resized(shape, self.randrange(len(shape)), 0) if shape and self.flag(0.04) else shape

    def broadcastable(self, shape: Shape) -> Shape:
        """A shape that broadcasts to `shape`."""
        if self.flag():
            return shape
        trailing = shape[self.randint(0, len(shape)) :] if self.flag() else shape
        return self.with_ones(trailing)

    def with_ones(self, shape: Shape) -> Shape:
        return tuple(1 if self.flag(0.3) else size for size in shape)

    def spelled(self, dim: int, rank: int) -> int:
        """A dim, counted from either end."""
        return dim - rank if self.flag(0.4) else dim

    def axis(self, rank: int) -> int:
        """A scalar takes axis 0 or -1, as in Paddle."""
        return self.spelled(self.randrange(max(rank, 1)), max(rank, 1))

    def axes(self, rank: int, at_least: int = 0) -> list[int]:
        count = self.randint(at_least, max(at_least, rank - self.flag(0.7)))
        return [self.spelled(dim, rank) for dim in self.sample(range(rank), count)]

    def optional(self, name: str, shape: Shape) -> Shape | None:
        """`shape`, or at times None unless the rule requires that operand."""
        required = any(o.name == name and not o.is_optional for o in self._rule.inputs)
        return shape if required or self.flag(0.6) else None


def resized(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)
