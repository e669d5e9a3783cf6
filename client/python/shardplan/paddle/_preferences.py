"""Among sound answers, the one that Paddle's pointwise, extremum and matmul rules choose.

Such a rule first settles which of the given cuts and partials it keeps. Doing the same to a query
leaves the server nothing to choose, and the server's answer is sound whichever of them are kept.
Only `_keeping_unit_cuts`, which also hides sizes, could make an answer unsound.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from shardplan.inference import Query
from shardplan.placement import Mesh, MeshDim, Tensor

_Cuts = tuple[MeshDim, ...]


def as_paddle_prefers(rule: str, query: Query) -> Query:
    """`rule` is the name that was asked for, which another op may answer."""
    leaders = query.outputs if query.reverse else query.inputs
    if rule not in _PREFERENCES or not leaders or None in leaders:
        return query
    return _PREFERENCES[rule](query, [x for x in leaders if x])


def _unary(query: Query, leaders: list[Tensor]) -> Query:
    cuts = [[_even(*dim, query.mesh) for dim in zip(x.shape, x.cuts, strict=True)] for x in leaders]
    return _led_by(query, _recut(leaders, cuts))


def _binary(query: Query, leaders: list[Tensor]) -> Query:
    return _led_by(query, _first_come(leaders, query.mesh))


def _product(query: Query, leaders: list[Tensor]) -> Query:
    """The partial factor of the higher rank stays so, unless a cut wants one of its mesh dims."""
    kept = _first_come(leaders, query.mesh)
    i, x = max(enumerate(leaders), key=lambda item: (bool(item[1].partial), len(item[1].shape)))
    cut = [cuts for y in kept for n, cuts in zip(y.shape, y.cuts, strict=True) if n != 1]
    if not any(dim in cuts for dim, _ in x.partial for cuts in cut):
        kept[i] = replace(kept[i], partial=x.partial)
    return _led_by(query, kept)


def _extremum(query: Query, leaders: list[Tensor]) -> Query:
    query = _binary(query, leaders)
    axes = (query.attrs or {}).get("axis")
    return _keeping_unit_cuts(query, axes) if isinstance(axes, list | tuple) and axes else query


def _unary_grad(query: Query, leaders: list[Tensor]) -> Query:
    return _keeping_unit_cuts(_led_by(query, _recut(leaders, [x.cuts for x in leaders])), ())


def _matmul(query: Query, leaders: list[Tensor]) -> Query:
    """Mesh dims go to the batch, then to the longer side of the result, and last to the sum."""
    if len(leaders) != 2:
        return query
    given: list[dict[int | str, _Cuts]] = []
    sizes: dict[int | str, int] = {}
    for x, matrix, flag in zip(leaders, ("mk", "kn"), ("transpose_x", "transpose_y"), strict=True):
        step = -1 if (query.attrs or {}).get(flag) else 1
        # Batch dims count from the right, so that those which broadcast have the same label.
        labels = [*range(-len(x.shape), -2), *(matrix[::step] if len(x.shape) > 1 else "k")]
        given.append(dict(zip(labels, x.cuts, strict=False)))
        sizes |= {i: n for i, n in zip(labels, x.shape, strict=False) if sizes.get(i, 1) == 1}
    granted: dict[int | str, _Cuts] = {}

    def free(cuts: _Cuts) -> _Cuts:
        return tuple(dim for dim in cuts if not any(dim in taken for taken in granted.values()))

    def merge(shared: Sequence[int | str]) -> None:
        """One operand leads, and the other's cuts nest inside its own."""
        first, second = ({i: free(x[i]) for i in shared if i in x} for x in given)
        if _y_leads(list(first.values()), list(second.values()), query.mesh):
            first, second = second, first
        granted.update(first)
        for label, cuts in first.items():
            granted[label] = _even(sizes[label], cuts + free(second.get(label, ())), query.mesh)

    merge(range(-max(map(len, given)), -2))
    for label in sorted(filter(sizes.__contains__, "mn"), key=lambda label: -sizes[label]):
        granted[label] = free((given[0] | given[1])[label])
    merge("k")
    return _led_by(query, _recut(leaders, [[granted[label] for label in x] for x in given]))


