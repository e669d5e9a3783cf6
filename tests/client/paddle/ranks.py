"""What each of four ranks runs for test_training.py. It writes each case's failure, or null."""

import copy
import json
import random
import sys
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from paddle import nn

import shardplan
import shardplan.paddle
from tests.client.paddle.layers import MODELS, Around, Encoder, Gpt, Llama, Mlp, rows, tokens

MESHES = {"line": [0, 1, 2, 3], "grid": [[0, 1], [2, 3]], "shuffled": [[2, 0], [1, 3]]}
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def cheap_links(mesh, **more):
    """Kernels are slow, so that even these small tensors are worth cutting."""
    links = [{"bytes_per_second": 1e9, "latency_seconds": 0}] * mesh.ndim
    return {"flops_per_second": 1e7, "memory_bytes_per_second": 1e7, "links": links, **more}


def twins(client, make, batch, mesh="grid", cluster=None, **options):
    """A plain layer, and a parallelized one whose ranks, but for the first, start otherwise."""
    mesh = dist.ProcessMesh(MESHES[mesh])
    paddle.seed(mesh.process_ids[0])
    plain = make()
    paddle.seed(dist.get_rank())
    layer = make()
    paddle.seed(7)
    options = {"training": True} | options
    cluster = cheap_links(mesh, **cluster or {})
    plan = shardplan.paddle.plan(client, layer, batch(), mesh=mesh, cluster=cluster, **options)
    return plain, shardplan.paddle.parallelize(layer, plan, mesh), plan


def assert_close(got, want, what):
    assert (got is None) == (want is None), what
    if want is not None:
        most = 1e-4 * np.abs(want.numpy()).max() + 1e-6
        np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=0, atol=most, err_msg=what)


def loss_of(layer, batch):
    result = layer(*batch)
    return result["loss"] if isinstance(result, dict) else result


def sgd(parameters):
    return paddle.optimizer.SGD(0.02, parameters=parameters)


def assert_train_alike(plain, layer, batch, optimizer=sgd, loss=loss_of, steps=3):
    optimizers = [optimizer(x.parameters()) for x in (plain, layer)]
    for _ in range(steps):
        data = batch()
        losses = [loss(x, data) for x in (layer, plain)]
        assert_close(*losses, "loss")
        for x in losses:
            x.backward()
        for (name, got), want in zip(layer.named_parameters(), plain.parameters(), strict=True):
            assert_close(got.grad, want.grad, f"{name}.grad")
        for x in optimizers:
            x.step()
            x.clear_grad()
    for name, want in plain.state_dict().items():
        assert_close(layer.state_dict()[name], want, name)


def random_pins(layer, mesh, seed):
    draw, pins = random.Random(seed), {}
    for name, parameter in layer.named_parameters():
        cuts = pins[name] = [None] * parameter.ndim
        for mesh_dim, size in enumerate(np.shape(MESHES[mesh])):
            dim = draw.randrange(parameter.ndim)
            if parameter.shape[dim] % size == 0:
                cuts[dim] = mesh_dim
    return pins


def trains(client, model, mesh, seed=None):
    make, batch = MODELS[model]
    pins = None if seed is None else random_pins(make(), mesh, seed)
    plain, layer, plan = twins(client, make, batch, mesh, pins=pins, relative_gap=0.2)
    assert any(x._local_shape != x.shape for x in layer.parameters())
    products = [x for x in plan.nodes if x.op in ("matmul", "conv2d")]
    assert any(any(operand.cuts) for x in products for operand in x.strategy.inputs)
    assert_train_alike(plain, layer, batch)


for name in MODELS:
    CASES[f"{name}_on_a_line"] = partial(trains, model=name, mesh="line")
    CASES[f"{name}_on_a_grid"] = partial(trains, model=name, mesh="grid")
    CASES[f"{name}_under_random_pins"] = partial(trains, model=name, mesh="shuffled", seed=0)


