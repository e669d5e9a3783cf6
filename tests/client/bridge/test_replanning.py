"""A call that was not planned is planned when it comes, and gives one process's result."""

import contextlib
import copy
import gc
import logging
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import shardplan.torch
from shardplan import FailedPreconditionError, InvalidArgumentError
from shardplan.torch import _captures, _progress, load_plan, parallelize
from shardplan.torch._runtime import variants
from tests.client.bridge import zoo
from tests.client.bridge.meshes import device_mesh, device_type
from tests.client.bridge.training import (
    assert_close,
    client_of,
    plan_of,
    planned_on_ranks,
    take_gradients,
    whole,
)


class Tower(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.dropout, self.temperature, self.checkpoints = nn.Dropout(dropout), 1.0, False

    def forward(self, x, labels=None, scale=1.0):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x)
            x = self.dropout(x.tanh())
        logits = x * scale / self.temperature
        if labels is None:
            return {"logits": logits}
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


def rows(count=8):
    generator = torch.Generator().manual_seed(count)
    x = torch.randn(count, 8, generator=generator)
    return x, torch.randint(8, (count,), generator=generator)


TOWER = zoo.Case(Tower, lambda: (rows(), {}))


def step(model, count=8, **kwargs):
    loss = model(*rows(count), **kwargs)["loss"]
    loss.backward()
    return whole(loss), take_gradients(model)


def counting_traces():
    return mock.patch.object(_captures, "Capture", wraps=_captures.Capture)


def change_everything(address, options):
    model, _ = planned_on_ranks(address, *TOWER.build(), **options)
    stored = [(x, getattr(x, "placements", None)) for x in model.parameters()]
    seen = [step(model), step(model, 12), step(model, 3), step(model, 1), step(model, scale=2.0)]
    model.temperature = 0.5
    seen.append(step(model))
    model.layers[0].requires_grad_(False)
    seen.append(step(model))
    model.requires_grad_(True).checkpoints = True
    seen.append(step(model))
    with model.layers[0].register_forward_hook(lambda _, __, out: out * 3):
        seen.append(step(model))
    with torch.no_grad():
        seen.append(whole(model.eval()(rows(5)[0])["logits"]))
    model.train()
    with model.no_sync() if address else contextlib.nullcontext():
        for count in (8, 12):
            model(*rows(count))["loss"].backward()
    seen.append(step(model, 3))
    now = [(x, getattr(x, "placements", None)) for x in model.parameters()]
    assert all(x is y and was == placed for (x, was), (y, placed) in zip(stored, now, strict=True))
    return seen


@pytest.mark.parametrize(
    "options",
    [{"pins": {"*.weight": [0, 1]}}, {"microbatches": 2, "pipeline": 0}],
    ids=["cut", "stages"],
)
def test_other_calls_and_states(pool, server_address, options):
    expected = change_everything(None, {})
    assert_close(pool.run(change_everything, server_address, options), [expected] * 4)


def thaw_under_autocast(address):
    model = TOWER.model()
    model.layers[0].requires_grad_(False)
    device = device_type() if address else "cpu"
    with torch.autocast(device, torch.bfloat16):
        model, _ = planned_on_ranks(address, model, rows(), {})
        model.requires_grad_(True)
        narrow = step(model)
    assert all(x.dtype == torch.float32 for x in narrow[1].values())
    return narrow, step(model)


def test_thawed_layers_and_another_autocast(pool, server_address):
    narrow, wide = thaw_under_autocast(None)
    for got_narrow, got_wide in pool.run(thaw_under_autocast, server_address):
        torch.testing.assert_close(got_narrow, narrow, rtol=0.05, atol=0.01)
        assert_close(got_wide, wide)


def save_and_load(address, path):
    mesh, is_first = device_mesh((2, 2)), dist.get_rank() == 0
    with shardplan.Client(address) as own:
        if is_first:
            shardplan.torch.plan(own, *TOWER.build(), mesh=mesh, training=True).save(path)
        dist.barrier()
        plan = load_plan(path)
        model = parallelize(TOWER.model(), plan, mesh, client=own if dist.get_rank() == 1 else None)
        step(model, 12)
    with pytest.raises(InvalidArgumentError, match=r"x: got float32 \[4, 8\], but the plan is for"):
        step(model, 4)
    if dist.get_rank() == 3:
        plan.save(path)
    dist.barrier()
    return step(parallelize(TOWER.model(), load_plan(path), mesh), 12)


