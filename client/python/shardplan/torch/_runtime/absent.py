"""Mends what DTensor's dispatcher does on a process outside a tensor's stages.

There every result is an empty tensor of the right global shape. This cannot be left to
ModelTensor, which does not see the operators that autograd runs. Other meshes are not affected.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.utils import _pytree as pytree

from shardplan.torch._runtime.stage_meshes import is_member, origin

_aten = torch.ops.aten


def is_absent(mesh: DeviceMesh) -> bool:
    """Whether it is a mesh of other stages than this process's."""
    return origin(mesh) is not None and not is_member(mesh)


def wrapped(
    local: torch.Tensor,
    like: torch.Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement] | None = None,
) -> DTensor:
    """A DTensor with the shape and strides of `like`. Outside the mesh it is empty."""
    if not like.ndim and not is_member(mesh):
        local = local.new_empty(())  # `from_local` takes a shape of () for none.
    return DTensor.from_local(local, mesh, placements, shape=like.shape, stride=like.stride())


def _on_the_meshs_device(wrap: Callable[..., Any]) -> Callable[..., Any]:
    """DTensor makes the empty results on the CPU, where no optimizer would pair them up."""

    def wrap_results(local: Any, spec: Any) -> Any:
        if isinstance(local, list | tuple) and isinstance(spec, list | tuple):
            results = map(wrap_results, local, spec)
            return tuple(results) if isinstance(local, tuple) else list(results)
        if isinstance(local, torch.Tensor) and spec is not None and is_absent(spec.mesh):
            local = local.new_zeros(local.shape, device=spec.mesh.device_type)
        return wrap(local, spec)

    return wrap_results


def _where_there_is_a_shard(adjust: Callable[..., Any]) -> Callable[..., Any]:
    """DTensor fails to work out the strides of no shard, as when autograd copies a gradient."""
    return lambda meta, schema, spec: schema if is_absent(spec.mesh) else adjust(meta, schema, spec)


def _unless_absent(handler: Callable[..., Any], op: Any, args: Any, kwargs: Any) -> Any:
    """DTensor's own handler would look for the extreme of an empty tensor."""
    given, *others = args
    if not is_absent(given.device_mesh):
        return handler(op, args, kwargs)
    results = op(torch.empty(given.shape, dtype=given.dtype, device="meta"), *others, **kwargs)
    return pytree.tree_map(
        lambda x: wrapped(given._local_tensor.new_empty(0, dtype=x.dtype), x, given.device_mesh),
        results,
    )


def _mend(dispatcher: Any) -> None:
    untraced: Any = torch.compiler.disable  # For a backward pass that a compiled function starts.
    dispatcher.wrap = untraced(_on_the_meshs_device(dispatcher.wrap))
    propagator = dispatcher.sharding_propagator
    adjust = propagator._adjust_shape_and_stride_args
    propagator._adjust_shape_and_stride_args = untraced(_where_there_is_a_shard(adjust))
    handlers = dispatcher._custom_op_handlers
    for op in (_aten.argmax.default, _aten.argmin.default, _aten.max.dim, _aten.min.dim):
        if op in handlers:
            handlers[op] = functools.partial(untraced(_unless_absent), handlers[op])


# Not only when a pipeline is made: PyTorch keeps the `wrap` that its first DTensor op finds.
_mend(DTensor._op_dispatcher)
