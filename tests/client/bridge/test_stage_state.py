"""A pipelined model's state, of which each rank holds a part, acts as one process's does."""

import copy
import dataclasses
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from shardplan import InvalidArgumentError
from shardplan.torch._runtime.dtensors import as_dtensor, is_placed, local_part
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.rank_order import put_in_order
from shardplan.torch._runtime.stage_meshes import stage_mesh
from shardplan.torch._runtime.state import state_refs
from shardplan.torch._runtime.weights import distribute
from shardplan.torch._sharding import Sharding, Stages, shard_of
from tests.client.bridge.meshes import device_mesh, device_type
from tests.client.bridge.training import assert_close, gradients_of, state_of, whole

# Saving a checkpoint from pytest's own process draws these.
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 5), nn.Linear(5, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(3))
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("calls", torch.tensor(3))


@dataclasses.dataclass(frozen=True)
class Layout:
    """Layer k is on stage k + `shift`, and the tied weight on the first and the last."""

    shape: tuple
    pipeline: int | None = 0
    ranks: tuple | None = None
    shift: int = 0

    def sharding(self, name, tensor):
        dims = tuple(dim for dim in range(len(self.shape)) if dim != self.pipeline)
        cuts = (() if "layers.0" in name else dims, ())[: tensor.ndim]
        sharding = Sharding(self.shape, tuple(tensor.shape), tensor.dtype, cuts)
        if self.pipeline is None:
            return sharding
        count = self.shape[self.pipeline]
        layer = int(name.split(".")[1]) if "layers" in name else -1
        held = (0, count - 1) if "embedding" in name else ((layer + self.shift) % count,)
        stages = Stages(self.pipeline, held) if len(held) < count else None
        return dataclasses.replace(sharding, stages=stages)


GRID, CHAIN, UNSTAGED = Layout((2, 2)), Layout((4,)), Layout((4,), None)
SHUFFLED, PART = Layout((2, 2), 1, (3, 1, 2, 0)), Layout((3,), 0, (3, 1, 2))


class Run:
    """The model on a layout, or on one process if that is None."""

    def __init__(self, layout, seed=0, meta=False, checkpoint=None, init=None):
        self.layout = layout
        torch.manual_seed(seed)
        with torch.device("meta" if meta else "cpu"):
            self.model = Net()
        if layout:
            self.grid = Grid(device_mesh(layout.shape, layout.ranks))
            put_in_order(self.grid)
            refs = state_refs(self.model)
            shardings = {name: layout.sharding(name, ref.get()) for name, ref in refs.items()}
            distribute(self.grid, self.model, refs, shardings, checkpoint, None, init)

    def backward(self, step=0, scale=1.0, overflow=None):
        """Hands autograd a gradient for each parameter, as the runtime does."""
        generator = torch.Generator().manual_seed(step)
        for name, weight in self.model.named_parameters():
            gradient = torch.randn(weight.shape, generator=generator) * scale
            if name == overflow:
                gradient[-1, -1] = torch.inf
            if self.layout:
                sharding, here = self.layout.sharding(name, weight), self.grid.coordinate
                shard = shard_of(gradient, sharding.block(here)).to(self.grid.device)
                shard = shard if sharding.is_held(here) else shard.new_empty(0)
                gradient = as_dtensor(self.grid, sharding, shard)
            weight.backward(gradient)

    def check_placed(self, optimizer=None):
        """Other stages' weights, gradients and optimizer state take no memory."""
        for name, weight in self.model.named_parameters() if self.layout else ():
            sharding = self.layout.sharding(name, weight)
            assert is_placed(weight, self.grid, sharding)
            assert weight.grad is None or is_placed(weight.grad, self.grid, sharding)
            if weight.ndim and not sharding.is_held(self.grid.coordinate):
                state = optimizer.state[weight].values() if optimizer else ()
                for tensor in (weight, weight.grad, *state):
                    if isinstance(tensor, DTensor):
                        assert local_part(tensor).untyped_storage().nbytes() == 0


def on_members(function, layout, *args):
    if device_mesh(layout.shape, layout.ranks).get_coordinate() is not None:
        return function(layout, *args)
    return None


def check(pool, function, layout, *args):
    results = pool.run(on_members, function, layout, *args)
    for rank in layout.ranks or range(4):
        assert_close(results[rank], function(None, *args))


def train(layout, kind, options):
    run = Run(layout)
    weights, norms = list(run.model.parameters()), []
    optimizer = getattr(torch.optim, kind)(weights, lr=0.1, weight_decay=0.1, **options)
    for step, norm_type in enumerate([2.0, torch.inf, 1.0]):
        optimizer.zero_grad(set_to_none=step != 1)
        run.backward(step)
        run.backward(step + 10)
        foreach = options.get("foreach")
        nn.utils.clip_grad_value_(weights, 2.5, foreach)
        norms.append(nn.utils.clip_grad_norm_(weights, 2.0, norm_type, True, foreach).item())
        optimizer.step()
        run.check_placed(optimizer)
    return norms, gradients_of(run.model), state_of(run.model)


