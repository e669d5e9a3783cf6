"""What a call does besides returning: a planned model does it too, or is refused."""

import functools
import itertools
import random
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from shardplan import FailedPreconditionError, InvalidArgumentError
from tests.client.bridge import zoo
from tests.client.bridge.kernels import assert_traced_faithfully
from tests.client.bridge.meshes import device_mesh
from tests.client.bridge.operators import Around
from tests.client.bridge.traces import trace
from tests.client.bridge.training import (
    assert_close,
    gradients_of,
    loss_of,
    parallel_model,
    plan_of,
    whole,
)

X = torch.linspace(-1, 1, 20).view(5, 4)
CAPTURED, MASKS = [], {}


def around(body, **attributes):
    model = Around(body)
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def _counts(self, x):
    self.step += 1
    return self.linear(x) * min(self.step // 100, 1)


def _starts_otherwise(self, x):
    scale, self.is_first = 2 if self.is_first else 1, False
    return self.linear(x) * scale


def _keeps(make):
    def body(self, x):
        if self.kept is None:
            self.kept = make(self, x)
        return self.linear(x) * self.kept

    return around(body, kept=None)


def _captures():
    model = around(lambda self, x: self.linear(x))
    model.linear.register_forward_hook(lambda _, args, y: CAPTURED.append(y))
    return model


def _seeds(self, x):
    torch.manual_seed(0)
    return x + torch.randn(4)


DRAWS = "draws from Python's or NumPy's"
FIRST_CALL = "changes model.kept in its first call"
REFUSED = {
    "counter": (lambda: around(_counts, step=0), "changes model.step in every call"),
    "flag": (lambda: around(_starts_otherwise, is_first=True), "model.is_first in its first call"),
    "kept batch": (lambda: _keeps(lambda _, x: x.mean(0)), FIRST_CALL),
    "kept weight": (lambda: _keeps(lambda self, _: self.linear.bias * 2), FIRST_CALL),
    "kept draw": (lambda: _keeps(lambda *_: torch.rand(4)), FIRST_CALL),
    "capturing hook": (_captures, r"changes len\(.*CAPTURED\) in every call"),
    "random": (lambda: around(lambda _, x: x * random.random()), DRAWS),
    "numpy": (lambda: around(lambda _, x: x * np.random.beta(1, 1)), DRAWS),
    "new generator": (lambda: around(lambda _, x: x * np.random.default_rng().random()), DRAWS),
    "own generator": (
        lambda: around(lambda self, x: x * self.rng.random(), rng=np.random.default_rng(0)),
        "changes the state of model.rng in every call",
    ),
    "own Random": (
        lambda: around(lambda self, x: x * self.draw(), draw=random.Random(0).random),
        "changes the state of model.draw",
    ),
    "iterator": (
        lambda: around(lambda self, x: x * next(self.rates), rates=itertools.count()),
        "reads the iterator model.rates",
    ),
    "lazy": (lambda: nn.LazyLinear(4), "weight has no shape yet"),
    "seed": (lambda: around(_seeds), "calls torch.manual_seed"),
    "reshaped argument": (lambda: around(lambda _, x: x.unsqueeze_(0)), r"reshapes args\[0\]"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_call_that_a_plan_would_not_repeat_is_refused(name):
    make, message = REFUSED[name]
    with pytest.raises(InvalidArgumentError, match=message):
        trace(make(), (X,), {}, training=True)
    assert not CAPTURED


@pytest.mark.parametrize(
    "body", [lambda _, batch: batch.pop("x"), lambda _, batch: batch.setdefault("y", batch["x"])]
)
def test_a_change_to_a_container_that_was_passed_is_refused(body):
    with pytest.raises(InvalidArgumentError, match=r"removes or reshapes args\[0\]\['[xy]'\]"):
        trace(Around(body), ({"x": X},), {}, training=True)


@functools.cache
def _ramp(size):
    return torch.arange(size) / size


def test_caches_are_no_state_and_are_left_without_stand_ins(client):
    def body(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), x.new_ones(len(x), 1).cumsum(0) * self.rates
        if len(x) not in MASKS:
            MASKS[len(x)] = torch.ones(len(x), 4).tril()
        return (self.linear(self.norm(x)) * self.table * MASKS[len(x)] + _ramp(4)).square().sum()

    model = around(body, length=0, table=None, norm=nn.BatchNorm1d(4))
    model.register_buffer("rates", torch.rand(4))
    assert_traced_faithfully(client, model, (X,))
    assert not isinstance(_ramp(4), FakeTensor) and not isinstance(MASKS[5], FakeTensor)


def test_another_thread_may_draw_meanwhile():
    def body(self, x):
        loader = threading.Thread(target=lambda: (random.random(), np.random.rand()))
        loader.start()
        loader.join()
        return self.linear(x)

    plain = trace(Around(lambda self, x: self.linear(x)), (X,), {}, training=True)
    assert trace(Around(body), (X,), {}, training=True).digest == plain.digest


class Scratching(nn.Module):
    """Keeps things between the parts of a call, in all the usual places."""

    def __init__(self):
        super().__init__()
        self.recurrent, self.linear = nn.GRU(8, 8), nn.Linear(8, 8)
        self.aux, self.by_name, self.in_order = 0, {}, []
        self.linear.register_forward_hook(lambda _, args, y: self.by_name.update(linear=y))

    def forward(self, x):
        self.aux, self.device, self.criterion = 0, x.device, nn.MSELoss()
        self.in_order.clear()
        self.in_order.append(self.linear(self.recurrent(x)[0]))
        self.aux += self.by_name["linear"].abs().mean()
        return self.criterion(self.in_order[0], x) + self.aux


def two_rows():
    return (torch.randn(2, 8),), {}


SCRATCHING = zoo.Case(Scratching, two_rows)


def scratch(plan):
    model = SCRATCHING.model() if plan is None else parallel_model(SCRATCHING, plan)
    losses = [loss_of(model.train(step != 3), SCRATCHING, step).item() for step in range(4)]
    if plan is not None:
        assert model.device.type == device_mesh((4,)).device_type
        for kept in (model.aux, model.by_name["linear"], model.in_order[0]):
            with pytest.raises(FailedPreconditionError, match="is assigned while the model runs"):
                torch.ones(()) + kept
    return losses


def test_scratch_state_is_followed_and_cannot_be_read_afterwards(client, pool):
    plan = plan_of(client, SCRATCHING, (4,))
    assert_close(pool.run(scratch, plan), [scratch(None)] * 4)


class Relabelling(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.penalty = nn.Linear(8, 8), 0.0

    def forward(self, x, labels):
        x /= 4
        labels[labels == 3] = -100
        hidden = self.linear(x)
        self.penalty, self.rows = hidden.square().mean(), len(x)
        return nn.functional.cross_entropy(hidden, labels)


def relabelled():
    return (torch.randn(16, 8), torch.arange(16) % 8), {}


RELABELLING = zoo.Case(Relabelling, relabelled)


def call_twice(model, x, labels):
    for _ in range(2):
        model(x, labels).backward()
    return whole(x), whole(labels), gradients_of(model), model.rows


def change_arguments(plan):
    model, ((x, labels), _) = parallel_model(RELABELLING, plan), RELABELLING.batch()
    plain = call_twice(model, x.clone(), labels.clone())
    model.zero_grad()
    cut = distribute_tensor(x, device_mesh((2, 2)), [Replicate(), Shard(0)])
    distributed = call_twice(model, cut, labels.clone())

    model.penalty = 0.0  # As a loop does that sums it up.
    loss = model(x, labels)
    for use in (lambda: loss + model.penalty, lambda: 0.1 * model.penalty, model.penalty.__float__):
        with pytest.raises(FailedPreconditionError, match=r"model.penalty: is assigned while"):
            use()
    both = torch.zeros(16 * 10)
    with pytest.raises(InvalidArgumentError, match=r"(x|labels): shares memory with"):
        model(both[:128].view(16, 8), both[128:].view(torch.int64))
    dist.barrier()
    return plain, distributed


def test_arguments_and_attributes_change_as_in_one_process(client, pool):
    model, args, _ = RELABELLING.build()
    expected = call_twice(model, *args)
    plan = plan_of(client, RELABELLING, (2, 2), pins={"x": [0, 1], "labels": [[0, 1]]})
    assert_close(pool.run(change_arguments, plan), [(expected, expected)] * 4)
