"""Scaled dot product attention."""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from shardplan.torch._lowering.balanced_attention import attend_balanced
from shardplan.torch._lowering.builder import Builder, Unsupported
from shardplan.torch._lowering.kernel import Local, transient
from shardplan.torch._lowering.masks import MaskKind, kind_of_mask
from shardplan.torch._lowering.patterns import arguments_of, example_of
from shardplan.torch._lowering.registry import fusion, lowers
from shardplan.torch._lowering.values import Spec, Value

aten = torch.ops.aten

_ATTENTION = aten.scaled_dot_product_attention.default
_RANK = 4  # Batch, heads, positions and width.


@fusion
def _simplify_attention(graph: Graph) -> None:
    """Takes back what models spell out for older kernels: repeated heads, and causal masks."""
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        q, k, v, mask, dropout, causal, scale, grouped = arguments_of(node, _ATTENTION)
        keys, values = _before_repeating_heads(k), _before_repeating_heads(v)
        if keys and values and _have_equal_heads(keys, values) and _have_equal_heads(q, k):
            k, v, grouped = keys, values, True
        if mask is not None and not causal:
            kind = kind_of_mask(mask, example_of(q).shape[-2], example_of(k).shape[-2])
            if kind is not MaskKind.OTHER:
                mask, causal = None, kind is MaskKind.CAUSAL
        node.args = (q, k, v, mask, dropout, causal)
        node.kwargs = {"scale": scale, "enable_gqa": grouped}


def _have_equal_heads(first: Node, second: Node) -> bool:
    return example_of(first).shape[-3:-2] == example_of(second).shape[-3:-2]


def _before_repeating_heads(node: Node) -> Node | None:
    """x, if `node` is `x.repeat_interleave(n, dim=1)`, or that as an expand and a reshape."""
    shape = example_of(node).shape
    match arguments_of(node, aten.repeat_interleave.self_int):
        case [Node() as source, _, 1, _] if len(shape) == _RANK:
            return source
    match arguments_of(node, aten.view.default):
        case [repeated, _] if expanded := arguments_of(repeated, aten.expand.default):
            match arguments_of(expanded[0], aten.unsqueeze.default):
                case [Node() as source, 2] if example_of(source).ndim == _RANK:
                    batch, heads, *rest = example_of(source).shape
                    group = example_of(repeated).shape[2]
                    if example_of(repeated).shape == (batch, heads, group, *rest):
                        return source if shape == (batch, heads * group, *rest) else None
    return None


@lowers(_ATTENTION)
def _attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None,
    **_: Any,
) -> Value:
    if len(b.result.shape) > _RANK:
        raise Unsupported("with more than two batch dims")
    if causal and mask is not None:  # Only older versions of PyTorch let it through.
        raise Unsupported("with both a mask and is_causal")
    result = Spec(_with_full_rank(b.result.shape), b.result.dtype)
    q, k, v = (b.reshape(x, _with_full_rank(x.shape)) for x in (q, k, v))
    if k.shape[1] != v.shape[1] or q.shape[1] != result.shape[1]:
        raise Unsupported("with heads that broadcast")
    q, k, v = (b.expand(x, result.shape[:1] + x.shape[1:]) for x in (q, k, v))

    def compute(
        local: Local, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        if not q.numel():
            return q.new_empty(*q.shape[:3], v.shape[3])
        if causal and local.peers:
            return attend_balanced(local.peers, q, k, v, dropout, scale)
        group = q.shape[1] // k.shape[1]
        # On a GPU only flash attention takes grouped heads, and it takes no mask and no float32.
        # PyTorch would fall back to a kernel whose memory is quadratic.
        if group > 1 and (mask is not None or (q.itemsize > 2 and not q.is_cpu)):
            k, v = (transient(lambda x: x.repeat_interleave(group, 1), x) for x in (k, v))
        grouped = q.shape[1] != k.shape[1]
        return functional.scaled_dot_product_attention(
            q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped
        )

    out = b.emit(
        "scaled_dot_product_attention",
        [q, k, v, mask],
        compute,
        {"dropout": dropout, "causal": causal},
        result=result,
        saved=[Spec((2,), torch.int64)] if dropout else [],
    )
    return b.reshape(out, b.result.shape)


def _with_full_rank(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (_RANK - len(shape)) + shape
