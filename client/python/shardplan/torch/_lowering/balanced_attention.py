"""Causal attention whose queries are cut along the sequence, as BALANCE_QUERIES asks.

A process attends with two chunks of queries: the first half of its own, and the second half of its
mirror's. A chunk meets the keys in blocks of its own length. Only the block on the diagonal is
masked. With o and l a block's result and logsumexp, the chunk's are

    lse = log(sum(exp(l))),    out = sum(exp(l - lse) * o).

On 2 processes the first one has chunks 0 and 3, which make 1 + 4 blocks, and the second has chunks
2 and 1, which make 3 + 2.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.torch._lowering.attention_blocks import BlockKernel, block_kernel
from shardplan.torch._lowering.kernel import Peers, transient


def attend_balanced(
    peers: Peers, q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None
) -> Tensor:
    """This process's shard of the result. `k` and `v` have all positions."""
    q, k, v = (x if x.stride(3) == 1 else transient(_dense, x) for x in (q, k, v))
    half, scale = slice(q.shape[2] // 2), q.shape[3] ** -0.5 if scale is None else scale
    kernel = block_kernel(q[:, :, half], k[:, :, half], v[:, :, half], dropout, scale)
    out: Tensor = _Balanced.apply(peers, kernel, q, k, v)
    return out


class _Balanced(torch.autograd.Function):
    """Of all that it is sent or works out, it keeps only logsumexps and dropout's states."""

    @staticmethod
    def forward(ctx: Any, peers: Peers, kernel: BlockKernel, *operands: Tensor) -> Tensor:
        q, k, v = operands
        out = _position_major(q, v.shape[3])
        ctx.peers, ctx.kernel = peers, kernel
        ctx.chunks = [
            _attend(kernel, start, queries, k, v, result)
            for start, queries, result in zip(
                _starts(peers), _balanced(peers, q), out.chunk(2, 2), strict=True
            )
        ]
        _swap_back(peers, out)
        ctx.save_for_backward(q, k, v, out)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        q, k, v, out, out_grad = map(_dense, (*ctx.saved_tensors, *gradients))
        halves = [_balanced(ctx.peers, x) for x in (q, out, out_grad)]
        q_grad, k_grad, v_grad = _position_major(q, q.shape[3]), *map(torch.zeros_like, (k, v))
        for start, (lse, states), queries, result, result_grad, queries_grad in zip(
            _starts(ctx.peers), ctx.chunks, *halves, q_grad.chunk(2, 2), strict=True
        ):
            total = torch.zeros_like(queries, dtype=lse.dtype)
            for (keys, causal), state in zip(_blocks(start, queries), states, strict=True):
                operands = result_grad, queries, k[:, :, keys], v[:, :, keys], result, lse
                sums = total, k_grad[:, :, keys], v_grad[:, :, keys]
                _add(sums, ctx.kernel.backward(operands, causal, state))
            queries_grad.copy_(total)
        if ctx.needs_input_grad[2]:
            _swap_back(ctx.peers, q_grad)
        return None, None, q_grad, k_grad, v_grad


def _attend(
    kernel: BlockKernel, start: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor
) -> tuple[Tensor, list[Any]]:
    """Fills in one chunk's `out`. Returns its logsumexp as the kernel pads it, and its states."""
    (keys, causal), *earlier = _blocks(start, q)
    total, padded, state = kernel.forward(q, k[:, :, keys], v[:, :, keys], causal)
    total, lse, states = total.to(padded.dtype), padded[:, :, : q.shape[2], None], [state]
    for keys, causal in earlier:
        term, own, state = kernel.forward(q, k[:, :, keys], v[:, :, keys], causal)
        own = own[:, :, : q.shape[2], None]
        total.mul_((lse - own).sigmoid_()).addcmul_(term, (own - lse).sigmoid_())
        lse.copy_(lse.logaddexp(own))
        states.append(state)
        del term  # Or it would outlive the making of the next one.
    out.copy_(total)
    return padded, states


def _starts(peers: Peers) -> tuple[int, int]:
    """The global positions at which this process's two chunks start."""
    blocks = peers.blocks(0)
    own, mirror = blocks[peers.index], blocks[peers.mirror]
    return own.offset[2], mirror.offset[2] + mirror.shape[2] // 2


def _blocks(start: int, q: Tensor) -> Iterator[tuple[slice, bool]]:
    """The keys that a chunk sees, and whether they are on the diagonal."""
    for first in range(start, -1, -q.shape[2]):
        yield slice(first, first + q.shape[2]), first == start


def _balanced(peers: Peers, shard: Tensor) -> tuple[Tensor, Tensor]:
    first, second = shard.chunk(2, 2)
    return first, peers.swap(second.transpose(1, 2)).transpose(1, 2)


def _swap_back(peers: Peers, shard: Tensor) -> None:
    shard.chunk(2, 2)[1].copy_(_balanced(peers, shard)[1])


def _add(sums: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
    for total, term in zip(sums, terms, strict=True):
        total += term


def _position_major(q: Tensor, width: int) -> Tensor:
    """Laid out as the fused kernels' results are, so that joining its heads copies nothing."""
    return torch.empty_permuted((*q.shape[:3], width), (0, 2, 1, 3), dtype=q.dtype, device=q.device)


def _dense(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format)
