"""The models. Each ends in one scalar, "loss". Tiny sizes divide over mesh dims of 2 or 4."""

from collections.abc import Callable
from typing import NamedTuple

from tests.workloads.builder import Builder


class LlamaSizes(NamedTuple):
    seq: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int = 128256


def llama(g: Builder) -> None:
    """Llama-3-8B, less the rotary embedding."""
    sized_llama(g, LlamaSizes(2048, 4096, 32, 8, 14336), rotary=False)


def sized_llama(g: Builder, sizes: LlamaSizes, rotary: bool) -> None:
    seq, hidden, heads, kv_heads, ffn, vocab = (12, 32, 8, 4, 56, 40) if g.tiny else sizes
    angles = [g.input(name, [seq, 1, hidden // heads]) for name in ("cos", "sin") if rotary]
    g.scope = "embedding"
    x = g.embed(
        g.input("tokens", [g.batch, seq], "d", "int64"),
        g.weight("embedding", [vocab, hidden], "m."),
    )
    for at in (f"layer{i}" for i in range(g.layers)):
        g.scope = f"{at}.attention"
        y = g.rms_norm(f"{at}.norm1", x, hidden)
        y = g.attention(
            f"{at}.attention", y, y, hidden, heads, kv_heads, causal=True, angles=angles
        )
        x = g.op("add", x, y)
        g.scope = f"{at}.mlp"
        y = g.rms_norm(f"{at}.norm2", x, hidden)
        y = g.op(
            "swiglu", *(g.linear(f"{at}.{part}", y, [hidden, ffn], ".m") for part in ("gate", "up"))
        )
        x = g.op("add", x, g.linear(f"{at}.down", y, [ffn, hidden], "m."))
    g.scope = "head"
    g.cross_entropy_loss(
        g.linear("head", g.rms_norm("norm", x, hidden), [hidden, vocab], ".m"), [g.batch, seq]
    )


def gpt(g: Builder) -> None:
    """GPT-3 6.7B: a packed QKV projection, attention spelled out, the head tied to the table."""
    seq, hidden, heads, vocab = (12, 32, 4, 40) if g.tiny else (2048, 4096, 32, 50304)
    width = hidden // heads
    table, mask = g.weight("embedding", [vocab, hidden], "m."), g.input("mask", [seq, seq])
    g.scope = "embedding"
    x = g.embed(g.input("tokens", [g.batch, seq], "d", "int64"), table)
    x = g.op("add", x, g.weight("positions", [seq, hidden]))
    for at in (f"layer{i}" for i in range(g.layers)):
        g.scope = f"{at}.attention"
        y = g.linear(
            f"{at}.qkv",
            g.layer_norm(f"{at}.norm1", x, hidden),
            [hidden, 3 * hidden],
            ".m",
            bias=True,
        )
        y = g.op("transpose", g.op("reshape", y, shape=[0, 0, heads, 3 * width]), perm=[0, 2, 1, 3])
        q, k, v = g.node("split_with_num", [y], ["q", "k", "v"], num=3, axis=3)
        q = g.op("scale", q, scale=width**-0.5, bias=0.0, bias_after_scale=True)
        y = g.matmul(
            g.op("softmax", g.op("add", g.matmul(q, k, transpose_y=True), mask), axis=-1), v
        )
        y = g.op("reshape", g.op("transpose", y, perm=[0, 2, 1, 3]), shape=[0, 0, hidden])
        x = g.op("add", x, g.linear(f"{at}.o", y, [hidden, hidden], "m.", bias=True))
        g.scope = f"{at}.mlp"
        x = g.op(
            "add",
            x,
            g.gelu_mlp(at, g.layer_norm(f"{at}.norm2", x, hidden), hidden, 4 * hidden, bias=True),
        )
    g.scope = "head"
    g.cross_entropy_loss(
        g.matmul(g.layer_norm("norm", x, hidden), table, transpose_y=True), [g.batch, seq]
    )


def _route(g: Builder, gates: str, seq: int, experts: int, capacity: int) -> tuple[str, str]:
    """Top-2 dispatch and combine tensors, [group, token, expert, slot].

    Tokens past capacity are dropped.
    """
    weights, chosen = g.node(
        "topk", [gates], ["out", "indices"], k=2, axis=-1, largest=True, sorted=True
    )
    mask = g.op("one_hot", chosen, num_classes=experts)
    ahead = g.op(
        "cumsum",
        g.op("reshape", mask, shape=[0, 2 * seq, experts]),
        axis=1,
        flatten=False,
        exclusive=True,
        reverse=False,
    )
    ahead = g.op("multiply", g.op("reshape", ahead, shape=[0, seq, 2, experts]), mask)
    slot = g.op("clip", g.op("sum", ahead, axis=[-1], keepdim=False), min=0, max=capacity)
    slot = g.op("one_hot", g.op("cast", slot, dtype="int64"), num_classes=capacity + 1)
    slot = g.op(
        "slice", slot, axes=[3], starts=[0], ends=[capacity], infer_flags=[1], decrease_axis=[]
    )
    mask, slot = (g.op("cast", t, dtype="bfloat16") for t in (mask, slot))
    weighted = g.op("multiply", mask, g.op("unsqueeze", weights, axis=[3]))
    dispatch, combine = (
        g.op("einsum", t, slot, equation="gske,gskc->gsec") for t in (mask, weighted)
    )
    return dispatch, combine


def moe(g: Builder) -> None:
    """GShard-style experts, a sequence to a group. Megatron spreads them over mesh dim 0."""
    seq, hidden, heads, ffn, experts, vocab = (
        (12, 32, 4, 56, 4, 40) if g.tiny else (2048, 2048, 16, 8192, 16, 32000)
    )
    g.scope = "embedding"
    x = g.embed(
        g.input("tokens", [g.batch, seq], "d", "int64"),
        g.weight("embedding", [vocab, hidden], "m."),
    )
    for at in (f"layer{i}" for i in range(g.layers)):
        g.scope = f"{at}.attention"
        y = g.rms_norm(f"{at}.norm1", x, hidden)
        x = g.op("add", x, g.attention(f"{at}.attention", y, y, hidden, heads, heads, causal=True))
        g.scope = f"{at}.mlp"
        y = g.rms_norm(f"{at}.norm2", x, hidden)
        gates = g.op("softmax", g.linear(f"{at}.router", y, [hidden, experts], ".."), axis=-1)
        dispatch, combine = _route(g, gates, seq, experts, capacity=2 * seq // experts)
        y = g.op("einsum", dispatch, y, equation="gsec,gsm->egcm")
        y = g.op(
            "einsum",
            y,
            g.weight(f"{at}.up", [experts, hidden, ffn], "d.m"),
            equation="egcm,emh->egch",
        )
        y = g.op("relu", y)
        y = g.op(
            "einsum",
            y,
            g.weight(f"{at}.down", [experts, ffn, hidden], "dm."),
            equation="egch,ehm->egcm",
        )
        x = g.op("add", x, g.op("einsum", combine, y, equation="gsec,egcm->gsm"))
    g.scope = "head"
    g.cross_entropy_loss(
        g.linear("head", g.rms_norm("norm", x, hidden), [hidden, vocab], ".m"), [g.batch, seq]
    )


def mlp(g: Builder) -> None:
    """Two-matmul blocks under a squared error."""
    rows, hidden = (6 * g.batch, 16) if g.tiny else (1024 * g.batch, 8192)
    x = g.input("x", [rows, hidden], "d")
    for i in range(g.layers):
        g.scope = f"layer{i}"
        x = g.gelu_mlp(g.scope, x, hidden, 4 * hidden, bias=False)
    g.scope = "loss"
    error = g.op("subtract", x, g.input("target", [rows, hidden], "d"))
    g.mean_loss(g.op("multiply", error, error))


MODELS: dict[str, Callable[[Builder], None]] = {m.__name__: m for m in (llama, gpt, moe, mlp)}
