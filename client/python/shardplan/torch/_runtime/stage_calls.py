"""Decides on which of a pipeline's stages a function of DTensors runs.

1. It runs where the tensor that it writes is. If it writes none, it runs on the stages that its
   operands are on, or on all if they are on different ones. Operands are copied there first.
2. A function of lists, as optimizers call, does so for each index of the lists.
3. A new scalar is then copied to all stages, so that any one process may read it alone.

So `grad.mul_(1 / grad.norm())` sends one number across stages, and an optimizer's step nothing.
"""

import collections
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardplan.errors import InvalidArgumentError
from shardplan.torch._runtime.absent import is_absent
from shardplan.torch._runtime.stage_meshes import origin, whole_mesh
from shardplan.torch._runtime.stage_moves import moved

Run = Callable[[Any, Sequence[Any], dict[str, Any]], Any]

# Their results are no tensors, so each process needs the values.
_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"} | {
    f"__{name}__" for name in ("array", "bool", "complex", "contains", "float", "index", "int")
}
_WRITES = re.compile(
    r".*[^_]_|module_load|__(set|setitem|i(add|sub|mul|\w*div|mod|pow|and|x?or|[lr]shift))__"
)


def on_stages(run: Run, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls `run(func, args, kwargs)` with operands that are all on one mesh."""
    operands = _tensors((*args, *kwargs.values()))
    staged = next((x for x in operands if _is_staged(x)), None)
    name = getattr(func, "__name__", "").partition(".")[0]
    if staged is None or name in ("backward", "grad"):  # Those take tensors for what they are.
        return run(func, args, kwargs)
    if name.startswith(("_foreach_", "_fused_")):
        return _by_index(run, func, name, args, kwargs)
    written = _tensors([kwargs["out"]]) if kwargs.get("out") is not None else []
    if not written and _WRITES.fullmatch(name):
        written = operands[:1]
    reads = name in _READS or (name == "__format__" and not staged.ndim)
    mesh = whole_mesh(staged.device_mesh) if reads else _home(operands, written)
    result = run(func, *_brought(mesh, args, kwargs, written))
    if written or _stays(name) or result is staged:
        return result
    if isinstance(result, list | tuple) and any(map(_is_staged_scalar, result)):
        return type(result)(_with_scalars_everywhere(result))
    return _with_scalars_everywhere([result])[0]


def _by_index(run: Run, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given = (*args, *kwargs.values())
    lists = [x for x in given if isinstance(x, list | tuple) and x and torch.is_tensor(x[0])]
    count, writes = len(lists[0]), _WRITES.fullmatch(name)
    if any(len(x) != count for x in lists):
        raise InvalidArgumentError(f"{name}: got lists of lengths {[len(x) for x in lists]}")
    common = [x for x in given if isinstance(x, DTensor)]
    indices_on = collections.defaultdict(list)
    for index, row in enumerate(zip(*lists, strict=True)):
        if name.startswith("_fused_") and len(set(_meshes(row))) > 1:  # It writes them all.
            raise InvalidArgumentError(
                f"optimizer: parameter {index}, its gradient and its state are on different "
                "stages; load the state through torch.distributed.checkpoint"
            )
        indices_on[_home((*row, *common), row[:1] if writes else ())].append(index)

    results: list[Any] = [None] * count
    for mesh, indices in indices_on.items():
        part_args = [_picked(x, indices, count) for x in args]
        part_kwargs = {key: _picked(x, indices, count) for key, x in kwargs.items()}
        written = [lists[0][index] for index in indices] if writes else []
        part = _brought(mesh, part_args, part_kwargs, written)
        if not writes:
            for index, result in zip(indices, run(func, *part), strict=True):
                results[index] = result
        elif mesh is None or not is_absent(mesh) or torch.is_grad_enabled():
            run(func, *part)
    if writes:
        return lists[0] if name.startswith("_foreach_") else None
    return tuple(
        results if _stays(name.removeprefix("_foreach_")) else _with_scalars_everywhere(results)
    )


def _picked(value: Any, indices: Sequence[int], count: int) -> Any:
    """Some functions take a number for each index, in a list or in a plain tensor."""
    if isinstance(value, list | tuple) and len(value) == count:
        return [value[index] for index in indices]
    return value[indices] if type(value) is torch.Tensor and value.shape == (count,) else value


def _home(operands: Sequence[Any], written: Sequence[Any]) -> DeviceMesh | None:
    """Where to run. None if no operand is a DTensor."""
    if written and isinstance(written[0], DTensor):
        return written[0].device_mesh
    meshes = _meshes(operands)
    staged = {mesh for mesh in meshes if origin(mesh)}
    if len(staged) == 1 and not written:
        return staged.pop()
    return whole_mesh(meshes[0]) if meshes else None


def _brought(
    mesh: DeviceMesh | None, args: Sequence[Any], kwargs: dict[str, Any], written: Sequence[Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The arguments, with copies of those that are elsewhere."""
    if mesh is None:
        return args, kwargs
    away: dict[int, DTensor] = {}
    for tensor in _tensors((*args, *kwargs.values())):
        if isinstance(tensor, DTensor):
            if tensor._spec.mesh != mesh:
                away[id(tensor)] = tensor
        elif tensor.requires_grad and tensor.numel() == 1 and origin(mesh):
            # Such as the loss, whose gradient every stage needs.
            away[id(tensor)] = DTensor.from_local(tensor, whole_mesh(mesh))
    if not away:
        return args, kwargs
    if any(id(tensor) in away for tensor in written):
        raise InvalidArgumentError("out: has tensors that are on different stages")
    copies = dict(zip(away, moved(list(away.values()), mesh), strict=True))

    def replaced(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(copies.get(id(x), x) for x in value)
        return copies.get(id(value), value)

    return tuple(map(replaced, args)), {key: replaced(x) for key, x in kwargs.items()}


def _with_scalars_everywhere(results: Sequence[Any]) -> Sequence[Any]:
    scalars = [x for x in results if _is_staged_scalar(x)]
    if not scalars:
        return results
    copies = iter(moved(scalars, whole_mesh(scalars[0].device_mesh)))
    return [next(copies) if _is_staged_scalar(x) else x for x in results]


@functools.lru_cache(maxsize=1024)
def _stays(name: str) -> bool:
    """Views and copies do: a parameter's state stays with it, and saving sends nothing.

    The name must tell, since a result may be a view on its own stages and not on others.
    """
    op: Any = getattr(torch.ops.aten, name, None)
    return (
        name in ("__getitem__", "clone", "cpu", "cuda")
        or name.startswith("new_")
        or name.endswith("_like")
        or any(getattr(op, overload).is_view for overload in getattr(op, "overloads", list)())
    )


def _is_staged_scalar(value: Any) -> bool:
    return _is_staged(value) and not value.ndim


def _is_staged(value: Any) -> bool:
    return isinstance(value, DTensor) and origin(value._spec.mesh) is not None


def _meshes(values: Sequence[Any]) -> list[DeviceMesh]:
    return [x._spec.mesh for x in values if isinstance(x, DTensor)]


def _tensors(values: Sequence[Any]) -> list[Any]:
    flat = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
    return [x for x in flat if isinstance(x, torch.Tensor)]
