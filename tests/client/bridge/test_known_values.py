"""A model may ask for values that its shapes and its integer arguments decide."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardplan
import shardplan.torch
from shardplan import InvalidArgumentError
from shardplan.torch._tracing.options import ImportOptions
from shardplan.torch._tracing.trace import Capture
from tests.client.bridge import zoo
from tests.client.bridge.kernels import assert_traced_faithfully
from tests.client.bridge.meshes import device_mesh
from tests.client.bridge.operators import Around
from tests.client.bridge.traces import trace
from tests.client.bridge.training import assert_close, gradients_of

X, SIZES = torch.linspace(-1, 1, 24).view(6, 4), torch.tensor([1, 3, 2])


def _changed_in_place(y, _):
    counts = torch.arange(4)
    before = counts * 2
    counts[1:].add_(5)
    return y * before[1].item() + counts.tolist()[2]


def _filled_later(y, _):
    result = torch.zeros_like(y)
    result[1] = y[0]
    return result * int(y.new_ones(3).sum())


def _from_one_array(y, _):
    scratch = np.zeros(4, dtype=np.float32)
    for index in range(2):
        scratch[index] = 2
        y = y * torch.tensor(scratch) + 1
    return y


KNOWN = {
    "array": _from_one_array,
    "branch": lambda y, _: y * 2 if torch.arange(len(y)).max() + 1 > 4 else y,
    "in_place": _changed_in_place,
    "filled_later": _filled_later,
    "literal": lambda y, _: y[: torch.tensor([1, 2]).sum()],
    "numpy": lambda y, _: y * float(torch.arange(3).numpy().sum()),
    "split": lambda y, sizes: torch.stack([x.sum(0) for x in y.split(sizes.tolist())]),
    "size": lambda y, sizes: y.view(sizes[1], -1).cumsum(0) + torch.arange(sizes[2] * 4),
    "mask": lambda y, sizes: y[:3][sizes > 1] + y[:, 1:].masked_select(sizes > 2).mean(),
    "positions": lambda y, sizes: y[torch.where(sizes != 3)[0]] * sizes.nonzero().sum(),
    "repeat": lambda y, sizes: y[:3].repeat_interleave(sizes, 0) * y,
    "unique": lambda y, sizes: y[(sizes // 2).unique()],
    "listed": lambda y, sizes: y * torch.tensor([sizes[0], 2, sizes[1], sizes[2]]),
}


def _around(body):
    return Around(lambda self, x: body(self.linear(x[0]), x[1]).sin().sum())


@pytest.mark.parametrize("name", KNOWN)
def test_a_known_value_is_what_one_process_sees(client, name):
    assert_traced_faithfully(client, _around(KNOWN[name]), ((X, SIZES),))


def _overwritten(y, _):
    counts = torch.zeros(4)
    counts[:2].copy_(y.detach()[0, :2])
    return y if counts.sum() > 0 else -y


@pytest.mark.parametrize(
    "body",
    [
        _overwritten,
        lambda y, _: y * float(y.detach().numpy().sum()),
        lambda y, _: y if torch.rand(()) > 0.5 else -y,
        lambda y, sizes: y if (sizes * y[0, 0]).long().sum() > 0 else -y,
    ],
)
def test_a_value_that_parameters_or_chance_decide_is_not_known(body):
    with pytest.raises(InvalidArgumentError, match="value decide"):
        trace(_around(body), ((X, SIZES),), {}, training=True)


def test_a_write_through_numpy_is_not_lost_in_silence():
    with pytest.raises(ValueError, match="read-only"):
        body = _around(lambda y, _: torch.zeros(4).numpy().fill(1) or y)
        trace(body, ((X, SIZES),), {}, training=True)


def test_a_transposed_argument_is_read():
    body = _around(lambda y, sizes: y * int(sizes.reshape(-1)[1]))
    args = (X, torch.arange(6).view(2, 3).T)
    (condition,) = Capture(body, (args,), {}, ImportOptions(), True, True).conditions
    assert condition.answer == 3


class Calibrated(nn.Linear):
    scale = None

    def forward(self, x, ids):
        if self.scale is None:
            self.scale = 1.0
        elif ids.max() >= 8:
            self.scale = 0.5
        return super().forward(x).sum() * self.scale


def test_what_only_later_calls_ask_for_is_a_condition():
    captured = Capture(Calibrated(4, 4), (X, SIZES), {}, ImportOptions(), True, True)
    assert [x.holds([X, SIZES]) for x in captured.conditions] == [True]
    assert [x.holds([X, SIZES * 8]) for x in captured.conditions] == [False]


def _assigned(y, sizes):
    y = y.clone()
    y[sizes.repeat(2) > 2] = y[:3] * 2
    return y


def test_a_mask_must_pick_as_many_rows_as_are_assigned(client):
    with pytest.raises(RuntimeError, match="as many rows as the mask picks"):
        assert_traced_faithfully(client, _around(_assigned), ((X, SIZES),))


class Segments(nn.Linear):
    """It pools runs of rows, as a vision tower does with the patches of its images."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 4)

    def forward(self, x, sizes):
        torch._check_tensor_all(sizes >= 0)
        runs = super().forward(x).split([size for size in sizes.tolist() if size])
        return torch.stack([run.mean(0) for run in runs]).square().sum()


