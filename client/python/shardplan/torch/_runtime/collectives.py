"""Collectives on flat tensors of any dtype and of unequal lengths."""

import weakref
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from shardplan.errors import FailedPreconditionError
from shardplan.placement import Reduce
from shardplan.torch._sharding import Coordinate, chunk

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

Pending = Callable[[], torch.Tensor]
"""Waits for a collective that has been started, and gives its result."""

Parcels = list[Sequence[torch.Tensor]]
"""For each member, the pieces that it is sent end to end."""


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

    def rank(self, member: int) -> int:
        """In the world."""
        return dist.get_rank() if self.handle is None else dist.get_global_rank(self.handle, member)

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

    def send(self, tensor: torch.Tensor, member: int) -> None:
        """Returns once the member has started to receive it, or at least on the device's stream."""
        if tensor.numel():
            sent = _bytes(_padded(tensor.reshape(-1), tensor.numel()))
            dist.send(sent, group=self.handle, group_dst=member)

    def start_receive(self, shape: Sequence[int], dtype: torch.dtype, member: int) -> Pending:
        result = torch.empty(shape, dtype=dtype, device=self._device)
        if not result.numel():
            return lambda: result
        work = dist.irecv(_bytes(result.view(-1)), group=self.handle, group_src=member)
        return _after(work, result)

    def all_gather(self, own: torch.Tensor, longest: int) -> torch.Tensor:
        """A row per member, which starts with that member's tensor."""
        return self.start_all_gather([own], [longest])()

    def all_to_all(self, pieces: Sequence[torch.Tensor], lengths: Sequence[int]) -> torch.Tensor:
        """Sends each member its piece. Returns what they send, of these lengths, end to end."""
        return self.start_all_to_all([[piece] for piece in pieces], lengths)()

    def reduce_scatter(self, pieces: Sequence[torch.Tensor], reduce: Reduce) -> torch.Tensor:
        """Combines what all members hold for this one. An "avg" is only summed."""
        return self.start_reduce_scatter([[piece] for piece in pieces], reduce)()

    def all_reduce(self, tensor: torch.Tensor, reduce: Reduce) -> torch.Tensor:
        """Gives a new tensor of the same shape. An "avg" is only summed."""
        return self.start_all_reduce([tensor], reduce)().view(tensor.shape)

    def start_all_gather(self, own: Sequence[torch.Tensor], longest: Sequence[int]) -> Pending:
        """In a member's row, each of its tensors is padded to the longest that any member has."""
        rows = own[0].new_empty(len(self.members), sum(longest))
        if not rows.numel():
            return lambda: rows
        if len(own) == 1:
            sent = _padded(own[0].reshape(-1), longest[0])
        else:
            sent = _packed([[piece] for piece in own], longest)
        gather = getattr(dist, _ALL_GATHER)
        work = gather(_bytes(rows.view(-1)), _bytes(sent), group=self.handle, async_op=True)
        return _after(work, rows)

    def start_all_to_all(self, parcels: Parcels, lengths: Sequence[int]) -> Pending:
        """Empties `parcels`, so that what arrives can take their room."""
        sent_lengths = _lengths(parcels)
        sent = _packed(parcels, sent_lengths)
        parcels.clear()
        received = sent.new_empty(sum(lengths))
        work = dist.all_to_all_single(
            _bytes(received),
            _bytes(sent),
            [length * sent.itemsize for length in lengths],
            [length * sent.itemsize for length in sent_lengths],
            group=self.handle,
            async_op=True,
        )
        return _after(work, received)

    def start_reduce_scatter(self, parcels: Parcels, reduce: Reduce) -> Pending:
        lengths, count = _lengths(parcels), len(parcels)
        length, longest = lengths[self.index], max(lengths)
        if not (self.scatters_natively and parcels[0][0].dtype in _REDUCIBLE):
            terms = self.start_all_to_all(parcels, [length] * count)
            return lambda: _combined(terms().view(count, length), reduce)
        result = parcels[0][0].new_empty(longest)
        if not longest:
            return lambda: result
        sent, operation = _packed(parcels, [longest] * count), _OPERATIONS[_plain(reduce)]
        scatter = getattr(dist, _REDUCE_SCATTER)
        work = scatter(result, sent, operation, group=self.handle, async_op=True)
        return _after(work, result[:length])

    def start_all_reduce(self, tensors: Sequence[torch.Tensor], reduce: Reduce) -> Pending:
        """Its result has them end to end."""
        flat = _packed([tensors], _lengths([tensors]))
        if self.handle is None or not flat.numel():
            return lambda: flat
        if flat.dtype in _REDUCIBLE:
            operation = _OPERATIONS[_plain(reduce)]
            return _after(dist.all_reduce(flat, operation, self.handle, async_op=True), flat)
        count, length = len(self.members), len(flat)
        pieces = [flat[chunk(length, count, index)] for index in range(count)]
        rows = self.all_gather(self.reduce_scatter(pieces, reduce), len(pieces[0]))
        return lambda: rows.view(-1)[:length]


def _after(work: dist.Work | None, result: torch.Tensor) -> Pending:
    works = [work]

    def wait() -> torch.Tensor:
        finished = works.pop()  # It holds what was sent, which the caller may need the room of.
        assert finished is not None
        finished.wait()
        return result

    return wait


def _lengths(parcels: Parcels) -> list[int]:
    return [sum(piece.numel() for piece in parcel) for parcel in parcels]


def _packed(parcels: Parcels, lengths: Sequence[int]) -> torch.Tensor:
    """A new flat tensor, in which zeros pad each parcel to its length."""
    flat, start = parcels[0][0].new_empty(sum(lengths)), 0
    for parcel, length in zip(parcels, lengths, strict=True):
        end = start + length
        for piece in parcel:
            flat[start : start + piece.numel()].view(piece.shape).copy_(piece)
            start += piece.numel()
        if start < end:
            flat[start:end].view(torch.uint8).zero_()
        start = end
    return flat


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
    return _packed([[flat]], [length])
