"""The Python client of shardplan, which places tensors on a mesh of processes."""

from shardplan.catalog import Attr, Operand, Rule, ServerInfo
from shardplan.client import Client
from shardplan.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    ShardplanError,
    UnavailableError,
)
from shardplan.inference import Answer, CustomRule, Obligation, ObligationKind, Query
from shardplan.placement import Mesh, MeshDim, Reduce, Tensor
from shardplan.shards import Shard, ShardLayout

__version__ = "0.1.0"

__all__ = [
    "Answer",
    "Attr",
    "Client",
    "CustomRule",
    "DeadlineExceededError",
    "InvalidArgumentError",
    "Mesh",
    "MeshDim",
    "NotFoundError",
    "Obligation",
    "ObligationKind",
    "Operand",
    "Query",
    "Reduce",
    "ResourceExhaustedError",
    "Rule",
    "ServerInfo",
    "Shard",
    "ShardLayout",
    "ShardplanError",
    "Tensor",
    "UnavailableError",
]
