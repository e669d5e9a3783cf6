"""A model that changes after it was traced gives one process's result, or an error on all ranks."""

import argparse
import contextlib
import re
import threading
import types

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.flop_counter import FlopCounterMode

from shardplan import FailedPreconditionError, InvalidArgumentError
from shardplan.torch import _captures
from shardplan.torch._runtime.guards import Guards
from shardplan.torch._tracing.snapshot import Snapshot
from tests.client.bridge import meshes, zoo
from tests.client.bridge.meshes import device_mesh, device_type
from tests.client.bridge.traces import trace
from tests.client.bridge.training import (
    assert_close,
    gradients_of,
    loss_of,
    parallel_model,
    plan_of,
)

X = torch.linspace(-1, 1, 32).view(8, 4)
TEMPERATURE = 1.0
FLAGS = argparse.Namespace(rate=1.0, step=0)
step = 0  # A script's own variable, which has the name of an attribute.


def _rate():
    return FLAGS.rate


SWITCH = threading.local()
MARGIN = 1.0


class _Built:
    def __call__(self):
        from tests.client.bridge import meshes

        return MARGIN * getattr(SWITCH, "rate", 1) * len(meshes.device_type.__name__)


class _Slotted:
    __slots__ = ("rate",)


class Reader(nn.Module):
    """Reads one number in each of the ways that models do."""

    shared = 1.0
    by_class = 1.0

    def __init__(self):
        super().__init__()
        self.linear, self.dropout, self.activation = nn.Linear(4, 4), nn.Dropout(0.1), nn.Tanh()
        self.options = {"weights": [1.0, 1.0]}
        self.namespace, self.slotted = types.SimpleNamespace(rate=1.0), _Slotted()
        self.slotted.rate = self.scale_2 = self.step = self._hidden = self.unread = 1.0
        self.tensor, self.array = torch.ones(4), np.ones(2)
        self.teachers, self.large = [nn.Linear(4, 4).requires_grad_(False)], torch.ones(512, 512)
        enclosed = 1.0

        def enclose(value):
            nonlocal enclosed
            enclosed = value

        self.enclosed, self.enclose = lambda: enclosed, enclose

    @property
    def hidden(self):
        return self._hidden

    def forward(self, x):
        numbers = [
            *(self.shared, type(self).by_class, self.hidden, self.step, self.enclosed()),
            *(self.namespace.rate, self.slotted.rate, float(self.array[0]), TEMPERATURE, _rate()),
            *(getattr(self, f"scale_{x.ndim}"), getattr(self, "optional", 1)),
            *self.options["weights"],
            *(_Built()(), self.teachers[0](x), self.large.sum()),
        ]
        return (self.activation(self.dropout(self.linear(x))) * self.tensor * sum(numbers)).sum()


def guards_of(model, *args, **kwargs):
    traced = trace(model, args, kwargs, training=True)
    return Guards(traced, True, lambda reads: Snapshot(reads, model, ()))