@pytest.mark.parametrize(
    ("layout", "kind", "options"),
    [
        (GRID, "AdamW", {"foreach": False}),
        (GRID, "AdamW", {"foreach": True, "amsgrad": True}),
        (CHAIN, "AdamW", {"fused": True}),
        (CHAIN, "SGD", {"momentum": 0.9}),
        (SHUFFLED, "SGD", {"momentum": 0.9, "foreach": True, "nesterov": True}),
        (PART, "SGD", {"momentum": 0.9, "fused": True}),
        (CHAIN, "Adafactor", {}),
    ],
)
def test_accumulating_clipping_and_stepping(pool, layout, kind, options):
    check(pool, train, layout, kind, options)


@torch.no_grad()
def count_changes(layout):
    """The runtime tells by these that gradients have been cleared."""
    weights = list(Run(layout).model.parameters())
    before = [weight._version for weight in weights]
    torch._foreach_zero_(weights[1:])
    return [weight._version > version for weight, version in zip(weights, before, strict=True)]


def test_all_stages_see_that_a_tensor_has_changed(pool):
    check(pool, count_changes, CHAIN)


def scale_gradients(layout, fused):
    run = Run(layout)
    optimizer = torch.optim.AdamW(run.model.parameters(), lr=0.1, fused=fused)
    scaler, scales = torch.amp.GradScaler(run.model.scale.device.type, init_scale=8.0), []
    for step, overflow in enumerate([None, "layers.1.weight", None]):
        optimizer.zero_grad()
        run.backward(step, scaler.scale(run.model.scale.new_ones(())).item(), overflow)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [8, 4, 4]
    return state_of(run.model)


@pytest.mark.parametrize(("layout", "fused"), [(GRID, False), (CHAIN, True), (UNSTAGED, False)])
def test_an_overflow_in_one_shard_skips_the_step_on_all(pool, layout, fused):
    check(pool, scale_gradients, layout, fused)


def compute(layout):
    run = Run(layout)
    run.backward()
    model, scalars = run.model, []
    for weight in model.parameters():
        scalars += [weight.grad.norm(), weight.data.max(), weight.grad.isfinite().all()]
        scalars += [weight.argmax(), weight.detach().sum() / model.scale.grad]
    if layout and dist.get_rank() == 2:  # A rank that logs does so alone.
        print(*(f"{scalar.item()}" for scalar in scalars), file=io.StringIO())
    first, second, third = (layer.weight.detach() for layer in model.layers)
    tensors = [first @ second, torch.stack([first, third]), second.argmax(1), second.max(1).values]
    tensors += torch._foreach_add([first, second], [third, second])
    tensors.append(nn.utils.parameters_to_vector(layer.bias for layer in model.layers))
    read = [model.scale.item(), int(model.calls), *model.layers[1].bias.tolist()]
    assert f"{model.scale.data:.1f}" == "1.5" and copy.deepcopy(model.calls) == 3
    return [float(scalar) for scalar in scalars], [whole(x) for x in tensors], read


@pytest.mark.parametrize("layout", [GRID, SHUFFLED, PART])
def test_what_is_computed_from_several_stages(pool, layout):
    check(pool, compute, layout)


def penalize(layout):
    run = Run(layout)
    model = run.model
    run.backward()
    loss = torch.tensor(2.0, device=model.scale.device, requires_grad=True)
    first, second, third = (layer.weight for layer in model.layers)
    penalty = sum(weight.square().sum() for weight in model.parameters())
    penalty += (first * second).sum() + (third / first.norm()).exp().mean()
    total = loss * model.scale + penalty
    (alone,) = torch.autograd.grad(total, [model.scale], retain_graph=True)
    total.backward()
    run.check_placed()
    return total.item(), whole(alone), whole(loss.grad), gradients_of(model)


@pytest.mark.parametrize("layout", [GRID, CHAIN])
def test_a_penalty_over_all_parameters(pool, layout):
    check(pool, penalize, layout)


@torch.no_grad()
def write(layout):
    model = Run(layout).model if layout else Run(None).model.to(device_type())
    first, second, third = model.layers
    second.weight[3].zero_()
    second.weight[1:4, 2] = 5.0
    third.weight.copy_(first.weight).add_(second.weight)
    torch.add(first.bias, second.bias, out=third.bias)
    first.bias[2].fill_(3.0)
    model.calls += 1
    first.reset_parameters()
    return state_of(model), torch.rand(3, device=first.bias.device)


@pytest.mark.parametrize("layout", [GRID, CHAIN])
def test_writes_and_random_numbers(pool, layout):
    assert_close(pool.run(write, layout), pool.run(write, None))


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        self.count += "c10d" in func.namespace and func.__name__.startswith(("all", "broadcast"))
        return func(*args, **(kwargs or {}))


