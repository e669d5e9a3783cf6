"""Attention and rotary position embeddings."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tests.soundness.simulator.draw import Draw
from tests.soundness.simulator.op import Arithmetic, Drawn, Op
from tests.soundness.simulator.ops.sampling import seed_offset
from tests.soundness.simulator.process import Process
from tests.soundness.simulator.rules import Attrs
from tests.soundness.simulator.values import Values, indices

# Finite, so that a row with every key masked yields numbers to compare rather than NaN.
_MASKED_SCORE = -40.0
_TILE = 128


def _per_query_head(x: Tensor, heads: int) -> Tensor:
    """Repeats the heads of [B, Hk, ...] so that each query head meets its own."""
    if x.shape[1] == heads:
        return x
    if heads % x.shape[1]:
        raise ValueError(f"{x.shape[1]} key heads do not divide {heads} query heads")
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def _ages(positions: Tensor | None, first: int, queries: int, keys: int) -> Tensor:
    """How far each key lies before each query. Without positions, queries count from `first`."""
    if positions is None:
        positions = first + torch.arange(queries)
    return positions[:, None] - torch.arange(keys)


def _flash_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    fixed_seed_offset: Tensor | None,
    attn_mask: Tensor | None,
    *,
    process: Process,
    dropout: float,
    causal: bool,
    return_softmax: bool,
    is_test: bool,
    window: int,
) -> tuple[Tensor | None, ...]:
    if q.shape[0] != k.shape[0] or k.shape[:3] != v.shape[:3]:
        raise ValueError("q, k and v do not fit together")
    q = q.transpose(1, 2)
    k, v = (_per_query_head(x.transpose(1, 2), q.shape[1]) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if attn_mask is not None:
        scores = scores + attn_mask.expand(scores.shape)
    if causal:
        queries, keys = scores.shape[2:]
        ages = _ages(process.query_positions("q", 1), keys - queries, queries, keys)
        scores = scores.masked_fill((ages < 0) | (ages >= (window or math.inf)), _MASKED_SCORE)
    weights = scores.softmax(-1)
    if dropout > 0 and not is_test:
        noise = process.uniform([("q", 0), ("q", 2), ("q", 1), ("k", 1)])
        weights = weights * (noise >= dropout) / (1 - dropout)
    return (
        (weights @ v).transpose(1, 2),
        functional.pad(weights, [0, -k.shape[2] % _TILE, 0, -q.shape[2] % _TILE])
        if return_softmax
        else None,
        scores.logsumexp(-1),
        seed_offset() if fixed_seed_offset is None else fixed_seed_offset,
    )


def _scaled_dot_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    *,
    process: Process,
    dropout: float,
    causal: bool,
) -> tuple[Tensor, Tensor | None]:
    if q.shape[0] != k.shape[0] or k.shape[:3] != v.shape[:3]:
        raise ValueError("q, k and v do not fit together")
    k, v = (_per_query_head(x, q.shape[1]) for x in (k, v))
    scores = q @ k.mT
    if attn_mask is not None:
        scores = scores + attn_mask.expand(scores.shape)
    if causal:
        is_future = _ages(process.query_positions("q", 2), 0, *scores.shape[2:]) < 0
        scores = scores.masked_fill(is_future, _MASKED_SCORE)
    if dropout == 0:
        return scores.softmax(-1) @ v, None
    is_kept = process.uniform([("q", 0), ("q", 1), ("q", 2), ("k", 2)]) >= dropout
    return (scores.softmax(-1) * is_kept / (1 - dropout)) @ v, seed_offset()


def _masked_rows(bounds: Tensor, queries: int, causal: bool) -> Tensor:
    """[B, Hk, Sq, Sk] from the bounds [B, Hk, Sk, n] of each key's masked query rows."""
    row = torch.arange(queries)[:, None]
    first, *rest = bounds[:, :, None].unbind(-1)
    if not rest:
        return row >= first
    if len(rest) == 1:
        return (row >= first) & (row < rest[0]) if causal else (row >= first) | (row < rest[0])
    lower_end, upper_start, upper_end = rest
    return (row >= first) & (row < lower_end) | (row >= upper_start) & (row < upper_end)


