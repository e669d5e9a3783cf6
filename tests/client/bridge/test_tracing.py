"""What tracing makes of the things that models do."""

import dataclasses
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import shardplan
from shardplan.torch._lowering.kernel import Block
from shardplan.torch._tracing.options import ImportOptions
from tests.client.bridge import zoo
from tests.client.bridge.kernels import WholeRun, assert_traced_faithfully
from tests.client.bridge.operators import Around
from tests.client.bridge.traces import trace

X = torch.linspace(-1, 1, 20).view(5, 4)


def traced(model, *args, training=True):
    return trace(model, args or (X,), {}, training=training)


def graph_of(result):
    return result.graph.request(shardplan.Mesh([1])).graph


def test_a_meta_model_gives_the_same_trace_with_its_literals():
    def body(self, x):
        return (self.linear(x) * torch.tensor([1.0, 2, 3, 4], device=x.device)).sum()

    real, meta = traced(Around(body)), traced(Around(body).to("meta"), X.to("meta"))
    assert meta.digest == real.digest and graph_of(meta) == graph_of(real)
    assert [x.tolist() for x in meta.constants.values()] == [[1, 2, 3, 4]]


def test_the_model_is_left_as_it_was():
    model, args, _ = zoo.CASES["convnet"].build()
    model.layers[1].eval()
    model.layers[0].requires_grad_(False)

    def state():
        tensors = model.state_dict(keep_vars=True).values()
        flags = [module.training for module in model.modules()]
        return flags, [(id(x), x.requires_grad, x.tolist()) for x in tensors]

    before, seed = state(), torch.get_rng_state()
    traced(model, *args)
    assert state() == before and torch.equal(torch.get_rng_state(), seed)


def test_hooks_and_caches_that_a_call_adds_are_taken_back():
    def body(self, x):
        if not self.cache:
            self.linear.register_forward_hook(lambda _, args, y: y * 2)
        return self.linear(x) + self.cache.setdefault("ones", torch.ones(4))

    model = Around(body)
    model.cache = {}
    assert traced(model).digest == traced(model).digest
    assert not model.cache and not model.linear._forward_hooks


def test_a_plain_attribute_is_not_changed_even_by_a_call_that_is_refused():
    model = Around(lambda self, x: x + self.count.add_(1))
    model.count = torch.zeros(())
    with pytest.raises((RuntimeError, shardplan.InvalidArgumentError), match="buffer"):
        traced(model)
    assert model.count == 0


def test_what_the_caller_has_switched_on_does_not_count():
    model = Around(lambda self, x: (self.linear(x) + torch.ones(4)).sum())
    plain = traced(model)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
        result = traced(model)
    assert result.digest == plain.digest and list(result.constants.values()) == [1]


def test_the_digest_covers_what_only_kernels_know():
    bodies = [
        lambda self, x: self.linear(x).clamp(max=1),
        lambda self, x: self.linear(x).clamp(max=2),
        lambda self, x: self.linear(x) + torch.full_like(x, 1),
        lambda self, x: self.linear(x) + torch.full_like(x, 2),
        lambda self, x: self.linear(x) + torch.arange(0, 4),
        lambda self, x: self.linear(x) + torch.arange(1, 5),
    ]
    assert len({traced(Around(body)).digest for body in bodies}) == len(bodies)


def test_names_are_alike_from_layer_to_layer():
    layer = lambda self, x: (self.linear(x) * x).sin() * x  # noqa: E731
    nodes = graph_of(traced(nn.Sequential(Around(layer), Around(layer)))).nodes
    names = ["linear.linear", "mul", "sin", "mul_1"]
    assert [node.outputs[0] for node in nodes] == [f"{i}.{x}" for i in (0, 1) for x in names]


def test_a_node_has_the_scope_of_its_innermost_module():
    layer = Around(lambda self, x: self.linear(x).mean(0))
    model = Around(lambda self, x: self.layers(x).sin())
    model.layers = nn.Sequential(layer)
    assert [(node.op, node.scope) for node in graph_of(traced(model)).nodes] == [
        ("linear_v2", "layers.0.linear"),
        ("sum", "layers.0"),
        ("scale", "layers.0"),
        ("sin", ""),
    ]


def test_no_ops_and_dead_ops_go_and_equal_calls_merge():
    def body(self, x):
        torch.histc(x)
        y = self.linear(x.contiguous().float().detach()[:].view(20).view(5, 4).T.T * 1)
        return y.exp() + y.clone().exp()

    assert [node.op for node in graph_of(traced(Around(body))).nodes] == ["linear_v2", "exp", "add"]


