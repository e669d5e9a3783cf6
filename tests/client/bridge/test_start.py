"""Where a parallelized model's values come from: init functions and checkpoints."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardplan.torch
from shardplan import InvalidArgumentError
from shardplan.torch import load_plan, parallelize
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.state import state_refs
from shardplan.torch._runtime.weights import distribute
from shardplan.torch._sharding import Sharding
from tests.client.bridge import zoo
from tests.client.bridge.memory import Memory
from tests.client.bridge.meshes import device_mesh, device_type
from tests.client.bridge.training import (
    adamw,
    assert_close,
    assert_same_training,
    case_of,
    loss_of,
    parallel_model,
    plan_of,
    state_of,
    train,
    whole,
)

# Saving a checkpoint from pytest's own process draws these.
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")

LLAMA = zoo.Case(zoo.llama, zoo.text)


def on_meta(case):
    with torch.device("meta"):
        return case_of(case).model()


def start(case, plan, **sources):
    return parallelize(on_meta(case), plan, device_mesh(plan.mesh.shape), **sources)


def train_from_checkpoint(plan_file, folder):
    return train(start(LLAMA, load_plan(plan_file), checkpoint=folder), LLAMA)


def test_a_meta_llama_starts_from_two_files_and_no_server(client, pool, tmp_path):
    """No checkpoint has its rotary frequencies."""
    args, kwargs = LLAMA.batch()
    options = {"mesh": (2, 2), "training": True, "cluster": zoo.slow_cluster((2, 2))}
    pins = {"*_proj.weight": [[1, 0], None], "lm_head.weight": [[0, 1], None]}
    plan = shardplan.torch.plan(client, on_meta(LLAMA), args, kwargs, pins=pins, **options)
    plan.save(tmp_path / "plan")
    dcp.save(LLAMA.model().state_dict(), checkpoint_id=tmp_path / "weights")
    runs = pool.run(train_from_checkpoint, tmp_path / "plan", tmp_path / "weights")
    assert_same_training(runs, train(LLAMA.model(), LLAMA))


def start_gpt2(plan):
    model = on_meta("gpt2")
    torch.manual_seed(dist.get_rank())
    parallelize(model, plan, device_mesh(plan.mesh.shape), init=model._init_weights)
    assert model.lm_head.weight is model.transformer.wte.weight
    return state_of(model)


def apply_init():
    model = on_meta("gpt2")
    model.to_empty(device=device_type()).tie_weights()
    torch.manual_seed(0)
    return state_of(model.apply(model._init_weights))


def test_init_gives_what_apply_gives_on_rank_0(client, pool):
    """GPT-2 has tied weights, and blocks that draw their layers' weights a second time."""
    expected = pool.run(apply_init)[0]
    for state in pool.run(start_gpt2, plan_of(client, "gpt2", (2, 2))):
        assert_close(state, expected, tolerance=0)


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(128, 128) for _ in range(16)))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self.register_buffer("scale", torch.ones(128), persistent=False)

    def forward(self, x):
        return (self.layers(x) * self.scale).sum()


def rows():
    return (torch.randn(8, 128),), {}


WIDE = zoo.Case(Wide, rows)
WEIGHT_BYTES = 128 * 128 * 4


@pytest.fixture(scope="module")
def wide_plan(client):
    return plan_of(client, WIDE, (4,), pins={"*.weight": [0, None], "*.bias": None})


def init_wide(module):
    if isinstance(module, nn.Linear):
        module.weight.data.normal_()
        module.bias.data = torch.full([128], random.Random(dist.get_rank()).random())
    elif isinstance(module, Wide):
        module.steps.zero_()
        module.scale = torch.arange(128.0)


def start_wide(plan):
    model = on_meta(WIDE)
    shardings = {given.name: Sharding.of(given.tensor, plan.mesh) for given in plan.inputs}
    sources = {"checkpoint": None, "checkpoint_key": None, "init": init_wide}
    with Memory() as memory:  # Tracing would not work under it.
        distribute(Grid(device_mesh((4,))), model, state_refs(model), shardings, **sources)
    assert "scale" not in model.state_dict()
    return memory.peak, model.layers[0].bias.to_local().detach(), whole(model.scale)


