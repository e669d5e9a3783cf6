"""The microbatches of a call must add up to that call. One process runs them here."""

import collections
import dataclasses
import types

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils import _pytree as pytree
from transformers import MixtralConfig, MixtralForCausalLM
from transformers.modeling_outputs import CausalLMOutput

import shardplan
from shardplan.torch._lowering.kernel import Block
from shardplan.torch._rewriting.draft import Draft
from shardplan.torch._rewriting.results import NotKept, check_names, keeping
from shardplan.torch._rewriting.split import find_split
from shardplan.torch._tracing.options import ImportOptions
from shardplan.torch._tracing.results import Fixed, find_loss
from tests.client.bridge import zoo
from tests.client.bridge.traces import trace


def run_once(draft, given, microbatch, varying):
    """Draws as the runtime does: alike in each sweep, and in each microbatch unless it varies."""

    def blocks(names):
        shapes = {slot: draft.specs[name].shape for slot, name in enumerate(names) if name}
        return {slot: Block((0,) * len(shape), shape, shape) for slot, shape in shapes.items()}

    values = {"": None, **given}
    for index, node in enumerate(draft.nodes):
        local = types.SimpleNamespace(inputs=blocks(node.inputs), outputs=blocks(node.outputs))
        local.device, local.peers = "cpu", None
        local.microbatch = microbatch if index in varying else 0
        torch.default_generator.manual_seed(index + 1000 * local.microbatch)
        results = node.kernel(local, *map(values.get, node.inputs))
        results = [results] if torch.is_tensor(results) else results
        values.update((name, x) for name, x in zip(node.outputs, results, strict=False) if name)
    return values


def run(traced, model, args, kwargs):
    """What the call returns, and its updates, by the rules of `Microbatches`."""
    draft, parts = Draft.of(traced), traced.microbatches
    given = {**traced.constants, **dict(model.named_parameters()), **dict(model.named_buffers())}
    given.update(zip(traced.arguments, pytree.tree_leaves((args, kwargs)), strict=True))
    for total in (total for totals in parts.totals for total in totals):
        given[total] = torch.ones(draft.specs[total].shape, dtype=draft.specs[total].dtype)

    def sweep():
        runs = []
        for i in range(parts.count):
            cut = given.keys() & parts.cuts.keys()
            own = {name: given[name].chunk(parts.count, parts.cuts[name])[i] for name in cut}
            runs.append(run_once(draft, given | own, i, parts.varying))
        outputs = {}
        for name in draft.outputs:
            each = [values[name] for values in runs]
            if name in parts.cuts:
                outputs[name] = torch.cat(each, parts.cuts[name])
            else:
                outputs[name] = sum(each) if name in parts.summed else each[-1]
        return outputs

    for totals in parts.totals:
        outputs = sweep()
        given.update({total: outputs[name].detach() for total, name in totals.items()})
    outputs = sweep()
    leaves = [x.value if isinstance(x, Fixed) else outputs[x] for x in traced.results]
    updates = {name: outputs[output] for name, output in traced.updated.items()}
    return pytree.tree_unflatten(leaves, traced.result_tree), updates


def split(client, model, args, kwargs, count, options=None):
    whole = trace(model, args, kwargs, options, training=None)
    traced = find_split(client, whole, count, True, None).apply(whole)
    # The server must infer the same shapes, and find a way back from the loss.
    request = traced.graph.request(
        shardplan.Mesh([1]), loss=traced.loss, custom_rules=traced.custom_rules
    )
    plan = client.plan_graph(request)
    assert {name: plan.tensor(name).shape for name in traced.specs} == {
        name: spec.shape for name, spec in traced.specs.items()
    }
    return traced


def check(client, model, args, kwargs, count, options=None):
    def outcome(returned):
        gradients = torch.autograd.grad(
            find_loss(returned), list(model.parameters()), materialize_grads=True
        )
        return [x for x in pytree.tree_leaves(returned) if torch.is_tensor(x)], gradients

    traced = split(client, model, args, kwargs, count, options)
    returned, updates = run(traced, model, args, kwargs)
    actual = outcome(returned)
    torch.testing.assert_close(actual, outcome(model(*args, **kwargs)))
    torch.testing.assert_close(updates, {name: model.get_buffer(name) for name in updates})
    return traced


@pytest.mark.parametrize(("case", "count"), [("gpt2", 8), ("vit", 2)])
def test_a_model_of_the_zoo(client, case, count):
    traced = check(client, *zoo.CASES[case].build(), count)
    assert all(traced.microbatches.cuts[name] == 0 for name in traced.arguments if name)
    assert len(traced.microbatches.totals) == 1  # The count of labels.