def test_every_way_to_change_what_was_read_is_seen_and_named(monkeypatch):
    model = Reader()
    reads = trace(model, (X,), {}, training=True)
    put = monkeypatch.setattr
    for change, message in [
        (lambda: put(model.dropout, "p", 0.2), "model.dropout.p was 0.1, and is 0.2"),
        (lambda: put(model, "step", 1), "model.step was 1.0, and is 1"),
        (lambda: put(model, "shared", 2.0), "model.shared was unset, and is 2.0"),
        (lambda: put(Reader, "shared", 2.0), "Reader.shared was 1.0"),
        (lambda: put(Reader, "by_class", 2.0), "Reader.by_class was 1.0"),
        (lambda: put(model, "_hidden", 2.0), "model._hidden was"),
        (lambda: put(model, "scale_2", 2.0), "model.scale_2 was"),
        (lambda: put(model, "optional", 2, raising=False), "model.optional was unset"),
        (lambda: model.options["weights"].append(1), "len(model.options['weights']) was 2"),
        (lambda: model.options["weights"].__setitem__(0, 2), "model.options['weights'][0] was"),
        (lambda: model.options["weights"].clear(), "len(model.options['weights']) was 3"),
        (lambda: put(model.namespace, "rate", 2.0), "model.namespace.rate was"),
        (lambda: put(model.slotted, "rate", 2.0), "model.slotted.rate was"),
        (lambda: model.tensor.data.mul_(2), "checksum of model.tensor was"),
        (lambda: model.large.data[3, 3].zero_(), "checksum of model.large was"),
        (lambda: monkeypatch.setenv("RATE", "2"), "os.environ was"),
        (lambda: model.teachers[0].weight.data.mul_(2), "checksum of model.teachers[0].weight"),
        (lambda: monkeypatch.setitem(globals(), "MARGIN", 2.0), "MARGIN was 1.0"),
        (lambda: put(SWITCH, "rate", 2, raising=False), "SWITCH was (), and is ('rate',)"),
        (lambda: put(meshes, "device_type", print), "meshes.device_type was the function"),
        (lambda: model.array.fill(2), "state of model.array was"),
        (lambda: model.enclose(2.0), "enclosed in model.enclosed was"),
        (lambda: monkeypatch.setitem(globals(), "TEMPERATURE", 2.0), "TEMPERATURE was 1.0"),
        (lambda: put(FLAGS, "rate", 2.0), "FLAGS.rate was 1.0"),
        (lambda: put(model, "activation", nn.ReLU()), "model.activation was a Tanh, and is a ReLU"),
        (lambda: put(model.linear, "forward", torch.sin), "model.linear.forward was unset"),
        (lambda: put(nn.Dropout, "forward", lambda _, x: x), "Dropout.forward was the function"),
        (lambda: model.linear.register_forward_pre_hook(print), "linear._forward_pre_hooks was"),
        (lambda: model.linear.register_full_backward_hook(print), "linear._backward_hooks was"),
        (lambda: model.linear.bias.requires_grad_(False), "linear.bias.requires_grad was True"),
        (lambda: put(model.linear, "bias", None), "model.linear.bias was float32 [4], and is None"),
    ]:
        guards = Guards(reads, True, lambda reads: Snapshot(reads, model, ()))
        assert guards.hold_plainly(), message
        change()
        assert not guards.hold_plainly() and not guards.hold(), message
        assert message in "; ".join(guards.changes())


def test_what_was_not_read_or_stays_equal_costs_no_trace(monkeypatch):
    model = Reader()
    guards = guards_of(model, X)
    model.unread, model.new = 2.0, 2.0
    monkeypatch.setattr(FLAGS, "step", 7)
    monkeypatch.setitem(globals(), "step", 7)
    with torch.no_grad():
        assert guards.hold_plainly()
    model.options, model.tensor = {"weights": [1.0, 1.0]}, torch.ones(4)
    assert not guards.hold_plainly() and guards.hold() and guards.hold_plainly()
    model.options["weights"][1] = 2.0
    assert not guards.hold_plainly()


def test_a_config_is_guarded_under_every_name_of_a_value():
    model, _, batch = zoo.CASES["gpt2"].build()
    model.register_forward_hook(lambda self, _, out: out.loss * self.config.num_hidden_layers)
    guards = guards_of(model, **batch)
    model.config.architectures = ["As save_pretrained sets it"]
    assert guards.hold_plainly()
    model.config.n_layer = 2
    assert guards.changes() == ["model.config.n_layer was 1, and is 2"]


def lora():
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    return peft.get_peft_model(zoo.Mlp(), config)


LORA = zoo.Case(lora, zoo.CASES["mlp"].make_batch)


def switch_the_adapter(plan):
    model = parallel_model(LORA, plan)
    before = loss_of(model, LORA).item()
    with (
        pytest.raises(FailedPreconditionError, match="_disable_adapters was False, and is True"),
        torch.no_grad(),
        model.disable_adapter(),
    ):
        loss_of(model, LORA)
    after = loss_of(model, LORA).item()
    model.merge_adapter()
    with pytest.raises(FailedPreconditionError, match=r"merged_adapters\) was 0, and is 1"):
        loss_of(model, LORA)
    model.unmerge_adapter()
    return before, after, loss_of(model, LORA).item()


def test_an_adapter_that_is_switched_off_or_merged(client, pool):
    expected = pytest.approx([loss_of(LORA.model(), LORA).item()] * 3)
    plan = plan_of(client, LORA, (2, 2), pins={"*.weight": None})
    assert pool.run(switch_the_adapter, plan) == [expected] * 4


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(8, 8), nn.Linear(8, 8), nn.Dropout(0.0)
        self.temperature, self.step = torch.ones(8), 0

    def forward(self, x):
        hidden = self.dropout(self.up(x) / self.temperature)
        if self.step >= 100 or not torch.is_grad_enabled():
            hidden = hidden.tanh()
        return self.down(hidden).square().mean()


def square():
    return (torch.randn(8, 8),), {}


TEMPERED = zoo.Case(Tempered, square)


@pytest.fixture(scope="module")
def plan(client):
    return plan_of(client, TEMPERED, (2, 2), pins={"x": [0, None]})


