"""Paddle's meshes, placements and dtypes as shardplan's, and back."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.base import core

from shardplan import _checks
from shardplan.placement import Mesh, Reduce, Tensor

# Paddle numbers these in another order than our schema does, so they go by name.
_REDUCE_TYPES: dict[Reduce, Any] = {
    "sum": core.ReduceType.kRedSum,
    "avg": core.ReduceType.kRedAvg,
    "max": core.ReduceType.kRedMax,
    "min": core.ReduceType.kRedMin,
    "prod": core.ReduceType.kRedProd,
    "any": core.ReduceType.kRedAny,
    "all": core.ReduceType.kRedAll,
}
_REDUCES = {reduce_type: reduce for reduce, reduce_type in _REDUCE_TYPES.items()}
_DTYPES = {
    name.lower(): dtype
    for name, dtype in core.DataType.__members__.items()
    if dtype not in (core.DataType.UNDEFINED, core.DataType.PSTRING)
}


def from_dtype(dtype: paddle.dtype, field: str = "dtype") -> str:
    """The name that shardplan has for one of Paddle's dtypes."""
    if isinstance(dtype, core.VarDesc.VarType):  # What programs from before PIR hold.
        dtype = paddle.pir.core.vartype_to_datatype.get(dtype, dtype)
    if not isinstance(dtype, core.DataType) or dtype.name.lower() not in _DTYPES:
        raise _checks.mismatch(field, dtype, "a numeric paddle.dtype")
    return str(dtype.name.lower())


def to_dtype(dtype: str) -> paddle.dtype:
    return _DTYPES[_checks.one_of("dtype", dtype, tuple(_DTYPES))]


def from_process_mesh(mesh: dist.ProcessMesh, field: str = "mesh") -> Mesh:
    _checks.instance(field, mesh, core.ProcessMesh)
    return Mesh(mesh.shape, mesh.dim_names, mesh.process_ids)


def to_process_mesh(mesh: Mesh) -> dist.ProcessMesh:
    """Unnamed dims get Paddle's names: d0, d1 and so on."""
    plain = _plain_mesh(mesh)
    return dist.ProcessMesh(None, plain.dim_names, plain.shape, plain.process_ids)


def from_placements(
    shape: Sequence[int], placements: Iterable[dist.Placement], mesh: Mesh, dtype: str = "float32"
) -> Tensor:
    """As in Paddle, the tensor is copied along the mesh dims that come after the last placement."""
    given = _checks.each("placements", placements, _placement)
    if len(given) > len(mesh.shape):
        raise _checks.mismatch("placements", given, f"{len(mesh.shape)} at most, one per mesh dim")
    cuts: list[list[int]] = [[] for _ in shape]
    partial = {}
    for mesh_dim, placement in enumerate(given):
        if placement.is_partial():
            partial[mesh_dim] = _REDUCES[placement.reduce_type()]
        elif placement.is_shard():
            _check_split_factor(f"placements[{mesh_dim}]", placement.get_split_factor())
            if not -len(shape) <= placement.get_dim() < len(shape):
                expected = f"a dim of a tensor that has {len(shape)}"
                raise _checks.mismatch(f"placements[{mesh_dim}].dim", placement.get_dim(), expected)
            cuts[placement.get_dim()].append(mesh_dim)
    for mesh_dims in cuts:
        mesh_dims.sort(key=lambda mesh_dim: given[mesh_dim].get_co_shard_order())
    return Tensor(shape, cuts, partial, dtype).on(mesh)


def to_placements(tensor: Tensor, mesh: Mesh) -> list[dist.Placement]:
    cuts, partial = _by_index(tensor, mesh)
    placements: list[dist.Placement] = [dist.Replicate() for _ in mesh.shape]
    for dim, mesh_dims in enumerate(cuts):
        for order, mesh_dim in enumerate(mesh_dims):
            is_nested = len(mesh_dims) > 1
            placements[mesh_dim] = (
                dist.Shard(dim, shard_order=order) if is_nested else dist.Shard(dim)
            )
    for mesh_dim, reduce in partial.items():
        placements[mesh_dim] = dist.Partial(_REDUCE_TYPES[reduce])
    return placements


def from_dist_attr(
    shape: Sequence[int], dist_attr: core.TensorDistAttr, dtype: str = "float32"
) -> Tensor:
    """A tensor on `from_process_mesh(dist_attr.process_mesh)`."""
    _checks.instance("dist_attr", dist_attr, core.TensorDistAttr)
    return from_spec(core.DistTensorSpec(list(shape), dist_attr), dtype, "dist_attr")