def count_collectives():
    run = Run(CHAIN)
    run.backward()
    with Collectives() as clipping:
        nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
    with Collectives() as stepping:
        for options in ({}, {"foreach": True}, {"fused": True}):
            torch.optim.AdamW(run.model.layers.parameters(), **options).step()
    return clipping.count, stepping.count


def test_clipping_takes_one_collective_across_stages_and_a_step_none(pool):
    assert pool.run(count_collectives) == [(1, 0)] * 4


def stay_on_the_device():
    """The meta device stands in for a GPU."""
    mesh = stage_mesh(DeviceMesh("meta", list(range(4))), Stages(0, (1,)))
    weight = nn.Parameter(DTensor.from_local(torch.empty(5, device="meta"), mesh))
    weight.square().backward(torch.ones_like(weight))
    results = [weight, weight.grad, *torch._foreach_neg([weight]), *weight.chunk(2)]
    return {result.device.type for result in results}


def test_results_on_other_stages_are_on_the_device_of_the_mesh(pool):
    assert pool.run(stay_on_the_device) == [{"meta"}] * 4


def resume(layouts, folder):
    """Each step is taken on the next layout, from a checkpoint of the last."""
    for step, layout in enumerate(layouts):
        run = Run(layout, seed=step)
        optimizer = torch.optim.AdamW(run.model.parameters(), lr=0.1, fused=step % 2 == 1)
        if step:
            state = dict(zip(("model", "optim"), get_state_dict(run.model, optimizer), strict=True))
            dcp.load(state, checkpoint_id=folder / str(step - 1))
            set_state_dict(
                run.model,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optim"],
            )
        run.backward(step)
        optimizer.step()
        run.check_placed(optimizer)
        state = dict(zip(("model", "optim"), get_state_dict(run.model, optimizer), strict=True))
        if layout and step % 2:
            on_cpu = dist.new_group(backend="gloo")
            dcp.async_save(state, checkpoint_id=folder / str(step), process_group=on_cpu).result()
        else:
            dcp.save(state, checkpoint_id=folder / str(step))
    return state_of(run.model)


def test_a_checkpoint_loads_under_another_split_or_mesh_or_none(pool, tmp_path):
    layouts = [GRID, CHAIN, dataclasses.replace(CHAIN, shift=1), UNSTAGED, SHUFFLED]
    expected = resume([None] * len(layouts), tmp_path / "alone")
    assert_close(pool.run(resume, layouts, tmp_path), [expected] * 4)


def hand_over():
    source, states = Run(CHAIN).model, []
    torch.save(source.state_dict(), file := io.BytesIO())
    file.seek(0)
    full = StateDictOptions(full_state_dict=True)
    for layout, state in [
        (CHAIN, torch.load(file, weights_only=False)),
        (dataclasses.replace(CHAIN, shift=2), source.state_dict()),
        (UNSTAGED, source.state_dict()),
        (CHAIN, Run(UNSTAGED).model.state_dict()),
    ]:
        run = Run(layout, seed=1)
        run.model.load_state_dict(state)
        run.check_placed()
        states.append(get_model_state_dict(run.model, options=full))
    run = Run(GRID, seed=1)
    set_model_state_dict(run.model, dict(states[0]), options=full)
    return [*states, state_of(run.model)]


def test_state_dicts_pass_between_splits_and_can_be_made_whole(pool):
    assert_close(pool.run(hand_over), [[state_of(Run(None).model)] * 5] * 4)


def step_with_foreign_state():
    runs = [Run(dataclasses.replace(CHAIN, shift=shift)) for shift in range(2)]
    old, new = (torch.optim.AdamW(run.model.parameters(), fused=True) for run in runs)
    for run in runs:
        run.backward()
    old.step()
    new.load_state_dict(old.state_dict())
    with pytest.raises(InvalidArgumentError, match="are on different stages"):
        new.step()


def test_a_fused_step_refuses_state_that_it_could_not_write(pool):
    pool.run(step_with_foreign_state)


def initialize(module):
    for tensor in (*module.parameters(False), *module.buffers(False)):
        tensor.copy_(torch.randn(tensor.shape) * 9)
    if isinstance(module, Net):
        module.layers[1].weight.mul_(module.layers[2].weight)


def start(layout, folder):
    runs = [Run(layout, meta=True, init=initialize), Run(layout, meta=True, checkpoint=folder)]
    for run in runs:
        run.check_placed()
    return [state_of(run.model) for run in runs]


@pytest.mark.parametrize("layout", [GRID, PART])
def test_a_start_from_meta_does_not_depend_on_the_split(pool, layout, tmp_path):
    model = Run(None).model
    dcp.save(saved := state_of(model), checkpoint_id=tmp_path)
    torch.manual_seed(0)
    with torch.no_grad():
        expected = [state_of(model.apply(initialize)), saved]
    results = pool.run(on_members, start, layout, tmp_path)
    for rank in layout.ranks or range(4):
        assert_close(results[rank], expected)
