"""What runs for a node: its kernel, or that kernel's autograd formula."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardplan.torch._runtime.launch import Launch, Turn
from shardplan.torch._runtime.tape import Shards, Tape
from shardplan.torch._runtime.ties import Ties

Run = Callable[..., Sequence[Any]]

Local = tuple[tuple[int, ...], torch.dtype, torch.device]
"""What this process's shard of a tensor is like."""


def forward(launch: Launch, checked: Sequence[int]) -> Run:
    """Takes a `Turn` and the operands. The `checked` results must be as planned."""

    def run(turn: Turn, *operands: torch.Tensor | None) -> Shards:
        results = launch(turn, operands)
        launch.check(results, checked)
        return results

    return run


def recording(run: Run, ties: Ties, is_pure: bool) -> Run:
    """Gives a `Tape` before the results of what `forward` gave.

    Most kernels save nothing but what their gradient is handed again. One tape then serves every
    call, and the later ones run without autograd.
    """
    wanted = frozenset(ties.wanted.values())
    lasting: Tape | None = None

    def record(turn: Turn, *operands: torch.Tensor | None) -> Sequence[Any]:
        nonlocal lasting
        if lasting:
            return lasting, *run(turn, *operands)
        tape = Tape()
        results = tape.record(lambda given: run(turn, *given), operands, wanted, ties.values)
        if is_pure and tape.is_reusable:
            tape = lasting = tape.keeping([])
        return tape, *results

    return record


def gradient(ties: Ties, shards: Sequence[Local]) -> Run:
    """Takes a `Tape` and the gradient node's operands, and gives the wanted gradients."""

    values, flowing = list(ties.values.items()), list(ties.result_gradients.items())
    wanted = list(ties.wanted.values())

    def differentiate(tape: Tape, *operands: torch.Tensor) -> Shards:
        gradients = tape.gradients(
            {slot: operands[at] for slot, at in values},
            {slot: operands[at] for slot, at in flowing},
            wanted,
        )
        return [_as_planned(x, *shard) for x, shard in zip(gradients, shards, strict=True)]

    return differentiate


def zeros(shard: Local) -> Run:
    """They take no memory."""
    return functools.partial(_zeros, *shard)


def add_up(*terms: torch.Tensor) -> Shards:
    total = terms[0] + terms[1]
    for term in terms[2:]:
        total += term
    return [total]


def accumulate(accumulator: torch.Tensor, term: torch.Tensor) -> Shards:
    """The only call that changes an operand."""
    return [accumulator.add_(term)]


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    return [torch.zeros((), dtype=dtype, device=device).expand(shape)]


def _as_planned(
    gradient: torch.Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    # Some formulas, as that of sgn, give zeros that have no memory at all.
    if gradient is None or gradient._is_zerotensor():
        return _zeros(shape, dtype, device)[0]
    # That of a cast weight is summed in the weight's own dtype.
    return gradient if gradient.dtype == dtype else gradient.to(dtype)
