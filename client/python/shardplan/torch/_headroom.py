"""The buffers of this runtime that the server does not know of."""

import collections
import math
from collections.abc import Sequence

import torch

from shardplan.placement import Mesh, Tensor
from shardplan.plan import Plan, PlannedNode, Stage
from shardplan.torch._lowering.kernel import WIDE, widened
from shardplan.torch._one_f_one_b import Pass, ends_of, finishing_order
from shardplan.torch._sharding import Sharding
from shardplan.torch._stages import stages_of

# Their kernels are several ops, with at most two wide temporaries like their first operand.
_SPELLED_OUT = ("rms_norm", "rms_norm_grad", "rotary_embedding", "rotary_embedding_grad")

# Cross entropy has labels, masks and statistics of its own for each row.
_LOSSES = ("cross_entropy_with_softmax", "cross_entropy_with_softmax_grad")
_LOSS_BYTES_PER_ROW = 48


def headroom_bytes(plan: Plan) -> list[int]:
    """By stage, the most that it holds beyond its peak."""
    stages = zip(stages_of(plan), _waiting_bytes(plan), strict=True)
    return [_kernels_bytes(stage, plan.mesh) + waiting for stage, waiting in stages]


def _waiting_bytes(plan: Plan) -> list[int]:
    """By stage, the most that has arrived for its later passes while one runs."""
    stages = stages_of(plan)
    transfers = plan.pipeline.transfers if plan.pipeline else ()
    # By pass, how it changes what waits in each stage.
    changes: dict[Pass, list[tuple[int, int]]] = collections.defaultdict(list)
    for transfer in transfers:
        sender, receiver = ends_of(transfer)
        sent = stages[sender.chunk % len(stages)].plan.outputs[transfer.output]
        size, stage = shard_bytes(sent.tensor, plan.mesh), receiver.chunk % len(stages)
        changes[sender].append((stage, size))
        changes[receiver].append((stage, -size))
    waiting, most = [0] * len(stages), [0] * len(stages)
    trains = any(x.gradient_of for stage in stages for x in stage.plan.outputs)
    for during, _ in finishing_order(plan, transfers, trains):
        for stage, size in changes[during]:
            waiting[stage] += size
        own = during.chunk % len(stages)
        most[own] = max(most[own], waiting[own])
    return most


def _kernels_bytes(stage: Stage, mesh: Mesh) -> int:
    kept = passing = 0
    nodes = tuple(stage.plan.nodes)
    for node, room in zip(nodes, rooms(stage.plan), strict=True):
        kept += _kept_bytes(node, mesh)
        passing = max(passing, _passing_bytes(node, mesh) - room)
    copies = (shard_bytes(node.strategy.outputs[0], mesh) for node in copying_views(nodes))
    return kept * (stage.warmup + 1) + passing + max(copies, default=0)


def rooms(plan: Plan) -> list[int]:
    """By node, how far the plan stays below its peak. A plan of the first release does not say."""
    curve = [
        sum(value for field, value in point.ListFields() if field.name.endswith("_bytes"))
        for point in plan.summary.memory_curve
    ]
    count = len(plan.nodes)
    found = [0] * count
    for run, held in enumerate(curve):
        first, end = (x * count // len(curve) for x in (run, run + 1))
        found[first:end] = [max(curve) - held] * (end - first)
    return found


def copying_views(nodes: Sequence[PlannedNode]) -> list[PlannedNode]:
    """The reshapes of transposed tensors. A plan takes them for views, but PyTorch may copy."""
    transposed = {node.outputs[0] for node in nodes if node.op == "transpose"}
    return [
        node
        for node in nodes
        if (node.op, node.role) == ("reshape", "forward") and node.inputs[0] in transposed
    ]


def _kept_bytes(node: PlannedNode, mesh: Mesh) -> int:
    """For a gradient node since its forward one: each query's logsumexp, or each route's place."""
    if node.op == "scaled_dot_product_attention_grad":
        return math.prod(_shape(node.strategy.inputs[0], mesh)[:-1]) * WIDE.itemsize
    if node.op == "moe_experts_grad":
        return math.prod(_shape(node.strategy.inputs[3], mesh)) * torch.int64.itemsize
    return 0


def _passing_bytes(node: PlannedNode, mesh: Mesh) -> int:
    """While the node runs."""
    if node.op in _SPELLED_OUT and (x := node.strategy.inputs[0]):
        return 2 * math.prod(_shape(x, mesh)) * widened(getattr(torch, x.dtype)).itemsize
    if node.op in _LOSSES:  # Of the tensors that either one reads, the smallest has one per row.
        rows = min(math.prod(_shape(x, mesh)) for x in node.strategy.inputs if x)
        return rows * _LOSS_BYTES_PER_ROW
    if node.role != "gradient":
        return 0
    # A weight's gradient is made in the weight's dtype, and then widened.
    reads = zip(node.strategy.inputs, node.input_ties, strict=False)
    dtypes = {tie.index: x.dtype for x, tie in reads if x and tie and tie.kind == "input"}
    size = 0
    for name, x, tie in zip(node.outputs, node.strategy.outputs, node.output_ties, strict=False):
        if name and x and (made := dtypes.get(tie.index, x.dtype)) != x.dtype:
            size += math.prod(_shape(x, mesh)) * getattr(torch, made).itemsize
    return size


def shard_bytes(tensor: Tensor | None, mesh: Mesh) -> int:
    """Of the first process."""
    assert tensor is not None
    dtype: torch.dtype = getattr(torch, tensor.dtype)
    return math.prod(_shape(tensor, mesh)) * dtype.itemsize


def _shape(tensor: Tensor | None, mesh: Mesh) -> tuple[int, ...]:
    """Of the first process's shard."""
    assert tensor is not None
    return Sharding.of(tensor, mesh).block((0,) * len(mesh.shape)).shape
