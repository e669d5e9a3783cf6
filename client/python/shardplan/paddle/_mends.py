"""Mends what Paddle gets wrong, or crashes on, once a parameter is cut."""

import functools
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.base.framework import EagerParamBase

from shardplan.errors import InvalidArgumentError


def replicated(tensor: Any) -> Any:
    if not (isinstance(tensor, paddle.Tensor) and tensor.is_dist()):
        return tensor
    return dist.reshard(tensor, tensor.process_mesh, [dist.Replicate()] * tensor.process_mesh.ndim)


def whole(tensor: Any) -> Any:
    """As a plain tensor. Anything but a distributed tensor is returned as it is."""
    is_distributed = isinstance(tensor, paddle.Tensor) and tensor.is_dist()
    return replicated(tensor)._local_value() if is_distributed else tensor


@functools.cache
def mend_process() -> None:
    """None of this changes what Paddle does with plain tensors."""
    _mend_norms()
    _mend_copies(paddle.Tensor)
    _mend_copies(EagerParamBase)
    _refuse_data_parallel()


def _mend_norms() -> None:
    """Paddle's rule adds up the shards' norms, so `clip_grad_norm_` would clip too much."""
    p_norm = paddle._C_ops.p_norm
    paddle._C_ops.p_norm = lambda x, *args, **kwargs: p_norm(replicated(x), *args, **kwargs)


def _mend_copies(kind: Any) -> None:
    """A deep copy would call its shard the whole tensor, and read past its end."""
    copy_plain = kind.__deepcopy__

    def deep_copy(self: Any, memo: dict[int, Any]) -> Any:
        if not self.is_dist():
            return copy_plain(self, memo)
        made = self.detach().clone()
        if isinstance(self, EagerParamBase):
            made = EagerParamBase.from_tensor(made, trainable=self.trainable)
            mend_loading(made)
        made.stop_gradient = self.stop_gradient
        return made

    kind.__deepcopy__ = deep_copy


def _refuse_data_parallel() -> None:
    """It would crash as it broadcasts the parameters. `paddle.Model` wraps its layer in one."""
    initialize = paddle.DataParallel.__init__

    @functools.wraps(initialize)
    def checked(self: Any, layers: paddle.nn.Layer, *args: Any, **kwargs: Any) -> None:
        if any(x.is_dist() for x in layers.parameters()):
            raise InvalidArgumentError(
                "layer: is parallelized, so call it without paddle.DataParallel or paddle.Model"
            )
        initialize(self, layers, *args, **kwargs)

    paddle.DataParallel.__init__ = checked


def mend_loading(parameter: paddle.Tensor) -> None:
    """`set_state_dict` would take the shards of a tensor that is cut otherwise as they are."""
    set_value = parameter.set_value
    parameter.set_value = lambda value: set_value(whole(value))
