"""Autocast and `param_dtype` give the dtypes that they give in PyTorch, on the planned device."""

import collections
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardplan.torch
from shardplan import FailedPreconditionError, Mesh
from shardplan.torch._matching import Mismatch, match
from shardplan.torch._precision import with_precision
from shardplan.torch._tracing.options import ImportOptions
from tests.client.bridge import zoo
from tests.client.bridge.meshes import device_type
from tests.client.bridge.traces import trace
from tests.client.bridge.training import gradients_of, loss_of, parallel_model, plan_of, state_of

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
X = torch.empty(4, 8)


class Around(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.linear = body, nn.Linear(8, 8)

    def forward(self, x):
        return self.body(self.linear, x)


def graph_of(model, args=(X,), kwargs=None, **options):
    traced = trace(model, args, kwargs or {}, ImportOptions(**options), training=True)
    return traced, traced.graph.request(Mesh([1])).graph


def dtypes_seen(body, **options):
    """Of the tensors that `body` returns, as the model's own code sees them."""
    traced, _ = graph_of(Around(lambda *given: [x.dtype for x in body(*given)]), **options)
    return [x.value for x in traced.results]


def after_linear(linear, x):
    y = linear(x)
    wide = (functional.layer_norm(y, [8]), y.softmax(-1), y.square(), y.sum(), y.norm())
    wide += (functional.interpolate(y[None], scale_factor=2.0),)
    return y, torch.einsum("ab,cb->ac", x, y), *wide


@pytest.mark.parametrize(("device", "others"), [("cpu", BF16), ("cuda", F32)])
def test_the_rules_are_those_of_the_planned_device(device, others):
    seen = dtypes_seen(after_linear, device_type=device, autocast_dtype="bfloat16")
    assert seen == [BF16, BF16, *[others] * 6]


def regions(linear, x):
    with torch.autocast(x.device.type):
        own = linear(x)
        with torch.autocast("cuda", enabled=False):
            off = linear(x)
    with torch.autocast("cuda", BF16):
        named = linear(x)
        asked = x.to(torch.get_autocast_dtype("cuda")) if torch.is_autocast_enabled("cuda") else x
    return own, off, named, asked, linear(x)


def test_regions_within_a_model_need_no_gpu():
    assert dtypes_seen(regions, device_type="cuda") == [F16, F32, BF16, BF16, F32]


@pytest.mark.filterwarnings("ignore:.*Disabling autocast", "ignore:This machine has no GPU")
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_the_callers_autocast_counts_on_a_machine_without_a_gpu(dtype):
    assert with_precision(ImportOptions(), "cuda", None).autocast_dtype is None
    with torch.autocast("cuda", dtype):
        assert f"torch.{with_precision(ImportOptions(), 'cuda', None).autocast_dtype}" == str(dtype)
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="does not apply"):
        assert with_precision(ImportOptions(), "cuda", None).autocast_dtype is None


@pytest.mark.parametrize(
    "options", [{"autocast_dtype": "bfloat16", "device_type": "cuda"}, {"param_dtype": "bfloat16"}]
)
def test_layers_are_still_fused(options):
    traced, graph = graph_of(*zoo.CASES["mixtral"].build(), master_dtype="float32", **options)
    counts = collections.Counter(x.op for x in graph.nodes)
    assert (counts["rms_norm"], counts["rotary_embedding"], counts["moe_experts"]) == (3, 2, 1)
    (attention,) = (x for x in graph.nodes if x.op == "scaled_dot_product_attention")
    assert attention.attrs["causal"] and not counts["expand"]
    dtypes = {x.name: x.tensor.dtype for x in graph.inputs}
    assert dtypes["model.layers.0.mlp.experts.down_proj"] == "bfloat16"
    assert dtypes["model.rotary_emb.inv_freq"] == "float32"
    assert set(traced.stored_dtypes.values()) == {"float32"}


@pytest.mark.parametrize(
    ("dtype", "options", "frozen", "bytes_per_element"),
    [
        (F32, {}, False, 4 + 8),
        (BF16, {}, False, 2 + 4),
        (F32, {"param_dtype": BF16}, False, 2 + 4 + 8),
        (F32, {"param_dtype": BF16, "optimizer_bytes_per_element": 4}, False, 2 + 4 + 4),
        (F32, {"param_dtype": BF16}, True, (4 * 64 + (2 + 4 + 8) * 8) / 72),
    ],
)
def test_a_plan_counts_what_adamw_holds(client, dtype, options, frozen, bytes_per_element):
    model = Around(lambda linear, x: linear(x).sum()).to(dtype)
    model.linear.weight.requires_grad_(not frozen)
    plan = shardplan.torch.plan(client, model, X.to(dtype), mesh=1, training=True, **options)
    memory = plan.summary.memory
    assert memory.weights_bytes + memory.optimizer_state_bytes == round(72 * bytes_per_element)