def to_dist_attr(tensor: Tensor, mesh: Mesh) -> core.TensorDistAttr:
    cuts, partial = _by_index(tensor, mesh)
    dist_attr = core.TensorDistAttr()
    dist_attr.process_mesh = _plain_mesh(mesh)
    others = {reduce for reduce in partial.values() if reduce != "sum"}
    if len(others) > 1:
        raise _checks.mismatch("partial", tensor.partial, "one kind, or sum and avg")
    for reduce in others:
        # Python can set only sums. Paddle's rule for a reduction makes the other kinds.
        pending = [[mesh_dim] for mesh_dim in partial if partial[mesh_dim] == reduce]
        dist_attr.multi_dims_mapping = pending
        operand = core.DistTensorSpec([mesh.shape[d] for (d,) in pending], dist_attr)
        _, (dist_attr,) = core.get_phi_spmd_rule("reduce_base").infer_forward(
            operand, list(range(len(pending))), False, _REDUCE_TYPES[reduce].value
        )
    dist_attr.multi_dims_mapping = cuts
    dist_attr.dynamic_dims = [False] * len(cuts)
    dist_attr._set_partial_dims([mesh_dim for mesh_dim in partial if partial[mesh_dim] == "sum"])
    return dist_attr


def from_spec(spec: core.DistTensorSpec, dtype: str = "float32", field: str = "spec") -> Tensor:
    """A tensor on `from_process_mesh(spec.process_mesh())`. A spec does not know its dtype."""
    _checks.instance(field, spec, core.DistTensorSpec)
    # Only its text shows nested cuts, the kinds of partials and split factors. The mesh's dim
    # names, which may be any text, come before all of these.
    text = str(spec).rpartition("dim_mappings: [")[2]
    mapping = re.findall(r"\[([-\d,]*)\]", text.partition("batch_dim")[0])
    cuts = [[int(d) for d in re.findall(r"-?\d+", dims) if d != "-1"] for dims in mapping]
    kinds = re.findall(r"Partial\(dims:(-?\d+), (\w+)\)", text)
    partial = [(int(mesh_dim), kind.lower().replace("product", "prod")) for mesh_dim, kind in kinds]
    for factor in re.findall(r"split factor: (\d+)", text):
        _check_split_factor(field, int(factor))
    if len(cuts) != len(spec.shape):
        expected = f"{len(spec.shape)} entries, one per tensor dim"
        raise _checks.mismatch(f"{field}.dims_mapping", spec.dims_mapping(), expected)
    _check_used_once(field, cuts, partial)
    try:
        return Tensor(spec.shape, cuts, partial, dtype).on(from_process_mesh(spec.process_mesh()))
    except ValueError as error:
        raise type(error)(f"{field}.{error}") from None


def batch_dim_of(spec: core.DistTensorSpec) -> int:
    """Only its text shows this too."""
    return int(str(spec).rpartition("batch_dim: ")[2].partition(",")[0])


def to_spec(tensor: Tensor, mesh: Mesh) -> core.DistTensorSpec:
    return core.DistTensorSpec(list(tensor.shape), to_dist_attr(tensor, mesh))


def _plain_mesh(mesh: Mesh) -> core.ProcessMesh:
    """Unlike a `dist.ProcessMesh`, this does not enter Paddle's global state."""
    return core.ProcessMesh(
        mesh.shape,
        mesh.process_ids or list(range(math.prod(mesh.shape))),
        mesh.dim_names or [f"d{index}" for index in range(len(mesh.shape))],
    )


def _placement(field: str, placement: object) -> Any:
    return _checks.instance(field, placement, dist.Placement)


def _check_split_factor(field: str, factor: int) -> None:
    if factor != 1:
        expected = "1, because shardplan gives each process one block of a dim"
        raise _checks.mismatch(f"{field}.split_factor", factor, expected)


def _by_index(tensor: Tensor, mesh: Mesh) -> tuple[list[list[int]], dict[int, Reduce]]:
    """A tensor's cuts and partials, with mesh dims as Paddle counts them."""
    cuts = [[mesh.dim_index(d, f"cuts[{i}]") for d in dims] for i, dims in enumerate(tensor.cuts)]
    partial = [(mesh.dim_index(d, "partial"), reduce) for d, reduce in tensor.partial]
    _check_used_once("tensor", cuts, partial)
    return cuts, dict(partial)


def _check_used_once(field: str, cuts: list[list[int]], partial: Sequence[tuple[int, str]]) -> None:
    used = [d for dims in cuts for d in dims] + [d for d, _ in partial]
    if len(set(used)) < len(used):
        raise _checks.mismatch(field, used, "cuts and partials that use each mesh dim once")
