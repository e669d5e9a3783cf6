"""Executes an answer on a simulated mesh, and compares with the unsharded run."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from tests.soundness.simulator.answer import Answer, Placed
from tests.soundness.simulator.exchanges import run_with_exchanges
from tests.soundness.simulator.layout import UNKNOWN_SIZE, Mesh, WrongAnswerError, processes
from tests.soundness.simulator.process import Launch, Process
from tests.soundness.simulator.shards import gather, same_values, scatter
from tests.soundness.simulator.trial import LocalKernel, Trial, Value


def run_on_mesh(kernel: LocalKernel, launch: Launch) -> list[list[np.ndarray | None]]:
    """Runs a kernel on every process. Returns, per output, each process's shard."""
    return run_with_exchanges(functools.partial(_run_alone, kernel), launch)


def _run_alone(kernel: LocalKernel, launch: Launch) -> list[list[np.ndarray | None]]:
    per_process = []
    for rank, coords in enumerate(processes(launch.mesh)):
        operands = [shards and torch.from_numpy(shards[rank]) for shards in launch.shards]
        try:
            results = kernel(Process(launch, rank), operands)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
            shapes = [None if operand is None else tuple(operand.shape) for operand in operands]
            raise WrongAnswerError(
                f"the kernel fails on process {coords} with local shapes {shapes}: {error}"
            ) from error
        per_process.append([None if result is None else result.numpy() for result in results])
    if len({len(results) for results in per_process}) > 1:
        raise WrongAnswerError("processes produce different numbers of outputs")
    return [list(shards) for shards in zip(*per_process, strict=True)]


def _with_true_shapes(
    field: str, stated: Sequence[Placed | None], values: Sequence[Value | None]
) -> list[Placed | None]:
    """Checks presence, shapes and dtypes, and fills in the unknown sizes."""
    if len(stated) != len(values):
        raise WrongAnswerError(f"the answer has {len(stated)} {field}, expected {len(values)}")
    tensors = []
    for position, (tensor, value) in enumerate(zip(stated, values, strict=True)):
        if tensor is None or value is None:
            if tensor is not value:
                expected = "absent" if value is None else "present"
                raise WrongAnswerError(f"{field}[{position}] should be {expected}")
        elif tensor.dtype != value.dtype:
            raise WrongAnswerError(
                f"{field}[{position}] has dtype {tensor.dtype}, expected {value.dtype}"
            )
        elif tensor.shape != value.shape:
            if len(tensor.shape) != len(value.shape) or any(
                size not in (true_size, UNKNOWN_SIZE)
                for size, true_size in zip(tensor.shape, value.shape, strict=True)
            ):
                raise WrongAnswerError(
                    f"{field}[{position}] has shape {tensor.shape}, expected {value.shape}"
                )
            tensor = tensor._replace(shape=value.shape)
        tensors.append(tensor)
    return tensors


def _distinct_processes(mesh: Mesh, answer: Answer) -> Mesh:
    """Along a mesh dim that the answer never names all processes do the same, so one will do."""
    named = {d for tensor in answer.tensors() for d in tensor.placement.used_dims()}
    named.update(*answer.obligations.values())
    return tuple(size if d in named else 1 for d, size in enumerate(mesh))


def check_sound(trial: Trial, mesh: Mesh, answer: Answer, rng: np.random.Generator) -> None:
    """Raises WrongAnswerError unless executing the answer gives the unsharded results."""
    # Optional inputs may be left out at the end.
    padding = (None,) * (len(trial.inputs) - len(answer.inputs))
    inputs = _with_true_shapes("inputs", answer.inputs + padding, trial.inputs)
    outputs = _with_true_shapes("outputs", answer.outputs, trial.outputs)
    mesh = _distinct_processes(mesh, answer)
    shards = [
        value and scatter(value.array, tensor.placement, mesh, rng)
        for value, tensor in zip(trial.inputs, inputs, strict=True)
    ]
    launch = Launch(mesh, inputs + outputs, trial.positions, answer.obligations, shards, trial.seed)
    results = run_on_mesh(trial.kernel, launch)
    if len(results) != len(outputs):
        raise WrongAnswerError(f"processes produce {len(results)} outputs, not {len(outputs)}")
    for position, (tensor, expected) in enumerate(zip(outputs, trial.outputs, strict=True)):
        if tensor is None:
            continue
        try:
            actual = gather(results[position], tensor.shape, tensor.placement, mesh)
        except WrongAnswerError as error:
            raise WrongAnswerError(f"outputs[{position}]: {error}") from None
        if not same_values(actual, expected.array):
            raise WrongAnswerError(f"outputs[{position}]: values differ from the unsharded run's")
