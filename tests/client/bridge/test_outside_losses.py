"""Gradients flow back from any result."""

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

import shardplan.torch
from shardplan import FailedPreconditionError, InvalidArgumentError
from tests.client.bridge import zoo
from tests.client.bridge.meshes import device_type
from tests.client.bridge.training import assert_close, planned_on_ranks, take_gradients, whole

X = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Heads(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.body, self.first, self.second = (nn.Linear(8, 8) for _ in range(3))
        self.norm, self.dropout = nn.BatchNorm1d(8), nn.Dropout(dropout)

    def forward(self, x):
        hidden = self.dropout(self.norm(self.body(x)))
        first = self.first(hidden)
        # Its gradient would be NaN even if a zero flowed into it.
        second = (self.second(hidden) * 0).sqrt()
        ends = {"first": first, "second": second, "hidden": hidden, "mean": hidden.exp().mean()}
        return {"loss": first.square().mean(), "best": first.argmax(1), "copy": x * 2} | ends


HEADS = zoo.Case(Heads, lambda: ((X,), {}))


def differentiate_each(address):
    model, _ = planned_on_ranks(address, *HEADS.build(), pins={"*.weight": None, "x": [0, 1]})
    seen = []
    for loss_of in (
        lambda out: out["loss"] + full(out["hidden"]).sin().sum(),
        lambda out: out["loss"] + full(out["hidden"]).cos().sum(),
        lambda out: full(out["first"].exp().sum()) + out["mean"],
        lambda out: full(out["hidden"])[0].exp().sum() + full(model(X * 2)["first"]).exp().sum(),
        lambda out: out["loss"],
    ):
        out = model(X)
        assert not (out["best"].requires_grad or out["copy"].requires_grad)
        loss_of(out).backward()
        seen.append(take_gradients(model))
    model.eval()(X)["loss"].backward()
    return seen, take_gradients(model), whole(model.norm.running_mean)


def test_each_set_of_results_gives_one_processs_gradients(pool, server_address):
    expected = differentiate_each(None)
    assert "second.weight" not in expected[0][0]
    got = pool.run(differentiate_each, server_address)
    torch.testing.assert_close(got, [expected] * 4, rtol=1e-4, atol=1e-4)


def run_again_with_dropout(address):
    model, _ = planned_on_ranks(address, Heads(dropout=0.5), (X,), {})
    out = model(X)
    full(out["hidden"]).sum().backward()
    is_kept = whole(out["hidden"]) != 0
    assert 0 < is_kept.sum() < is_kept.numel()
    assert_close(whole(model.norm.bias.grad), 2.0 * is_kept.sum(0))


def test_a_forward_pass_that_runs_again_draws_the_same(pool, server_address):
    pool.run(run_again_with_dropout, server_address)


def preferences(rank=None):
    """Chosen and rejected answers, whose lengths differ by rank."""
    generator = torch.Generator().manual_seed(3)
    pairs = []
    for lengths in ([7, 5, 6, 4], [3, 6, 6, 5]):
        tokens = torch.randint(1, 64, (8, max(lengths)), generator=generator)
        mask = torch.arange(max(lengths)) < torch.tensor(lengths).repeat_interleave(2)[:, None]
        own = slice(None) if rank is None else (slice(2 * rank, 2 * rank + 2), slice(lengths[rank]))
        device = "cpu" if rank is None else device_type()
        pairs.append({"input_ids": tokens[own].to(device), "attention_mask": mask[own].to(device)})
    return pairs


def train_by_dpo(address):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(zoo.llama(initializer_range=0.2), config)
    pairs = preferences(dist.get_rank() if address else None)
    model, _ = planned_on_ranks(address, model, (), pairs[0], batch="per_rank")
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []

    def margin():
        sums = []
        for batch in pairs:
            logits = model(**batch).logits
            logits /= 0.7
            picked = logits[:, :-1].log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])
            sums.append((picked[..., 0] * batch["attention_mask"][:, 1:]).sum(1))
        return sums[0] - sums[1]

    for _ in range(2):
        with torch.no_grad(), model.disable_adapter():
            reference = margin()
        losses = -functional.logsigmoid(0.5 * (margin() - reference))
        losses.mean().backward()
        optimizer.step()
        seen.append((losses.detach(), take_gradients(model)))
    return seen


def test_dpo_with_the_adapter_switched_off_for_reference(pool, server_address):
    expected = train_by_dpo(None)
    for rank, seen in enumerate(pool.run(train_by_dpo, server_address)):
        own = [(losses[2 * rank : 2 * rank + 2], gradients) for losses, gradients in expected]
        torch.testing.assert_close(seen, own, rtol=1e-3, atol=1e-5)


def refuse(address):
    model, _ = planned_on_ranks(address, zoo.llama(), *zoo.text(), microbatches=2, keep=["logits"])
    torch.manual_seed(0)
    with pytest.raises(
        FailedPreconditionError, match=r"for 'logits', but with microbatches.* wraps"
    ):
        full(model(**zoo.text()[1]).logits).sum().backward()

    model, _ = planned_on_ranks(address, *HEADS.build())
    out = model(X)
    with pytest.raises(FailedPreconditionError, match=r"from \['mean'\]., but rank 2"):
        (out["mean"] + (out["loss"] if dist.get_rank() == 2 else 0)).backward()
    outs = model(X), model(X * 2)
    with pytest.raises(FailedPreconditionError, match=r"of call 2 .* rank 1 has .* of call 3 "):
        outs[dist.get_rank() % 2]["mean"].backward()
    out = model(X)
    with pytest.raises(FailedPreconditionError, match=r"backward pass .* rank 1 has 'a call of"):
        model(X) if dist.get_rank() == 1 else out["mean"].backward()
    out = model(x := X.clone())
    x.mul_(2)
    with pytest.raises((FailedPreconditionError, RuntimeError), match=r"in.?place"):
        out["mean"].backward()


def test_what_cannot_be_differentiated_is_refused(pool, server_address, client):
    pool.run(refuse, server_address)
    with pytest.raises(InvalidArgumentError, match="microbatches and pipelines need a scalar"):
        shardplan.torch.plan(client, nn.Linear(8, 8), X, mesh=2, training=True, microbatches=2)
