"""Responses to value types."""

from typing import Any

from google.protobuf.message import Message

from shardplan._attrs import decode_attr
from shardplan.catalog import Attr, Operand, Rule, ServerInfo
from shardplan.errors import ShardplanError
from shardplan.inference import Answer, Obligation
from shardplan.placement import Mesh, Tensor
from shardplan.shards import Shard, ShardLayout
from shardplan.v1.catalog_pb2 import GetServerInfoResponse, ListRulesResponse
from shardplan.v1.inference_pb2 import InferSpmdResponse
from shardplan.v1.placement_pb2 import TensorSpec
from shardplan.v1.shards_pb2 import LocateShardsResponse


def answer(response: InferSpmdResponse, mesh: Mesh) -> Answer:
    return Answer(
        inputs=tuple(_tensor(spec, mesh) for spec in response.inputs),
        outputs=tuple(_tensor(spec, mesh) for spec in response.outputs),
        obligations=tuple(
            Obligation(_enum_name(owed, "kind"), tuple(map(mesh.dim_label, owed.mesh_dims)))
            for owed in response.obligations
        ),
    )


def shard_layout(response: LocateShardsResponse) -> ShardLayout:
    return ShardLayout(
        shards=tuple(
            Shard(shard.process_id, tuple(shard.offset), tuple(shard.shape))
            for shard in response.shards
        ),
        groups=tuple(
            tuple(tuple(group.process_ids) for group in along_dim.groups)
            for along_dim in response.groups
        ),
    )


def rules(response: ListRulesResponse) -> dict[str, Rule]:
    return {
        rule.op: Rule(
            op=rule.op,
            inputs=tuple(map(_operand, rule.inputs)),
            outputs=tuple(map(_operand, rule.outputs)),
            attrs=tuple(map(_attr, rule.attrs)),
            alias_of=rule.alias_of or None,
        )
        for rule in response.rules
    }


def server_info(response: GetServerInfoResponse) -> ServerInfo:
    return ServerInfo(response.version, dict(sorted(response.limits.items())))


def _tensor(spec: TensorSpec, mesh: Mesh) -> Tensor | None:
    if spec.absent:
        return None
    placed = spec.dist_attr
    cuts = [list(dims.mesh_dims) for dims in placed.multi_dims_mapping] or [
        [] if dim == -1 else [dim] for dim in placed.dims_mapping
    ]
    return Tensor(
        spec.shape,
        [[mesh.dim_label(dim) for dim in dims] for dims in cuts],
        [(mesh.dim_label(part.mesh_dim), _enum_name(part, "reduce")) for part in placed.partial],
        spec.dtype,
    )


def _enum_name(message: Message, field: str) -> Any:
    """Refuses a value from a newer server: an answer is not sound with a part of it ignored."""
    number = getattr(message, field)
    descriptor: Any = message.DESCRIPTOR.fields_by_name[field]
    value = descriptor.enum_type.values_by_number.get(number)
    if value is None:
        raise ShardplanError(
            f"{descriptor.full_name}: got {number}, which this client does not know; upgrade it"
        )
    return value.name.lower()


def _operand(operand: ListRulesResponse.Operand) -> Operand:
    return Operand(operand.name, operand.is_optional, operand.is_list)


def _attr(attr: ListRulesResponse.Attr) -> Attr:
    return Attr(
        name=attr.name,
        type=attr.type,
        is_required=not attr.HasField("default_value"),
        default=decode_attr(attr.default_value, attr.type),
        alias=attr.alias or None,
    )