def test_tied_parameters_are_one_input_and_unused_ones_stay(client):
    model = Around(lambda self, x: self.tied(self.linear(x)).square().sum())
    model.tied, model.unused = nn.Linear(4, 4, bias=False), nn.Parameter(torch.ones(3))
    model.tied.weight = model.linear.weight
    model.linear.bias.requires_grad_(False)
    inputs = [(x.name, x.frozen) for x in graph_of(traced(model)).inputs]
    assert inputs == [
        ("x", False),
        ("unused", False),
        ("linear.weight", False),
        ("linear.bias", True),
    ]
    assert_traced_faithfully(client, model, (X,))


def test_a_buffer_is_updated_without_a_gradient(client):
    def body(self, x):
        y = self.linear(x)
        with torch.no_grad():
            self.average.mul_(0.5).add_(y.float().mean(0))
        return ((y - self.average) * y).sum()

    model = Around(body)
    model.register_buffer("average", torch.ones(4))
    run = assert_traced_faithfully(client, model, (X,))
    torch.testing.assert_close(run.values[traced(model).updated["average"]], model.average)


def test_assigning_a_buffer_updates_it(client):
    def body(self, x):
        self.calls = self.calls + 1
        return (self.linear(x) * self.calls).sum()

    model = Around(body)
    model.register_buffer("calls", torch.tensor(2))
    run = assert_traced_faithfully(client, model, (X,))
    assert run.values[traced(model).updated["calls"]] == model.calls == 3


def _fills_new_tensors(self, x):
    made = [torch.zeros(4), torch.tensor([0.0] * 4), x.new_ones(4), torch.ones_like(x[0])]
    for row, tensor in zip(self.linear(x), made, strict=False):
        tensor[1:] += row[1:]
    return torch.stack(made).square().sum()


def _changes_unmarked_views(self, x):
    square, same = x[:4].clone(), self.count.type_as(x)
    torch.einsum("ii->i", square).add_(1)
    self.count.add_(1)
    return (self.linear(square) * same).square().sum()


def _reshapes_in_place(self, x):
    y = self.linear(x) + 1
    earlier = y * 2
    return (y.t_().unsqueeze_(0).mT + earlier).square().sum()


def _maps_rows(self, x):
    return torch.vmap(lambda row: self.linear(row).outer(row).softmax(0)[0])(x).square().sum()


def _takes_a_gradient(self, x):
    y = self.linear(x)
    (slope,) = torch.autograd.grad((y * y).sum(), y)
    return (y * slope).sum()


def _views_in_inference_mode(self, x):
    rows = x.view(4, 5)
    with torch.inference_mode():
        more = x.view(4, 5) * 2
    return self.linear((rows + more).T).square().sum()


@pytest.mark.parametrize(
    "body",
    [
        *(_fills_new_tensors, _changes_unmarked_views, _reshapes_in_place),
        *(_maps_rows, _takes_a_gradient, _views_in_inference_mode),
    ],
)
def test_changes_in_place_and_other_modes_keep_values_and_gradients(client, body):
    model = Around(body)
    model.register_buffer("count", torch.ones(4))
    assert_traced_faithfully(client, model, (X,), options=ImportOptions(replicate_unsupported=True))


def test_calls_that_differ_only_in_a_number_s_type_get_their_own_dtypes():
    result = traced(Around(lambda self, x: [(x > 0) + n for n in (1, 1.0, True, 1, 1.0)]))
    dtypes = [result.specs[name].dtype for name in result.results]
    assert dtypes == [torch.int64, torch.float32, torch.bool, torch.int64, torch.float32]


def test_a_shared_layer_has_each_of_its_names_in_turn():
    nodes = graph_of(traced(nn.Sequential(*[nn.Linear(4, 4)] * 3))).nodes
    assert [node.scope for node in nodes] == ["0", "1", "2"]


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, rate):
        ctx.rate = rate
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.rate * gradient, None


class _PerRow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / len(gradient)


class _Halved(torch.autograd.Function):
    @staticmethod
    def forward(x, power=2):
        return x**power

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2, None


_reverse = _Reversed.apply


def test_an_autograd_function_keeps_its_formula_on_shards(client):
    def body(self, x):
        y = self.linear(x)
        with torch.no_grad():
            fixed = _reverse(y, 2.0)
        return (_reverse(y, 3.0).sin() * fixed + _Halved.apply(y)).sum()

    assert assert_traced_faithfully(client, Around(body), (X,)).check_every_strategy() > 0