def test_a_saved_plan_has_the_variants_that_one_ranks_client_made(pool, server_address, tmp_path):
    runs = pool.run(save_and_load, server_address, tmp_path / "plan.json")
    assert_close(runs, [step(TOWER.model(), 12)] * 4)


def count_traces(address, folder):
    with counting_traces() as traces, mock.patch.object(variants, "_MOST_ENTRIES", 3):
        model, mesh = Tower(dropout=0.1), device_mesh((2, 2))
        unused = shardplan.torch.plan(client_of(address), model, rows(), mesh=mesh, training=True)
        model, plan = planned_on_ranks(address, model, rows(), {})
        counts = [traces.call_count]
        assert unused.evaluation is not None
        plan.save(folder / f"{dist.get_rank()}.json")
        counts.append(traces.call_count)
        with mock.patch.object(client_of(address), "plan_graph") as asked, torch.no_grad():
            model.eval()(*rows())
        assert not asked.called
        model.train()
        for count in (8, 4, 8, 4, 5, 6, 7):
            step(model, count)
            counts.append(traces.call_count)
        with mock.patch.object(client_of(address), "plan_graph") as asked:
            step(model, 4)  # Its trace has made room, but its plan is still known.
        assert not asked.called
        counts.append(traces.call_count)
    left = weakref.ref(model)
    del model, traces
    gc.collect()
    assert left() is None, plan
    return counts


def test_no_call_is_traced_twice_while_it_is_cached(pool, server_address, tmp_path):
    assert pool.run(count_traces, server_address, tmp_path) == [[1, 2, 2, 3, 3, 3, 4, 5, 6, 7]] * 4


def change_after_planning(address):
    model, args, _ = TOWER.build()
    mesh = device_mesh((2, 2))
    plan = shardplan.torch.plan(client_of(address), model, args, mesh=mesh, training=True)
    model.temperature = 2.0
    with pytest.raises(InvalidArgumentError, match="is not the one that was planned"):
        parallelize(model, plan, mesh)


def test_a_trace_is_not_taken_over_once_the_model_has_changed(pool, server_address):
    pool.run(change_after_planning, server_address)


def test_evaluation_is_planned_before_the_client_closes(server_address):
    with counting_traces() as traces, shardplan.Client(server_address) as client:
        plan = plan_of(client, zoo.Case(lambda: Tower(dropout=0.1), TOWER.make_batch), (2, 2))
        assert (traces.call_count, plan.variants) == (1, [])
    assert client.closed and len(plan.variants) == 1 and plan.evaluation is not None


@pytest.mark.parametrize(("given", "asked"), [(None, 0.05), (0.02, 0.02)])
def test_a_variant_aims_no_nearer_than_its_plan_came_unless_told_to(client, given, asked):
    case = zoo.Case(lambda: Tower(dropout=0.1), TOWER.make_batch)
    plan = plan_of(client, case, (2, 2), relative_gap=given)
    plan.response.gap_missed, plan.response.lower_bound_seconds = True, plan.cost.seconds / 1.05
    with mock.patch.object(client, "plan_graph", wraps=client.plan_graph) as ask:
        plan.complete()
    assert ask.call_args.args[0].relative_gap == pytest.approx(asked)


class Merging(Tower):
    """As adapters do that merge into their weights for evaluation."""

    def train(self, mode=True):
        if mode != self.training:
            self.layers[0].weight.data += -1 if mode else 1
            self.temperature = 1.0 if mode else 2.0
        return super().train(mode)


MERGING = zoo.Case(Merging, TOWER.make_batch)


def switch_modes(address, folder):
    model, plan = planned_on_ranks(address, MERGING.model().eval(), rows(), {})
    seen = [step(model.train())]
    if plan:
        plan.save(folder / f"{dist.get_rank()}.json")
    return [*seen, step(model)]


def test_planning_another_mode_leaves_the_model_as_it_was(pool, server_address, tmp_path):
    runs = pool.run(switch_modes, server_address, tmp_path)
    assert_close(runs, [switch_modes(None, None)] * 4)


class Chosen(Tower):
    def forward(self, x, labels, criterion, task=0):
        return criterion(super().forward(x)["logits"].roll(task, 1), labels)


