"""A stand-in kernel for any CustomRule, and random rules to try.

The stand-in does everything that the rule leaves an op free to do. It combines its inputs
non-linearly at each point of the grid of factors, mixes along every factor that must stay whole,
and only then sums over the factors that an output lacks.
"""

import math
import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shardplan.v1 import inference_pb2
from tests.soundness.simulator.draw import Draw
from tests.soundness.simulator.layout import Shape
from tests.soundness.simulator.op import Arithmetic, Op
from tests.soundness.simulator.rules import Attrs, Operand, Rule

_LEADING = "..."
# A tensor's dims, each as its factors, major first.
_Term = list[list[str]]


def _parse(side: str) -> list[_Term]:
    return [
        [dim.strip("()").split() for dim in re.findall(r"\([^)]*\)|[^\s()]+", term)]
        for term in side.split(",")
    ]


def _spell_out(term: _Term, leading_dims: int) -> _Term:
    """Names the dims under "...", counting from the right so that they align."""
    if [_LEADING] not in term:
        return term
    return [[f".{n}"] for n in range(leading_dims, 0, -1)] + term[1:]


def _factor_sizes(
    terms: Sequence[_Term], shapes: Sequence[Shape], given: Mapping[str, int]
) -> dict[str, int]:
    sizes = dict(given)
    dims = [pair for t, s in zip(terms, shapes, strict=True) for pair in zip(t, s, strict=True)]
    # Each pass settles at least one more factor.
    for _ in dims:
        for factors, size in dims:
            unsettled = [f for f in factors if f not in sizes]
            if len(unsettled) == 1:
                sizes[unsettled[0]] = size // math.prod(sizes.get(f, 1) for f in factors)
    return sizes


def _local_sizes(factors: Sequence[str], size: int, sizes: Mapping[str, int]) -> list[int]:
    """Splits a shard's dim into factors. A block loses its major factors first."""
    major = next((n for n, factor in enumerate(factors) if sizes[factor] > 1), 0)
    minors = []
    for factor in reversed(factors[major + 1 :]):
        minors.append(min(size, sizes[factor]) if size else sizes[factor])
        size //= minors[-1]
    return [*[1] * major, size, *reversed(minors)]


def _on_grid(x: Tensor, term: _Term, grid: list[str], sizes: Mapping[str, int]) -> Tensor:
    """`x` with one dim per factor of the grid; a repeated factor takes the diagonal."""
    x = x.reshape(
        [n for f, s in zip(term, x.shape, strict=True) for n in _local_sizes(f, s, sizes)]
    )
    own = [grid.index(factor) for factors in term for factor in factors]
    x = torch.einsum(x, own, sorted(set(own)))
    return x[(*[slice(None) if dim in own else None for dim in range(len(grid))], ...)]


