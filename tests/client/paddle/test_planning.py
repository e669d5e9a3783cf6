"""What `plan` takes and refuses. It needs no process group."""

import subprocess
import sys
import threading

import paddle
import paddle.distributed as dist
import pytest
from paddle import nn

import shardplan
import shardplan.paddle
from tests.client.paddle.layers import Cnn, Gpt, Mlp, images, rows, tokens
from tests.support.server_process import REPOSITORY_ROOT as ROOT

MESH = {"dp": 2, "tp": 2}
GLOBAL = paddle.ones([16])


@pytest.fixture(scope="module")
def client(server_address):
    with shardplan.Client(server_address) as client:
        yield client


class Around(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function, self.kept = nn.Linear(16, 16), function, []

    def forward(self, x):
        return self.function(self, self.linear(x))


def plan_of(client, function, **options):
    options = {"mesh": MESH, "training": True} | options
    return shardplan.paddle.plan(client, Around(function), rows()[0], **options)


def test_the_layer_and_paddle_are_left_as_they_were(client):
    layer, batch, multiply = Cnn(), images(), paddle.Tensor.__mul__
    before = {name: (x, x.clone()) for name, x in layer.state_dict().items()}
    plan = shardplan.paddle.plan(client, layer, batch, mesh=MESH)
    assert all(x.attrs["is_test"] for x in plan.nodes if x.op.startswith("batch_norm"))
    assert layer.training
    for name, x in layer.state_dict().items():
        assert x is before[name][0]
        assert x.equal_all(before[name][1])
    assert paddle.in_dynamic_mode()
    assert paddle.Tensor.__mul__ is multiply
    assert not layer.body._forward_pre_hooks


def test_another_thread_stays_in_dynamic_mode(client):
    seen = []

    def function(_, h):
        thread = threading.Thread(target=lambda: seen.append((GLOBAL[0] * 2).item()))
        thread.start()
        thread.join()
        return GLOBAL[None] * h

    plan_of(client, function)
    assert seen == [2]


def test_pins_take_globs_placements_and_any_name_of_a_tied_weight(client):
    pins = {"mlp.*.weight": [None, "tp"], "mlp.2.weight": None, "embed.weight": [dist.Shard(1)]}
    plan = shardplan.paddle.plan(client, Gpt(), tokens(), mesh=MESH, training=True, pins=pins)
    assert plan.tensor("mlp.0.weight").cuts == ((), ("tp",))
    assert plan.tensor("mlp.2.weight").cuts == ((), ())
    assert plan.tensor("table").cuts == ((), ("dp",))
    assert [x.name for x in plan.inputs if x.frozen] == ["positions.weight"]
    assert {"mlp.0", "qkv"} < {x.scope for x in plan.nodes}


@pytest.mark.parametrize("pin", [["dp", None], [None, ("dp", "tp")], [dist.Partial()]])
def test_a_pin_that_paddle_cannot_train_is_refused(client, pin):
    with pytest.raises(ValueError, match=r"pins\['down.weight'\].*cut evenly by one mesh dim"):
        shardplan.paddle.plan(client, Mlp(7), rows(), mesh=MESH, pins={"down.weight": pin})


def test_the_budget_counts_the_optimizer(client):
    def plan(**options):
        cluster = {"memory_bytes": 100_000}
        return plan_of(client, lambda _, h: h.sum(), cluster=cluster, **options)

    assert plan().peak_memory_bytes < 100_000
    with pytest.raises(shardplan.FailedPreconditionError, match="least memory"):
        plan(optimizer_bytes_per_element=10_000)


def test_a_mesh_is_chosen_for_hardware(client):
    cluster = {"hardware": {"device": "h100", "devices": 4}}
    plan = plan_of(client, lambda _, h: h.sum(), mesh=None, cluster=cluster)
    assert plan.mesh.shape in ((4, 1), (2, 2))
    assert "h100" in plan.description.hardware.lower()


def test_ops_without_a_rule_are_listed_in_one_error(client):
    def function(_, h):
        return paddle.cumprod(paddle.kron(h, h), 1).clip(max=h.mean())

    with pytest.raises(shardplan.paddle.UnsupportedOpsError) as refusal:
        plan_of(client, function)
    assert list(refusal.value.ops) == ["kron", "cumprod", "clip (with a tensor for an attribute)"]
    rule = shardplan.CustomRule("cumprod", "a b -> a b", whole=["b"])
    plan = plan_of(client, function, custom_rules=[rule], replicate_unsupported=True)
    assert {"cumprod", "replicated:kron#0"} < {x.op for x in plan.nodes}


def stops_late(_, h):
    doubled = 2 * h
    h.stop_gradient = True
    return doubled


def fills_zeros(_, h):
    zeros = paddle.zeros(h.shape)
    zeros[0] = h[0]
    return zeros + h


def writes_under_a_view(_, h):
    view = h.reshape([-1])
    h[0] = 0
    return view


def clamps_its_weight(layer, h):
    with paddle.no_grad():
        paddle.assign(layer.linear.weight.clip(-1, 1), layer.linear.weight)
    return layer.linear(h)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, h: h if h.sum() > 0 else -h, r"forward raised TypeError: bool\(Tensor\)"),
        (lambda _, h: h[h > 0], "masked_select.*\n.*paddle.where"),
        (lambda _, h: (h.add_(h), h)[1], "does not perform inplace"),
        (lambda layer, h: layer.kept.append(h) or h, "put a tensor into kept.0"),
        (lambda _, h: h.detach(), "no result that depends on a trained parameter"),
        (stops_late, "gained or lost its gradient"),
        (fills_zeros, "gained or lost its gradient"),
        (writes_under_a_view, "another view"),
        (clamps_its_weight, "overwrites a tensor that has a gradient"),
    ],
)
def test_what_static_mode_would_get_wrong_is_refused(client, function, message):
    with pytest.raises(shardplan.InvalidArgumentError, match=message):
        plan_of(client, function, replicate_unsupported=True)


def test_it_does_not_import_torch():
    script = "import sys, shardplan.paddle; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT / "client/python", check=True)