def test_an_autograd_function_that_reads_sizes_is_not_taken_as_pointwise():
    with pytest.raises(shardplan.torch.UnsupportedOpsError, match="_PerRow, in the model itself"):
        traced(Around(lambda self, x: _PerRow.apply(self.linear(x)).sum()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_code_computes_what_it_would_otherwise(reentrant):
    def body(self, x):
        return checkpoint(self.linear, self.linear(x), use_reentrant=reentrant).sum()

    plain = traced(Around(lambda self, x: self.linear(self.linear(x)).sum()))
    assert traced(Around(body)).digest == plain.digest


@dataclasses.dataclass(frozen=True)
class _Output:
    loss: torch.Tensor
    extras: object


@pytest.mark.parametrize(
    "wrap",
    [
        lambda loss: _Output(loss, {"steps": 3, "nested": _Output(loss + 1, None)}),
        lambda loss: types.SimpleNamespace(name="run", loss=loss),
        lambda loss: {"twice": loss * 2, "loss": loss},
        lambda loss: (loss.detach() / 2, [loss * 2], loss),
    ],
    ids=["dataclass", "namespace", "dict", "tuple"],
)
def test_results_keep_their_types_and_the_loss_is_found(client, wrap):
    model = Around(lambda self, x: wrap(self.linear(x).sum()))
    result = traced(model)
    run = WholeRun(client, result, model, (X,), {})
    assert run.returned() == model(X)
    assert run.values[result.loss] == model.linear(X).sum()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_view_of_a_parameter_that_was_kept_is_refused(device):
    model = Around(lambda self, x: x @ self.kept).to(device).requires_grad_(False)
    model.kept = model.linear.weight.t()
    with pytest.raises(shardplan.InvalidArgumentError, match="reads kept, of shape"):
        traced(model)


def test_a_parameter_in_a_list_or_closure_is_refused():
    listed, enclosed = Around(lambda self, x: x @ self.kept[0]), Around(lambda _, x: x @ weight)
    listed.kept, weight = [listed.linear.weight], enclosed.linear.weight
    for model in (listed, enclosed):
        with pytest.raises(shardplan.InvalidArgumentError, match="kept in a list, closure"):
            traced(model)


def test_a_plain_attribute_may_be_assigned_only_before_it_is_read(client):
    def body(self, x):
        self.center = self.center / 2 + x.mean(0)
        return x - self.center

    model = Around(body)
    model.center = torch.zeros(4)
    with pytest.raises(shardplan.InvalidArgumentError, match=r"model.center in its first call"):
        traced(model)

    pruned = Around(lambda self, x: self.linear(x).square().sum())
    prune.l1_unstructured(pruned.linear, "weight", 0.5)
    assert_traced_faithfully(client, pruned, (X,))


def test_a_model_sees_which_of_its_parameters_are_frozen(client):
    model = Around(
        lambda self, x: sum(p.square().sum() for p in self.parameters() if p.requires_grad)
    )
    model.linear.weight.requires_grad_(False)
    assert_traced_faithfully(client, model, (X,))


def test_a_cut_vocabulary_refuses_an_id_that_no_shard_has():
    (kernel,) = traced(nn.Embedding(8, 4), torch.tensor([0])).kernels
    local = types.SimpleNamespace(inputs=[None, Block((4, 0), (4, 4), (8, 4))])
    assert not kernel(local, torch.tensor([3]), torch.ones(4, 4)).any()
    for stray in (8, -100):
        with pytest.raises(RuntimeError, match="out of range"):
            kernel(local, torch.tensor([stray]), torch.ones(4, 4))


def _clamps_weight(self, x):
    self.linear.weight.data.clamp_(-1, 1)
    return self.linear(x)


def _changes_activation(self, x):
    y = self.linear(x)
    with torch.no_grad():
        y[0] = 1
    return y


def _hooks_activation(self, x):
    y = self.linear(x)
    y.register_hook(torch.neg)
    return y


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (_clamps_weight, "calls clamp_ to change a parameter"),
        (_changes_activation, "in place where autograd does not see it"),
        (lambda self, x: self.register_buffer("seen", x), "assigns seen when it is called"),
        (_hooks_activation, "has a backward hook"),
        (lambda self, x: x if x.sum() > 0 else -x, r"test_tracing.py:\d+ .*torch.where"),
        (lambda self, x: x if torch.rand([]) < 0.1 else -x, "lets a tensor's value decide"),
        (lambda self, x: x[x > 0].sum(), "cannot be planned:\n  aten.index.Tensor, in the model"),
        (lambda self, x: x * x.max().item(), "cannot be planned:\n  aten.*(item|scalar)"),
        (lambda self, x: x.T.as_strided((2, 2), (1, 2)), "cannot be planned:\n  aten.as_strided"),
        (lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "planned:\n  cond"),
        (lambda self, x: self.linear(x).sum().backward(), r"calls backward\(\)"),
        (lambda self, x: torch.func.grad(torch.sum)(x), "torch.func other than vmap"),
        (lambda self, x: torch.ops.aten._print("x"), "_print.default with an effect"),
        (lambda self, x: x * torch.rand(4, generator=torch.Generator()), "passes a Generator"),
        (lambda self, x: x + X[0].add_(1), "changes a tensor in a list, closure or global"),
        (lambda self, x: [x, iter([])], "returned a list_iterator"),
    ],
)
def test_what_a_plan_cannot_do_is_refused(body, message):
    model = Around(body)
    with pytest.raises(shardplan.InvalidArgumentError, match=message):
        traced(model)
    assert type(model.linear.weight) is nn.Parameter
