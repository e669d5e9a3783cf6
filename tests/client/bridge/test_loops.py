"""What training loops do with a parallelized model."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from tests.client.bridge import zoo
from tests.client.bridge.meshes import device_mesh
from tests.client.bridge.traffic import Traffic
from tests.client.bridge.training import (
    adamw,
    assert_close,
    case_of,
    gradients_of,
    loss_of,
    parallel_model,
    plan_of,
    state_of,
    whole,
)

# Uneven, and in every order of cuts that a 2x2 mesh has.
MIXED_PINS = {
    "layers.0.weight": [[1, 0], None],
    "layers.0.bias": [[0, 1]],
    "layers.3.weight": [1, 0],
    "layers.3.bias": None,
    "layers.5.bias": [[1, 0]],
}


def model_for(case, plan):
    return case_of(case).model() if plan is None else parallel_model(case, plan)


def accumulate_and_clip(plan, options):
    model = model_for("uneven_mlp", plan)
    optimizer = adamw(model, **options)
    for step in range(3):
        loss = loss_of(model, "uneven_mlp", step)
        loss /= 3
        loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=options.get("foreach"))
    optimizer.step()
    return norm.item(), gradients_of(model), state_of(model)


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_accumulation_clipping_and_every_kind_of_optimizer(client, pool, options):
    plan = plan_of(client, "uneven_mlp", (2, 2), pins=MIXED_PINS)
    expected = accumulate_and_clip(None, options)
    assert expected[0] > 0.01
    for result in pool.run(accumulate_and_clip, plan, options):
        assert_close(result, expected)


def penalised_gradients(plan):
    model = model_for("mlp", plan)
    (loss_of(model, "mlp") + model.layers[3].weight.square().sum()).backward()
    return gradients_of(model)


def test_a_penalty_on_the_weights_may_be_added_to_the_loss(client, pool):
    plan = plan_of(client, "mlp", (2, 2), pins={"layers.3.weight": [0, None]})
    assert_close(pool.run(penalised_gradients, plan), [penalised_gradients(None)] * 4)


def evaluate_between_steps(case, plan):
    model = model_for(case, plan)
    loss_of(model, case).backward()
    model.eval()
    with torch.no_grad():
        evaluated = loss_of(model, case, 1)
        with Traffic() as traffic:
            loss_of(model, case, 1)
    with torch.inference_mode():
        inferred = loss_of(model, case, 2).item()
    assert not evaluated.requires_grad
    model.train()
    loss_of(model, case, 3).backward()
    return (evaluated, inferred, gradients_of(model), state_of(model)), traffic.bytes_sent


@pytest.mark.parametrize("case, graphs_differ", [("mlp", False), ("convnet", True)])
def test_evaluation_between_steps(client, pool, case, graphs_differ):
    plan = plan_of(client, case, (2, 2))
    assert (plan.evaluation is not None) == graphs_differ
    results, sent = zip(*pool.run(evaluate_between_steps, case, plan), strict=True)
    assert_close(list(results), [evaluate_between_steps(case, None)[0]] * 4)
    if graphs_differ:
        assert max(sent) == pytest.approx(plan.evaluation.cost.bytes_sent, rel=0.05)
    else:
        assert 0 < max(sent) < plan.cost.bytes_sent


class Dropped(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8, 256))
        self.dropout = nn.Dropout(0.5)

    def forward(self):
        first, second = self.dropout(self.weight), self.dropout(self.weight)
        return {"loss": (first + 3 * second).sum(), "first": first, "second": second}


def no_arguments():
    return (), {}


DROPPED = zoo.Case(Dropped, no_arguments)


def draw_masks(plan):
    model, draws = parallel_model(DROPPED, plan), []
    for reseeds in (True, False, True):
        if reseeds:
            torch.manual_seed(dist.get_rank())
        model.zero_grad()
        returned = model()
        returned["loss"].backward()
        assert_close(whole(model.weight.grad), whole(returned["first"] + 3 * returned["second"]))
        draws.append([returned[key].to_local().detach() for key in ("first", "second")])
    assert whole(model.eval()()["first"]).eq(1).all()
    return draws, returned["first"].placements


def test_dropout_differs_between_shards_and_agrees_between_copies(client, pool):
    # The link along mesh dim 1 is too slow to use, so that dim holds copies.
    cluster = zoo.slow_cluster((2, 2)) | {"links": [{}, {"latency_seconds": 1}]}
    plan = plan_of(client, DROPPED, (2, 2), cluster=cluster, pins={"weight": [0, None]})
    draws, placements = zip(*pool.run(draw_masks, plan), strict=True)
    assert placements[0] == (Shard(0), Replicate())
    (first, second), (next_step, _), (reseeded, _) = draws[0]
    assert_close(draws[0], draws[1])
    assert_close(draws[2], draws[3])
    assert 0.4 < first.eq(0).float().mean() < 0.6
    assert first.equal(reseeded)
    for other in (second, next_step, draws[2][0][0]):
        assert 0.4 < first.ne(other).float().mean() < 0.6


class Noisy(nn.Module):
    def forward(self):
        return torch.randperm(64)


NOISY = zoo.Case(Noisy, no_arguments)


def draw_noise(plan):
    return whole(parallel_model(NOISY, plan)())


def test_copies_of_a_replicated_random_op_agree(client, pool):
    plan = plan_of(client, NOISY, (4,), training=False, replicate_unsupported=True)
    assert any(node.op.startswith("replicated") for node in plan.nodes)
    first, *others = pool.run(draw_noise, plan)
    assert sorted(first.tolist()) == list(range(64))
    assert_close(others, [first] * 3)


def call_in_every_way(plan):
    mesh, model = device_mesh((2, 2)), parallel_model("mlp", plan)
    (x, labels), _ = zoo.CASES["mlp"].batch()
    losses = [model(labels=labels, x=x), model(x.t().contiguous().t(), labels=labels)]
    for placements in ([Shard(0), Shard(0)], [Shard(1), Replicate()], [Replicate()] * 2):
        losses.append(model(distribute_tensor(x, mesh, placements), labels))
    losses.append(model(x, distribute_tensor(labels, device_mesh((4,)), [Shard(0)])))
    planned = distribute_tensor(x, mesh, [Shard(0), Shard(1)])
    with Traffic() as traffic:  # It would refuse a collective of DTensor's.
        model(planned, labels).backward()
    return [loss.item() for loss in losses], traffic.bytes_sent


def test_arguments_by_name_or_as_dtensors(client, pool):
    plan = plan_of(client, "mlp", (2, 2), pins={"x": [0, 1]})
    losses, sent = zip(*pool.run(call_in_every_way, plan), strict=True)
    assert losses[0] == pytest.approx([loss_of(zoo.CASES["mlp"].model(), "mlp").item()] * 6)
    assert max(sent) == pytest.approx(plan.cost.bytes_sent, rel=0.05)


def look_at_gpt2(plan):
    alone = zoo.CASES["gpt2"].model()
    model = parallel_model("gpt2", plan)
    assert type(model) is type(alone) and model.config.n_embd == alone.config.n_embd
    assert model.lm_head.weight is model.transformer.wte.weight
    assert list(model.state_dict()) == list(alone.state_dict())
    assert list(dict(model.named_parameters())) == list(dict(alone.named_parameters()))
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())

    _, batch = zoo.CASES["gpt2"].batch()
    returned, expected = model(**batch, attention_mask=None), alone(**batch)
    assert type(returned) is type(expected) and returned.keys() == expected.keys()
    assert_close(returned.logits.full_tensor(), expected.logits)
    assert returned.logits.argmax(-1).full_tensor().cpu().equal(expected.logits.argmax(-1))


def test_the_model_and_its_output_look_as_before(client, pool):
    pool.run(look_at_gpt2, plan_of(client, "gpt2", (2, 2)))


def perceptron():
    return zoo.Mlp(dropout=0.5).layers


def features():
    return (torch.randn(16, 16),), {}


PERCEPTRON = zoo.Case(perceptron, features)


def infer(plan):
    return whole(loss_of(model_for(PERCEPTRON, plan).eval(), PERCEPTRON))


def test_a_plan_without_training(client, pool):
    plan = plan_of(client, PERCEPTRON, (2, 2), training=False)
    assert_close(pool.run(infer, plan), [infer(None)] * 4)