def test_init_holds_one_module_at_a_time_and_replicas_agree(pool, wide_plan):
    for peak, bias, scale in pool.run(start_wide, wide_plan):
        assert 16 * WEIGHT_BYTES / 4 < peak < (16 / 4 + 5) * WEIGHT_BYTES
        assert_close(bias, torch.full([128], random.Random(0).random()))
        assert_close(scale, torch.arange(128.0))


def start_with_weights_on_rank_0(plan):
    model = on_meta(WIDE) if dist.get_rank() else WIDE.model()
    return state_of(parallelize(model, plan, device_mesh((4,))))


def test_only_rank_0_needs_real_weights(pool, wide_plan):
    assert_close(pool.run(start_with_weights_on_rank_0, wide_plan), [state_of(WIDE.model())] * 4)


def leave_values_unset(plan):
    def forgetful(module):
        if isinstance(module, nn.Linear):
            module.bias.zero_()
            module.weight[0].zero_()
        elif isinstance(module, Wide):
            for layer in module.layers[1:]:
                layer.weight.zero_()

    model = on_meta(WIDE)
    with pytest.raises(InvalidArgumentError, match=r"layers.0.weight, .* 26 more; pass init="):
        parallelize(model, plan, device_mesh((4,)))
    with pytest.raises(InvalidArgumentError, match=r"part of layers.0.weight, steps, scale unset"):
        parallelize(model, plan, device_mesh((4,)), init=forgetful)
    parallelize(model, plan, device_mesh((4,)), init=init_wide)
    with pytest.raises(InvalidArgumentError, match="fills only tensors on the meta device"):
        parallelize(on_meta(WIDE).to_empty(device="cpu"), plan, device_mesh((4,)), init=init_wide)


def test_nothing_stays_uninitialised(pool, wide_plan):
    pool.run(leave_values_unset, wide_plan)


def train_step(model, optimizer, step):
    loss_of(model, "uneven_mlp", step).backward()
    optimizer.step()
    optimizer.zero_grad()


def training_state(model, optimizer):
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


def resume_under_another_plan(first, second, folder):
    model = parallel_model("uneven_mlp", first)
    optimizer = adamw(model)
    train_step(model, optimizer, 0)
    dcp.save(training_state(model, optimizer), checkpoint_id=folder)

    model = start("uneven_mlp", second, checkpoint=folder, checkpoint_key="model")
    optimizer = adamw(model)
    state = training_state(model, optimizer)
    dcp.load({"optimizer": state["optimizer"]}, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train_step(model, optimizer, 1)
    return state_of(model)


def test_a_checkpoint_saved_under_one_plan_loads_under_another(client, pool, tmp_path):
    first = plan_of(client, "uneven_mlp", (2, 2), pins={"*.weight": [[1, 0], None]})
    second = plan_of(client, "uneven_mlp", (4,), pins={"*.weight": [None, 0]})
    model = zoo.CASES["uneven_mlp"].model()
    optimizer = adamw(model)
    for step in range(2):
        train_step(model, optimizer, step)
    for name, plans in {"there": (first, second), "back": (second, first)}.items():
        for state in pool.run(resume_under_another_plan, *plans, tmp_path / name):
            assert_close(state, state_of(model), tolerance=1e-3)


def start_from_wrong_checkpoints(plan, folder):
    for name, message in {
        "absent": "checkpoint: cannot be read",
        "nested": "lacks 'layers.0.weight'; did you mean checkpoint_key='model'",
        "other": r"has 'layers.0.weight' as \[13, 7\], but the model's is \[64, 16\]",
        "damaged": "checkpoint: cannot be read",
    }.items():
        with pytest.raises(InvalidArgumentError, match=message):
            start("mlp", plan, checkpoint=folder / name)


def test_a_wrong_checkpoint_is_refused(client, pool, tmp_path):
    state = zoo.CASES["mlp"].model().state_dict()
    dcp.save({"model": state}, checkpoint_id=tmp_path / "nested")
    dcp.save(zoo.CASES["uneven_mlp"].model().state_dict(), checkpoint_id=tmp_path / "other")
    dcp.save(state, checkpoint_id=tmp_path / "damaged")
    for data in (tmp_path / "damaged").glob("*.distcp"):
        data.write_bytes(data.read_bytes()[:100])
    pool.run(start_from_wrong_checkpoints, plan_of(client, "mlp", (4,)), tmp_path)
