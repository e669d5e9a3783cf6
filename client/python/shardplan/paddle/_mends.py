"""Mends two things that Paddle gets wrong, without an error, once a parameter is cut."""

import functools
from typing import Any

import paddle
import paddle.distributed as dist


def replicated(tensor: Any) -> Any:
    if not (isinstance(tensor, paddle.Tensor) and tensor.is_dist()):
        return tensor
    return dist.reshard(tensor, tensor.process_mesh, [dist.Replicate()] * tensor.process_mesh.ndim)


def whole(tensor: Any) -> Any:
    """As a plain tensor. Anything but a distributed tensor is returned as it is."""
    is_distributed = isinstance(tensor, paddle.Tensor) and tensor.is_dist()
    return replicated(tensor)._local_value() if is_distributed else tensor


@functools.cache
def mend_norms() -> None:
    """Paddle's rule adds up the shards' norms, so `clip_grad_norm_` would clip too much."""
    p_norm = paddle._C_ops.p_norm
    paddle._C_ops.p_norm = lambda x, *args, **kwargs: p_norm(replicated(x), *args, **kwargs)


def mend_loading(parameter: paddle.Tensor) -> None:
    """`set_state_dict` would take the shards of a tensor that is cut otherwise as they are."""
    set_value = parameter.set_value
    parameter.set_value = lambda value: set_value(whole(value))
