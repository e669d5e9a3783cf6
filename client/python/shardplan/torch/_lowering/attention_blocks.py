"""Kernels for one block of attention: some queries, and as many keys. None holds all its scores."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.backends import cuda

from shardplan.torch._lowering.kernel import drawing_from, random_state, widened

aten = torch.ops.aten

_FLASH_ALIGNMENT = 8  # Of a head's width.
_LEAST_BAND = 16


class BlockKernel(Protocol):
    """Tensors are [batch, heads, positions, width], and dense along their last dim."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor, Any]:
        """The result, each query's logsumexp, which may be padded, and dropout's state."""
        ...

    def backward(self, operands: Sequence[Tensor], causal: bool, state: Any) -> Sequence[Tensor]:
        """This block's terms of the gradients of q, k and v.

        Args:
            operands: out_grad, q, k, v, out and the logsumexp. The last two are over all blocks.
        """
        ...


def block_kernel(q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float) -> BlockKernel:
    """The fastest one that takes such blocks."""
    if q.is_cpu and not dropout and q.shape[3] == v.shape[3]:
        return _CpuFlash(dropout, scale)
    if q.is_cuda:
        grouped = cuda.SDPAParams(q, k, v, None, dropout, True, q.shape[1] != k.shape[1])
        if q.shape[3] % _FLASH_ALIGNMENT == 0 and cuda.can_use_flash_attention(grouped):
            return _Flash(dropout, scale)
        repeated = cuda.SDPAParams(q[:, : k.shape[1]], k, v, None, dropout, True, False)
        if cuda.can_use_efficient_attention(repeated):
            return _Efficient(dropout, scale)
    return _Banded(dropout, scale)


@dataclass(frozen=True)
class _Settings:
    dropout: float
    scale: float


class _CpuFlash(_Settings):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor, Any]:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, self.dropout, causal, scale=self.scale
        )
        return out, lse, None

    def backward(self, operands: Sequence[Tensor], causal: bool, state: Any) -> Sequence[Tensor]:
        gradients: Sequence[Tensor] = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *operands, self.dropout, causal, scale=self.scale
        )
        return gradients


class _Flash(_Settings):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor, Any]:
        out, lse, *lengths, seed, offset, _ = aten._scaled_dot_product_flash_attention(
            q, k, v, self.dropout, causal, scale=self.scale
        )
        return out, lse, (lengths, seed, offset)

    def backward(self, operands: Sequence[Tensor], causal: bool, state: Any) -> Sequence[Tensor]:
        lengths, seed, offset = state
        gradients: Sequence[Tensor] = aten._scaled_dot_product_flash_attention_backward(
            *operands, *lengths, self.dropout, causal, seed, offset, scale=self.scale
        )
        return gradients


class _Efficient(_Settings):
    """It takes float32, but no grouped heads."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor, Any]:
        out, lse, *state = aten._scaled_dot_product_efficient_attention(
            q, _repeated(k, q), _repeated(v, q), None, True, self.dropout, causal, scale=self.scale
        )
        return out, lse, state

    def backward(self, operands: Sequence[Tensor], causal: bool, state: Any) -> Sequence[Tensor]:
        out_grad, q, k, v, out, lse = operands
        # The kernel assumes that `out` is laid out as its own results are.
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
        q_grad, *others, _ = aten._scaled_dot_product_efficient_attention_backward(
            *(out_grad, q, _repeated(k, q), _repeated(v, q), None, out, lse, *state),
            *(self.dropout, [True, True, True, False], causal),
            scale=self.scale,
        )
        return q_grad, *(_over_groups(gradient, k) for gradient in others)


class _Banded(_Settings):
    """Plain ops on a few queries at a time, for what no fused kernel takes."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor, Any]:
        state = random_state(q.device) if self.dropout else None
        k, v = (_repeated(x.to(widened(q.dtype)), q) for x in (k, v))
        out, lse = v.new_empty(*q.shape[:3], v.shape[3]), v.new_empty(q.shape[:3])
        for rows, scores, kept in self._bands(q, k, causal):
            lse[:, :, rows] = scores.logsumexp(3)
            out[:, :, rows] = scores.sub_(lse[:, :, rows, None]).exp_().mul_(kept) @ v
        return out, lse, state

    def backward(self, operands: Sequence[Tensor], causal: bool, state: Any) -> Sequence[Tensor]:
        out_grad, q, keys, values, out, lse = operands
        k, v = (_repeated(x.to(lse.dtype), q) for x in (keys, values))
        q_grad, k_grad, v_grad = (lse.new_zeros(x.shape) for x in (q, k, v))
        with drawing_from(q.device, state) if self.dropout else contextlib.nullcontext():
            for rows, scores, kept in self._bands(q, k, causal):
                weights = scores.sub_(lse[:, :, rows, None]).exp_()
                given = out_grad[:, :, rows].to(lse.dtype)
                v_grad += (weights * kept).mT @ given
                mean = (given * out[:, :, rows]).sum(3, keepdim=True)
                scores_grad = (given @ v.mT).mul_(kept).sub_(mean).mul_(weights).mul_(self.scale)
                q_grad[:, :, rows] = scores_grad @ k
                k_grad += scores_grad.mT @ q[:, :, rows].to(lse.dtype)
        return q_grad, _over_groups(k_grad, keys), _over_groups(v_grad, keys)

    def _bands(
        self, q: Tensor, k: Tensor, causal: bool
    ) -> Iterator[tuple[slice, Tensor, Tensor | float]]:
        """Some queries, their scores, and what dropout multiplies their weights by."""
        height = max(q.shape[3] // 2, _LEAST_BAND)
        positions = torch.arange(q.shape[2], device=q.device)
        for first in range(0, q.shape[2], height):
            rows = slice(first, first + height)
            scores = (q[:, :, rows].to(k.dtype) * self.scale) @ k.mT
            if causal:
                scores.masked_fill_(positions > positions[rows, None], -torch.inf)
            ones = scores.new_ones(()).expand(scores.shape)
            yield rows, scores, torch.dropout(ones, self.dropout, True) if self.dropout else 1.0


def _repeated(keys: Tensor, q: Tensor) -> Tensor:
    group = q.shape[1] // keys.shape[1]
    return keys.repeat_interleave(group, 1) if group > 1 else keys


def _over_groups(gradient: Tensor, keys: Tensor) -> Tensor:
    if gradient.shape[1] == keys.shape[1]:
        return gradient
    return torch.unflatten(gradient, 1, (keys.shape[1], -1)).sum(2)