def test_a_plan_fits_another_device_unless_its_rules_differ(client):
    def fits(body):
        with torch.autocast("cpu"):
            plan = shardplan.torch.plan(client, Around(body), X, mesh=1)
        match(plan, trace(Around(body), (X,), {}, plan.options.on("cuda"), training=False))

    fits(lambda linear, x: linear(x))
    with pytest.raises(Mismatch):
        fits(lambda linear, x: linear(x).softmax(-1))


class _Product(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x @ weight

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, gradient):
        return None, ctx.saved_tensors[0].T @ gradient


def test_an_autograd_function_runs_under_the_autocast_that_it_saw():
    model = Around(lambda linear, x: _Product.apply(x, linear.weight))
    traced, _ = graph_of(model, autocast_dtype="bfloat16", replicate_unsupported=True)
    (kernel,) = traced.kernels
    assert kernel(None, torch.ones(4, 8), torch.ones(8, 8))[0].dtype == BF16


def share_moved(model):
    """By a step that would round to nothing in bfloat16."""
    before = state_of(model)
    torch.optim.AdamW(model.parameters(), lr=1e-5).step()
    return (
        torch.cat([(x != before[k]).flatten() for k, x in state_of(model).items()]).float().mean()
    )


def step_under_autocast(case, plan):
    autocast = functools.partial(torch.autocast, "cpu" if plan is None else device_type(), BF16)
    model = zoo.CASES[case].model() if plan is None else parallel_model(case, plan)
    with autocast():
        loss = loss_of(model, case)
    loss.backward()
    if plan is not None:
        with pytest.raises(FailedPreconditionError, match="is called without autocast, but was"):
            loss_of(model, case)
        with autocast(), torch.no_grad():
            assert loss_of(model.eval(), case).item() == pytest.approx(loss.item())
    return loss.item(), gradients_of(model), share_moved(model)


def assert_near(gradients, expected):
    largest = max(x.norm() for x in expected.values())
    for name, gradient in expected.items():
        assert gradients[name].dtype == F32
        assert (gradients[name] - gradient).norm() < 0.03 * gradient.norm() + 1e-4 * largest, name


def test_a_step_under_autocast_is_that_of_one_process(client, pool, ranks_device, tmp_path):
    with torch.autocast(ranks_device, BF16):
        plan_of(client, "gpt2", (2, 2)).save(tmp_path / "plan.json")
    plan = shardplan.torch.load_plan(tmp_path / "plan.json")
    assert plan.tensor("transformer.h.0.mlp.c_fc.weight").dtype == "bfloat16"
    loss, gradients, _ = step_under_autocast("gpt2", None)
    for got in pool.run(step_under_autocast, "gpt2", plan):
        assert got[0] == pytest.approx(loss, rel=1e-3)
        assert_near(got[1], gradients)
        assert got[2] > 0.9


def step_in_bfloat16(plan):
    model = parallel_model("mlp", plan)
    loss_of(model, "mlp").backward()
    return gradients_of(model), share_moved(model)


def test_param_dtype_computes_in_it_and_moves_float32_weights(client, pool):
    alone, ((x, labels), _) = zoo.CASES["mlp"].model().to(BF16), zoo.CASES["mlp"].batch()
    alone(x.to(BF16), labels).backward()
    plan = plan_of(client, "mlp", (2, 2), param_dtype=BF16)
    for gradients, moved in pool.run(step_in_bfloat16, plan):
        assert_near(gradients, {name: x.float() for name, x in gradients_of(alone).items()})
        assert moved > 0.9


def compiled_layers(model):
    model.linear = torch.compile(model.linear)
    return model


def compiled_in_place(model):
    model.compile()
    model.linear.compile()
    return model


def compiled_code(model):
    model.body = torch.compile(model.body)
    model.forward = torch.compile(model.forward)
    return model


@pytest.mark.parametrize("how", [torch.compile, compiled_layers, compiled_in_place, compiled_code])
def test_a_compiled_model_is_planned_like_any(client, how):
    model = how(Around(lambda linear, x: linear(x).sin().sum()))
    plan = shardplan.torch.plan(client, model, X, mesh=1, training=True)
    assert [x.node.op for x in plan.response.nodes][:3] == ["linear_v2", "sin", "sum"]
