"""What users compute from parameters, gradients and results, outside the plan."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.client.bridge import zoo
from tests.client.bridge.meshes import device_type
from tests.client.bridge.training import (
    assert_close,
    gradients_of,
    parallel_model,
    plan_of,
    state_of,
    whole,
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 6, padding_idx=7)
        self.up, self.down = nn.Linear(6, 12), nn.Linear(12, 5)

    def forward(self, tokens):
        logits = self.down(self.up(self.embedding(tokens)).tanh())
        return {"loss": logits.square().mean(), "logits": logits}


def tokens():
    return (torch.arange(16) % 7,), {}


NET = zoo.Case(Net, tokens)
PINS = {
    "embedding.weight": [[0, 1], None],
    "up.weight": [[1, 0], None],
    "up.bias": [0],
    "down.weight": [[1, 0], None],
    "down.bias": None,
    "tokens": [[0, 1]],
}


@pytest.fixture(scope="module")
def plan(client):
    return plan_of(client, NET, (2, 2), pins=PINS)


def model_for(plan):
    return NET.model() if plan is None else parallel_model(NET, plan)


def call(model):
    return model(*NET.batch()[0])


def reductions(plan):
    model = model_for(plan)
    returned = call(model)
    returned["loss"].backward()
    scalars = [returned["logits"].mean(), returned["logits"].argmax(-1).eq(1).sum()]
    for weight in model.parameters():
        scalars += [weight.grad.norm(), weight.data.abs().max(), weight.detach().square().sum()]
    scalars += [tensor.min() for tensor in copy.deepcopy(model.state_dict()).values()]
    scalars += torch._foreach_norm([weight.grad for weight in model.parameters()])
    scalars.append(nn.utils.clip_grad_norm_(model.up.weight, 1e-3))
    # A rank that logs does so alone.
    return None if plan and dist.get_rank() != 2 else [scalar.item() for scalar in scalars]


def test_a_reduction_is_of_the_whole_tensor_and_one_rank_may_read_it(pool, plan):
    assert pool.run(reductions, plan)[2] == pytest.approx(reductions(None), rel=1e-4)


def layerwise_step(plan):
    """As LARS and adaptive clipping do it, from a hook, and with a norm in the loss."""
    model, norms = model_for(plan), {}
    for name, weight in model.named_parameters():
        weight.register_post_accumulate_grad_hook(
            lambda weight, name=name: norms.update({name: weight.grad.norm().item()})
        )
    (call(model)["loss"] + model.up.weight.norm() + model.up.bias.sum().square()).backward()
    with torch.no_grad():
        for weight in model.parameters():
            trust = weight.norm() / (weight.grad.norm() + 0.1 * weight.norm() + 0.01)
            weight -= trust * weight.grad / (weight.grad.norm(dim=0, keepdim=True) + 0.1)
    return norms, gradients_of(model), state_of(model)


def test_a_step_that_is_scaled_by_norms(pool, plan):
    assert_close(pool.run(layerwise_step, plan), [layerwise_step(None)] * 4)


def log_the_norm(plan):
    model = model_for(plan)
    norm = model.up.weight.detach().norm()
    return f"{norm:.3f}", round(norm.tolist(), 3)


def test_a_norm_can_be_logged(pool, plan):
    assert pool.run(log_the_norm, plan) == [log_the_norm(None)] * 4


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        self.count += func.__name__.startswith("all_")
        return func(*args, **(kwargs or {}))


def clip_many(plan):
    bias = model_for(plan).up.bias
    weights = [copy.deepcopy(bias) for _ in range(8)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    with Collectives() as collectives:
        norm = nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
    return norm.item(), collectives.count


def test_clipping_takes_one_collective_for_tensors_that_are_placed_alike(pool, plan):
    assert pool.run(clip_many, plan) == [(pytest.approx(96**0.5), 1)] * 4


def draw_again(plan):
    model = model_for(plan) if plan else NET.model().to(device_type())
    logits = model(tokens()[0][0].to(device_type()))["logits"].detach()
    rank = dist.get_rank() if plan else 0
    torch.manual_seed(rank)
    for module in model.children():
        module.reset_parameters()
    drawn = [state_of(model)]
    own = torch.Generator(model.up.weight.device).manual_seed(rank)
    nn.init.trunc_normal_(model.up.weight, generator=own)
    nn.init.xavier_uniform_(model.down.weight)
    model.down.bias.data.exponential_()
    with torch.no_grad():
        model.up.bias += torch.randn_like(model.up.bias)
    drawn += [state_of(model), whole(nn.functional.dropout(logits))]
    drawn.append(whole(torch.multinomial(logits.softmax(-1), 1)))
    return drawn, torch.rand((), device=device_type()).item()


def test_random_numbers_are_those_of_one_process_seeded_as_the_lowest_rank(pool, plan):
    drawn, next_numbers = zip(*pool.run(draw_again, plan), strict=True)
    expected, next_number = pool.run(draw_again, None)[0]
    assert_close(list(drawn), [expected] * 4)
    assert next_numbers[0] == next_number and len(set(next_numbers)) == 4


def write_parts(plan):
    model = model_for(plan)
    model.embedding.weight.data[3].zero_()
    model.up.weight.data[2:9, 1] = 5.0
    nn.init.constant_(model.up.bias[4:8], 2.0)
    model.up.weight[10].data.fill_(7.0)
    model.up.weight[11].detach()[1:3].fill_(8.0)
    with torch.no_grad():
        model.embedding.weight[1:][:5] *= 3
        model.embedding.weight.chunk(2)[1].neg_()
        torch.neg(model.up.weight[0], out=model.up.weight[1])
    with pytest.raises(RuntimeError, match="leaf Variable"):
        model.up.weight[0] = 1.0
    return state_of(model)


def test_a_write_to_a_part_that_spans_shards_is_kept(pool, plan):
    assert_close(pool.run(write_parts, plan), [write_parts(None)] * 4)


def save_and_load(plan):
    model, file = model_for(plan), io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert {type(tensor) for tensor in loaded.values()} == {DTensor}
    model.up.weight.data.zero_()
    model.load_state_dict(loaded)
    return model.up.weight.norm().item()


def test_a_rank_saves_plain_dtensors(pool, plan):
    expected = NET.model().up.weight.norm().item()
    assert pool.run(save_and_load, plan) == pytest.approx([expected] * 4)


def save_in_the_background(plan, folder):
    model = model_for(plan)
    on_cpu = dist.new_group(backend="gloo")
    saving = dcp.async_save(model.state_dict(), checkpoint_id=folder, process_group=on_cpu)
    for weight in model.parameters():
        weight.data.zero_()
    saving.result()
    dcp.load(model.state_dict(), checkpoint_id=folder)
    return state_of(model)


def test_a_checkpoint_may_be_saved_in_the_background(pool, plan, tmp_path):
    assert_close(pool.run(save_in_the_background, plan, tmp_path), [state_of(NET.model())] * 4)


def optimize(plan):
    model = model_for(plan)
    call(model)["loss"].backward()
    torch.optim.Adafactor(model.parameters(), lr=0.1).step()
    step = torch.optim.SGD([model.up.bias], lr=0.1, momentum=0.9).step
    (torch.compile(step, backend="aot_eager") if plan else step)()
    return state_of(model)


def test_adafactor_and_a_compiled_optimizer(pool, plan):
    assert_close(pool.run(optimize, plan), [optimize(None)] * 4)
