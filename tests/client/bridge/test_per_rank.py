"""Each rank passes its own rows, and gets what one process gives for them among all rows."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers import T5Config, T5ForConditionalGeneration

import shardplan.torch
from shardplan import FailedPreconditionError, InvalidArgumentError
from tests.client.bridge import zoo
from tests.client.bridge.training import assert_close, planned_on_ranks, take_gradients

PADDING = {"input_ids": 0, "attention_mask": 0, "labels": -100}


def texts(shapes, label_lengths=None, masked=True):
    """Each rank's batch, and that of one process."""
    torch.manual_seed(len(shapes[0]) + shapes[0][1])
    batches = []
    for rank, shape in enumerate(shapes):
        tokens = torch.randint(1, 64, shape)
        labels = torch.randint(1, 64, (shape[0], label_lengths[rank])) if label_lengths else tokens
        batches.append({"input_ids": tokens, "attention_mask": tokens * 0 + 1, "labels": labels})
    together = {
        name: nn.utils.rnn.pad_sequence([row for x in batches for row in x[name]], True, value)
        for name, value in PADDING.items()
    }
    return [{k: x[k] for k in x if masked or k != "attention_mask"} for x in batches], together


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = T5Config(**sizes, vocab_size=64, dropout_rate=0.0, decoder_start_token_id=0)
    return T5ForConditionalGeneration(config)


# A padded length equals Llama's width, and T5's.
EVEN = texts([(2, 8)] * 4)
RAGGED = texts([(2, 32), (1, 5), (3, 9), (1, 31)])
CASES = {
    "llama": (zoo.llama, [RAGGED, EVEN], {"pins": {"lm_head.weight": [1, None]}}),
    "stages": (zoo.llama, [EVEN, RAGGED], {"microbatches": 2, "pipeline": 0, "keep": ["logits"]}),
    "bert": (
        zoo.CASES["bert"].make_model,
        [texts([(1, 4), (2, 9), (1, 7), (1, 2)], None, False)],
        {},
    ),
    "t5": (t5, [texts([(2, 8), (1, 5), (1, 3), (2, 4)], [3, 8, 2, 6])], {}),
}


def train(address, name):
    build, steps, options = CASES[name]
    batches = [own[dist.get_rank()] if address else together for own, together in steps]
    torch.manual_seed(0)
    model, _ = planned_on_ranks(address, build(), (), batches[0], batch="per_rank", **options)
    seen = []
    for batch in batches:
        out = model(**batch)
        out.loss.backward()
        assert type(out.logits) is type(out.loss) is torch.Tensor
        encoded = out.get("encoder_last_hidden_state", torch.empty(0, 0))
        seen.append(
            (out.loss.detach(), take_gradients(model), out.logits.detach(), encoded.detach())
        )
    return seen


@pytest.mark.parametrize("name", CASES)
def test_ragged_batches(pool, server_address, name):
    expected = train(None, name)
    for rank, seen in enumerate(pool.run(train, server_address, name)):
        for got, (loss, gradients, logits, encoded), (batches, _) in zip(
            seen, expected, CASES[name][1], strict=True
        ):
            start = sum(len(x["input_ids"]) for x in batches[:rank])
            (count, length), labels = batches[rank]["input_ids"].shape, batches[rank]["labels"]
            own = slice(start, start + count)
            wanted = loss, gradients, logits[own, : labels.shape[1]], encoded[own, :length]
            assert_close(got, wanted)


class Signals(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 6, bias=False)

    def forward(self, x, weights):
        y = self.linear(x) * weights
        return {"by_time": y.transpose(0, 1)[1:], "total": y.sum((0, 1)), "flat": y.flatten(0, 1)}


SIGNALS = [
    torch.randn(n, t, 3, generator=torch.manual_seed(t))
    for n, t in ((1, 6), (2, 3), (1, 4), (2, 2))
]
WEIGHTS = torch.arange(6.0)


def own_loss(out):
    return out["by_time"].sin().sum() + out["total"].square().sum()


