"""Responses to value types."""

import functools
from typing import Any

from google.protobuf.message import Message

from shardplan._attrs import decode_attr
from shardplan.catalog import Attr, Operand, Rule, ServerInfo
from shardplan.cost import Cost
from shardplan.errors import ShardplanError
from shardplan.inference import Answer, Exchange, Obligation, Strategy, StrategyList
from shardplan.pipeline import Chunk
from shardplan.placement import Mesh, Tensor
from shardplan.reshard import Reshard, Step
from shardplan.shards import Shard, ShardLayout
from shardplan.v1.catalog_pb2 import GetServerInfoResponse, ListRulesResponse
from shardplan.v1.cost_pb2 import Cost as CostMessage
from shardplan.v1.graph_pb2 import PlanGraphResponse
from shardplan.v1.inference_pb2 import InferSpmdResponse, ListStrategiesResponse
from shardplan.v1.inference_pb2 import Obligation as ObligationMessage
from shardplan.v1.inference_pb2 import Strategy as StrategyMessage
from shardplan.v1.placement_pb2 import ProcessMesh, TensorDistAttr, TensorSpec
from shardplan.v1.reshard_pb2 import Reshard as ReshardMessage
from shardplan.v1.shards_pb2 import LocateShardsResponse

_MOST_REMEMBERED = 1024


def mesh_of(message: ProcessMesh) -> Mesh:
    return Mesh(message.shape, message.dim_names, message.process_ids)


def answer(response: InferSpmdResponse, mesh: Mesh) -> Answer:
    return Answer(
        **_placed_op(response, mesh),
        cost=_optional_cost(response),
        explanation=response.explanation,
    )


def strategy(message: StrategyMessage, mesh: Mesh) -> Strategy:
    return Strategy(**_placed_op(message, mesh), cost=cost(message.cost))


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def repeated_strategy(serialized: bytes, mesh: Mesh) -> Strategy:
    """For a plan, whose layers have the same few."""
    return strategy(StrategyMessage.FromString(serialized), mesh)


def strategy_list(response: ListStrategiesResponse, mesh: Mesh) -> StrategyList:
    strategies = tuple(strategy(message, mesh) for message in response.strategies)
    return StrategyList(strategies, response.truncated)


def reshard(message: ReshardMessage, moved: TensorSpec, mesh: Mesh) -> Reshard:
    """`moved` gives the shape and dtype of each step's result."""
    steps = tuple(
        Step(
            kind=enum_name(step, "kind"),
            mesh_dims=tuple(map(mesh.dim_label, step.mesh_dims)),
            result=_placed(moved, step.result, mesh),
            cost=cost(step.cost),
            gathered_dim=optional(step, "gathered_dim"),
            scattered_dim=optional(step, "scattered_dim"),
        )
        for step in message.steps
    )
    return Reshard(
        steps,
        cost(message.cost),
        message.reused,
        message.shape_only,
        message.once,
        message.overlapped,
    )


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def repeated_output(spec: bytes, move: bytes, mesh: Mesh) -> tuple[Tensor, Reshard]:
    """From the serialized parts of one of a plan's outputs, of which few differ."""
    held = TensorSpec.FromString(spec)
    return tensor(held, mesh), reshard(ReshardMessage.FromString(move), held, mesh)


def cost(message: CostMessage) -> Cost:
    return Cost(
        seconds=message.seconds,
        bytes_sent=message.bytes_sent,
        collectives=message.collectives,
        communication_seconds=message.communication_seconds,
        compute_seconds=message.compute_seconds,
        hidden_seconds=message.hidden_seconds,
        idle_seconds=message.idle_seconds,
    )


def chunk(message: PlanGraphResponse.Pipeline.Chunk) -> Chunk:
    segments = range(message.first_segment, message.first_segment + message.segment_count)
    return Chunk(message.stage, segments, message.forward_seconds, message.backward_seconds)


def tensor(spec: TensorSpec, mesh: Mesh) -> Tensor:
    return _placed(spec, spec.dist_attr, mesh)


def optional(message: Message, field: str) -> Any:
    return getattr(message, field) if message.HasField(field) else None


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
    return {rule.op: _rule(rule) for rule in response.rules}


def _rule(message: ListRulesResponse.Rule) -> Rule:
    return Rule(
        op=message.op,
        inputs=tuple(map(_operand, message.inputs)),
        outputs=tuple(map(_operand, message.outputs)),
        attrs=tuple(map(_attr, message.attrs)),
        alias_of=message.alias_of or None,
        second_form=_rule(message.second_form) if message.HasField("second_form") else None,
    )


def server_info(response: GetServerInfoResponse) -> ServerInfo:
    return ServerInfo(response.version, dict(sorted(response.limits.items())))


def _placed_op(message: InferSpmdResponse | StrategyMessage, mesh: Mesh) -> dict[str, Any]:
    """The fields that an answer and a strategy share."""
    return {
        "inputs": tuple(None if spec.absent else tensor(spec, mesh) for spec in message.inputs),
        "outputs": tuple(None if spec.absent else tensor(spec, mesh) for spec in message.outputs),
        "obligations": tuple(_obligation(owed, mesh) for owed in message.obligations),
        "reshards": tuple(
            reshard(move, message.inputs[index], mesh)
            for index, move in enumerate(message.reshards)
        ),
    }


def _obligation(owed: ObligationMessage, mesh: Mesh) -> Obligation:
    mesh_dims = tuple(map(mesh.dim_label, owed.mesh_dims))
    exchanges = tuple(Exchange(enum_name(x, "kind"), x.what, x.bytes) for x in owed.exchanges)
    return Obligation(enum_name(owed, "kind"), mesh_dims, _optional_cost(owed), exchanges)


def _optional_cost(message: InferSpmdResponse | ObligationMessage) -> Cost | None:
    return cost(message.cost) if message.HasField("cost") else None


def _placed(spec: TensorSpec, placed: TensorDistAttr, mesh: Mesh) -> Tensor:
    cuts = [tuple(dims.mesh_dims) for dims in placed.multi_dims_mapping] or [
        () if dim == -1 else (dim,) for dim in placed.dims_mapping
    ]
    return _checked_tensor(
        tuple(spec.shape),
        tuple(tuple(map(mesh.dim_label, dims)) for dims in cuts),
        tuple((mesh.dim_label(x.mesh_dim), enum_name(x, "reduce")) for x in placed.partial),
        spec.dtype,
    )


_checked_tensor = functools.lru_cache(maxsize=_MOST_REMEMBERED)(Tensor)


def enum_name(message: Message, field: str) -> Any:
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
