"""Measures the memory that tensors take."""

import weakref

import torch
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


class Memory(TorchDispatchMode):
    """The bytes of the tensors that are made while it is active, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.sizes = weakref.WeakKeyDictionary()
        self.peak = 0

    @property
    def now(self):
        return sum(self.sizes.values())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        for tensor in pytree.tree_leaves(result):
            # DTensor works out shapes on fake tensors, which only claim to be on a device.
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage().device.type != "meta":
                self.sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, self.now)
        return result