def pass_signals(address):
    torch.manual_seed(0)
    rank, x = dist.get_rank(), SIGNALS[dist.get_rank()]
    with pytest.raises(InvalidArgumentError, match=r"x: has shape \[2, 3, 3\] on rank 1.* pad="):
        planned_on_ranks(address, Signals(), (x, WEIGHTS), {}, batch="per_rank")
    torch.manual_seed(0)
    model, _ = planned_on_ranks(
        address, Signals(), (x, WEIGHTS), {}, batch="per_rank", pad={"x": 0}
    )
    for args, message in [
        ((x, WEIGHTS + (rank == 2)), "weights: differs between rank 0 and rank 2"),
        ((x, WEIGHTS[: 5 if rank else 6]), r"weights: has shape \[5\] on rank 1"),
        ((x.double() if rank == 3 else x, WEIGHTS), "x: got a 3-dim tensor of torch.float64 on"),
        ((x[:0] if rank == 3 else x, WEIGHTS), "x: has no rows on rank 3, which has run out"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            model(*args)
    with pytest.raises((InvalidArgumentError, FailedPreconditionError), match="missing a required"):
        model(x) if rank == 1 else model(x, WEIGHTS)
    out = model(x, WEIGHTS)
    with pytest.raises(FailedPreconditionError, match=r"flat: .* which part of its \[36, 6\]"):
        out["flat"].sum()
    own_loss(out).backward()
    return out["by_time"].detach(), out["total"].detach(), take_gradients(model)


def test_other_arguments_and_results(pool, server_address):
    torch.manual_seed(0)
    model = Signals()
    outs = [model(x, WEIGHTS) for x in SIGNALS]
    total = sum(out["total"] for out in outs)
    (sum(own_loss(out | {"total": total}) for out in outs) / 4).backward()
    gradients = take_gradients(model)
    expected = [(out["by_time"].detach(), total.detach(), gradients) for out in outs]
    torch.testing.assert_close(pool.run(pass_signals, server_address), expected)


class Classes(nn.Linear):
    def forward(self, x, classes, pixel_values=None):
        return (super().forward(x) @ classes.T).logsumexp(1).mean() + pixel_values.sum(
            0
        ) @ self.bias


def pass_what_has_no_rows(address):
    torch.manual_seed(0)
    model, classes, images = Classes(4, 4), torch.randn(3, 4), torch.randn(2, 4)
    calls = [(torch.randn(4 * count, 4), classes) for count in (4, 3)]
    kwargs = {"pixel_values": images}
    if address:
        rank = dist.get_rank()
        calls = [(x.chunk(4)[rank], classes) for x, _ in calls]
        kwargs = [{}, {"pixel_values": None}, {"pixel_values": images[:0]}, kwargs][rank]
    model, _ = planned_on_ranks(address, model, calls[0], kwargs, batch="per_rank")
    return [model(*args, **kwargs).item() for args in calls]


def test_a_size_that_happens_to_be_the_rows_and_images_on_one_rank(pool, server_address):
    assert_close(pool.run(pass_what_has_no_rows, server_address), [pass_what_has_no_rows(None)] * 4)


class Unmasked(nn.Embedding):
    def forward(self, input_ids):
        return super().forward(input_ids).mean()


class Pooled(nn.Embedding):
    def forward(self, input_ids, attention_mask, pool):
        return pool(super().forward(input_ids)).sum()


def pad_what_cannot_be(address):
    own = RAGGED[0][dist.get_rank()]
    with pytest.raises(InvalidArgumentError, match="takes no attention_mask that would hide"):
        planned_on_ranks(address, Unmasked(64, 4), own["input_ids"], {}, batch="per_rank")
    with pytest.raises(InvalidArgumentError, match="logits_to_keep: counts from the end"):
        planned_on_ranks(address, zoo.llama(), (), own | {"logits_to_keep": 1}, batch="per_rank")
    for pool in (lambda x: x[:, -1], lambda x: x[:, -8:], lambda x: x.flip(1)[:, 0]):
        args = own["input_ids"], own["attention_mask"], pool
        model, _ = planned_on_ranks(address, Pooled(64, 32), args, {}, batch="per_rank")
        with pytest.raises(InvalidArgumentError, match="counts from the end of it"):
            model(*args)


def test_padding_that_would_change_a_result_is_refused(pool, server_address):
    pool.run(pad_what_cannot_be, server_address)


def test_a_mesh_without_ranks_takes_all_to_have_as_many_rows(client):
    def planned(**options):
        return shardplan.torch.plan(
            client, Signals(), (SIGNALS[1], WEIGHTS), mesh=(2, 2), **options
        )

    rows = planned(batch="per_rank").tensor("x")
    assert (rows.shape, rows.cuts) == ((8, 3, 3), ((0, 1), (), ()))
    for options, message in [
        ({"batch": "rank"}, "batch: got 'rank', expected one of whole, per_rank"),
        ({"pad": {"x": 0}}, 'pad: needs batch="per_rank"'),
        ({"batch": "per_rank", "pad": {"y": 0}}, "pad: got 'y', expected one of the arguments"),
        ({"batch": "per_rank", "pad": {"x": "0"}}, r"pad\['x'\]: got '0', expected a number"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            planned(**options)
