"""Which traces a plan runs, and what it says of the others."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import dropout

import shardplan.torch
from shardplan import FailedPreconditionError, InvalidArgumentError
from shardplan.torch._matching import Mismatch, match
from tests.client.bridge import zoo
from tests.client.bridge.meshes import device_mesh
from tests.client.bridge.release import models
from tests.client.bridge.traces import trace
from tests.client.bridge.training import assert_close, loss_of, plan_of

X = torch.ones(4, 4)


class Two(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.body = nn.Parameter(X.clone()), nn.Parameter(X.clone()), body

    def forward(self, x):
        return self.body(self.a, self.b, x)


def matched(client, planned, given, **options):
    plan = shardplan.torch.plan(client, Two(planned), X, mesh=2, training=True, **options)
    return match(plan, trace(Two(given), (X,), {}, training=True))


def shared_mask(a, b, x):
    dropped = dropout(x)
    return (a * dropped + b * dropped).sum()


def own_masks(a, b, x):
    return (a * dropout(x) + b * dropout(x)).sum()


def shared_constant(a, b, x):
    return (a * torch.arange(4.0) + b * torch.arange(4.0)).sum()


def own_constants(a, b, x):
    return (a * torch.arange(4.0) + b * torch.arange(1.0, 5)).sum()


DIFFERENCES = {
    "the first of two ops": (
        lambda a, b, x: a.sin().exp().sum(),
        lambda a, b, x: a.cos().log().sum(),
        r"its cos of \['a'\] differs from the plan's sin of \['a'\]",
    ),
    "an attribute": (
        lambda a, b, x: a.softmax(0).sum(),
        lambda a, b, x: a.softmax(1).sum(),
        "with {'axis': 1} differs from the plan's softmax .* with {'axis': 0}",
    ),
    "a bias, which a partial sum cannot take": (
        lambda a, b, x: (a * 2).sum(),
        lambda a, b, x: (a + 2).sum(),
        "its scale .*'bias': 2",
    ),
    "which parameter is which": (
        lambda a, b, x: (a @ b).sum(),
        lambda a, b, x: (b @ a).sum(),
        r"its matmul of \['b', 'a'\]",
    ),
    "a dtype": (
        lambda a, b, x: a.double().sum(),
        lambda a, b, x: a.half().sum(),
        "its cast .*float16",
    ),
    "a constant's shape": (
        lambda a, b, x: (a * torch.arange(4.0)).sum(),
        lambda a, b, x: (a * torch.arange(1.0)).sum(),
        r"it reads 'arange' as float32 \[1\]",
    ),
    "where gradients flow": (
        lambda a, b, x: (a * b).sum(),
        lambda a, b, x: (a * b.detach()).sum(),
        "its stop_gradient",
    ),
    "the loss": (
        lambda a, b, x: (a.sum(), b.sum()),
        lambda a, b, x: (b.sum(), a.sum()),
        "its loss is",
    ),
    "an output less": (
        lambda a, b, x: (a.sum(), b.sin()),
        lambda a, b, x: a.sum(),
        "it has 1 outputs, but the plan has 2",
    ),
    "another output": (
        lambda a, b, x: (a.sin().cos().sum(), a.sin()),
        lambda a, b, x: (a.sin().cos().sum(), a.sin().cos()),
        "it has 'cos' where the plan has 'sin'",
    ),
    "one draw for two": (own_masks, shared_mask, "ops do not pair off"),
    "two draws for one": (shared_mask, own_masks, "where the plan has"),
    "one constant for two": (own_constants, shared_constant, "inputs do not pair off"),
    "two constants for one": (shared_constant, own_constants, "where the plan has"),
}


@pytest.mark.parametrize("why", DIFFERENCES)
def test_a_difference_is_named(client, why):
    planned, given, message = DIFFERENCES[why]
    with pytest.raises(Mismatch, match=message):
        matched(client, planned, given)


def test_an_output_that_is_written_to_an_argument_must_be_whole(client):
    options = {"pins": {"x": [0, None]}, "cluster": zoo.slow_cluster([2])}
    with pytest.raises(Mismatch, match="whole, but the plan cuts"):
        matched(
            client,
            lambda a, b, x: (a.sum(), x * 2),
            lambda a, b, x: (x.mul_(2), a.sum())[1],
            **options,
        )


def test_twins_are_told_apart_by_their_readers(client):
    def swapped(a, b, x):
        second, first = dropout(x), dropout(x)
        return (a * first + b * second).sum()

    found = matched(client, own_masks, swapped)
    dropouts = [at for at, node in enumerate(found.plan.nodes) if node.op == "dropout"]
    assert [found.nodes[at] for at in dropouts] == [1, 0]


def test_replicated_ops_may_come_in_any_order(client):
    def planned(a, b, x):
        return (a.kthvalue(1).values * b.median(0).values).sum()

    def swapped(a, b, x):
        median = b.median(0).values
        return (a.kthvalue(1).values * median).sum()

    plan = shardplan.torch.plan(
        client, Two(planned), X, mesh=2, training=True, replicate_unsupported=True
    )
    found = match(plan, trace(Two(swapped), (X,), {}, plan.options, training=True))
    assert [node.op.endswith(f"#{at}") for at, node in enumerate(plan.nodes[:2])] == [True, True]
    assert (found.nodes[0], found.nodes[1]) == (1, 0)


class Clamped(zoo.Mlp):
    """Only a kernel knows of the limit."""

    def __init__(self, limit=1.0):
        super().__init__(dropout=0.1)
        self.limit = limit

    def forward(self, x, labels):
        return super().forward(x.clamp(max=self.limit), labels)


CLAMPED = dataclasses.replace(zoo.CASES["mlp"], make_model=Clamped)


def use_other_limits(plan):
    mesh = device_mesh((2, 2))
    with pytest.raises(FailedPreconditionError, match="differ in their traces of the model"):
        shardplan.torch.parallelize(Clamped(limit=dist.get_rank()), plan, mesh)
    torch.manual_seed(0)
    model = shardplan.torch.parallelize(Clamped(limit=0.0), plan, mesh)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model.layers[2], "p", 0.5)
        with pytest.raises(FailedPreconditionError, match=r"not planned: .*p was"):
            loss_of(model, CLAMPED)
    losses = [loss_of(model.eval(), CLAMPED).item()]
    model.limit = 0.5
    return [*losses, loss_of(model, CLAMPED).item()]


def test_what_only_kernels_know_is_the_models_but_all_ranks_must_agree(client, pool):
    model = CLAMPED.model().eval()
    expected = [loss_of(model, CLAMPED).item() for model.limit in (0.0, 0.5)]
    losses = pool.run(use_other_limits, plan_of(client, CLAMPED, (2, 2)))
    assert_close(losses, [expected] * 4)


def sum_along_the_cut_dim(path):
    model = models.Custom()
    model.dim = 0
    with pytest.raises(InvalidArgumentError, match=r"calls RunningSum\(_, 0\) on \[\[8, 8\]\]"):
        shardplan.torch.parallelize(model, shardplan.torch.load_plan(path), device_mesh((2, 2)))


def test_a_custom_rule_holds_only_for_the_calls_that_were_planned(client, pool, tmp_path):
    plan = plan_of(client, models.CASES["custom"], (2, 2), **models.OPTIONS["custom"])
    plan.save(tmp_path / "plan.json")
    pool.run(sum_along_the_cut_dim, tmp_path / "plan.json")
