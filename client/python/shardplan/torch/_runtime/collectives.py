"""Collectives on flat tensors of any dtype and of unequal lengths."""

import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist

from shardplan.errors import FailedPreconditionError
from shardplan.placement import Reduce
from shardplan.torch._sharding import Coordinate, chunk, own_copy

# What every backend can reduce. Other dtypes travel as bytes, and are combined here.
_REDUCIBLE = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.int32, torch.int64),
}
_OPERATIONS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}

# Later versions of PyTorch warn of the older names.
_ALL_GATHER, _REDUCE_SCATTER = (
    ("all_gather_single", "reduce_scatter_single")
    if hasattr(dist, "all_gather_single")
    else ("all_gather_into_tensor", "reduce_scatter_tensor")
)


class Group:
    """Processes that work together.

    Attributes:
        members: Their coordinates, in the process group's order, which need not be the mesh's.
            Lists of pieces and of lengths follow this order.
        index: This process's position among them.
    """

    def __init__(
        self,
        handle: dist.ProcessGroup | None,
        members: Sequence[Coordinate],
        own: Coordinate,
        device: torch.device,
    ) -> None:
        # If this outlived `destroy_process_group`, its threads could abort the interpreter's exit.
        self._handle = None if handle is None else weakref.ref(handle)
        self.members, self._device = members, device
        self.index = members.index(own)
        # Gloo's reduce-scatter is an all-reduce and a slice, which sends twice the bytes.
        self.scatters_natively = handle is not None and (
            f"{device.type}:gloo" not in dist.get_backend_config(handle)
        )

    @property
    def handle(self) -> dist.ProcessGroup | None:
        """None for a process on its own."""
        if self._handle is None:
            return None
        handle = self._handle()
        if handle is None:
            raise FailedPreconditionError("device_mesh: its process groups have been destroyed")
        return handle

    def broadcast(self, tensor: torch.Tensor, rank: int) -> None:
        """Overwrites a contiguous tensor with that of a global rank."""
        if self.handle is not None and tensor.numel():
            dist.broadcast(_bytes(tensor.view(-1)), rank, group=self.handle)

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every member's few numbers, cut to 31 bits, as soon as they can be had."""
        short = [number & 0x7FFFFFFF for number in numbers]
        if self.scatters_natively:
            own = torch.tensor(short, dtype=torch.int32, device=self._device)
            return self.all_gather(own, len(numbers)).tolist()
        # Gloo gathers around a ring, one hop after another.
        sent = torch.tensor([short] * len(self.members), dtype=torch.int32, device=self._device)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.handle)
        return received.tolist()

    def all_gather(self, own: torch.Tensor, longest: int) -> torch.Tensor:
        """A row per member, which starts with that member's tensor."""
        rows = own.new_empty(len(self.members), longest)
        if longest:
            sent = _bytes(_padded(own, longest))
            getattr(dist, _ALL_GATHER)(_bytes(rows.view(-1)), sent, group=self.handle)
        return rows

    def all_to_all(self, pieces: Sequence[torch.Tensor], lengths: Sequence[int]) -> torch.Tensor:
        """Sends each member its piece. Returns what they send, of these lengths, end to end."""
        sent_lengths = [piece.numel() for piece in pieces]
        sent = pieces[0].new_empty(sum(sent_lengths))
        for piece, part in zip(pieces, sent.split_with_sizes(sent_lengths), strict=True):
            part.view(piece.shape).copy_(piece)
        received = sent.new_empty(sum(lengths))
        dist.all_to_all_single(
            _bytes(received),
            _bytes(sent),
            [length * sent.itemsize for length in lengths],
            [length * sent.itemsize for length in sent_lengths],
            group=self.handle,
        )
        return received

    def reduce_scatter(self, pieces: Sequence[torch.Tensor], reduce: Reduce) -> torch.Tensor:
        """Combines what all members hold for this one. An "avg" is only summed."""
        length = pieces[self.index].numel()
        if not (self.scatters_natively and pieces[0].dtype in _REDUCIBLE):
            terms = self.all_to_all(pieces, [length] * len(pieces))
            return _combined(terms.view(len(pieces), length), reduce)
        longest = max(piece.numel() for piece in pieces)
        result = pieces[0].new_empty(longest)
        if longest:
            sent = torch.cat([_padded(piece.reshape(-1), longest) for piece in pieces])
            operation = _OPERATIONS[_plain(reduce)]
            getattr(dist, _REDUCE_SCATTER)(result, sent, operation, group=self.handle)
        return result[:length]

    def all_reduce(self, tensor: torch.Tensor, reduce: Reduce) -> torch.Tensor:
        """Gives a new tensor of the same shape. An "avg" is only summed."""
        result = own_copy(tensor)
        if self.handle is None or not tensor.numel():
            return result
        if tensor.dtype in _REDUCIBLE:
            dist.all_reduce(result, _OPERATIONS[_plain(reduce)], group=self.handle)
            return result
        count, length = len(self.members), tensor.numel()
        pieces = [result.view(-1)[chunk(length, count, index)] for index in range(count)]
        rows = self.all_gather(self.reduce_scatter(pieces, reduce), len(pieces[0]))
        return rows.view(-1)[:length].view(tensor.shape)


def computable(tensor: torch.Tensor) -> torch.Tensor:
    """In a dtype that PyTorch has arithmetic for."""
    if tensor.is_floating_point() and tensor.itemsize == 1:
        return tensor.float()
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor


def _plain(reduce: Reduce) -> str:
    return {"avg": "sum", "any": "max", "all": "min"}.get(reduce, reduce)


def _combined(terms: torch.Tensor, reduce: Reduce) -> torch.Tensor:
    method = {"max": "amax", "min": "amin"}.get(_plain(reduce), _plain(reduce))
    result: torch.Tensor = getattr(computable(terms), method)(0)
    return result.to(terms.dtype)


def _bytes(flat: torch.Tensor) -> torch.Tensor:
    # A tensor of at most one element counts as contiguous whatever its stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _padded(flat: torch.Tensor, length: int) -> torch.Tensor:
    if len(flat) == length:
        return flat.resolve_conj().resolve_neg().contiguous()  # Its bytes are what is sent.
    padded = flat.new_zeros(length)
    padded[: len(flat)] = flat
    return padded