def _y_leads(x: list[_Cuts], y: list[_Cuts], mesh: Mesh) -> bool:
    """It does with more dims. With as many, it needs more shards, or the only nested cut."""
    if len(x) != len(y):
        return len(y) > len(x)
    x_nests, y_nests = (any(len(cuts) > 1 for cuts in operand) for operand in (x, y))
    return y_nests > x_nests or _shards(sum(y, ()), mesh) > _shards(sum(x, ()), mesh)


def _shards(cuts: Iterable[MeshDim], mesh: Mesh) -> int:
    return math.prod(mesh.shape[mesh.dim_index(dim)] for dim in cuts)


def _even(size: int, cuts: _Cuts, mesh: Mesh) -> _Cuts:
    """The outer cuts that divide the size. Paddle takes an unknown one to be indivisible."""
    return _even(size, cuts[:-1], mesh) if size % _shards(cuts, mesh) else cuts


def _first_come(tensors: list[Tensor], mesh: Mesh) -> list[Tensor]:
    """A dim keeps only its largest mesh dim, and only if no earlier dim has kept that one."""
    taken: set[MeshDim] = set()

    def keep(cuts: _Cuts) -> _Cuts:
        largest = sorted(cuts, key=lambda dim: -_shards([dim], mesh))[:1]
        kept = tuple(dim for dim in largest if dim not in taken)
        taken.update(kept)
        return kept

    return _recut(tensors, [[keep(cuts) for cuts in x.cuts] for x in tensors])


def _recut(tensors: list[Tensor], cuts: Sequence[Sequence[_Cuts]]) -> list[Tensor]:
    """With these cuts, and no partials."""
    return [Tensor(x.shape, own, dtype=x.dtype) for x, own in zip(tensors, cuts, strict=True)]


def _led_by(query: Query, leaders: list[Tensor]) -> Query:
    return replace(query, outputs=leaders) if query.reverse else replace(query, inputs=leaders)


def _keeping_unit_cuts(query: Query, reduced_axes: Sequence[object]) -> Query:
    """The server gathers a cut dim of size 1, unless it is not told the size.

    Hiding the size is safe only where the dim neither broadcasts nor is reduced.
    """
    operands = [x for x in (*query.inputs, *query.outputs) if x]
    if not any(n == 1 and cuts for x in operands for n, cuts in zip(x.shape, x.cuts, strict=True)):
        return query

    def hidden(x: Tensor, but: Sequence[object]) -> Tensor:
        rank = len(x.shape)
        is_told = [n != 1 or dim in but or dim - rank in but for dim, n in enumerate(x.shape)]
        return replace(x, shape=tuple(n if is_told[dim] else -1 for dim, n in enumerate(x.shape)))

    return replace(
        query,
        inputs=[x and hidden(x, reduced_axes) for x in query.inputs],
        outputs=[x and hidden(x, ()) for x in query.outputs],
    )


_RULES = {
    _unary: """
        abs acos acosh asin asinh atan atanh bernoulli bitwise_not ceil celu clip conj cos cosh
        digamma elementwise_unary elu erf erfinv exp expm1 fill floor gelu hardshrink hardsigmoid
        hardswish hardtanh leaky_relu lgamma log log10 log1p log2 logical_not logit logsigmoid mish
        poisson pow reciprocal relu relu6 round rsqrt selu sigmoid sign silu sin sinh softplus
        softshrink softsign sqrt square stanh swish tan tanh tanh_shrink thresholded_relu trunc
    """,
    _binary: """
        add bitwise_and bitwise_or bitwise_xor divide elementwise_add elementwise_binary
        elementwise_div elementwise_mul elementwise_pow floor_divide fmax fmin greater_than
        heaviside less_than logical_and logical_or logical_xor maximum minimum not_equal remainder
        subtract trunc_divide
    """,
    _product: "multiply",
    _extremum: "amax amin max min reduce_max",
    _unary_grad: "gelu_grad",
    _matmul: "matmul matmul_v2",
}
_PREFERENCES: dict[str, Callable[[Query, list[Tensor]], Query]] = {
    rule: preference for preference, rules in _RULES.items() for rule in rules.split()
}
# No attribute of these bears on an answer.
UNARY = frozenset([*_RULES[_unary].split(), "scale"])
