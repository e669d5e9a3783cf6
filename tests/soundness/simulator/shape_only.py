"""The operands of which a kernel reads only the shape. It is never shown their values."""

from collections.abc import Sequence

import torch

from tests.soundness.simulator.process import Process
from tests.soundness.simulator.trial import LocalKernel

_OPS_BY_OPERANDS = {
    "x": """
        empty_like fill full_like numel
        argsort_grad assign_grad cast_grad concat_grad conj_grad cummax_grad cummin_grad cumsum_grad
        div_scale_grad expand_as_grad expand_grad fill_grad flatten_grad gather_grad gather_nd_grad
        index_grad index_select_grad interpolate_grad masked_fill_grad mean_all_grad mean_grad
        pad_grad reshape_grad roi_align_grad roll_grad rotary_embedding_grad
        scale_grad share_data_grad split_grad split_with_num_grad squeeze_grad strided_slice_grad
        sum_grad tile_grad topk_grad tril_triu_grad unsqueeze_grad
    """,
    "y": "expand_as",
    "x y": "add_grad subtract_grad where_grad",
    "x updates": "scatter_nd_add_grad",
    "x value": "index_put_grad",
    "arr": "take_along_axis_grad",
    "bias": "batch_norm_grad instance_norm_grad layer_norm_grad linear_v2_grad",
    "input": "slice_grad unbind_grad view_slice_grad",
    "inputs": "add_n_grad",
    "updates": "scatter_grad",
    "weight": "c_embedding_grad embedding_grad",
}
SHAPE_ONLY = {op: names.split() for names, ops in _OPS_BY_OPERANDS.items() for op in ops.split()}


def without_values(kernel: LocalKernel, are_shape_only: Sequence[bool]) -> LocalKernel:
    """Hands the kernel a constant in place of each marked input."""

    def run(process: Process, shards: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
        marked = zip(shards, are_shape_only, strict=True)
        return kernel(
            process, [torch.ones_like(shard) if hide else shard for shard, hide in marked]
        )

    return run if any(are_shape_only) else kernel
