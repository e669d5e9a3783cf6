"""What a microbatch has of a tensor, and of a node's tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

from shardplan.torch._rewriting.draft import Node

WHOLE: Final = "whole"
SUMMED: Final = "summed"


class Part(NamedTuple):
    """The dim consists of equal runs, each of which is cut into one piece for each microbatch.

    The batch's own dim is one run. [sequence, batch], flattened, has a run for each position.
    """

    dim: int
    runs: int = 1

    def fits(self, shape: Sequence[int], count: int) -> bool:
        return self.dim < len(shape) and shape[self.dim] % (self.runs * count) == 0


Form = Part | Literal["whole", "summed"]
"""A part of the tensor, all of it, or a term of the sum that it is."""


@dataclass(frozen=True)
class Way:
    """The forms of a node's operands and results.

    Attributes:
        draws: Whether each microbatch needs random numbers of its own.
        amend: Gives the node that runs, if that differs in more than its shapes.
    """

    inputs: tuple[Form, ...]
    outputs: tuple[Form, ...]
    draws: bool = False
    amend: Callable[[Node], Node] | None = None

    @classmethod
    def whole(cls, node: Node) -> "Way":
        one: tuple[Form] = (WHOLE,)
        return cls(one * len(node.inputs), one * len(node.outputs))

    @property
    def is_whole(self) -> bool:
        return all(form == WHOLE for form in (*self.inputs, *self.outputs))