def custom_op(rule: inference_pb2.CustomRule) -> tuple[Op, Rule, Rule]:
    """The stand-in, with the operands of the op and of its gradient."""
    input_terms, output_terms = map(_parse, rule.signature.split("->"))
    given_sizes, declared_whole, summed = dict(rule.sizes), set(rule.whole), set(rule.summed)

    def spelled_out(input_shapes: list[Shape]) -> tuple[list[_Term], list[_Term], dict[str, int]]:
        leading = [len(s) - len(t) + 1 for s, t in zip(input_shapes, input_terms, strict=True)]
        ins = list(map(_spell_out, input_terms, leading))
        most = max(
            (n for n, t in zip(leading, input_terms, strict=True) if [_LEADING] in t), default=0
        )
        outs = [_spell_out(term, most) for term in output_terms]
        return ins, outs, _factor_sizes(ins, input_shapes, given_sizes)

    def points(shapes: Mapping[str, Shape], attrs: Attrs) -> int:
        ins, _, sizes = spelled_out(attrs["input_shapes"])
        local: dict[str, int] = {}
        for position, term in enumerate(ins):
            for factors, size in zip(term, shapes[f"x{position}"], strict=True):
                for factor, own in zip(factors, _local_sizes(factors, size, sizes), strict=True):
                    local[factor] = max(own, local.get(factor, 0))
        return math.prod((sizes | local).values())

    def kernel(*inputs: Tensor, input_shapes: list[Shape]) -> tuple[Tensor, ...]:
        ins, outs, sizes = spelled_out(input_shapes)
        read = list(dict.fromkeys(f for term in ins for factors in term for f in factors))
        written = [[f for factors in term for f in factors] for term in outs]
        grid = list(dict.fromkeys(read + [f for factors in written for f in factors]))

        point = sum(_on_grid(x, term, grid, sizes) for x, term in zip(inputs, ins, strict=True))
        for dim, factor in enumerate(grid):
            is_dropped = factor not in summed and any(factor not in kept for kept in written)
            if factor not in read:
                point = torch.cat([point + n for n in range(sizes[factor])], dim)
            elif is_dropped or factor in declared_whole:
                point = point.sin().cumsum(dim)
        point = point.sin()

        outputs = []
        for term, kept in zip(outs, written, strict=True):
            out = torch.einsum(point, list(range(len(grid))), [grid.index(f) for f in kept])
            shape = [math.prod(point.shape[grid.index(f)] for f in factors) for factors in term]
            outputs.append(out.reshape(shape))
        return tuple(outputs)

    def operands(prefix: str, terms: list[_Term], suffix: str = "") -> tuple[Operand, ...]:
        return tuple(Operand(f"{prefix}{n}{suffix}") for n in range(len(terms)))

    inputs = operands("x", input_terms)
    contraction = Arithmetic(points, tuple(operand.name for operand in inputs))
    return (
        Op(kernel, draw=None, arithmetic=contraction if summed and len(inputs) > 1 else None),
        Rule(rule.op, inputs, operands("out", output_terms)),
        Rule(
            rule.op + "_grad",
            inputs + operands("out", output_terms, "_grad"),
            operands("x", input_terms, "_grad"),
        ),
    )


def _draw_term(d: Draw, factors: list[str]) -> _Term:
    term: _Term = []
    for factor in factors:
        if term and d.flag(0.25):
            term[-1].append(factor)
        else:
            term.append([factor])
    return term


def _format(terms: list[_Term]) -> str:
    return ", ".join(
        " ".join(dim[0] if len(dim) == 1 else f"({' '.join(dim)})" for dim in term)
        for term in terms
    )


def draw_custom_rule(d: Draw, op: str) -> tuple[inference_pb2.CustomRule, list[Shape]]:
    """A rule, and input shapes that fit it."""
    sizes = {factor: d.size(6) for factor in d.sample(["b", "k", "h", "seq"], d.randint(1, 3))}
    leading = d.shape(0, 2, elements=8) if d.flag(0.4) else None
    inputs, shapes = [], []
    for position in range(d.randint(1, 3)):
        term = _draw_term(d, d.sample(list(sizes), d.randint(1, len(sizes))))
        if len(term[0]) == 1 and d.flag(0.08):
            term.append(term[0])
        shape = tuple(math.prod(sizes[factor] for factor in dim) for dim in term)
        if leading is not None and (position == 0 or d.flag()):
            term, shape = [[_LEADING], *term], d.broadcastable(leading) + shape
        inputs.append(term)
        shapes.append(shape)

    dims = [dim for term in inputs for dim in term]
    read = [factor for factor in sizes if any(factor in dim for dim in dims)]
    # A dim's size settles one of its factors.
    stated = {f for dim in dims for f in d.sample(dim, len(dim) - 1) if [f] not in dims}
    outputs = []
    for _ in range(d.pick(1, 1, 2)):
        kept = d.sample(read, d.randint(max(d.flag(0.7), len(read) - 2), len(read)))
        if d.flag(0.15):
            sizes.setdefault("new", d.size(3))
            stated.add("new")
            kept.insert(d.randint(0, len(kept)), "new")
        keeps_leading = leading is not None and d.flag(0.9)
        outputs.append(([[_LEADING]] if keeps_leading else []) + _draw_term(d, kept))

    whole = [factor for factor in read if d.flag(0.15)]
    return inference_pb2.CustomRule(
        op=op,
        signature=f"{_format(inputs)} -> {_format(outputs)}",
        sizes={factor: sizes[factor] for factor in sorted(stated)},
        whole=whole,
        summed=[factor for factor in read if factor not in whole and d.flag(0.6)],
    ), shapes
