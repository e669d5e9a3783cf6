"""Each mistake gets an error that names it, on every rank, and never a hang or a wrong number."""

import dataclasses
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardplan import FailedPreconditionError, InvalidArgumentError, Mesh, Plan
from shardplan.torch import parallelize
from shardplan.torch._runtime.collectives import Group
from tests.client.bridge import zoo
from tests.client.bridge.meshes import device_mesh
from tests.client.bridge.training import assert_close, parallel_model, plan_of


class Scaled(nn.Module):
    def __init__(self, width=8, activation=nn.Tanh):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, width), activation(), nn.Dropout(), nn.Dropout())

    def forward(self, x, scale=2.0, mask=None):
        hidden = self.layers(x) * scale
        return {"loss": hidden.sum(), "hidden": hidden}


def square():
    return (torch.randn(8, 8),), {}


SCALED = zoo.Case(Scaled, square)


@pytest.fixture(scope="module")
def plan(client):
    return plan_of(client, SCALED, (2, 2))


def call_wrongly(plan):
    model, ((x,), _) = parallel_model(SCALED, plan), SCALED.batch()
    for args, kwargs, message in [
        ([x[:4]], {}, r"x: got float32 \[4, 8\], but the plan is for float32 \[8, 8\]"),
        ([x.double()], {}, r"x: got float64 \[8, 8\]"),
        ([x, 3.0], {}, r"scale: got 3.0, but the plan is for 2.0"),
        ([x], {"mask": x}, r"mask: got float32 \[8, 8\], but the plan is for None"),
        ([[x]], {}, "x: got no such argument"),
        ([], {}, "missing a required argument: 'x'"),
        ([x], {"scales": 2.0}, "unexpected keyword argument 'scales'"),
        ([x.flip(0) if dist.get_rank() == 3 else x], {}, "x: differs between rank 0 and rank 3"),
        ([x.to("meta")], {}, "x: got a meta tensor"),
        ([x.clone().requires_grad_()], {}, "x: requires a gradient"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            model(*args, **kwargs)
    model(x, mask=None, scale=2.0)["loss"].backward()


def test_another_call_than_the_planned_one(pool, plan):
    pool.run(call_wrongly, plan)


def differentiate_wrongly(plan):
    model, ((x,), _) = parallel_model(SCALED, plan), SCALED.batch()
    returned = model(x)
    with pytest.raises(
        FailedPreconditionError, match=r"for \['loss', 'hidden'\], for which there is no"
    ):
        (returned["loss"] + returned["hidden"].full_tensor().sum()).backward()
    with pytest.raises(FailedPreconditionError, match="create_graph"):
        torch.autograd.grad(model(x)["loss"], list(model.parameters()), create_graph=True)

    loss = model(x)["loss"]
    loss.backward(retain_graph=True)
    with pytest.raises(FailedPreconditionError, match="called twice"):
        loss.backward()

    loss = model(x)["loss"]
    torch.optim.SGD(model.parameters(), foreach=False).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    with pytest.raises(FailedPreconditionError, match=r"for \['loss'\], for which there is no"):
        model.eval()(x)["loss"].backward()


def test_another_backward_pass_than_the_planned_one(pool, plan):
    pool.run(differentiate_wrongly, plan)


def change_afterwards(plan):
    model, ((x,), _) = parallel_model(SCALED, plan), SCALED.batch()
    with pytest.raises(InvalidArgumentError, match="distributed already"):
        parallelize(model, plan, device_mesh((2, 2)))
    with pytest.raises(TypeError, match="use its state_dict"):
        pickle.dumps(model)

    model.layers[2].eval()
    with pytest.raises(FailedPreconditionError, match=r"not planned: model.layers.2.training was"):
        model(x)
    model.train().layers[0].bias.requires_grad_(False)
    with pytest.raises(FailedPreconditionError, match=r"layers.0.bias: has requires_grad=False"):
        model(x)
    model.layers[0].weight = nn.Parameter(torch.randn(8, 8))
    with pytest.raises(FailedPreconditionError, match=r"layers.0.weight: is now .* not distrib"):
        model(x)


def test_a_model_that_is_changed_afterwards(pool, plan):
    pool.run(change_afterwards, plan)


def step_an_early_optimizer(plan):
    model, args, _ = SCALED.build()
    early = torch.optim.SGD(model.parameters())
    parallelize(model, plan, device_mesh((2, 2)))(*args)["loss"].backward()
    with pytest.raises(FailedPreconditionError, match=r"holds 'layers.0.weight' as it was before"):
        early.step()
    torch.optim.SGD(model.parameters()).step()


def test_an_optimizer_that_was_made_too_early(pool, plan):
    pool.run(step_an_early_optimizer, plan)


def parallelize_wrongly(plan):
    mesh = device_mesh((2, 2))
    named_plan = dataclasses.replace(plan, mesh=Mesh.named(dp=2, tp=2))
    swapped = DeviceMesh(mesh.device_type, mesh.mesh, mesh_dim_names=("tp", "dp"))
    masked = Scaled()
    masked.layers[0].bias.register_hook(torch.zeros_like)
    for arguments, message in [
        ((masked, plan, mesh), "'layers.0.bias' has a gradient hook"),
        ((Scaled(), plan, device_mesh((4,))), r"has shape \(4,\), but the plan is for \(2, 2\)"),
        ((Scaled(), named_plan, swapped), r"has dims \('tp', 'dp'\)"),
        ((Scaled(), plan, (2, 2)), "device_mesh: got .*, expected a DeviceMesh"),
        ((Scaled(), Plan(plan.mesh, plan.response), mesh), "plan: got <Plan"),
        ((Scaled(width=4), plan, mesh), r"'layers.0.weight' is float32 \[4, 8\], but the plan"),
        ((Scaled().bfloat16(), plan, mesh), "'layers.0.weight' is bfloat16"),
        ((Scaled().requires_grad_(False), plan, mesh), "has requires_grad=False"),
        ((Scaled(activation=nn.PReLU), plan, mesh), "has 'layers.1.weight', which the planned"),
        ((Scaled(activation=nn.ReLU), plan, mesh), "its relu .* differs from the plan's tanh"),
        ((nn.Linear(8, 8), plan, mesh), "lacks the planned parameter 'layers.0.weight'"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            parallelize(*arguments)


def test_another_model_or_mesh_than_the_planned_one(pool, plan):
    pool.run(parallelize_wrongly, plan)


def disagree(plan, other_plan):
    is_odd_one, mesh = dist.get_rank() == 2, device_mesh((2, 2))
    message = f"rank 0 has '{plan.fingerprint}', but rank 2 has '{other_plan.fingerprint}'"
    with pytest.raises(FailedPreconditionError, match=message):
        parallelize(Scaled(), other_plan if is_odd_one else plan, mesh)
    if is_odd_one:
        with pytest.raises(InvalidArgumentError, match="its relu"):
            parallelize(Scaled(activation=nn.ReLU), plan, mesh)
    else:
        with pytest.raises(FailedPreconditionError, match=r"rank 2 failed with .* its relu"):
            parallelize(Scaled(), plan, mesh)


def test_ranks_that_disagree_all_raise(client, pool, plan):
    pool.run(disagree, plan, plan_of(client, SCALED, (4,)))


def outlive_a_process_group():
    group = Group(dist.new_group(), [(0,)], (0,), torch.device("cpu"))
    dist.destroy_process_group(group.handle)
    with pytest.raises(FailedPreconditionError, match="process groups have been destroyed"):
        group.all_reduce(torch.ones(1), "sum")


def test_a_destroyed_process_group_is_not_kept_alive(pool):
    """Its threads would still be running when the interpreter exits."""
    pool.run(outlive_a_process_group)


def hooked():
    model = Scaled()
    model.layers = model.layers[:2]
    model.register_forward_pre_hook(lambda _, args: (args[0] + 1,))
    return model


HOOKED = zoo.Case(hooked, square)


def call_hooked(plan):
    model, (args, _) = parallel_model(HOOKED, plan), HOOKED.batch()
    return model(*args)["loss"].detach(), model.eval()(*args)["loss"].detach()


def test_a_hook_of_the_model_itself_counts_once(client, pool):
    model, args, _ = HOOKED.build()
    expected = model(*args)["loss"].detach()
    assert_close(pool.run(call_hooked, plan_of(client, HOOKED, (2, 2))), [(expected,) * 2] * 4)
