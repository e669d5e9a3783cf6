"""Plays one rank of a mesh of GPUs on a machine that has none, with tensors that have no values."""

import collections
import contextlib

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.backends import cuda
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from shardplan.torch._lowering.expert_routes import Routes
from shardplan.torch._matching import match
from shardplan.torch._runtime import tape
from shardplan.torch._runtime.compiled import Compiled
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.inputs import Inputs
from shardplan.torch._runtime.schedule import Schedule
from shardplan.torch._runtime.step import Step
from shardplan.torch._stages import input_shardings


@contextlib.contextmanager
def one_rank_of_four():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.cuda, "is_initialized", lambda: True)  # Or the mesh would pick one.
        patch.setattr(torch.autograd, "grad", _grad)
        patch.setattr(tape, "_differentiate", _grad)
        patch.setattr(Routes, "_tally", even_routes)
        patch.setattr(cuda, "can_use_flash_attention", lambda x: x.query.itemsize == 2)
        patch.setattr(cuda, "can_use_efficient_attention", lambda x: x.query.itemsize <= 4)
        dist.init_process_group("fake", rank=1, world_size=4, store=FakeStore())
        try:
            yield Grid(DeviceMesh("cuda", torch.arange(4).view(2, 2)))
        finally:
            dist.destroy_process_group()


def run_step(grid, plan, traced):
    """Forward and backward. Gives each output and gradient, with its planned sharding."""
    stored = input_shardings(plan)
    sweep = Compiled(grid, match(plan, traced), stored, trains=True).training

    with FakeTensorMode(), torch.no_grad():
        data = {
            name: torch.empty(x.shape, dtype=x.dtype, device=grid.device)
            for name, x in stored.items()
        }
        step = Step(grid, sweep, Inputs(grid, traced.microbatches, {}, data, {}), 0, Schedule.run)
        step.run(loss_gradient=torch.ones((), device=grid.device))
        results = [(x, sweep.results[name].sharding) for name, x in step.take_results(()).items()]
        gradients = zip(step.take_gradients(closed=True), sweep.gradients, strict=True)
    return results + [(x, output.location.sharding) for x, (_, output) in gradients]


class Ops(TorchDispatchMode):
    """Counts the calls of each op."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def even_routes(routes):
    experts = len(routes._counts)
    own = [
        len(range(expert, routes._tokens * routes._choices, experts)) for expert in range(experts)
    ]
    return [own] * len(routes._held)


@torch.no_grad()
def _grad(outputs, inputs, seeds, **_):
    """Autograd's own engine asks the driver for streams, so this calls the formulas itself."""
    gradients = collections.defaultdict(dict)

    def edges(given):
        listed = [given] if isinstance(given, torch.Tensor) else given
        return [x if isinstance(x, GradientEdge) else get_gradient_edge(x) for x in listed]

    def add(node, slot, gradient):
        if node is not None and gradient is not None:
            wanted = node._input_metadata[slot]
            gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
            gradients[node][slot] = gradients[node].get(slot, 0) + gradient

    seeds = [seeds] if isinstance(seeds, torch.Tensor) else seeds
    for edge, seed in zip(edges(outputs), seeds, strict=True):
        add(edge.node, edge.output_nr, seed)
    ends = {edge.node for edge in edges(inputs)}
    while pending := [node for node in gradients if node not in ends and node.next_functions]:
        node = max(pending, key=lambda node: node._sequence_nr())
        given = gradients.pop(node)
        formula = getattr(node, "apply", node)
        results = formula(*(given.get(slot) for slot in range(len(node._input_metadata))))
        results = [results] if isinstance(results, torch.Tensor) else results
        if hasattr(node, "needs_input_grad"):  # A Python function answers for non-tensors too.
            needed = iter(x for x, y in zip(results, node.needs_input_grad, strict=False) if y)
            results = [earlier and next(needed) for earlier, _ in node.next_functions]
        for (earlier, slot), result in zip(node.next_functions, results, strict=False):
            add(earlier, slot, result)
    return tuple(gradients[edge.node].get(edge.output_nr) for edge in edges(inputs))