def _flashmask_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor,
    fixed_seed_offset: Tensor | None,
    *,
    process: Process,
    dropout: float,
    causal: bool,
    return_softmax: bool,
    is_test: bool,
) -> tuple[Tensor | None, ...]:
    masked = _per_query_head(_masked_rows(bounds, q.shape[1], causal), q.shape[2])
    return _flash_attn(
        *(q, k, v, fixed_seed_offset, masked.double() * _MASKED_SCORE),
        process=process,
        dropout=dropout,
        causal=causal,
        return_softmax=return_softmax,
        is_test=is_test,
        window=0,
    )


def _draw_heads(d: Draw) -> tuple[int, int]:
    key_heads = d.size(4)
    return key_heads * d.pick(1, 1, 2, 3), key_heads


def _draw_attention(d: Draw) -> Drawn:
    batch, queries, keys, width = d.size(4), d.size(4), d.size(4), d.size(3)
    heads, key_heads = _draw_heads(d)
    q, k = (batch, queries, heads, width), (batch, keys, key_heads, width)
    return [q, k, (*k[:3], d.pick(width, d.size(4)))], {
        "dropout": d.pick(0.0, 0.4),
        "causal": d.flag(),
        "return_softmax": d.flag(0.3),
        "is_test": d.flag(0.2),
        "rng_name": d.pick("", "local_seed"),
    }


def _draw_flash_attn(d: Draw) -> Drawn:
    (q, k, v), attrs = _draw_attention(d)
    mask = (*d.with_ones((q[0], q[2], q[1])), k[1])
    attrs = {**attrs, "window": d.pick(0, 1, 2, 3) if attrs["causal"] else 0}
    return [q, k, v, d.optional("fixed_seed_offset", (2,)), d.optional("attn_mask", mask)], attrs


def _draw_scaled_dot_product(d: Draw) -> Drawn:
    shapes, attrs = _draw_attention(d)
    q, k, v = ((batch, heads, positions, width) for batch, positions, heads, width in shapes)
    return [q, k, v, d.optional("attn_mask", d.broadcastable((*q[:3], k[2])))], attrs


def _draw_flashmask_attention(d: Draw) -> Drawn:
    (q, k, v), attrs = _draw_attention(d)
    bounds = (k[0], d.pick(1, k[2]), k[1], d.pick(1, 2) if attrs["causal"] else d.pick(2, 4))
    return [q, k, v, bounds, d.optional("fixed_seed_offset", (2,))], attrs


