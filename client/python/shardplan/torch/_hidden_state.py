"""Finds state that a trace would take for constant, though it changes from call to call."""

import pickle
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardplan.errors import InvalidArgumentError


class HiddenState:
    """Is made while the model still has its own tensors."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._attributes = _tensor_attributes(model)
        state = (*model.parameters(), *model.buffers())
        self._storages = {_storage(x) for x in state}
        self._assigned: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Goes around the model's call."""
        attributes, generators = _tensor_attributes(self._model), _generator_states()
        yield
        now = _tensor_attributes(self._model)
        self._assigned = {name for name, x in attributes.items() if now.get(name) is not x}
        # No error, since the draw may decide nothing, or be another thread's.
        if any(_generator_states()[name] != state for name, state in generators.items()):
            warnings.warn(
                "model: draws from Python's or NumPy's random numbers, but a plan keeps what was "
                "drawn while tracing. Draw with PyTorch instead",
                stacklevel=1,
            )

    def check_constant(self, name: str, tensor: torch.Tensor) -> None:
        """Of a tensor that the model reads, and that is no argument, parameter or buffer."""
        if name in self._assigned:
            raise InvalidArgumentError(
                f"model: reads and assigns its plain attribute {name}, which a planned model "
                "would never update; register it as a buffer"
            )
        tensor = self._attributes.get(name, tensor)
        if tensor.requires_grad or _storage(tensor) in self._storages:
            raise InvalidArgumentError(
                f"model: reads {name}, of shape {list(tensor.shape)}, which is trained or is part "
                "of a parameter or buffer, but is kept in a list, closure or plain attribute. "
                "Read it from its module in each call, or use an nn.ParameterList"
            )


def _storage(tensor: torch.Tensor) -> int:
    """Its identity. An address would not do, since meta tensors have none."""
    return int(tensor.untyped_storage()._cdata)


def _tensor_attributes(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}".removeprefix("."): value
        for path, module in model.named_modules(remove_duplicate=False)
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }


def _generator_states() -> dict[str, object]:
    states: dict[str, object] = {"random": random.getstate()}
    if numpy := sys.modules.get("numpy.random"):
        states["numpy"] = pickle.dumps(numpy.get_state())
    return states