def change_within_the_plan(plan):
    model = TEMPERED.model() if plan is None else parallel_model(TEMPERED, plan)
    losses = []
    for change in (lambda: model.temperature.mul_(2), lambda: setattr(model, "step", 1)):
        change()
        losses.append(loss_of(model, TEMPERED))
        losses[-1].backward()
    with torch.no_grad():
        losses.append(loss_of(model, TEMPERED))
    with pytest.MonkeyPatch.context() as patch, FlopCounterMode(display=False):
        patch.delattr(_captures, "Capture")  # These states have been met.
        with torch.no_grad():
            losses.append(loss_of(model, TEMPERED))
        losses.append(loss_of(model, TEMPERED))
    for model.step in range(2, 5):
        losses.append(loss_of(model, TEMPERED))
    return [loss.item() for loss in losses], gradients_of(model)


def test_a_change_that_gives_a_planned_graph_is_followed(pool, plan):
    assert_close(pool.run(change_within_the_plan, plan), [change_within_the_plan(None)] * 4)


@contextlib.contextmanager
def changed(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, before)


def change_beyond_the_plan(plan):
    model, alone = parallel_model(TEMPERED, plan), TEMPERED.model()
    other = nn.Linear(8, 8)
    other.weight, other.bias = model.down.weight, model.down.bias
    globally = nn.modules.module.register_module_forward_hook
    for change, message in [
        (lambda: changed(model.dropout, "p", 0.5), "model.dropout.p was 0.0, and is 0.5"),
        (lambda: changed(model, "step", 200), "model.step was 0"),  # Planned only for eval().
        (lambda: changed(model, "up", other), "its up.weight was added, removed, tied"),
        (lambda: model.up.register_forward_hook(lambda *x: -x[2]), "up._forward_hooks was"),
        (lambda: model.up.register_full_backward_hook(print), "has a backward hook"),
        (lambda: globally(lambda *_: None), "global module hook"),
        (lambda: torch.autocast(device_type()), "is called under autocast"),
    ]:
        with change(), pytest.raises(FailedPreconditionError, match=message):
            loss_of(model, TEMPERED).backward()
        assert_close(loss_of(model, TEMPERED), loss_of(alone, TEMPERED))


def test_a_change_that_does_not_is_named_and_can_be_undone(pool, plan):
    pool.run(change_beyond_the_plan, plan)


def change_on_one_rank(plan):
    model, ((x,), _) = parallel_model(TEMPERED, plan), TEMPERED.batch()
    for change, message in [
        (lambda: changed(model.dropout, "p", 0.5), "model.dropout.p was 0.0"),
        (lambda: changed(model, "step", 200), "On rank 2, model.step was 0, and is 200"),
        (lambda: changed(model, "temperature", torch.zeros(8)), "On rank 2, the checksum of"),
        (torch.no_grad, "rank 0 has 'gradients on.* rank 2 has 'gradients off"),
        (lambda: torch.autocast(device_type()), "rank 2 has 'gradients on, under autocast"),
    ]:
        with (
            change() if dist.get_rank() == 2 else contextlib.nullcontext(),
            pytest.raises(FailedPreconditionError, match=message),
        ):
            model(x)
    with pytest.raises(
        (InvalidArgumentError, FailedPreconditionError), match=r"x: got float32 \[4"
    ):
        model(x[:4] if dist.get_rank() == 2 else x)
    model.step = dist.get_rank()  # It changes no graph.
    model(x).backward()


def test_a_change_on_one_rank_raises_on_all(pool, plan):
    pool.run(change_on_one_rank, plan)


def let_batches_drift(plan):
    model, rank = parallel_model(TEMPERED, plan), dist.get_rank()
    torch.manual_seed(0)
    model(torch.randn(8, 8)).backward()
    if rank == 0:
        torch.rand(1)
    swapped = torch.eye(8)[[1, 0, *range(2, 8)]]  # All its rows have the same sum.

    def parts(rows):
        own = torch.full((4, 8), float(rows), device=device_type())
        return DTensor.from_local(own, device_mesh((2, 2)), [Shard(0), Replicate()])

    for batch, ranks in [
        (torch.randn(8, 8), "rank 0 and rank 1"),
        (swapped if rank == 3 else torch.eye(8), "rank 0 and rank 3"),
        (parts([0, 0, 1, 2][rank]), "rank 2 and rank 3"),
    ]:
        with pytest.raises(InvalidArgumentError, match=re.escape(f"x: differs between {ranks}")):
            model(batch)
    model(parts(rank // 2)).backward()


def test_batches_are_compared_in_every_call(pool, plan):
    pool.run(let_batches_drift, plan)
