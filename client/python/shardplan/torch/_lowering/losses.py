"""Losses. A mean is over the counted labels of the whole batch, however it is cut."""

import math
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch.nn import functional

from shardplan.torch._lowering.builder import Builder
from shardplan.torch._lowering.kernel import Local, placeholder, widened
from shardplan.torch._lowering.registry import Patches, export_patches, lowers
from shardplan.torch._lowering.values import Call, Spec, Value, broadcast_shape

aten = torch.ops.aten

# ATen's reductions.
_NONE, _MEAN, _SUM = 0, 1, 2
_REDUCTIONS = {_MEAN: aten.mean.default, _SUM: aten.sum.default}


@lowers(
    *(aten.binary_cross_entropy.default, aten.binary_cross_entropy_with_logits.default),
    *(aten.mse_loss.default, aten.smooth_l1_loss.default, aten.huber_loss.default),
    aten.soft_margin_loss.default,
)
def _pointwise_loss(b: Builder, *arguments: Any) -> Any:
    """Decompositions have other gradients at the edges: NaN, for a probability that rounds to 1."""
    target: Any = b.target
    args = list(arguments)
    position = [argument.name for argument in target._schema.arguments].index("reduction")
    reduction, args[position] = args[position], _NONE
    call = Call(args, {})
    result = Spec(broadcast_shape(call.operands), b.result.dtype)
    terms = b.emit_elementwise(call.operands, call.kernel(target), result)
    return terms if reduction == _NONE else b.call(_REDUCTIONS[reduction], terms)


@lowers(aten.cross_entropy_loss.default)
def _cross_entropy(
    b: Builder,
    logits: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
    smoothing: float,
) -> Value:
    logits = b.cast(logits, widened(logits.dtype))
    if target.shape == logits.shape:
        loss = b.inline(_soft_loss, logits, target, weight, reduction, smoothing)
    elif smoothing:
        labels = b.cast(target, torch.int64)
        loss = b.inline(_smoothed_loss, logits, labels, weight, reduction, ignored, smoothing)
    else:
        labels = b.cast(target, torch.int64)
        losses = _losses_of_labels(b, logits, labels, ignored)
        loss = b.inline(_weighted_loss, losses, labels, weight, reduction, ignored)
    return b.cast(loss, b.result.dtype)


@lowers(aten.nll_loss_nd.default, aten.nll_loss.default, aten.nll_loss2d.default)
def _negative_log_likelihood(
    b: Builder, scores: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> Value:
    labels = b.cast(target, torch.int64)
    picked = b.inline(_picked_losses, scores, labels, ignored)
    losses = b.cast(picked, widened(scores.dtype))
    loss = b.inline(_weighted_loss, losses, labels, weight, reduction, ignored)
    return b.cast(loss, b.result.dtype)


@export_patches
def _with_own_margin_loss(_: torch.nn.Module) -> Patches:
    """PyTorch's decomposition gives a lone row a batch dim, and in 2.10 it counts the padding."""
    yield mock.patch.object(torch._C._nn, "multilabel_margin_loss", _multilabel_margin_loss)


def _class_axis(scores: Value | torch.Tensor) -> int:
    return 1 if scores.ndim > 1 else 0


def _losses_of_labels(b: Builder, logits: Value, labels: Value, ignored: int) -> Value:
    """Shaped like the labels, and 0 for an ignored one."""
    axis, classes = _class_axis(logits), logits.shape[_class_axis(logits)]
    column = (*logits.shape[:axis], 1, *logits.shape[axis + 1 :])

    def kernel(local: Local, logits: torch.Tensor, labels: torch.Tensor) -> Sequence[torch.Tensor]:
        if logits.shape[axis] == classes:
            losses = _OverAllClasses.apply(logits, labels, axis, ignored)
        else:
            losses = _OverCutClasses.apply(local, logits, labels, axis, ignored)
        # The softmax result stands for the tensor of its size that autograd saves.
        return placeholder(local, 0, logits.dtype), losses

    _, losses = b.emit_many(
        "cross_entropy_with_softmax",
        [logits, b.reshape(labels, column)],
        kernel,
        {"axis": axis, "ignore_index": ignored},
        [logits.spec, Spec(column, logits.dtype)],
    )
    assert losses is not None
    return b.reshape(losses, labels.shape)


class _OverAllClasses(torch.autograd.Function):
    """PyTorch's own gradient first spreads the losses' over a third tensor like the logits."""

    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, labels: torch.Tensor, axis: int, ignored: int
    ) -> torch.Tensor:
        scores, flat = logits.log_softmax(axis), labels.squeeze(axis)
        ctx.axis, ctx.ignored = axis, ignored
        ctx.save_for_backward(scores, labels)
        losses = functional.nll_loss(scores, flat, ignore_index=ignored, reduction="none")
        return losses.unsqueeze(axis)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        scores, labels = ctx.saved_tensors
        counted = labels != ctx.ignored
        gradient = gradients[0].where(counted, 0)
        logits_gradient = scores.softmax(ctx.axis).mul_(gradient)  # Quicker than exp.
        logits_gradient.scatter_add_(ctx.axis, labels * counted, -gradient)
        return logits_gradient, None, None, None


