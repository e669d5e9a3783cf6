"""Finds what a trace would take for constant, though it changes from call to call."""

import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn
from unittest import mock

import numpy
import torch

from shardplan.errors import InvalidArgumentError
from shardplan.torch._tracing.snapshot import is_foundation


class HiddenState:
    """Is made while the model still has its own tensors."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._attributes = tensor_attributes(model)
        state = (*model.parameters(), *model.buffers())
        self._storages = {_storage(x) for x in state}

    def check_constant(self, name: str, tensor: torch.Tensor) -> None:
        """Of a tensor that the model reads, and that is no argument, parameter or buffer."""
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


def tensor_attributes(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}".removeprefix("."): value
        for path, module in model.named_modules(remove_duplicate=False)
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }


@contextmanager
def without_other_randomness() -> Iterator[None]:
    """Goes around the model's call. A plan draws only from PyTorch, and seeds its draws itself."""
    drawing_threads: set[int] = set()

    def noted(draw: Callable[..., object]) -> Callable[..., object]:
        def call(*args: object, **kwargs: object) -> object:
            drawing_threads.add(threading.get_ident())
            return draw(*args, **kwargs)

        return call

    before = _generator_states()
    with ExitStack() as patches:
        for module in (random, numpy.random):
            for name, member in list(vars(module).items()):
                # The entropy is what seeds a new generator of NumPy's.
                if name == "_urandom" or (_is_draw(member) and "state" not in name):
                    patches.enter_context(mock.patch.object(module, name, noted(member)))
        patches.enter_context(mock.patch.object(torch, "manual_seed", _refuse_seed))
        yield
    # Another thread may be loading data. A draw that nobody was seen to make is the model's.
    is_unseen = not drawing_threads and _generator_states() != before
    if is_unseen or threading.get_ident() in drawing_threads:
        raise InvalidArgumentError(
            "model: draws from Python's or NumPy's random numbers, but a plan would keep what was "
            "drawn while tracing. Draw with PyTorch instead, or pass what was drawn as an argument"
        )


def _is_draw(member: object) -> bool:
    return isinstance(getattr(member, "__self__", None), random.Random | numpy.random.RandomState)


def _generator_states() -> tuple[object, bytes]:
    return random.getstate(), pickle.dumps(numpy.random.get_state())


def _refuse_seed(seed: int) -> NoReturn:
    raise InvalidArgumentError(
        "model: calls torch.manual_seed, which a planned model would not repeat; keep the numbers "
        "that it then draws in a buffer"
    )


class GradMode:
    """Tells the model's own code which grad mode its caller is in. The trace runs with it on."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.was_asked = False

    @contextmanager
    def answering(self) -> Iterator[None]:
        is_on = torch.is_grad_enabled

        def answer() -> bool:
            if torch.compiler.is_dynamo_compiling():  # As for torch.cond, which is then refused.
                return True
            if is_foundation(sys._getframe(1).f_globals.get("__name__")):
                return is_on()
            self.was_asked = True
            return self._enabled and is_on()

        with mock.patch.object(torch, "is_grad_enabled", answer):
            yield
