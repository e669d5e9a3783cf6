"""What `plan` takes and refuses. It needs no process group."""

import subprocess
import sys
import threading
import types

import paddle
import paddle.distributed as dist
import pytest

import shardplan
import shardplan.paddle
from shardplan.paddle._program import program_of
from tests.client.paddle.layers import Around, Cnn, Gpt, Mlp, images, rows, tokens
from tests.support.server_process import REPOSITORY_ROOT as ROOT

MESH = {"dp": 2, "tp": 2}
GLOBAL = paddle.ones([16])


def plan_of(client, function, **options):
    options = {"mesh": MESH, "training": True} | options
    return shardplan.paddle.plan(client, Around(function), rows()[0], **options)


def test_the_layer_and_paddle_are_left_as_they_were(client):
    layer, batch, multiply, is_instance = Cnn(), images(), paddle.Tensor.__mul__, isinstance
    before = {name: (x, x.clone()) for name, x in layer.state_dict().items()}
    plan = shardplan.paddle.plan(client, layer, batch, mesh=MESH)
    assert all(x.attrs["is_test"] for x in plan.nodes if x.op.startswith("batch_norm"))
    assert layer.training
    for name, x in layer.state_dict().items():
        assert x is before[name][0]
        assert x.equal_all(before[name][1])
    assert paddle.in_dynamic_mode()
    assert paddle.Tensor.__mul__ is multiply
    assert isinstance is is_instance
    assert not {"__len__", "__getattribute__"} & vars(paddle.pir.Value).keys()
    assert not layer.body._forward_pre_hooks


def test_what_forward_does_to_python_state_is_undone(client):
    def function(layer, h, notes, counter):
        layer.steps = getattr(layer, "steps", 0) + 1
        layer.kept.append("called")
        notes["loss"] = h.sum()
        counter.calls += 1
        return h

    layer, notes, counter = Around(function), {}, types.SimpleNamespace(calls=0)
    shardplan.paddle.plan(client, layer, (rows()[0], notes, counter), mesh=MESH)
    assert (hasattr(layer, "steps"), layer.kept, notes, counter.calls) == (False, [], {}, 0)


def test_the_layer_sees_what_it_would_in_dynamic_mode(client):
    seen = []

    def view(x):
        kinds = paddle.Tensor, paddle.base.framework.EagerParamBase, paddle.pir.Value
        flags = [getattr(x, name, None) for name in ("trainable", "need_clip", "scaled")]
        return [isinstance(x, kind) for kind in kinds], paddle.is_tensor(x), len(x), flags

    def function(layer, h):
        modes = paddle.in_dynamic_mode(), paddle.framework.in_dynamic_mode()
        tensors = h, layer.mean, *layer.parameters()
        seen.append((modes, list(map(view, tensors)), layer.linear.bias.name, len(list(h))))
        return h

    layer = Around(function)
    layer.linear.bias.trainable, layer.linear.weight.scaled = False, 2
    layer(rows()[0])
    shardplan.paddle.plan(client, layer, rows()[0], mesh=MESH, training=True)
    assert seen[1] == seen[0]


@pytest.mark.parametrize("dynamic", [lambda h: h if h.sum() > 0 else -h, lambda h: h[h > 0]])
def test_a_static_branch_replaces_a_dynamic_one_that_has_no_program(client, dynamic):
    def function(layer, h):
        layer.kept.append("called")
        assert len(layer.kept) == 1
        return dynamic(h) if paddle.in_dynamic_mode() else h.tanh()

    with pytest.warns(UserWarning, match=r"in_dynamic_mode\(\) is False"):
        assert "tanh" in {x.op for x in plan_of(client, function).nodes}


def test_a_write_to_an_argument_that_cannot_be_passed_on_is_refused(client):
    def plan(function, *more):
        shardplan.paddle.plan(client, Around(function), (rows()[0], *more), mesh=MESH)

    cache, twice = types.SimpleNamespace(keys=[]), []
    with pytest.raises(ValueError, match=r"put a tensor into more.0.keys.0"):
        plan(lambda _, h, cache: cache.keys.append(h) or h, cache)
    assert cache.keys == []
    with pytest.raises(ValueError, match="list that its arguments hold twice"):
        plan(lambda _, h, a, b: a.append(h) or h * len(b), twice, twice)


