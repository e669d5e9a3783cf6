"""Ops that have an autograd formula of their own, and are lowered by their decomposition.

A decomposition keeps an op's values, but its gradient is that of its parts. That may be another at
ties, zeros and boundaries, or everywhere: an embedding's is plain indexing, which knows no padding
row. So no gradient goes through the decomposition of an op that is not listed here.
"""

import operator
from typing import Any

import torch
from torch.nn import functional

from shardplan.torch._lowering.builder import Builder
from shardplan.torch._lowering.patterns import example_of
from shardplan.torch._lowering.registry import AMENDED_PARTS, fusion, lowers
from shardplan.torch._lowering.values import Value

aten = torch.ops.aten

_MOVING = (
    *(aten._chunk_cat, aten._unsafe_masked_index, aten._unsafe_masked_index_put_accumulate),
    *(aten.alias_copy, aten.block_diag, aten.channel_shuffle, aten.col2im, aten.diag_embed),
    *(aten.diagonal_copy, aten.diagonal_scatter, aten.expand_copy, aten.im2col, aten.index_add),
    *(aten.index_copy, aten.lift_fresh, aten.max_unpool2d, aten.max_unpool3d, aten.narrow_copy),
    *(aten.pixel_shuffle, aten.pixel_unshuffle, aten.reflection_pad1d, aten.reflection_pad2d),
    *(aten.reflection_pad3d, aten.replication_pad1d, aten.replication_pad2d),
    *(aten.replication_pad3d, aten.rot90, aten.split_with_sizes_copy, aten.squeeze_copy),
    *(aten.t_copy, aten.take, aten.unfold_copy, aten.unsqueeze_copy),
)
_COMPUTING = (
    *(aten._trilinear, aten.addr, aten.affine_grid_generator, aten.aminmax, aten.dist, aten.glu),
    *(aten.linalg_cross, aten.nansum, aten.renorm, aten.trace, aten.vdot),
)
# Their first result is followed by statistics, which may have no gradient.
_WITH_STATISTICS = (
    *(aten.native_layer_norm.default, aten.native_group_norm.default),
    *(aten._batch_norm_with_update_functional.default, aten._batch_norm_no_update.default),
    aten._weight_norm_interface.default,
)


def _relu(x: torch.Tensor, _zero: float) -> torch.Tensor:
    return x.relu()


AMENDED_PARTS.update(
    {
        # Unlike the clamp of PyTorch 2.10, these ops pass no gradient at the bound itself.
        ("aten._euclidean_dist.default", aten.clamp_min.default): _relu,
        ("aten.multi_margin_loss.default", aten.clamp_min.default): _relu,
        ("aten.grid_sampler_2d.default", aten.clamp.default): functional.hardtanh,
        # The NaN of a row that is all masked is dropped by a `where`, but not from the gradient.
        ("aten._safe_softmax.default", aten.softmax.int): aten._safe_softmax.default,
        ("aten._safe_softmax.default", aten._softmax.default): lambda x, dim, _: (
            aten._safe_softmax.default(x, dim)
        ),
    }
)


@lowers(
    *(op.default for op in (*_MOVING, *_COMPUTING)),
    *(aten.squeeze_copy.dim, aten.squeeze_copy.dims, aten.transpose_copy.int, aten.unbind_copy.int),
    *(aten.index_fill.int_Scalar, aten.norm.ScalarOpt_dtype, *_WITH_STATISTICS),
    *(aten._euclidean_dist.default, aten._safe_softmax.default, aten.grid_sampler_2d.default),
    aten.multi_margin_loss.default,
)
def _by_parts(b: Builder, *_: Any, **__: Any) -> Any:
    return b.decompose()


@lowers(aten.multilabel_margin_loss_forward.default)
def _multilabel_margin(b: Builder, x: Value, target: Value, reduction: int) -> Any:
    """The decomposition of PyTorch 2.10 takes each slot after the first -1 for a label 0."""

    def loss(given: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scores, slots = torch.atleast_2d(given, labels)  # type: ignore[no-untyped-call]
        count = scores.shape[1]
        is_label = (slots < 0).cumsum(1) == 0
        classes = torch.arange(count, device=slots.device)
        is_target = ((slots[:, :, None] == classes) & is_label[:, :, None]).any(1)
        margins = 1 - scores.gather(1, slots.clamp_min(0))[:, :, None] + scores[:, None]
        counted = is_label[:, :, None] & ~is_target[:, None]
        rows = torch.where(counted, margins.relu(), 0).sum((1, 2)) / count
        reduced = (rows.reshape(given.shape[:-1]), rows.mean(), rows.sum())[reduction]
        return reduced, is_target.to(given.dtype).reshape(labels.shape)

    return b.inline(loss, x, target)


@lowers(aten.index_fill.int_Tensor)
def _fill_at(b: Builder, x: Value, dim: int, index: Value, value: Value) -> Any:
    if not b.needs_gradient(value):
        return b.decompose()
    # In the decomposition, the value would get a gradient for each time that an index repeats.
    sizes = [size if axis == dim % x.ndim else 1 for axis, size in enumerate(x.shape)]
    nowhere = b.call(aten.zeros.default, sizes, dtype=torch.bool)
    filled = b.call(aten.index_fill.int_Scalar, nowhere, dim, index, True)
    return b.call(aten.where.self, filled, b.cast(value, x.dtype), x)


@fusion
def _detach_statistics(graph: torch.fx.Graph) -> None:
    for item in graph.find_nodes(op="call_function", target=operator.getitem):
        call, slot = item.args
        if call.target in _WITH_STATISTICS and slot and not _has_gradient(call, slot):
            with graph.inserting_after(item):
                detached = graph.call_function(aten.detach.default)
            item.replace_all_uses_with(detached, propagate_meta=True)
            detached.args = (item,)


def _has_gradient(call: Any, slot: int) -> bool:
    """Versions of PyTorch differ in this, so autograd is asked."""
    x, *rest = torch.fx.map_arg(call.args, example_of)
    with x.fake_mode, torch.inference_mode(False), torch.enable_grad():
        return bool(call.target(x.clone().requires_grad_(), *rest)[slot].requires_grad)