def test_a_padded_mixture_with_its_balancing_loss(client):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4}
    config = MixtralConfig(**sizes, **heads, use_cache=False, router_aux_loss_coef=1.0)
    _, batch = zoo.CASES["bert"].batch()
    batch["labels"][:2] = -100  # The first microbatch counts none.
    traced = check(
        client, MixtralForCausalLM(config), (), batch | {"output_router_logits": True}, 4
    )
    masks = [x.inputs[3] for x in Draft.of(traced).nodes if x.op == "scaled_dot_product_attention"]
    assert {traced.specs[name].shape[0] for name in masks} == {2}


class Head(nn.Module):
    """Computes `loss(self, x, h, labels)`, where h is [rows, 5]."""

    def __init__(self, loss):
        super().__init__()
        self.linear, self.loss = nn.Linear(3, 5), loss
        self.register_buffer("seen", torch.ones(5))

    def forward(self, x, labels):
        return self.loss(self, x, self.linear(x), labels)


def head(loss, rows=6):
    torch.manual_seed(0)
    return Head(loss), *zoo.labelled(rows, 3, classes=5)


def _with_metrics(m, x, h, y):
    loss = functional.cross_entropy(h, y)
    accuracy = (h.argmax(1) == y).sum() / (y >= 0).sum()
    return {"loss": loss, "accuracy": accuracy, "exp": loss.exp(), "w": m.linear.weight.norm()}


def _joined(m, x, h, y):
    both = torch.cat([h, m.linear(torch.cat([x.sin(), x.cos()]))]).tanh()
    first, rest = both.split([6, 12])
    return (first * rest[6:]).sum() + (rest * torch.arange(12)[:, None]).mean()


def _with_update(m, x, h, y):
    m.seen.mul_(0.9).add_(h.detach().mean(0))
    return h.sum()


# Each with the number of sweeps that it takes.
LOSSES = {
    "a sum": (lambda m, x, h, y: functional.cross_entropy(h, y, reduction="sum"), 0),
    "the batch's size": (lambda m, x, h, y: h.square().sum() / x.shape[0], 0),
    "a penalty counts once": (lambda m, x, h, y: h.mean() + m.linear.weight.square().sum(), 0),
    "only a penalty": (lambda m, x, h, y: {"loss": m.linear.bias.square().sum(), "h": h}, 0),
    "a number is added": (lambda m, x, h, y: 1 - h.tanh().mean(), 0),
    "a narrower dtype": (lambda m, x, h, y: h.double().mean().float(), 0),
    "each row picks": (lambda m, x, h, y: h[torch.arange(len(h)), y].mean(), 0),
    "rows are numbered": (lambda m, x, h, y: (h * torch.arange(len(h))[:, None]).sum(), 0),
    "data mix rows": (lambda m, x, h, y: (h * y.flip(0)[:, None] / y.max()).mean(), 0),
    "the rows come last": (lambda m, x, h, y: (h.T.flatten() * y.repeat(5)).sin().sum(), 0),
    "two batches are joined": (_joined, 0),
    "a buffer is updated": (_with_update, 0),
    "class weights": (lambda m, x, h, y: functional.cross_entropy(h, y, m.seen.cumsum(0)), 1),
    "a baseline": (lambda m, x, h, y: (h - h.detach().mean(0)).square().mean(), 1),
    "data are normalized": (lambda m, x, h, y: m.linear(x / x.var(0)).mean(), 2),
    "metrics": (_with_metrics, 2),
    "a root of a mean": (
        lambda m, x, h, y: (h.square().mean() + m.linear.bias.sum() ** 2).sqrt(),
        1,
    ),
    "a ratio of sums": (lambda m, x, h, y: h.sum() / h.exp().sum() + h.sin().mean(), 1),
}


@pytest.mark.parametrize("why", LOSSES)
def test_a_loss(client, why):
    loss, sweeps = LOSSES[why]
    assert len(check(client, *head(loss), 3).microbatches.totals) == sweeps


@torch.library.custom_op("split_test::shifted", mutates_args=())
def _shifted(x: torch.Tensor) -> torch.Tensor:
    return x.roll(1, 1)


_shifted.register_fake(torch.empty_like)


def test_an_op_without_a_rule_is_split_only_by_a_custom_one(client):
    built = head(lambda m, x, h, y: (_shifted(x).sum(1) @ h).sum() + _shifted(h.detach()).sum())
    with pytest.raises(shardplan.InvalidArgumentError, match="replicated:shifted"):
        split(client, *built, 2, ImportOptions(replicate_unsupported=True))
    rule = shardplan.CustomRule("split_test.shifted", "n k -> n k", whole=["k"])
    check(client, *built, 2, ImportOptions(custom_rules=(rule,)))