def choose(address):
    criteria = nn.CrossEntropyLoss(), nn.CrossEntropyLoss(ignore_index=int(rows()[1][0]))
    model, _ = planned_on_ranks(address, zoo.Case(Chosen, rows).model(), (*rows(), criteria[0]), {})
    seen = [whole(model(*rows(), criterion)) for criterion in criteria]
    seen += [whole(model(*rows(), criteria[0], task)) for task in range(1, 8)]
    if address:
        with pytest.raises(FailedPreconditionError, match="criterion keeps changing"):
            for _ in range(7):
                model(*rows(), lambda *x: criteria[0](*x))
    return seen


def test_arguments_that_choose_what_the_model_does(pool, server_address):
    assert_close(pool.run(choose, server_address), [choose(None)] * 4)


def keep_an_attribute_on_meta(address):
    model = TOWER.model()
    model.temperature = torch.ones(8, device="meta")
    with pytest.raises(InvalidArgumentError, match="attribute 'temperature' is on the meta device"):
        planned_on_ranks(address, model, rows(), {})


def test_a_plain_attribute_without_values_is_refused(pool, server_address):
    pool.run(keep_an_attribute_on_meta, server_address)


def anneal(address):
    model, _ = planned_on_ranks(address, *TOWER.build())
    optimizer = torch.optim.SGD(model.parameters())

    def train(steps_for_each_value, values):
        for model.temperature in values:
            for _ in range(steps_for_each_value):
                for _ in range(2):
                    model(*rows())["loss"].backward()
                optimizer.step()

    train(2, range(2, 9))
    train(1, [2, 3] * 4)
    with pytest.raises(FailedPreconditionError, match=r"model.temperature keeps changing.* buffer"):
        train(1, range(20, 27))


def test_only_a_value_that_is_new_in_every_step_is_refused(pool, server_address):
    pool.run(anneal, server_address)


def average_and_refer(address):
    model, _ = planned_on_ranks(address, *TOWER.build(), pins={"*.weight": [0, 1]})
    reference = copy.deepcopy(model).requires_grad_(False).eval()
    average = torch.optim.swa_utils.AveragedModel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(2):
        model(*rows())["loss"].backward()
        optimizer.step()
        average.update_parameters(model)
    twin = copy.deepcopy(model)
    twin.zero_grad()
    twin.temperature = 2.0
    with twin.no_sync() if address else contextlib.nullcontext():
        twin(*rows())["loss"].backward()
    losses = [whole(x(*rows())["loss"]) for x in (reference, average)]
    return losses, step(twin), step(model)


def test_a_copy_has_weights_and_a_state_of_its_own(pool, server_address):
    assert_close(pool.run(average_and_refer, server_address), [average_and_refer(None)] * 4)


def disagree(address):
    model, _ = planned_on_ranks(address, *TOWER.build())
    is_odd_one = dist.get_rank() == 1
    with pytest.raises(InvalidArgumentError, match=r"scale: got 2.0 on rank 1, but 1.0 on rank 0"):
        step(model, scale=2.0 if is_odd_one else 1.0)
    model.layers[0].requires_grad_(not is_odd_one)
    with pytest.raises(FailedPreconditionError, match=r"On rank 1, model.layers.0.weight.requires"):
        step(model)
    model.requires_grad_(True).temperature = 2.0 + is_odd_one
    with pytest.raises(FailedPreconditionError, match=r"was 1.0, and is 2.0.* was 1.0, and is 3.0"):
        step(model)
    model.temperature = 1.0
    twin = copy.deepcopy(model)
    step(twin)
    with pytest.raises(FailedPreconditionError, match=r"rank 1 has 'a call of model \d+\.1'"):
        step(twin if is_odd_one else model)
    return step(model)


def test_ranks_that_disagree_all_raise_although_they_could_plan(pool, server_address):
    assert_close(pool.run(disagree, server_address), [step(TOWER.model())] * 4)


def test_only_a_long_wait_is_reported(caplog, monkeypatch):
    with caplog.at_level(logging.WARNING, "shardplan"):
        with _progress.progress("waiting briefly"):
            pass
        monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0.01)
        with _progress.progress("waiting long"):
            deadline = time.monotonic() + 30
            while not caplog.records and time.monotonic() < deadline:
                time.sleep(0.01)
    assert caplog.messages[0].startswith("shardplan: waiting long, ")
