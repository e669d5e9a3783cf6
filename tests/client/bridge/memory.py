"""Measures the memory that tensors take."""

import weakref

import torch
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


class Memory(TorchDispatchMode):
    """The bytes of the tensors that are made while it is active, for as long as they live."""

    def __init__(self, fake_mode=None):
        """Fake tensors count only if they are of this mode."""
        super().__init__()
        self._fake_mode = fake_mode
        self._sizes = {}  # By a weak reference to each storage.
        self._freed = []  # Any thread may add to it.
        self._bytes = self.peak = 0

    @property
    def now(self):
        while self._freed:
            self._bytes -= self._sizes.pop(self._freed.pop())
        return self._bytes

    def add(self, tensor):
        """Counts one that it did not see being made."""
        # DTensor works out shapes on fake tensors of its own.
        if tensor.is_meta or getattr(tensor, "fake_mode", None) is not self._fake_mode:
            return
        storage = tensor.untyped_storage()
        key = weakref.ref(storage, self._freed.append)
        self._bytes += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.now)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        for tensor in pytree.tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.add(tensor)
        return result