class _OverCutClasses(torch.autograd.Function):
    """Exchanges a maximum, a sum and a picked logit per row. The gradient exchanges nothing."""

    @staticmethod
    def forward(
        ctx: Any, local: Local, logits: torch.Tensor, labels: torch.Tensor, axis: int, ignored: int
    ) -> torch.Tensor:
        block = local.inputs[0]
        counted, classes = labels != ignored, block.global_shape[axis]
        # No shard would claim such a label, and its loss would be wrong without an error.
        is_valid = ~counted | (labels >= 0) & (labels < classes)
        torch._assert_async(is_valid.all(), f"a label is out of bounds for {classes} classes")

        width, own = logits.shape[axis], labels - block.offset[axis]
        is_own = counted & (own >= 0) & (own < width)
        own = own * is_own
        if width:
            top, picked = logits.amax(axis, keepdim=True), logits.gather(axis, own)
        else:
            top, picked = logits.new_full(labels.shape, -math.inf), logits.new_zeros(labels.shape)
        top = local.all_reduce(top, "max")
        softmax = (logits - top).exp_()
        total = local.all_reduce(softmax.sum(axis, keepdim=True), "sum")
        picked = local.all_reduce((picked - top).where(is_own, 0), "sum")
        ctx.axis = axis
        ctx.save_for_backward(softmax.div_(total), own, is_own, counted)
        return (total.log() - picked).where(counted, 0)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        softmax, own, is_own, counted = ctx.saved_tensors
        gradient = gradients[0].where(counted, 0)
        logits_gradient = softmax * gradient
        if softmax.shape[ctx.axis]:
            logits_gradient.scatter_add_(ctx.axis, own, -gradient.where(is_own, 0))
        return None, logits_gradient, None, None, None


# What follows is traced, and lowered op by op.


def _label_weights(labels: torch.Tensor, weight: torch.Tensor | None, ignored: int) -> torch.Tensor:
    counted = labels != ignored
    return counted if weight is None else weight[labels * counted] * counted


def _reduced(losses: torch.Tensor, weights: torch.Tensor, reduction: int) -> torch.Tensor:
    if reduction == _NONE:
        return losses
    return losses.sum() / weights.sum() if reduction == _MEAN else losses.sum()


def _weighted_loss(
    losses: torch.Tensor,
    labels: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignored: int,
) -> torch.Tensor:
    weights = _label_weights(labels, weight, ignored)
    return _reduced(losses if weight is None else losses * weights, weights, reduction)


def _picked_losses(scores: torch.Tensor, labels: torch.Tensor, ignored: int) -> torch.Tensor:
    axis, is_ignored = _class_axis(scores), labels == ignored
    picked = scores.gather(axis, labels.masked_fill(is_ignored, 0).unsqueeze(axis)).squeeze(axis)
    return (-picked).masked_fill(is_ignored, 0)


def _multilabel_margin_loss(x: torch.Tensor, target: torch.Tensor, reduction: int) -> torch.Tensor:
    """A row's labels end at its first negative one."""
    x, target = (tensor.reshape(tensor.shape or (1,)) for tensor in (x, target))
    counted = (target < 0).cumsum(-1) == 0
    labels, classes = target * counted, torch.arange(x.shape[-1], device=x.device)
    is_other = ((labels[..., None] != classes) | ~counted[..., None]).all(-2, keepdim=True)
    margins = (1 - x.gather(-1, labels)[..., None] + x[..., None, :]).relu()
    losses = margins.where(counted[..., None] & is_other, 0).sum((-2, -1)) / x.shape[-1]
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _class_losses(logits: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    """The loss that each class would have as the label."""
    losses = -logits.log_softmax(_class_axis(logits))
    return losses if weight is None else losses * weight.view(-1, *[1] * (logits.ndim - 2))


def _smoothed_loss(
    logits: torch.Tensor,
    labels: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignored: int,
    smoothing: float,
) -> torch.Tensor:
    by_class = _class_losses(logits, weight)
    uniform = by_class.mean(_class_axis(logits)).masked_fill(labels == ignored, 0)
    losses = uniform * smoothing + _picked_losses(by_class, labels, ignored) * (smoothing - 1)
    return _reduced(losses, _label_weights(labels, weight, ignored), reduction)


def _soft_loss(
    logits: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    smoothing: float,
) -> torch.Tensor:
    axis = _class_axis(logits)
    target = target * (1 - smoothing) + smoothing / logits.shape[axis]
    losses = (_class_losses(logits, weight) * target).sum(axis)
    if reduction == _NONE:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()
