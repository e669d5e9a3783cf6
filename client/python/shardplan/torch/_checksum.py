"""Tells whether two tensors hold the same bytes, without moving them off their devices."""

import functools

import torch

_CHUNK_WORDS = 1 << 20  # Bounds the scratch space.
_CHUNK_FACTOR = 0x2545F4914F6CDD1D


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """One int64 on the tensor's device. Every device gives the same one."""
    flat = tensor.detach().resolve_conj().reshape(-1).contiguous()
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    is_aligned = len(data) % 4 == 0 and data.storage_offset() % 4 == 0
    words = (data if is_aligned else torch.cat([data, data.new_zeros(-len(data) % 4)])).view(
        torch.int32
    )
    total, *others = (
        (chunk * _weights(len(chunk).bit_length(), chunk.device)[: len(chunk)]).sum()
        for chunk in words.split(_CHUNK_WORDS)
    )
    for other in others:
        total = total * _CHUNK_FACTOR + other
    return total


@functools.cache
def _weights(bits: int, device: torch.device) -> torch.Tensor:
    """Random, since a sum weighted by position would miss a swap of rows whose sums are equal."""
    weights = torch.empty(min(1 << bits, _CHUNK_WORDS), dtype=torch.int64, device="cpu")
    return (weights.random_(generator=torch.Generator().manual_seed(0)) | 1).to(device)