def test_a_hook_that_collects_tensors_is_refused(client):
    layer, features = Mlp(), []
    layer.up.register_forward_post_hook(lambda _, __, result: features.append(result))
    with pytest.raises(ValueError, match=r"put a tensor into features.0"):
        shardplan.paddle.plan(client, layer, rows(), mesh=MESH)
    assert features == []


def test_layers_that_cannot_be_trained_are_refused(client):
    for layer, x, message in (
        (paddle.nn.LSTM(16, 4), paddle.ones([2, 3, 16]), "is a recurrent layer"),
        (paddle.nn.Embedding(32, 4, sparse=True), tokens()[0], "sparse=False"),
    ):
        with pytest.raises(ValueError, match=message):
            shardplan.paddle.plan(client, layer, x, mesh=MESH, training=True)


def test_ops_on_constants_give_what_they_do_in_dynamic_mode(client):
    def constants():
        a = paddle.arange(6)
        b = a.reshape([2, 3]).astype("float32")
        return [
            *(a.unsqueeze(0), a[None], a[1], a[1:4], a[::2], a[None].squeeze(0), a.roll(1)),
            *(b.sum(0), b.max(1), b.mean(0), b.prod(1), b.argmax(1), b.cumsum(1), b.clip(1, 4)),
            *(b.tile([2]), a.expand([2, 6]), paddle.concat([b, b], 1), b.split(3, 1)[1], 2 * b + 1),
            *(a.reshape([-1]), b.topk(1)[0], paddle.full([2], 3.0), paddle.linspace(0, 1, 3)),
            *(paddle.eye(2), paddle.to_tensor(2.0) * b, paddle.gather(b, a[:1], 1), b.flip(0)),
            *(b.repeat_interleave(2, 0), paddle.nn.functional.one_hot(a, 7), b.logsumexp(1)),
        ]

    layer = Around(lambda *_: constants())
    program = program_of(layer, layer.forward, rows()[:1], {}, client.list_rules(), False)
    made = program.filled(program.trace.result, program.constants)
    assert [x.tolist() for x in made] == [x.tolist() for x in constants()]


def test_ranks_compare_no_devices(client):
    layer = Around(lambda _, h: h + paddle.ones_like(h))
    program = program_of(layer, layer.forward, rows()[:1], {}, client.list_rules(), True)
    assert "Place" in repr([x.arguments for x in program.nodes])
    assert "Place" not in program.arguments_text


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
        (lambda _, h: h.register_hook(print) or h, "would drop a tensor's hook"),
        (lambda _, h: h * hasattr(h, "grad"), "no `grad` in static mode"),
        (lambda _, h: h * (h.sum().item() is True), "no `item` in static mode"),
        (lambda x, h: x._buffers.update(mean=h.mean(0)) or h, "registers mean anew"),
        (lambda x, h: paddle.assign(h.mean(0), x.mean) * h, "gives a tensor a gradient in place"),
        (stops_late, "gained or lost its gradient"),
        (fills_zeros, "gained or lost its gradient"),
        (writes_under_a_view, "another view"),
        (clamps_its_weight, "overwrites a tensor that has a gradient"),
    ],
)
def test_what_static_mode_would_get_wrong_is_refused(client, function, message):
    with pytest.raises(shardplan.InvalidArgumentError, match=message):
        plan_of(client, function, replicate_unsupported=True)


def masks_its_argument(_, h, given):
    given[:, 0] = 0
    return h * given


def returns_in_its_argument(_, h, given):
    given[0] = h[0]
    return h


@pytest.mark.parametrize(
    ("function", "stop_gradient"), [(masks_its_argument, False), (returns_in_its_argument, True)]
)
def test_a_write_that_the_callers_autograd_would_miss_is_refused(client, function, stop_gradient):
    x, given = rows()[0], rows()[0]
    given.stop_gradient = stop_gradient
    with pytest.raises(ValueError, match=r"changes more\.0 in place, where a gradient flows"):
        shardplan.paddle.plan(client, Around(function), (x, given), mesh=MESH, training=True)


def test_it_does_not_import_torch():
    script = "import sys, shardplan.paddle; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT / "client/python", check=True)
