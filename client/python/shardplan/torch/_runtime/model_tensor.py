"""The DTensors that a parallelized model hands out, mended where DTensor is silently wrong."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, _redistribute
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils import _pytree as pytree

from shardplan.errors import InvalidArgumentError
from shardplan.torch._runtime.absent import is_absent
from shardplan.torch._runtime.shard_calls import is_elementwise, on_shards
from shardplan.torch._runtime.stage_calls import on_stages
from shardplan.torch._runtime.stage_meshes import origin, whole_mesh
from shardplan.torch._runtime.stage_moves import gathered, moved
from shardplan.torch._runtime.unreduced import note_zeroed

_T = TypeVar("_T")

# Later versions of PyTorch merge the collectives of mesh dims that the user has flattened.
_dim_by_dim: Callable[[], contextlib.AbstractContextManager[None]] = getattr(
    _redistribute, "disable_redistribute_transform_optimization", contextlib.nullcontext
)


class ModelTensor(DTensor):
    """A DTensor that acts as the whole tensor would, as does all that is computed from it.

    A plain DTensor does not in seven ways:
    - A reduction stays pending, so `norm().item()` is that of one shard. Here it is finished at
      once, while all ranks are present, and any one of them may then read it alone.
    - On the CPU every shard gets the same random numbers. Here the whole tensor is drawn.
    - A view across shards is a gathered copy, so `weight[0].zero_()` is lost. Here it is written
      back.
    - One gather over flattened mesh dims misplaces uneven shards. Here each dim has its own.
    - `GradScaler` may not hear of an overflow in another shard. Here all ranks do.
    - A write to a list, as optimizers make, goes unnoticed by autograd. Here it is counted.
    - Outside its mesh it is empty or zero. Here that of a pipeline's stage is sent where it is
      needed: see `stage_calls`.
    """

    # No __slots__ here: `async_save` copies those that it sees, and must see DTensor's.

    # PyTorch 2.10 never calls a DTensor subclass's __torch_dispatch__.
    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        first = args[0] if args else kwargs.get("tensor")
        if name in ("__deepcopy__", "__reduce_ex__", "backward") and type(first) is cls:
            # A pickle must not need this package, and hooks must run with this method enabled.
            first.__class__ = DTensor  # type: ignore[assignment]
            try:
                with _dim_by_dim():
                    return adopted(func(*args, **kwargs))
            finally:
                first.__class__ = cls
        with torch._C.DisableTorchFunctionSubclass():
            if name in ("__get__", "is_complex"):
                return _noting_alias(adopted(func(*args, **kwargs)), first)
            if is_elementwise(name, args, kwargs) and _gathered_view_behind(first) is None:
                return adopted(on_shards(func, args, kwargs))
        with torch._C.DisableTorchFunctionSubclass(), _dim_by_dim():
            if name == "_amp_foreach_non_finite_check_and_unscale_":
                return _unscale(*args, **kwargs)
            if name in ("zero_", "_foreach_zero_"):
                note_zeroed(pytree.tree_leaves(first))
            result = on_stages(_mended, func, args, kwargs)
            if name.startswith(("_foreach_", "_fused_")) and name.endswith("_"):
                torch.autograd.graph.increment_version(args[0])
        for part in result if isinstance(result, list | tuple) else [result]:
            adopted(part)
        return result

    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        **kwargs: Any,
    ) -> DTensor:
        """What is replicated along every dim is so on all stages, as `full_tensor` needs."""
        mesh = device_mesh or self.device_mesh
        if placements is not None and all(x.is_replicate() for x in placements):
            mesh = whole_mesh(mesh)
        with torch._C.DisableTorchFunctionSubclass(), _dim_by_dim():
            (tensor,) = moved([self], mesh)
            return adopted(DTensor.redistribute(tensor, mesh, placements, **kwargs))

    @staticmethod
    def __tensor_unflatten__(*args: Any, **kwargs: Any) -> Any:
        """`torch.compile` expects the class that it traced with."""
        return adopted(DTensor.__tensor_unflatten__(*args, **kwargs))  # type: ignore[no-untyped-call]


# As DTensor does for itself. Optimizers and clipping take their fast path only for listed types.
optimizer._foreach_supported_types.append(ModelTensor)
_foreach_utils._foreach_supported_types.append(ModelTensor)


def adopted(value: _T) -> _T:
    """Makes a plain DTensor a ModelTensor, in place. Anything else is left as it is."""
    if type(value) is DTensor:
        value.__class__ = ModelTensor  # type: ignore[assignment]
    return value


def _mended(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a function of DTensors that are on one mesh."""
    name = getattr(func, "__name__", "")
    first: Any = args[0] if args else kwargs.get("tensor")
    if name in ("__format__", "tolist", "numpy") and _is_whole(first):  # As a norm is logged.
        return func(first.to_local(), *args[1:], **kwargs)
    if name == "_fused_sgd_":
        return _step_shards(func, args, kwargs)
    target = kwargs.get("out", first)
    view = _gathered_view_behind(target)
    version = None if view is None else target._version
    if name == "__setitem__" or _draws(func):
        result = _on_whole_tensors(func, args, kwargs)
    else:
        result = func(*args, **kwargs)
    if view is not None and target._version != version:
        _write_back(view)
    if isinstance(result, DTensor):
        return _noting_alias(_finished([result], first)[0], first)
    if isinstance(result, list | tuple) and any(type(r) is DTensor for r in result):
        return type(result)(_finished(result, first))
    return result


