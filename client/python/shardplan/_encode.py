"""Value types to requests."""

from collections.abc import Iterable
from typing import SupportsIndex

from shardplan import _checks
from shardplan._attrs import encode_attrs
from shardplan.inference import CustomRule, Query
from shardplan.placement import Mesh, Tensor
from shardplan.v1.inference_pb2 import CustomRule as CustomRuleMessage
from shardplan.v1.inference_pb2 import InferSpmdRequest
from shardplan.v1.placement_pb2 import ProcessMesh, TensorDistAttr, TensorSpec
from shardplan.v1.shards_pb2 import LocateShardsRequest


def infer_request(query: Query) -> InferSpmdRequest:
    mesh = _checks.instance("mesh", query.mesh, Mesh)
    reverse = _checks.instance("reverse", query.reverse, bool)

    def operand(field: str, tensor: object) -> TensorSpec:
        return TensorSpec(absent=True) if tensor is None else _tensor(field, tensor, mesh)

    return InferSpmdRequest(
        op=_checks.text("op", query.op),
        process_mesh=_mesh(mesh),
        inputs=_checks.each("inputs", query.inputs, operand),
        attrs=encode_attrs({} if query.attrs is None else query.attrs),
        outputs=_checks.each("outputs", query.outputs, operand),
        direction=InferSpmdRequest.REVERSE if reverse else InferSpmdRequest.FORWARD,
        custom_rules=_checks.each("custom_rules", query.custom_rules, _custom_rule),
    )


def locate_request(
    mesh: Mesh, tensor: Tensor, process_ids: Iterable[SupportsIndex]
) -> LocateShardsRequest:
    return LocateShardsRequest(
        process_mesh=_mesh(_checks.instance("mesh", mesh, Mesh)),
        tensor=_tensor("tensor", tensor, mesh),
        process_ids=_checks.each("process_ids", process_ids, _checks.integer),
    )


def _mesh(mesh: Mesh) -> ProcessMesh:
    return ProcessMesh(shape=mesh.shape, process_ids=mesh.process_ids, dim_names=mesh.dim_names)


def _tensor(field: str, value: object, mesh: Mesh) -> TensorSpec:
    tensor = _checks.instance(field, value, Tensor)
    spec = TensorSpec(shape=tensor.shape, dtype=tensor.dtype)
    cuts = [
        [mesh.dim_index(dim, f"{field}.cuts[{index}]") for dim in dims]
        for index, dims in enumerate(tensor.cuts)
    ]
    if any(len(dims) > 1 for dims in cuts):
        spec.dist_attr.multi_dims_mapping.extend(
            TensorDistAttr.MeshDims(mesh_dims=dims) for dims in cuts
        )
    else:
        spec.dist_attr.dims_mapping.extend(dims[0] if dims else -1 for dims in cuts)
    for dim, reduce in tensor.partial:
        mesh_dim = mesh.dim_index(dim, f"{field}.partial")
        spec.dist_attr.partial.add(mesh_dim=mesh_dim, reduce=reduce.upper())
    return spec


def _custom_rule(field: str, value: object) -> CustomRuleMessage:
    rule = _checks.instance(field, value, CustomRule)
    return CustomRuleMessage(
        op=rule.op,
        signature=rule.signature,
        sizes=dict(rule.sizes),
        whole=rule.whole,
        summed=rule.summed,
    )