def _rotary(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    sin: Tensor | None,
    cos: Tensor | None,
    position_ids: Tensor | None,
    *,
    use_neox_rotary_style: bool,
    time_major: bool,
    rotary_emb_base: float,
) -> tuple[Tensor | None, ...]:
    length, width = q.shape[0 if time_major else 1], q.shape[3]
    if sin is None or cos is None:
        rates = rotary_emb_base ** (torch.arange(width, dtype=torch.float64) // 2 * -2 / width)
        angles = torch.arange(length)[:, None] * rates
        sin, cos = angles.sin(), angles.cos()

    def per_token(table: Tensor) -> Tensor:
        table = table[0, :, 0] if table.ndim == 4 else table
        # Like Paddle's kernel, this takes the first rows of a table that is too long.
        rows = table.narrow(0, 0, length)[None] if position_ids is None else table[position_ids]
        return (rows.transpose(0, 1) if time_major else rows)[:, :, None]

    sines, cosines = per_token(sin), per_token(cos)

    def rotate(x: Tensor) -> Tensor:
        pair_dim = -1 if use_neox_rotary_style else -2
        pairs = x.unflatten(-1, (width // 2, 2) if use_neox_rotary_style else (2, width // 2))
        first, second = pairs.unbind(pair_dim)
        return x * cosines + torch.stack([-second, first], pair_dim).flatten(-2) * sines

    return tuple(None if x is None else rotate(x) for x in (q, k, v))


def _draw_rotary(d: Draw) -> Drawn:
    batch, length, width, time_major = d.size(4), d.size(6), d.pick(2, 4), d.flag(0.3)
    heads, key_heads = _draw_heads(d)
    tokens = (length, batch) if time_major else (batch, length)
    key = (*tokens, key_heads, width)
    table = d.optional("sin", d.pick((length, width), (1, length, 1, width)))
    position_ids = table and d.optional("position_ids", (batch, length))
    operands = [(*tokens, heads, width), d.optional("k", key), d.optional("v", key)]
    return [*operands, table, table, position_ids], {
        "use_neox_rotary_style": d.flag(),
        "time_major": time_major,
        "rotary_emb_base": d.pick(10000.0, 50.0),
    }


def _rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned, rest = x.tensor_split([cos.shape[-1]], dim=-1)
    first, second = turned.tensor_split(2, dim=-1)
    return torch.cat([turned * cos + torch.cat([-second, first], -1) * sin, rest], -1)


def _draw_rotary_embedding(d: Draw) -> Drawn:
    rows, width = d.shape(0, 3, elements=48), d.pick(2, 4)
    tables = [(*d.broadcastable(rows), width) for _ in range(2)]
    return [(*rows, width + d.pick(0, 0, 2)), *tables], {}


def _arithmetic(position_dim: int, aligns_ends: bool) -> Arithmetic:
    def points(shapes: Mapping[str, Any], attrs: Attrs) -> float:
        """A causal mask leaves the area below its diagonal, and a window a band along it."""
        q, k, v = attrs["input_shapes"][:3]
        queries, keys = q[position_dim], k[position_dim]

        def below_diagonal(keys: int) -> float:
            beside = (keys - queries) * queries if aligns_ends else (queries - keys) * keys
            return min(queries, keys) ** 2 / 2 + max(beside, 0)

        area = below_diagonal(keys)
        if attrs.get("window"):
            area -= below_diagonal(max(keys - attrs["window"], 0))
        share = area / max(queries * keys, 1) if attrs["causal"] else 1
        return math.prod(shapes["q"][:3]) * keys * share * (q[3] + v[3]) / 2 if q[3] else 0

    return Arithmetic(points)


_ATTENTION_DTYPES = {"softmax_lse": "float32", "seed_offset": "int64"}
_ATTENTION = _arithmetic(1, aligns_ends=True)
# The gradient op is not handed this, so its rerun must arrive at the same state without it.
_FIXED_STATE = Values(lambda *_: seed_offset().numpy(), ("int64",))

OPS = {
    "flash_attn": Op(
        _flash_attn,
        _draw_flash_attn,
        {"fixed_seed_offset": _FIXED_STATE},
        output_dtypes=_ATTENTION_DTYPES,
        arithmetic=_ATTENTION,
    ),
    "flashmask_attention": Op(
        _flashmask_attention,
        _draw_flashmask_attention,
        {
            "fixed_seed_offset": _FIXED_STATE,
            "startend_row_indices": indices(lambda c: c.shapes["q"][1] + 1),
        },
        output_dtypes=_ATTENTION_DTYPES,
        arithmetic=_ATTENTION,
    ),
    "fused_rotary_position_embedding": Op(
        _rotary, _draw_rotary, {"position_ids": indices(lambda c: c.shapes["position_ids"][1])}
    ),
    "rotary_embedding": Op(_rotary_embedding, _draw_rotary_embedding),
    "scaled_dot_product_attention": Op(
        _scaled_dot_product,
        _draw_scaled_dot_product,
        output_dtypes=_ATTENTION_DTYPES,
        arithmetic=_arithmetic(2, aligns_ends=False),
    ),
}
