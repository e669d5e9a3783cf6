"""Counts what this process hands to torch.distributed, knowing nothing of plans or the bridge."""

import collections

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode


class Traffic(TorchDispatchMode):
    """Sees every collective, however it is called. Bytes are those of a ring or a direct send."""

    def __init__(self):
        super().__init__()
        self.bytes_by_collective = collections.Counter()
        self.calls = collections.Counter()

    @property
    def bytes_sent(self):
        return sum(self.bytes_by_collective.values())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # DTensor then makes its own collectives, and those come here.
        if "c10d" in func.namespace:
            name = func.__name__.partition(".")[0]
            self.bytes_by_collective[name] += _bytes_sent(name, args)
            self.calls[name] += 1
        return func(*args, **(kwargs or {}))


def _bytes_sent(name, args):
    groups = [arg for arg in args if isinstance(arg, torch.ScriptObject)]
    if not groups:
        raise AssertionError(f"{name} is one of DTensor's collectives, which no plan counts")
    group = dist.ProcessGroup.unbox(groups[0])
    count = group.size()
    match name:
        case "allreduce_":
            return 2 * args[0][0].nbytes * (count - 1) / count
        case "_allgather_base_":
            return args[1].nbytes * (count - 1)
        case "_reduce_scatter_base_":
            return args[1].nbytes * (count - 1) / count
        case "alltoall_base_":
            kept = args[4][group.rank()] * args[1].itemsize if args[4] else args[1].nbytes / count
            return args[1].nbytes - kept
        case "broadcast_" | "send":
            return args[0][0].nbytes
        case "recv_":
            return 0
    raise AssertionError(f"{name} is not counted")


def bytes_written():
    """By this process to any file or socket, as the operating system counts them."""
    with open("/proc/self/io") as counters:
        return int(dict(line.split(": ") for line in counters)["wchar"])
