"""The Python client of shardplan, which places tensors on a mesh of processes."""

from shardplan.catalog import Attr, Operand, Rule, ServerInfo
from shardplan.client import Client
from shardplan.cost import Cluster, Cost, Hardware, Link, Overheads, Sustained
from shardplan.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    ShardplanError,
    UnavailableError,
)
from shardplan.graph import Conventions, Graph
from shardplan.inference import (
    Answer,
    CustomRule,
    Exchange,
    Obligation,
    ObligationKind,
    Policy,
    Query,
    Strategy,
    StrategyList,
)
from shardplan.job import Layout, Measurement, Recompute, Trainer
from shardplan.job_plan import Candidate, CandidateStage, FreePlan, JobPlan, ModelCounts
from shardplan.pipeline import Chunk, Pipeline, Transfer
from shardplan.placement import Mesh, MeshDim, Reduce, Tensor
from shardplan.plan import (
    Description,
    Plan,
    PlannedInput,
    PlannedNode,
    PlannedOutput,
    PlannedPipeline,
    Role,
    Stage,
    Tie,
)
from shardplan.reshard import Reshard, Step, StepKind
from shardplan.shards import Shard, ShardLayout
from shardplan.tls import Tls

__version__ = "0.1.0"

__all__ = [
    "Answer",
    "Attr",
    "Candidate",
    "CandidateStage",
    "Chunk",
    "Client",
    "Cluster",
    "Conventions",
    "Cost",
    "CustomRule",
    "DeadlineExceededError",
    "Description",
    "Exchange",
    "FailedPreconditionError",
    "FreePlan",
    "Graph",
    "Hardware",
    "InvalidArgumentError",
    "JobPlan",
    "Layout",
    "Link",
    "Measurement",
    "Mesh",
    "MeshDim",
    "ModelCounts",
    "NotFoundError",
    "Obligation",
    "ObligationKind",
    "Operand",
    "Overheads",
    "Pipeline",
    "Plan",
    "PlannedInput",
    "PlannedNode",
    "PlannedOutput",
    "PlannedPipeline",
    "Policy",
    "Query",
    "Recompute",
    "Reduce",
    "Reshard",
    "ResourceExhaustedError",
    "Role",
    "Rule",
    "ServerInfo",
    "Shard",
    "ShardLayout",
    "ShardplanError",
    "Stage",
    "Step",
    "StepKind",
    "Strategy",
    "StrategyList",
    "Sustained",
    "Tensor",
    "Tie",
    "Tls",
    "Trainer",
    "Transfer",
    "UnavailableError",
]
