"""Value types to requests."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar, get_args

from google.protobuf.message import Message

from shardplan import _checks
from shardplan._attrs import encode_attrs
from shardplan._messages import read_message
from shardplan.cost import Cluster
from shardplan.errors import InvalidArgumentError
from shardplan.inference import CustomRule, Policy, Query
from shardplan.placement import Mesh, Tensor
from shardplan.v1.cost_pb2 import Cluster as ClusterMessage
from shardplan.v1.inference_pb2 import CustomRule as CustomRuleMessage
from shardplan.v1.inference_pb2 import InferSpmdRequest
from shardplan.v1.placement_pb2 import ProcessMesh, TensorDistAttr, TensorSpec
from shardplan.v1.reshard_pb2 import PlanReshardRequest

_M = TypeVar("_M", bound=Message)


def infer_request(query: Query) -> InferSpmdRequest:
    reverse = _checks.instance("reverse", query.reverse, bool)
    chosen_by = policy(query.policy)

    def operand(field: str, tensor: object) -> TensorSpec:
        return TensorSpec(absent=True) if tensor is None else tensor_spec(field, tensor, query.mesh)

    def output(field: str, tensor: object) -> TensorSpec:
        if isinstance(tensor, Tensor) and (any(tensor.cuts) or tensor.partial) and not reverse:
            raise InvalidArgumentError(
                f"{field}: got a placement, but only reverse=True follows one; "
                "pass that, or give only the output's shape"
            )
        return operand(field, tensor)

    return InferSpmdRequest(
        op=_checks.text("op", query.op),
        process_mesh=process_mesh(query.mesh),
        inputs=_checks.each("inputs", query.inputs, operand),
        attrs=encode_attrs({} if query.attrs is None else query.attrs),
        outputs=_checks.each("outputs", query.outputs, output),
        direction=InferSpmdRequest.REVERSE if reverse else InferSpmdRequest.FORWARD,
        # The default stays unset, or ListStrategies would also work out InferSpmd's answer.
        policy=None if chosen_by == "PROPAGATE" else chosen_by,
        cluster=cluster(query.cluster),
        explain=_checks.instance("explain", query.explain, bool),
        custom_rules=_checks.each("custom_rules", query.custom_rules, custom_rule),
    )


def reshard_request(
    mesh: Mesh, tensor: Tensor, target: Tensor, given_cluster: object
) -> PlanReshardRequest:
    request = PlanReshardRequest(
        process_mesh=process_mesh(mesh),
        tensor=tensor_spec("tensor", tensor, mesh),
        target=tensor_spec("target", target, mesh).dist_attr,
        cluster=cluster(given_cluster),
    )
    # Only the target's placement is sent, so the server cannot see this mistake.
    if (target.shape, target.dtype) != (tensor.shape, tensor.dtype):
        raise InvalidArgumentError(
            f"target: got {target.dtype} {list(target.shape)}, "
            f"expected {tensor.dtype} {list(tensor.shape)} like the tensor"
        )
    return request


def process_mesh(value: object) -> ProcessMesh:
    mesh = _checks.instance("mesh", value, Mesh)
    return ProcessMesh(shape=mesh.shape, process_ids=mesh.process_ids, dim_names=mesh.dim_names)


def policy(value: object) -> str:
    return _checks.one_of("policy", value, get_args(Policy)).upper()


def cluster(value: object) -> ClusterMessage | None:
    return message("cluster", value, Cluster, ClusterMessage)


def message(field: str, value: Any, value_type: type[Any], message_type: type[_M]) -> _M | None:
    """From a dataclass with the message's fields, the message itself, or a dict in its form."""
    if value is None:
        return None
    if isinstance(value, value_type):
        return message_type(**dataclasses.asdict(value, dict_factory=_spelled_as_in_schema))
    if not isinstance(value, Mapping | message_type):
        raise _checks.mismatch(field, value, f"a {value_type.__name__} or a dict")
    return read_message(field, value, message_type)


def _spelled_as_in_schema(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: v.upper() if name == "recompute" and v else v for name, v in fields}


def dist_attr(field: str, tensor: Tensor, mesh: Mesh) -> TensorDistAttr:
    placed = TensorDistAttr()
    cuts = [
        [mesh.dim_index(dim, f"{field}.cuts[{index}]") for dim in dims]
        for index, dims in enumerate(tensor.cuts)
    ]
    if any(len(dims) > 1 for dims in cuts):
        placed.multi_dims_mapping.extend(TensorDistAttr.MeshDims(mesh_dims=dims) for dims in cuts)
    else:
        placed.dims_mapping.extend(dims[0] if dims else -1 for dims in cuts)
    for dim, reduce in tensor.partial:
        mesh_dim = mesh.dim_index(dim, f"{field}.partial")
        placed.partial.add(mesh_dim=mesh_dim, reduce=reduce.upper())
    return placed


def custom_rule(field: str, value: object) -> CustomRuleMessage:
    rule = _checks.instance(field, value, CustomRule)
    return CustomRuleMessage(
        op=rule.op,
        signature=rule.signature,
        sizes=dict(rule.sizes),
        whole=rule.whole,
        summed=rule.summed,
    )


def tensor_spec(field: str, value: object, mesh: Mesh) -> TensorSpec:
    tensor = _checks.instance(field, value, Tensor)
    placed = dist_attr(field, tensor, mesh)
    return TensorSpec(shape=tensor.shape, dist_attr=placed, dtype=tensor.dtype)