def _step_shards(func: Any, lists: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """DTensor has no rule for this optimizer. It is elementwise, so the shards are enough."""
    for row in zip(*filter(None, lists), strict=True):
        if len({getattr(x, "placements", None) for x in row}) > 1:
            raise InvalidArgumentError(
                "optimizer: fused SGD needs a parameter, its gradient and its momentum placed "
                f"alike, but got {[getattr(x, 'placements', None) for x in row]}"
            )
    func(*map(_shards, lists), **kwargs)


def _shards(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [x._local_tensor if isinstance(x, DTensor) else x for x in tensors]


def _unscale(gradients: Sequence[Any], found_inf: torch.Tensor, inv_scale: torch.Tensor) -> None:
    """DTensor asks only the ranks over which the first gradient is cut."""
    torch._amp_foreach_non_finite_check_and_unscale_(_shards(gradients), found_inf, inv_scale)
    meshes = (whole_mesh(x.device_mesh) for x in gradients if isinstance(x, DTensor))
    for mesh in dict.fromkeys(meshes):
        found_inf.copy_(gathered(DTensor.from_local(found_inf, mesh, [Partial("max")] * mesh.ndim)))


def _finished(results: Sequence[Any], operand: Any) -> list[Any]:
    """With no reduction pending. Those placed alike, as clipping's norms, share a collective."""
    results, pending = list(results), collections.defaultdict(list)
    for index, result in enumerate(results):
        if (
            isinstance(result, DTensor)
            and any(placement.is_partial() for placement in result.placements)
            and not _shares_memory(result, operand)
        ):
            pending[result._spec].append(index)
    for indices in pending.values():
        parts = [results[index] for index in indices]
        parts = [_reduced(*parts)] if len(parts) == 1 else list(_reduced(torch.stack(parts)))
        for index, part in zip(indices, parts, strict=True):
            results[index] = part
    return [adopted(result) for result in results]


def _reduced(tensor: Any) -> Any:
    placements = [Replicate() if p.is_partial() else p for p in tensor.placements]
    return DTensor.redistribute(tensor, placements=placements)


@functools.lru_cache(maxsize=1024)
def _draws(func: Any) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]
    op: Any = getattr(torch.ops.aten, name, None)
    overloads = [getattr(op, overload) for overload in getattr(op, "overloads", list)()]
    return (
        any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)
        # These are written in Python, and what they call does not come back here.
        or _is_init(func)
        or name in ("dropout1d", "dropout2d", "dropout3d", "gumbel_softmax")
    )


