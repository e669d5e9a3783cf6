"""Runs a trace's kernels in one process: whole, or on shards under every strategy."""

import dataclasses
import functools

import torch
from torch.utils import _pytree as pytree

import shardplan
from shardplan._attrs import decode_attrs
from shardplan.torch._lowering.kernel import Block
from shardplan.torch._matching import match
from shardplan.torch._tracing.results import Fixed, find_loss
from tests.client.bridge.traces import trace

# Five rows are 2, 2, 1 and 0 here: uneven, as small as a broadcast dim, and empty.
_PROCESSES = 4
_MESH = shardplan.Mesh([_PROCESSES])
_COMBINE = {
    "sum": torch.add,
    "avg": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "prod": torch.mul,
    "any": torch.logical_or,
    "all": torch.logical_and,
}


@dataclasses.dataclass
class _Local:
    inputs: list
    outputs: list
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))
    peers: None = None

    def all_reduce(self, tensor, reduce):
        return tensor


def _block(tensor, process=0):
    if tensor is None:
        return None
    offset, shape = [0] * len(tensor.shape), list(tensor.shape)
    for axis, size in enumerate(tensor.shape):
        if tensor.cuts[axis]:
            chunk = -(-size // _PROCESSES)
            offset[axis] = min(process * chunk, size)
            shape[axis] = min(chunk, size - offset[axis])
    return Block(tuple(offset), tuple(shape), tensor.shape)


def _call(kernel, inputs, outputs, operands, process=0):
    local = _Local([_block(x, process) for x in inputs], [_block(x, process) for x in outputs])
    if all(block is None or 0 in block.shape for block in local.outputs):  # As at run time.
        blocks = zip(local.outputs, outputs, strict=True)
        return [
            x and torch.empty(block.shape, dtype=getattr(torch, x.dtype)) for block, x in blocks
        ]
    results = kernel(local, *operands)
    return [results] if isinstance(results, torch.Tensor) else list(results)


class WholeRun:
    """One call of a trace with nothing cut. Each result must be as the server infers it."""

    def __init__(self, client, traced, model, args, kwargs, nodes=None):
        """`nodes` are those of an earlier run of the trace."""
        self._client, self._traced = client, traced
        request = traced.graph.request(shardplan.Mesh([1]), custom_rules=traced.custom_rules)
        if nodes is None:
            plan = client.plan_graph(request)
            match(plan, traced)  # Raises if an attribute comes back otherwise than it was sent.
        self.nodes = nodes or list(plan.nodes)
        self._messages = request.graph.nodes
        leaves = pytree.tree_leaves((tuple(args), kwargs))
        self.values = {None: None, **traced.constants}
        self.values.update(model.named_parameters())
        self.values.update(model.named_buffers())
        self.values.update((n, x) for n, x in zip(traced.arguments, leaves, strict=True) if n)
        for node, kernel in zip(self.nodes, traced.kernels, strict=True):
            operands = [self.values[name] for name in node.inputs]
            results = _call(kernel, node.strategy.inputs, node.strategy.outputs, operands)
            for name, spec, x in zip(node.outputs, node.strategy.outputs, results, strict=False):
                if name is not None:
                    assert (x.shape, x.dtype) == (spec.shape, getattr(torch, spec.dtype)), name
                    self.values[name] = x

    def returned(self):
        traced = self._traced
        leaves = [x.value if isinstance(x, Fixed) else self.values[x] for x in traced.results]
        return pytree.tree_unflatten(leaves, traced.result_tree)

    def check_every_strategy(self, only=None, assert_close=None):
        """Of all nodes, or `only` of some. Returns how many strategies cut something."""
        cutting, chosen = 0, set(map(id, self.nodes if only is None else only))
        nodes = zip(self.nodes, self._messages, self._traced.kernels, strict=True)
        for index, (node, message, kernel) in enumerate(nodes):
            if id(node) not in chosen:
                continue
            listed = self._client.list_strategies(
                node.op,
                _MESH,
                node.strategy.inputs,
                decode_attrs(message.attrs),
                custom_rules=self._traced.custom_rules,
            )
            operands = [self.values[name] for name in node.inputs]
            for strategy in listed.strategies:
                owed = {obligation.kind for obligation in strategy.obligations}
                if "kernel_communicates" in owed:  # That takes real processes.
                    continue
                kinds = {_kind(x) for x in strategy.inputs if x and "complex" in x.dtype}
                if kinds & {"max", "min"}:
                    continue  # Complex numbers have no order, so no op leaves these.
                draws = "distinct_seeds" in owed or index in self._traced.random_nodes
                try:
                    _check(kernel, node.strategy, strategy, operands, draws, assert_close)
                except Exception as error:
                    placed = ", ".join(map(str, strategy.inputs))
                    raise AssertionError(f"{node.outputs[0]} of {placed}") from error
                cutting += any(any(x.cuts) for x in strategy.outputs if x is not None)
        return cutting


def assert_traced_faithfully(client, model, args=(), kwargs=None, options=None):
    """The trace's results and gradients must be the model's. Returns the trace's run."""
    kwargs = kwargs or {}
    traced = trace(model, args, kwargs, options, training=None)
    run = WholeRun(client, traced, model, args, kwargs)
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}

    def outcome(returned):
        gradients = torch.autograd.grad(
            find_loss(returned), [*trained.values()], materialize_grads=True
        )
        # Hugging Face's outputs are dicts, but not all of its versions tell pytree their keys.
        tensors = pytree.tree_leaves_with_path(
            {**returned} if isinstance(returned, dict) else returned
        )
        results = {pytree.keystr(path): x for path, x in tensors if isinstance(x, torch.Tensor)}
        return results, dict(zip(trained, gradients, strict=True))

    actual, gradients = outcome(run.returned())
    expected, expected_gradients = outcome(model(*args, **kwargs))
    torch.testing.assert_close(actual, expected, equal_nan=True)
    torch.testing.assert_close(gradients, expected_gradients)
    # The server must find a way back from the loss too.
    client.plan_graph(
        traced.graph.request(_MESH, loss=traced.loss, custom_rules=traced.custom_rules)
    )
    return run


