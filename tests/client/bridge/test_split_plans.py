"""Plans with microbatches or stages: what they keep, how they evaluate, and that they run."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import shardplan
import shardplan.torch
from shardplan.torch._stages import given_inputs, input_shardings, stages_of
from tests.client.bridge import training, zoo


class Block(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.linear, self.shared = nn.Linear(16, 16), shared

    def forward(self, x):
        return x + self.shared(self.linear(x).tanh())


class Tagger(nn.Module):
    """Its blocks share a frozen layer. Only training reads `probe`, and only eval() `summary`."""

    def __init__(self, summarizes=False):
        super().__init__()
        shared = nn.Linear(16, 16).requires_grad_(False)
        self.embed = nn.Embedding(32, 16)
        self.blocks = nn.Sequential(*(Block(shared) for _ in range(4)))
        self.head, self.probe = nn.Linear(16, 32), nn.Linear(16, 1)
        self.summary = nn.Linear(16, 4) if summarizes else None
        self.register_buffer("mean", torch.zeros(16))

    def forward(self, ids, labels):
        hidden = self.blocks(self.embed(ids))
        logits = self.head(hidden)
        results = {"loss": functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}
        if self.training:
            results["loss"] = results["loss"] + self.probe(hidden).square().mean().sqrt()
            self.mean.lerp_(hidden.detach().mean((0, 1)), 0.5)
        if self.summary:
            results["summary"] = self.summary(hidden)
        return results | {"logits": logits, "hits": (logits.argmax(-1) == labels).sum()}


def tagged():
    ids = torch.randint(32, (8, 6))
    labels = ids.where(torch.rand(8, 6) < torch.linspace(0, 1, 8)[:, None], -100)
    labels[:2] = -100
    return (ids, labels), {}


TAGGER = zoo.Case(Tagger, tagged)


def calls_in_each_mode(plan):
    model = training.parallel_model(TAGGER, plan) if plan else TAGGER.model()
    args, _ = TAGGER.batch()

    def call():
        results = model(*args)
        if model.training:
            results["loss"].backward()
        return {k: training.whole(x) for k, x in results.items() if torch.is_tensor(x)}

    calls = {"train": call()}
    model.eval()
    calls["eval"] = call()
    with torch.no_grad():
        calls["no_grad"] = call()
    model.train()
    calls["again"] = call()
    return calls | {"gradients": training.gradients_of(model), "mean": training.whole(model.mean)}


@pytest.mark.parametrize(
    "options",
    [
        {"pipeline": 0},
        {
            "microbatches": 4,
            "pipeline": shardplan.Pipeline(0, virtual_stages=2),
            "keep": ["logits"],
        },
    ],
    ids=["stages", "both"],
)
def test_a_saved_plan_trains_and_evaluates(client, pool, tmp_path, options):
    training.plan_of(client, TAGGER, (2, 2), **options).save(tmp_path / "plan.json")
    plan = shardplan.torch.load_plan(tmp_path / "plan.json")
    stored, evaluated = input_shardings(plan), input_shardings(plan.evaluation)
    assert all(evaluated[name] == stored[name] for name, _ in Tagger().named_parameters())
    assert {x.role for s in stages_of(plan.evaluation) for x in s.plan.nodes} == {"forward"}
    assert len({x.tensor for _, x in given_inputs(plan) if "shared.weight" in x.name}) == 1

    expected = calls_in_each_mode(None)
    if "keep" not in options:
        del expected["train"]["logits"], expected["again"]["logits"]
    training.assert_close(pool.run(calls_in_each_mode, plan), [expected] * 4)


def test_evaluation_leaves_out_what_no_stage_can_compute(client):
    case = zoo.Case(functools.partial(Tagger, summarizes=True), tagged)
    plan = training.plan_of(client, case, (2,), pipeline=0)
    assert plan.evaluation is not None and plan.variants[0].rewrite.keep == ()


class Wide(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        return {"loss": logits.square().mean(), "logits": logits}


def rows():
    return (torch.randn(512, 4),), {}


WIDE = zoo.Case(functools.partial(Wide, 4, 64), rows)


def test_kept_results_count_for_all_microbatches(client):
    def planned(**options):
        return training.plan_of(client, WIDE, (1,), microbatches=64, **options)

    logits_bytes = 512 * 64 * 4
    lean = planned(memory_bytes=logits_bytes // 2)
    assert lean.evaluation is None  # It would not fit with the logits, and is the same without.
    kept = planned(memory_bytes=2 * logits_bytes, keep=["logits"])
    assert logits_bytes < kept.peak_memory_bytes <= kept.memory_budget_bytes == 2 * logits_bytes
    with pytest.raises(shardplan.FailedPreconditionError, match="results of all microbatches"):
        planned(memory_bytes=logits_bytes + 1000, keep=["logits"])


def read_logits(plan):
    model = training.parallel_model(WIDE, plan)
    args, _ = WIDE.batch()
    with pytest.raises(shardplan.FailedPreconditionError, match=r"keep=\['logits'\]"):
        model(*args)["logits"].argmax(-1)
    with torch.no_grad():
        logits = training.whole(model(*args)["logits"])
    model(*args)["loss"].backward()
    return logits


def test_a_call_without_gradients_gives_every_result(client, pool):
    plan = training.plan_of(client, WIDE, (4,), microbatches=2)
    model, args, _ = WIDE.build()
    training.assert_close(pool.run(read_logits, plan), [model(*args)["logits"]] * 4)


DROPPING = zoo.Case(functools.partial(zoo.Mlp, dropout=0.5), zoo.CASES["mlp"].make_batch)


def evaluated_loss(plan):
    return training.loss_of(training.parallel_model(DROPPING, plan).eval(), DROPPING).detach()


@pytest.mark.parametrize(("mesh", "virtual_stages"), [((4,), 1), ((2, 2), 2)])
def test_evaluation_has_other_segments_than_training(client, pool, mesh, virtual_stages):
    """The third chunk is only a dropout."""
    stages = shardplan.Pipeline(0, virtual_stages=virtual_stages, chunk_segments=(1, 1, 1, 4))
    plan = training.plan_of(client, DROPPING, mesh, pipeline=stages, microbatches=2)
    expected = training.loss_of(DROPPING.model().eval(), DROPPING)
    training.assert_close(pool.run(evaluated_loss, plan), [expected] * 4)


class Stateful(nn.Module):
    """Sequence first. It keeps a state for each row, and changes its argument."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4))
        self.register_buffer("state", torch.zeros(8, 4))

    def forward(self, x):
        hidden = checkpoint(self.layers, x.cumsum(0) + self.state, use_reentrant=False).cumsum(0)
        self.state.copy_(x.sum(0) + 0 * hidden.detach()[-1])
        x.mul_(2)
        return {"loss": hidden.flatten(0, 1).square().mean().sqrt(), "hidden": hidden}


def sequences():
    return (torch.randn(3, 8, 4),), {}


STATEFUL = zoo.Case(Stateful, sequences)


def check_stateful(plan):
    model, ((x,), _) = training.parallel_model(STATEFUL, plan), STATEFUL.batch()
    given = x.clone()
    results = model(given)
    results["loss"].backward()
    training.assert_close((given, training.whole(model.state)), (2 * x, x.sum(0)))
    # The sweep that finds the mean must draw what the step does.
    hidden = training.whole(results["hidden"]).requires_grad_()
    loss = hidden.square().mean().sqrt()
    (gradient,) = torch.autograd.grad(loss, hidden)
    training.assert_close(results["loss"], loss)
    of_bias = (gradient * torch.arange(1, 4)[:, None, None]).sum((0, 1))
    training.assert_close(training.whole(model.layers[2].bias.grad), of_bias)


def test_updates_and_random_numbers_are_the_whole_batch_s(client, pool):
    plan = training.plan_of(client, STATEFUL, (2, 2), microbatches=2, keep=["hidden"])
    pool.run(check_stateful, plan)