@case
def a_cut_table_masks_its_lookups(client):
    pins = {"embed.weight": [0, None]}
    slow = {"links": [{"bytes_per_second": 1e4, "latency_seconds": 0}]}
    batch = partial(tokens, 1)
    plain, layer, plan = twins(client, Encoder, batch, "line", slow, pins=pins, relative_gap=0.2)
    assert "mask_lookup" in {x.kind for node in plan.nodes for x in node.strategy.obligations}
    assert_train_alike(plain, layer, lambda: (paddle.arange(14, 22)[None], batch()[1]))


@case
def a_budget_brings_replays_and_gathers_again(client):
    batch = partial(tokens, 8)
    free = twins(client, Llama, batch, "line")[2].peak_memory_bytes
    plain, layer, plan = twins(client, Llama, batch, "line", {"memory_bytes": int(0.7 * free)})
    assert any(x.role == "replay" for x in plan.nodes)
    gradients = [x for x in plan.nodes if x.role == "gradient"]
    assert any(
        reshard.steps and tie.kind == "input"
        for x in gradients
        for reshard, tie in zip(x.strategy.reshards, x.input_ties, strict=True)
    )
    assert_train_alike(plain, layer, batch)


class Centring(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = nn.LayerList([nn.Linear(16, 16) for _ in range(6)])
        self.register_buffer("mean", paddle.zeros([16]))

    def forward(self, x):
        for linear in self.layers:
            x = linear((x - self.mean).sin()).tanh()
        paddle.assign(self.mean + x.detach().mean(0) + 0.2, self.mean)
        return x.square().mean()


@case
def the_backward_pass_reads_what_the_forward_pass_read(client):
    def batch():
        return rows(1024)[:1]

    def overwrites(layer, batch):
        x = batch[0].clone()
        loss = layer(x)
        if layer is not plain:  # Paddle itself would refuse.
            x.add_(paddle.ones_like(x))
        return loss

    free = twins(client, Centring, batch, "line")[2].peak_memory_bytes
    plain, layer, plan = twins(client, Centring, batch, "line", {"memory_bytes": int(0.82 * free)})
    assert any(x.role == "replay" and "mean" in x.inputs for x in plan.nodes)
    assert_train_alike(plain, layer, batch, loss=overwrites, steps=2)
    layer(*batch()).backward()
    loss = layer(*batch())
    sgd(layer.parameters()).step()
    with pytest.raises(Exception, match=r"needs layers\.0\.weight as the forward pass read it"):
        loss.backward()


@case
def writes_to_arguments_and_buffers_reach_the_caller(client):
    def function(layer, h, losses, state):
        losses.append(h.square().mean())
        state["cache"]["h"] = h * state.pop("scale")
        layer.mean = None
        return h.mean()

    def batch():
        return rows()[0], [], {"scale": paddle.full([], 3.0), "cache": {}}

    def loss(layer, batch):
        x, cache = batch[0], {"x": batch[0]}
        losses, state = [], batch[2] | {"cache": cache}
        result = layer(x, losses, state)
        assert list(state) == ["cache"]
        assert state["cache"] is cache
        assert cache["x"] is x
        assert layer.mean is None
        return result + sum(losses) + cache["h"].sin().mean()

    plain, layer, _ = twins(client, partial(Around, function), batch)
    assert_train_alike(plain, layer, batch, loss=loss, steps=1)


@case
def grad_takes_any_inputs_but_makes_no_graph(client):
    plain, layer, _ = twins(client, Mlp, rows, pins={"up.weight": [0, 1]})
    x, y = rows()
    x.stop_gradient = False
    assert_close(*(paddle.grad(m(x, y), x)[0] for m in (layer, plain)), "x")
    assert_close(*(paddle.grad(m(x, y), m.up.weight)[0] for m in (layer, plain)), "up.weight")
    assert all(parameter.grad is None for parameter in (x, *layer.parameters()))
    with pytest.raises(Exception, match="create_graph=True"):
        paddle.grad(layer(x, y), x, create_graph=True)


def common_ops(layer, h, labels):
    """Each result is weighed by a function of itself, so that no gradient is a constant."""
    bias, target = layer.linear.bias, F.sigmoid(h.detach().roll(1, 1))
    image, weight, logs = h.reshape([8, 2, 2, 4]), bias.detach().exp(), F.log_softmax(h)
    # Paddle's own kernel writes out of bounds if it reduces and ignores a label.
    nll_loss = F.cross_entropy if type(h) is paddle.Tensor else F.nll_loss
    written = 2 * h
    written[:, 0], written[:, 1] = 1.0, h[:, 2]
    results = [
        *(nll_loss(logs, labels, weight, 3, x) for x in ("mean", "sum", "none")),
        nll_loss(logs, 0 * labels, ignore_index=0),
        F.nll_loss(image, (image[:, 0] > 0).astype("int64")),
        F.binary_cross_entropy(F.sigmoid(h), target),
        F.binary_cross_entropy_with_logits(h, target, pos_weight=weight),
        F.log_loss(F.sigmoid(h[:, :1]), target[:, :1]),
        F.kl_div(logs, target, "batchmean"),
        F.smooth_l1_loss(h, 2 * h.roll(1, 1)),
        h * (h.log().isnan() | (1 / F.relu(h)).isinf() | ~h.isfinite()).astype("float32"),
        F.prelu(h, bias),
        F.prelu(image, bias[:1]),
        F.prelu(image, bias[:4], "NHWC"),
        paddle.addmm(bias, h, layer.linear.weight, 0.5, 2.0),
        F.pixel_shuffle(h.reshape([8, 4, 2, 2]), 2),
        F.pixel_unshuffle(image, 2),
        paddle.index_sample(h, labels[:, None]),
        h * F.sequence_mask(labels, 16, "float32"),
        h[paddle.arange(8), labels],
        h * paddle.metric.accuracy(h, labels[:, None]).detach(),
        written,
        h.flip(0) * h,
        h.flip(-1) * h,
        h.repeat_interleave(2, 0)[4:12] * h,
        h.repeat_interleave(2, -1),
        F.pad(image, [1, 1, 1, 0], "reflect"),
        F.pad(image, [1, 0, 0, 1], data_format="NHWC"),
        F.interpolate(image, scale_factor=2),
        F.interpolate(image, [3, 5], mode="bilinear", data_format="NHWC"),
        F.interpolate(image, [3, 5], mode="bicubic"),
        F.interpolate(image.flatten(2), [5], mode="linear", data_format="NCW"),
        F.interpolate(image[:, :, None], [2, 3, 3], mode="trilinear", data_format="NCDHW"),
    ]
    return sum((x + 1).sin().mean() for x in results)


@case
def common_ops_without_a_rule_of_the_server_are_cut(client):
    def batch():
        return rows()[0], paddle.randint(6, shape=[8])

    plain, layer, plan = twins(client, partial(Around, common_ops), batch, relative_gap=0.2)
    described = [x for x in plan.nodes if "#" in x.op and x.role == "forward"]
    described = [x for x in described if not x.op.startswith("replicated:")]
    assert len(described) > 20
    assert not [x.op for x in described if not any(x.strategy.outputs[0].cuts)]
    assert_train_alike(plain, layer, batch, steps=2)


def with_a_teacher(layer, h):
    with paddle.no_grad():
        paddle.assign(layer.linear.bias, layer.mean)
        targets = h.clone(), paddle.assign(h), layer.linear.bias.clone(), layer.mean
    return sum((layer.linear(h) - x).square().mean() for x in targets)


def with_hashes(_, h):
    ids = (4 * h.detach()).astype("int64")
    hashes = [ids * 2654435761, 16777217 - ids, ids * 6364136223846793005 + 1442695040888963407]
    hashes += [paddle.full_like(ids, 2**31 - 1), ids.astype("int32") * 16777619, ids % (2**61 - 1)]
    return sum((h * (x % 7).astype("float32")).mean() for x in hashes)


def with_sizes(_, h):
    count, width = paddle.shape(h)[0], paddle.shape(h)[1]
    return h.reshape([count * 2, width.item() // 2]).sin().sum() / count.astype("float32")


@case
def static_mode_keeps_no_grad_large_integers_and_sizes(client):
    for function in with_a_teacher, with_hashes, with_sizes:
        plain, layer, _ = twins(client, partial(Around, function), lambda: rows()[:1])
        assert_train_alike(plain, layer, lambda: rows()[:1], steps=1)


@case
def another_axis_gets_another_plan(client):
    make = partial(Around, lambda _, h, axis: (h.flip(axis) * h.sin()).sum())
    plain, layer, _ = twins(client, make, lambda: (rows()[0], 1))
    for axis in 0, 1:
        assert_train_alike(plain, layer, lambda axis=axis: (rows()[0], axis), steps=1)


@case
def floats_of_16_bits_are_moved(client):
    def make():
        layer = Around(lambda layer, h: (h * layer.table.astype("float32")).sin().mean())
        layer.register_buffer("table", paddle.rand([16]).astype("float16"))
        return layer

    plain, layer, _ = twins(client, make, lambda: rows()[:1])
    assert_train_alike(plain, layer, lambda: rows()[:1], steps=1)


@case
def optimizers_clip_and_accumulate(client):
    def accumulated(layer, batch):
        loss_of(layer, batch).backward()
        return 2 * loss_of(layer, [x.flip(0) for x in batch])

    pins = {"up.weight": [0, 1], "up.bias": [1], "down.weight": [1, None]}
    for kind, clip in (
        (paddle.optimizer.AdamW, nn.ClipGradByGlobalNorm(0.1)),
        (paddle.optimizer.Momentum, nn.ClipGradByGlobalNorm(0.1)),
        (paddle.optimizer.SGD, nn.ClipGradByNorm(0.1)),
        (paddle.optimizer.Adam, nn.ClipGradByValue(0.01)),
    ):
        plain, layer, _ = twins(client, Mlp, rows, pins=pins)
        make = partial(kind, learning_rate=0.01, grad_clip=clip)
        assert_train_alike(plain, layer, rows, lambda x, make=make: make(parameters=x), accumulated)


@case
def a_loss_outside_and_an_argument_have_gradients(client):
    def make():
        return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))

    gradients = []

    def loss(layer, batch):
        x = batch[0].clone()
        x.stop_gradient = False
        x.register_hook(gradients.append)
        return F.mse_loss(layer(x), batch[1]) + layer(2 * x).mean()

    plain, layer, _ = twins(client, make, lambda: rows()[:1])
    assert_train_alike(plain, layer, rows, loss=loss, steps=1)
    assert_close(*gradients, "x.grad")


@case
def other_calls_are_planned_when_they_come(client):
    plain, layer, _ = twins(client, Gpt, tokens)
    assert_train_alike(plain, layer, partial(tokens, 3), steps=1)
    assert_train_alike(plain, layer, tokens, loss=lambda x, y: x(*y)["logits"].mean(), steps=1)
    for x in plain, layer:
        x.mlp[1]._approximate, x.positions.weight.stop_gradient = True, False
        x.qkv.register_forward_post_hook(lambda _, __, result: 2 * result)
    assert_train_alike(plain, layer, tokens, steps=1)
    batch = tokens()
    with paddle.no_grad():
        assert_close(layer(*batch)["best"], plain(*batch)["best"], "best")


class Dropping(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter(
            [16, 64], default_initializer=nn.initializer.Constant(1)
        )

    def forward(self, x):
        return F.dropout(self.weight * x, 0.5, training=self.training)


@case
def dropout_agrees_between_copies_and_differs_between_shards(client):
    slow = {"links": [{"bytes_per_second": x, "latency_seconds": 0} for x in (1e9, 1)]}
    x = paddle.ones([])
    _, layer, plan = twins(client, Dropping, lambda: [x], cluster=slow, pins={"weight": [0, None]})
    (dropout,) = (node for node in plan.nodes if node.op == "dropout")
    assert dropout.strategy.outputs[0].cuts == (("d0",), ())
    result = layer(x)
    result.sum().backward()
    assert_close(layer.weight.grad, result, "the mask")
    copies = []
    dist.all_gather(copies, result.detach())
    assert all(x.equal_all(result) for x in copies)
    assert not result[:8].equal_all(result[8:])
    assert not layer(x).equal_all(result)
    layer.eval()
    assert (layer(x) == 1).all()


@case
def a_state_dict_goes_both_ways(client):
    plain, layer, _ = twins(client, Mlp, rows, pins={"up.weight": [0, 1]})
    saved = {name: x.numpy() for name, x in layer.state_dict().items()}
    other = Mlp()
    layer.set_state_dict(other.state_dict())
    assert_train_alike(other, layer, rows, steps=1)
    layer.set_state_dict(saved)
    assert_train_alike(plain, layer, rows, steps=1)
    _, resumed, _ = twins(client, Mlp, rows, pins={"up.weight": [1, 0]})
    resumed.set_state_dict(layer.state_dict())
    assert_train_alike(plain, resumed, rows, steps=1)


@case
def deep_copies_keep_their_values(client):
    plain, layer, _ = twins(client, Mlp, rows, pins={"up.weight": [0, 1]})
    optimizer = paddle.optimizer.Adam(parameters=layer.parameters())
    layer(*rows()).backward()
    best, up = copy.deepcopy(layer.state_dict()), copy.deepcopy(layer.up)
    optimizer.step()
    for name, want in plain.state_dict().items():
        assert_close(best[name], want, name)
    assert_close(up.weight, plain.up.weight, "a sublayer's weight")
    moments = {k: x for k, x in optimizer.state_dict().items() if "moment" in k}
    assert any(x._local_shape != x.shape for x in moments.values())
    for name, got in copy.deepcopy(moments).items():
        assert_close(got, moments[name], name)
    optimizer.clear_grad()
    layer.set_state_dict(best)
    assert_train_alike(plain, layer, rows, steps=1)


@case
def norms_are_those_of_whole_gradients(client):
    plain, layer, _ = twins(client, Mlp, rows, pins={"up.weight": [0, 1]})
    batch, norms = rows(), []
    for x in layer, plain:
        (x(*batch) + x.up.weight.square().sum()).backward()
        norms.append(nn.utils.clip_grad_norm_(x.parameters(), 0.1))
    assert_close(*norms, "norm")
    assert_close(layer.up.weight.grad, plain.up.weight.grad, "clipped")


@case
def ranks_that_disagree_all_raise(client):
    _, layer, _ = twins(client, Mlp, rows)
    x, y = rows()
    is_last = dist.get_rank() == 3
    with pytest.raises(shardplan.FailedPreconditionError, match=r"call: differs .* DataLoader"):
        layer(x + is_last, y)
    with pytest.raises(shardplan.ShardplanError, match="missing" if is_last else r"ranks \[3\]"):
        layer(x) if is_last else layer(x, y)
    with pytest.raises(Exception, match="backward: differs"):
        (layer(x, y) * (1 + is_last)).backward()


@case
def misuse_is_refused(client):
    loss = twins(client, Mlp, rows)[1](*rows())
    loss.backward(retain_graph=True)
    with pytest.raises(Exception, match="has run already"):
        loss.backward()
    with shardplan.Client(sys.argv[1]) as brief:
        _, layer, plan = twins(brief, Mlp, rows, training=False)
    with pytest.raises(Exception, match="needs a plan with training=True"):
        layer(*rows()).backward()
    with pytest.raises(shardplan.FailedPreconditionError, match=r"client is closed.*\(6, 16\)"):
        layer(*rows(6))
    with pytest.raises(ValueError, match=r"without paddle\.DataParallel"):
        paddle.DataParallel(layer)
    with pytest.raises(ValueError, match="state_dict"):
        copy.deepcopy(layer)
    layer.down = nn.Linear(32, 4)
    with pytest.raises(ValueError, match=r"down.weight: got .* None"):
        layer(*rows())
    with pytest.raises(ValueError, match=r"up.weight: got .*\[16, 8\]"):
        shardplan.paddle.parallelize(Mlp(8), plan, dist.ProcessMesh(MESHES["grid"]))
    with pytest.raises(ValueError, match=r"mesh.shape: got \[4\]"):
        shardplan.paddle.parallelize(Mlp(), plan, dist.ProcessMesh(MESHES["line"]))


def main(address, folder, *names):
    dist.init_parallel_env()
    failures = {}
    with shardplan.Client(address) as client:
        for name in names or CASES:
            try:
                failures[name] = CASES[name](client)
            except (Exception, pytest.fail.Exception):
                failures[name] = traceback.format_exc()
            Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(failures))


if __name__ == "__main__":
    main(*sys.argv[1:])
