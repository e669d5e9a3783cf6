"""Tells whether two tensors on one kind of device hold the same bytes, without moving them."""

import functools
import zlib

import torch

_CHUNK_WORDS = 1 << 20  # Bounds the scratch space.


def checksum(tensor: torch.Tensor) -> int:
    flat = tensor.detach().resolve_conj().contiguous()
    data = flat.as_strided([flat.numel()], [1]).view(torch.uint8)
    if not data.is_cpu:
        data = _digests(data).cpu()
    return zlib.crc32(data.numpy().data)


def _digests(data: torch.Tensor) -> torch.Tensor:
    """One number for each chunk of the bytes."""
    sums = []
    for chunk in torch.split(data, 4 * _CHUNK_WORDS):
        words = torch.cat([chunk, chunk.new_zeros(-len(chunk) % 4)]).view(torch.int32)
        sums.append((words * _weights(data.device)[: len(words)]).sum())
    return torch.stack(sums)


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    """Random, since a sum weighted by position would miss a swap of rows whose sums are equal."""
    weights = torch.empty(_CHUNK_WORDS, dtype=torch.int64, device="cpu")
    return (weights.random_(generator=torch.Generator().manual_seed(0)) | 1).to(device)