def _step(model, x, sizes):
    model.zero_grad()
    loss = model(x, sizes)
    loss.backward()
    return loss.detach(), gradients_of(model)


ROWS = torch.linspace(-1, 1, 32).view(8, 4)
LAYOUTS = torch.tensor([[2, 0, 2, 0, 2, 0, 1, 1], [1, 1, 0, 2, 1, 1, 2, 0]])


def _steps_in_parallel(address, batch):
    def own(tensor):
        return tensor.chunk(4)[dist.get_rank()] if batch == "per_rank" else tensor

    mesh, options = device_mesh((4,)), {"training": True, "cluster": zoo.slow_cluster((4,))}
    with shardplan.Client(address) as client:
        model, given = Segments(), own(LAYOUTS[0]).clone()
        args = own(ROWS), given
        plan = shardplan.torch.plan(client, model, args, mesh=mesh, batch=batch, **options)
        shardplan.torch.parallelize(model, plan, mesh)
        steps = [_step(model, own(ROWS), given.copy_(own(LAYOUTS[i]))) for i in (1, 0, 1)]
        with pytest.raises(shardplan.ShardplanError, match="fail a check of the model's own"):
            model(own(ROWS), -given)
    return steps


@pytest.mark.parametrize("batch", ["whole", "per_rank"])
def test_a_call_with_other_values_is_planned_again(server_address, pool, batch):
    expected = [_step(Segments(), ROWS, LAYOUTS[i]) for i in (1, 0, 1)]
    for steps in pool.run(_steps_in_parallel, server_address, batch):
        assert_close(steps, expected)


def _steps_from_a_file(path):
    model = Segments()
    shardplan.torch.parallelize(model, shardplan.torch.load_plan(path), device_mesh((4,)))
    with pytest.raises(shardplan.ShardplanError, match="sizes: got values that change what"):
        model(ROWS, LAYOUTS[1])
    return _step(model, ROWS, LAYOUTS[0])


def test_a_plan_file_serves_without_the_values_that_were_read(client, pool, tmp_path):
    plan = shardplan.torch.plan(client, Segments(), (ROWS, LAYOUTS[0]), mesh=4, training=True)
    plan.save(tmp_path / "plan.json")
    assert all(x.is_meta for x in shardplan.torch.load_plan(tmp_path / "plan.json").args)
    assert_close(
        pool.run(_steps_from_a_file, tmp_path / "plan.json")[0], _step(Segments(), ROWS, LAYOUTS[0])
    )


def _checked(y, sizes):
    torch._check_tensor_all(sizes > 0)
    return y


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_check_needs_no_values_to_be_planned_and_keeps_none(client, device):
    args = ((X, SIZES.to(device)),)
    plan = shardplan.torch.plan(client, _around(_checked), args, mesh=2, training=True)
    assert all(x.is_meta for x in plan.args[0])
