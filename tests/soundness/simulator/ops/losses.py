"""Cross entropies and label smoothing."""

import math

import numpy as np
import torch
from torch import Tensor

from tests.soundness.simulator.draw import Draw, resized
from tests.soundness.simulator.layout import Shape
from tests.soundness.simulator.op import Arithmetic, Drawn, Gradient, Op
from tests.soundness.simulator.process import Process
from tests.soundness.simulator.trial import TensorType
from tests.soundness.simulator.values import (
    DISTRIBUTIONS,
    INDEX_DTYPES,
    POSITIVE,
    REALS,
    Context,
    Values,
)


def _log_probabilities(
    name: str, logits: Tensor, axis: int, process: Process, use_softmax: bool = True
) -> tuple[Tensor, Tensor]:
    """Those of all classes that the process can reach, and the probabilities of its own."""
    reachable = process.all_gather(name, logits, axis)
    if not use_softmax:
        return reachable.log(), logits
    normalizer = reachable.logsumexp(axis, keepdim=True)
    return reachable - normalizer, (logits - normalizer).exp()


def _hard_loss(log_probabilities: Tensor, label: Tensor, axis: int, ignore_index: int) -> Tensor:
    if resized(label.shape, axis, 0) != resized(log_probabilities.shape, axis, 0):
        raise ValueError("the labels do not match the rows")
    counted = label != ignore_index
    return -log_probabilities.gather(axis, label * counted) * counted


def _cross_entropy(
    logits: Tensor,
    label: Tensor,
    *,
    process: Process,
    soft_label: bool,
    use_softmax: bool,
    ignore_index: int,
    axis: int,
) -> tuple[Tensor, Tensor]:
    log_probabilities, softmax = _log_probabilities("input", logits, axis, process, use_softmax)
    if not soft_label:
        return softmax, _hard_loss(log_probabilities, label, axis, ignore_index)
    label = process.all_gather("label", label, axis)
    return softmax, -(label * log_probabilities).sum(axis, keepdim=True)


def _own_classes(softmax: Tensor, axis: int, process: Process) -> Tensor:
    return torch.arange(softmax.shape[axis]) + process.group_offset("softmax", axis)


def _cross_entropy_grad(
    label: Tensor,
    softmax: Tensor,
    loss_grad: Tensor,
    *,
    process: Process,
    soft_label: bool = False,
    use_softmax: bool = True,
    ignore_index: int,
    axis: int = -1,
) -> Tensor:
    if not soft_label:
        classes = _own_classes(softmax, axis, process)
        loss_grad = loss_grad * (label != ignore_index)
        label = (label == classes.reshape(resized((1,) * label.ndim, axis, len(classes)))).double()
    return loss_grad * (softmax - label if use_softmax else -label / softmax)


def _c_softmax(
    logits: Tensor, label: Tensor, *, process: Process, ignore_index: int
) -> tuple[Tensor, Tensor]:
    log_probabilities, softmax = _log_probabilities("logits", logits, -1, process)
    return softmax, _hard_loss(log_probabilities, label, -1, ignore_index)


def _c_softmax_grad(
    softmax: Tensor, label: Tensor, loss_grad: Tensor, *, process: Process, ignore_index: int
) -> Tensor:
    return _cross_entropy_grad(
        label, softmax, loss_grad, process=process, ignore_index=ignore_index
    )


def _multi_label(
    logits: Tensor,
    label: Tensor,
    smooth_weight: Tensor,
    *,
    process: Process,
    ignore_index: int,
    sum_multi_label_loss: bool,
) -> tuple[Tensor, Tensor]:
    softmax, losses = _c_softmax(logits, label, process=process, ignore_index=ignore_index)
    losses = losses * smooth_weight
    return softmax, losses.sum(-1, keepdim=True) if sum_multi_label_loss else losses


def _multi_label_grad(
    softmax: Tensor,
    label: Tensor,
    smooth_weight: Tensor,
    loss_grad: Tensor,
    *,
    process: Process,
    ignore_index: int,
) -> Tensor:
    weights = (loss_grad * smooth_weight * (label != ignore_index))[..., None]
    is_label = (label[..., None] == _own_classes(softmax, -1, process)).double()
    return (weights * (softmax[..., None, :] - is_label)).sum(-2)


def _linear_cross_entropy(
    x: Tensor, weight: Tensor, label: Tensor, *, process: Process, ignore_index: int
) -> tuple[Tensor, Tensor]:
    logits = x @ process.all_gather("weight", weight, 0).T
    lse = logits.logsumexp(-1, keepdim=True)
    return _hard_loss(logits - lse, label, -1, ignore_index), lse