def _kind(placed):
    return placed.partial[0][1] if placed.partial else None


def _shard(whole, placed, process):
    block = _block(placed, process)
    return whole[tuple(slice(i, i + n) for i, n in zip(block.offset, block.shape, strict=True))]


def _operand(whole, placed, process):
    """Each process has a different part of a partial."""
    if whole is None:
        return None
    shard, kind = _shard(whole.detach(), placed, process), _kind(placed)
    if shard.dtype in (torch.bool, torch.bfloat16) and kind == "sum":
        shard = shard if process == 1 else torch.zeros_like(shard)  # Parts would be rounded.
    elif shard.dtype == torch.bfloat16 and kind == "avg":
        shard = shard * 2 if process % 2 else torch.zeros_like(shard)
    elif kind in ("sum", "avg"):
        part = shard * (2, -3, 0, 2)[process] * (_PROCESSES if kind == "avg" else 1)
        shard = part.where(shard.isfinite(), shard)
    elif kind in ("max", "min") and process and shard.dtype != torch.bool:
        # The least and the largest integers wrap around.
        shard = shard.minimum(shard - 1) if kind == "max" else shard.maximum(shard + 1)
    elif kind in ("prod", "any", "all") and process:
        shard = torch.full_like(shard, kind != "any")
    return shard.clone().requires_grad_(whole.requires_grad)


def _joined(shards, placed):
    """The copies of the whole tensor that the processes hold between them."""
    if kind := _kind(placed):
        combined = functools.reduce(_COMBINE[kind], shards)
        return [combined / _PROCESSES if kind == "avg" else combined]
    cut = [axis for axis, mesh_dims in enumerate(placed.cuts) if mesh_dims]
    return [torch.cat(shards, cut[0])] if cut else shards


def _gradients(results, seeds, operands):
    pairs = [(x, seed) for x, seed in zip(results, seeds, strict=False) if seed is not None]
    pairs = [(x, seed) for x, seed in pairs if x.requires_grad]
    trained = [x for x in operands if x is not None and x.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in trained]
    outputs, seeds = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, trained, seeds, materialize_grads=True)


def _check(kernel, whole, strategy, operands, draws, assert_close):
    pairs = list(zip(operands, strategy.inputs, strict=True))
    placements = [x for x in (*strategy.inputs, *strategy.outputs) if x is not None]
    tolerance = 0.05 if any(x.dtype == "bfloat16" for x in placements) else 1e-4
    assert_close = assert_close or functools.partial(
        torch.testing.assert_close, rtol=tolerance, atol=tolerance, equal_nan=True
    )
    wholes = [_operand(x, placed, 0) for x, placed in zip(operands, whole.inputs, strict=True)]
    expected = _call(kernel, whole.inputs, whole.outputs, wholes)
    shards = [[_operand(x, placed, p) for x, placed in pairs] for p in range(_PROCESSES)]
    # Outside a graph, a custom rule does not know its results' dtypes.
    typed = zip(strategy.outputs, whole.outputs, strict=True)
    outputs = [x and dataclasses.replace(x, dtype=known.dtype) for x, known in typed]
    results = [_call(kernel, strategy.inputs, outputs, shards[p], p) for p in range(_PROCESSES)]
    for slot, (wanted, placed) in enumerate(zip(expected, strategy.outputs, strict=False)):
        if wanted is None:
            continue
        for process, local in enumerate(results):
            assert local[slot].shape == _block(placed, process).shape
        if not draws:
            for copy in _joined([local[slot] for local in results], placed):
                assert_close(copy, wanted)

    seeds = [torch.randn_like(x) if x is not None and x.requires_grad else None for x in expected]
    # Gradient ops follow no partial but a sum.
    if draws or all(x is None for x in seeds) or {_kind(x) for x in placements} - {None, "sum"}:
        return
    local_gradients = []
    for p in range(_PROCESSES):
        placed_seeds = zip(seeds, strategy.outputs, strict=False)
        local_seeds = [x if x is None else _shard(x, placed, p) for x, placed in placed_seeds]
        local_gradients.append(_gradients(results[p], local_seeds, shards[p]))
    shares_work = any(x.partial or any(x.cuts) for x in placements)
    trained = [placed for x, placed in pairs if x is not None and x.requires_grad]
    for slot, wanted in enumerate(_gradients(expected, seeds, wholes)):
        # A copy's gradient is a partial sum, and a partial sum's is a copy.
        placed = trained[slot]
        summed = shares_work and not placed.partial and not any(placed.cuts)
        placed = shardplan.Tensor(placed.shape, placed.cuts, {0: "sum"} if summed else {})
        for copy in _joined([local[slot] for local in local_gradients], placed):
            assert_close(copy, wanted)