def _is_init(func: Any) -> bool:
    return getattr(func, "__module__", None) == "torch.nn.init"


def _on_whole_tensors(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Every rank does what one process would, and keeps its shard of that."""
    given = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, DTensor)]
    mesh = whole_mesh(given[0].device_mesh)  # All stages draw, so that they stay in step.
    wholes = {id(tensor): gathered(*moved([tensor], mesh)).clone() for tensor in given}
    args, kwargs = pytree.tree_map_only(DTensor, lambda t: wholes[id(t)], (args, kwargs))
    with _lowest_ranks_state(mesh, kwargs.get("generator")):
        result = func(*args, **kwargs)
    written = args[0] if result is None else result  # An assignment returns nothing.
    for tensor in given:
        if written is wholes[id(tensor)]:
            with torch.no_grad() if _is_init(func) else contextlib.nullcontext():
                tensor.copy_(_placed_like(tensor, written))
            return None if result is None else tensor
    if any(result is leaf for leaf in pytree.tree_leaves((args, kwargs))):
        return result
    return pytree.tree_map_only(torch.Tensor, functools.partial(_placed_like, given[0]), result)


@contextlib.contextmanager
def _lowest_ranks_state(mesh: DeviceMesh, generator: torch.Generator | None) -> Iterator[None]:
    """So that copies agree, however the ranks were seeded. A rank seeded otherwise stays so."""
    if generator is None:
        module = torch.get_device_module(mesh.device_type)
        on_cpu = mesh.device_type == "cpu"
        generator = (
            torch.default_generator
            if on_cpu
            else module.default_generators[module.current_device()]
        )
    own = generator.get_state()
    states = DTensor.from_local(own[None], mesh, [Shard(0)] * mesh.ndim).full_tensor()
    lowest = states[int(mesh.mesh.argmin())].cpu().clone()
    generator.set_state(lowest)
    try:
        yield
    finally:
        if not own.equal(lowest):
            generator.set_state(own)


def _placed_like(model: DTensor, whole: torch.Tensor) -> DTensor:
    mesh = model.device_mesh
    (copies,) = moved([DTensor.from_local(whole, whole_mesh(mesh))], mesh)
    if whole.shape != model.shape:
        return copies
    return copies.redistribute(placements=model.placements)


def _is_whole(tensor: Any) -> bool:
    return (
        isinstance(tensor, DTensor)
        and origin(tensor.device_mesh) is None
        and all(x.is_replicate() for x in tensor.placements)
    )


def _shares_memory(tensor: DTensor, other: Any) -> bool:
    return (
        isinstance(other, DTensor)
        and tensor._local_tensor.untyped_storage() is other._local_tensor.untyped_storage()
    )


def _gathered_view_behind(tensor: Any) -> DTensor | None:
    """The view across shards that a tensor is, or whose memory it shares."""
    if not isinstance(tensor, DTensor) or is_absent(tensor.device_mesh):
        return None
    if isinstance(tensor._base, DTensor) and not _shares_memory(tensor, tensor._base):
        return tensor
    return vars(tensor).get("_gathered_view")


def _noting_alias(result: _T, operand: Any) -> _T:
    """What `.data` and `detach` give does not know its base."""
    if isinstance(result, DTensor) and result is not operand and _shares_memory(result, operand):
        view = _gathered_view_behind(operand)
        if view is not None:
            vars(result)["_gathered_view"] = view
    return result


@torch.no_grad()
def _write_back(view: Any) -> None:
    """Only the values: autograd has taken it for a true view all along."""
    whole = gathered(view._base).clone()
    view._view_func_unsafe(whole).copy_(gathered(view))
    view._base._local_tensor.copy_(_placed_like(view._base, whole)._local_tensor)
