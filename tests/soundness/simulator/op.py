"""What the simulator knows about one op: a row of the tables in ops/."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from tests.soundness.simulator.draw import Draw
from tests.soundness.simulator.process import Process
from tests.soundness.simulator.rules import Attrs
from tests.soundness.simulator.values import FLOATS, REALS, Values

# A kernel takes its operands by position: a tensor, a list of them, or None. By keyword it takes
# the attributes that it names, and `process` if it can meet an obligation. It returns one output,
# or a tuple of them. Stand-ins may also name the global `input_shapes` and `output_shapes`.
Kernel = Callable[..., Any]
# Each input's shape (a list of them, None, or a TensorType to fix its dtype), and the attributes.
Drawn = tuple[list[Any], Attrs]


@dataclasses.dataclass(frozen=True)
class Gradient:
    """What an op's gradient needs beyond the generic treatment in gradients.py."""

    # Runs on the gradient op's own operands, for a gradient that must not rerun the forward op.
    kernel: Kernel | None = None
    # Replaces the op's kernel where the gradient op lacks the attributes to run it.
    forward: Kernel | None = None
    # Forward inputs that are not handed over, each shaped and placed like the operand named.
    like: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Their shapes, from the gradient op's shapes and attributes, where they are like no operand.
    recover: Callable[[Mapping[str, Any], Attrs], Mapping[str, Any]] | None = None


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """The flops of a contraction, or of attention."""

    # How many points it loops over, from the forward operands' local shapes and the attributes.
    points: Callable[[Mapping[str, Any], Attrs], float]
    # The inputs that a contraction multiplies. Empty: it is attention.
    multiplied: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Op:
    kernel: Kernel
    # None for a custom rule's op, whose shapes are drawn along with the rule.
    draw: Callable[[Draw], Drawn] | None
    # The contents of all inputs, or of some by name.
    values: Values | Mapping[str, Values] = REALS
    # The dtypes to try on the value operands. Gradients take the floating ones.
    dtypes: tuple[str, ...] = FLOATS
    # The general law gives an output the dtype attribute, or else the first value operand's dtype.
    # By output, the exceptions: a dtype, the input whose dtype it keeps, or a function of the
    # general law's dtype and the attributes.
    output_dtypes: Mapping[str, str | Callable[[str, Attrs], str]] = dataclasses.field(
        default_factory=dict
    )
    gradient: Gradient = Gradient()
    # The (operand, dim) that settles the number or rank of the outputs, so cannot be sent as -1.
    must_know: Callable[[Attrs], Mapping[str, int]] = lambda attrs: {}
    # Whether the request has to state the outputs' shapes.
    reads_output_shapes: bool = False
    can_be_cut: bool = True
    arithmetic: Arithmetic | None = None

    def values_of(self, name: str) -> Values:
        return self.values if isinstance(self.values, Values) else self.values.get(name, REALS)


@functools.lru_cache(maxsize=1024)
def _keywords(kernel: Kernel) -> tuple[str, ...]:
    return tuple(inspect.getfullargspec(kernel).kwonlyargs) if inspect.isfunction(kernel) else ()


def bind(kernel: Kernel, attrs: Attrs) -> Callable[[Process, Any], tuple[Any, ...]]:
    """Fixes a kernel's attributes. A keyword may end in "_" to avoid one of Python's own."""
    keywords = _keywords(kernel)
    bound = {word: attrs[word.rstrip("_")] for word in keywords if word.rstrip("_") in attrs}
    wants_process = "process" in keywords

    def run(process: Process, operands: Any) -> tuple[Any, ...]:
        if wants_process:
            results = kernel(*operands, process=process, **bound)
        else:
            results = kernel(*operands, **bound)
        return tuple(results) if isinstance(results, tuple) else (results,)

    return run