def _linear_cross_entropy_grad(
    x: Tensor,
    weight: Tensor,
    label: Tensor,
    softmax_lse: Tensor,
    loss_grad: Tensor,
    *,
    process: Process,
    ignore_index: int,
) -> tuple[Tensor, Tensor]:
    is_label = label == torch.arange(len(weight)) + process.group_offset("weight", 0)
    softmax = (x @ weight.T - softmax_lse).exp()
    logits_grad = loss_grad * (label != ignore_index) * (softmax - is_label.double())
    return logits_grad @ weight, torch.einsum("...c,...h->ch", logits_grad, x)


def _draw_linear_cross_entropy(d: Draw) -> Drawn:
    shape = d.shape(d.pick(1, 2, 2), 3)
    attrs = {"ignore_index": d.pick(-100, 1), "chunks": d.pick(1, 3, 8)}
    return [shape, (d.size(), shape[-1]), resized(shape, -1, 1)], attrs


def _draw_cross_entropy(d: Draw) -> Drawn:
    shape = d.shape(d.pick(1, 2, 2))
    axis, soft_label = d.pick(-1, d.axis(len(shape))), d.flag(0.4)
    return [shape, TensorType(shape, d.dtype) if soft_label else resized(shape, axis, 1)], {
        "soft_label": soft_label,
        "use_softmax": d.flag(0.75),
        "numeric_stable_mode": d.flag(),
        "ignore_index": d.pick(-100, 1),
        "axis": axis,
    }


def _draw_c_softmax(d: Draw) -> Drawn:
    shape = d.shape(2, 3)
    attrs = {"ignore_index": d.pick(-100, 1), "ring_id": d.pick(0, 1), "nranks": d.pick(0, 2)}
    return [shape, resized(shape, -1, 1)], attrs


def _draw_multi_label(d: Draw) -> Drawn:
    (shape, _), attrs = _draw_c_softmax(d)
    labels = resized(shape, -1, d.size(4))
    return [shape, labels, labels], attrs | {"sum_multi_label_loss": d.flag()}


def _scores(rng: np.random.Generator, shape: Shape, context: Context) -> np.ndarray:
    return (REALS if context.attrs["use_softmax"] else DISTRIBUTIONS).make(rng, shape, context)


def _labels(rng: np.random.Generator, shape: Shape, context: Context) -> np.ndarray:
    if context.attrs.get("soft_label"):
        return DISTRIBUTIONS.make(rng, shape, context)
    if "weight" in context.shapes:
        classes = context.shapes["weight"][0]
    else:
        logits = context.shapes.get("input") or context.shapes["logits"]
        classes = logits[context.attrs.get("axis", -1)]
    labels = rng.integers(0, classes, shape)
    return np.where(rng.random(shape) < 0.1, context.attrs["ignore_index"], labels)


def _label_smooth(
    label: Tensor, prior: Tensor | None, *, process: Process, epsilon: float
) -> Tensor:
    if prior is None:
        return (1 - epsilon) * label + epsilon / max(process.count("label", [-1]), 1)
    return (1 - epsilon) * label + epsilon * prior.reshape(label.shape[-1])


def _draw_label_smooth(d: Draw) -> Drawn:
    shape = d.shape(1)
    # Only a call with an epsilon and no prior counts its classes, so most are of that kind.
    prior = (1, shape[-1]) if d.flag(0.35) else None
    return [shape, prior], {"epsilon": d.pick(0.1, 0.2, 0.3, 0.0)}


_LABELS = Values(_labels, INDEX_DTYPES)

OPS = {
    "c_softmax_with_cross_entropy": Op(
        _c_softmax,
        _draw_c_softmax,
        {"label": _LABELS},
        gradient=Gradient(_c_softmax_grad, like={"logits": "softmax"}),
    ),
    "c_softmax_with_multi_label_cross_entropy": Op(
        _multi_label,
        _draw_multi_label,
        {"label": _LABELS, "smooth_weight": POSITIVE},
        gradient=Gradient(_multi_label_grad, like={"logits": "softmax"}),
    ),
    "cross_entropy_with_softmax": Op(
        _cross_entropy,
        _draw_cross_entropy,
        {"input": Values(_scores), "label": _LABELS},
        gradient=Gradient(_cross_entropy_grad, like={"input": "softmax"}),
    ),
    "label_smooth": Op(_label_smooth, _draw_label_smooth),
    "linear_cross_entropy": Op(
        _linear_cross_entropy,
        _draw_linear_cross_entropy,
        {"label": _LABELS},
        output_dtypes={"loss": "float32", "softmax_lse": "float32"},
        gradient=Gradient(_linear_cross_entropy_grad),
        arithmetic=Arithmetic(lambda s, _: math.prod(s["x"]) * s["weight"][0], ("x", "weight")),
    ),
}