def test_each_microbatch_draws_its_own_numbers_but_for_the_weights(client):
    def noisy(m, x, h, y):
        for_weights = functional.dropout(m.linear.bias.exp()) + torch.rand(5)
        return h.sum(), functional.dropout(h * 0 + 1), h * 0 + torch.rand(6, 5), h * 0 + for_weights

    built = head(noisy)
    (_, dropped, drawn, shared), _ = run(split(client, *built, 2), *built)
    assert not torch.equal(*dropped.chunk(2)) and not torch.equal(*drawn.chunk(2))
    assert torch.equal(*shared.chunk(2))


@pytest.mark.parametrize("length", [4, 5])
def test_the_sequence_may_come_first(client, length):
    class Recurrent(nn.Linear):
        def forward(self, x, target):
            return functional.mse_loss(super().forward(x).cumsum(0).tanh().mean(0), target)

    args = torch.randn(length, 6, 3), torch.randn(6, 2)
    cuts = check(client, Recurrent(3, 2), args, {}, 2).microbatches.cuts
    assert cuts == {"x": 1, "target": 0}


def test_a_transformer_of_pytorch_with_a_flattened_loss(client):
    class Language(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.layer = nn.Embedding(8, 8), nn.TransformerEncoderLayer(8, 2, 8, 0.0)

        def forward(self, ids, padding):
            logits = self.layer(self.embed(ids), src_key_padding_mask=padding)
            return functional.cross_entropy(logits.view(-1, 8), ids.view(-1))

    args = torch.randint(8, (4, 4)), torch.arange(4) > torch.arange(4)[:, None]
    assert check(client, Language(), args, {}, 2).specs["embed.embedding"].shape == (4, 2, 8)


REFUSED = {
    "batch norm": (zoo.CASES["convnet"].build, r"batch_norm.* in layers\.1, needs several"),
    "centring": (lambda: head(lambda m, x, h, y: (h - h.mean(0)).square().sum()), "subtract"),
    "contrast": (lambda: head(lambda m, x, h, y: (h @ h.T).logsumexp(1).sum()), "matmul"),
    "halves": (lambda: head(lambda m, x, h, y: (h[:3] * h[3:]).sum()), "slice"),
    "a mixed result": (lambda: head(lambda m, x, h, y: (h.sum(), h.T.flatten())), "spread all"),
    "the largest": (lambda: head(lambda m, x, h, y: h.max()), "amax"),
    "an odd batch": (lambda: head(lambda m, x, h, y: h.sum(), 5), "dim 0 of x: 5 rows"),
    "one row": (lambda: head(lambda m, x, h, y: h.sum(), 1), "none of the model's arguments"),
    "all rows in each": (
        lambda: head(lambda m, x, h, y: h.sum() + m.linear(x.flip(0)).max()),
        "would need all rows",
    ),
}


@pytest.mark.parametrize("why", REFUSED)
def test_a_refusal_names_its_cause(client, why):
    build, message = REFUSED[why]
    with pytest.raises(shardplan.InvalidArgumentError, match=f"microbatches: got 2.*{message}"):
        split(client, *build(), 2)


Pair = collections.namedtuple("Pair", ["scores", "each"])


@dataclasses.dataclass
class Results:
    loss: torch.Tensor
    pair: Pair
    layers: list


def test_a_result_that_is_not_kept_fits_into_a_model_output():
    returned = CausalLMOutput(loss=torch.ones(()), logits=NotKept("logits"))
    assert "logits=<logits: not kept>" in str(returned) and len(returned.to_tuple()) == 2


def test_large_results_are_kept_by_name():
    built = head(lambda m, x, h, y: Results(h.sum(), Pair(h.softmax(0), h.sum(1)), [h, h.sin()]))
    whole = trace(*built, training=None)
    traced = keeping(whole, ["layers.1"])
    assert "softmax" not in {node.op for node in Draft.of(traced).nodes}
    returned, _ = run(traced, *built)
    kinds = [type(x) for x in (returned.loss, *returned.pair, *returned.layers)]
    assert kinds == [torch.Tensor, NotKept, torch.Tensor, NotKept, torch.Tensor]
    assert keeping(whole, ["layers", "pair"]) is whole
    with pytest.raises(ValueError, match=r"keep\[0\]: got 'logit'.*'loss', 'pair', 'layers'"):
        check_names(["logit"], whole)

    scores = returned.pair.scores
    assert "<pair.scores: not kept>" in repr(returned)
    for use in (
        *(lambda: scores.shape, lambda: scores[0], lambda: 2 * scores, lambda: scores == 1),
        *(lambda: torch.ones(1) + scores, lambda: torch.cat([scores]), lambda: list(scores)),
    ):
        with pytest.raises(shardplan.FailedPreconditionError, match=r"keep=\['pair.scores'\]"):
            use()
