"""Ops that draw random numbers."""

import torch
from torch import Tensor

from tests.soundness.simulator.draw import Draw
from tests.soundness.simulator.op import Drawn, Gradient, Op
from tests.soundness.simulator.process import Process
from tests.soundness.simulator.values import POSITIVE, PROBABILITIES, SEEDS

# Larger counts are all but impossible at the rates that are tried.
_POISSON_COUNTS = torch.arange(1, 16, dtype=torch.float64)


def seed_offset() -> Tensor:
    """Generator state is opaque: only its shape matters."""
    return torch.tensor([17, 4])


def _noise_like_x(x: Tensor, process: Process) -> Tensor:
    return process.uniform([("x", dim) for dim in range(x.ndim)])


def _poisson(x: Tensor, *, process: Process) -> Tensor:
    cumulative = torch.special.gammaincc(_POISSON_COUNTS, x.detach()[..., None])
    return (cumulative < _noise_like_x(x, process)[..., None]).sum(-1).double()


def _apply_mask(mask: Tensor, x: Tensor, *, p: float, is_test: bool, mode: str) -> Tensor:
    if mask.shape != x.shape:
        raise ValueError("the mask has another shape")
    if is_test:
        return x if mode == "upscale_in_train" else x * (1 - p)
    return x * mask / (1 - p) if mode == "upscale_in_train" and p < 1 else x * mask


def _dropout(
    x: Tensor, seed: Tensor | None, *, process: Process, p: float, is_test: bool, mode: str
) -> tuple[Tensor, Tensor]:
    if seed is not None and seed.numel() != 1:
        raise ValueError("seed_tensor must hold one element")
    keeps_all = is_test or p == 0
    mask = (torch.ones_like(x) if keeps_all else _noise_like_x(x, process) >= p).long()
    return _apply_mask(mask, x, p=p, is_test=is_test, mode=mode), mask


def _dropout_add(
    x: Tensor,
    y: Tensor,
    seed: Tensor | None,
    *,
    process: Process,
    p: float,
    is_test: bool,
    mode: str,
) -> tuple[Tensor, Tensor]:
    dropped, _ = _dropout(x, seed, process=process, p=p, is_test=is_test, mode=mode)
    return torch.stack([dropped, y]).sum(0), seed_offset()


def _draw_dropout(d: Draw, operands: int) -> Drawn:
    return [*[d.shape()] * operands, d.optional("seed_tensor", (1,))], {
        "p": d.pick(0.5, 0.5, 0.3, 0.3, 0.0, 1.0),
        "is_test": d.flag(0.2),
        "mode": d.pick("upscale_in_train", "downgrade_in_infer"),
        "seed": d.pick(0, 7),
        "fix_seed": d.flag(0.2),
    }


def _draw_tensor(d: Draw) -> Drawn:
    return [d.shape()], {}


OPS = {
    "bernoulli": Op(
        lambda x, *, process: (_noise_like_x(x, process) < x).double(), _draw_tensor, PROBABILITIES
    ),
    "dropout": Op(
        _dropout,
        lambda d: _draw_dropout(d, 1),
        {"seed_tensor": SEEDS},
        output_dtypes={"mask": "uint8"},
        gradient=Gradient(_apply_mask),
    ),
    "fused_dropout_add": Op(
        _dropout_add,
        lambda d: _draw_dropout(d, 2),
        {"seed_tensor": SEEDS},
        output_dtypes={"seed_offset": "int64"},
    ),
    "poisson": Op(_poisson, _draw_tensor, POSITIVE, gradient=Gradient(torch.zeros_like)),
}
