"""A call whose meaning a lowering cannot keep is refused by name, or else runs as it is."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as f

import shardplan.torch
from shardplan import InvalidArgumentError
from shardplan.torch._tracing.options import ImportOptions
from tests.client.bridge import zoo
from tests.client.bridge.kernels import assert_traced_faithfully
from tests.client.bridge.operators import Around, Calls
from tests.client.bridge.traces import trace
from tests.client.bridge.training import check_training, plan_of

IDS = torch.tensor([0, 0, 1, 2, 2, 2, 3, 3])


def _looked_up(self, ids):
    return self.linear(self.table(ids)).sin().sum()


def _embedding(body=_looked_up, **options):
    model = Around(body)
    model.table = nn.Embedding(4, 4, padding_idx=0, **options)
    return model


def _by_frequency():
    return _embedding(scale_grad_by_freq=True)


def _ids():
    return (IDS,), {}


def test_an_embedding_that_scales_its_gradient_trains_only_replicated(client, pool):
    case = zoo.Case(_by_frequency, _ids, divides=False)
    with pytest.raises(shardplan.torch.UnsupportedOpsError, match="scale_grad_by_freq, in table"):
        plan_of(client, case, (4,))
    pins = {"table.weight": [0, None], "x": [0]}
    check_training(pool, case, plan_of(client, case, (4,), pins=pins, replicate_unsupported=True))


def _aside(self, ids):
    loss = self.linear(self.table(ids).detach()).sum()
    return loss, self.table(ids)


@pytest.mark.parametrize("option", ["scale_grad_by_freq", "sparse"])
def test_an_option_of_the_gradient_matters_only_where_one_flows(client, option):
    model = _embedding(**{option: True})
    frozen = copy.deepcopy(model)
    frozen.table.requires_grad_(False)
    with pytest.raises(InvalidArgumentError, match=f"{option}.*, in table"):
        shardplan.torch.plan(client, model, IDS, mesh=2, training=True)
    shardplan.torch.plan(client, model, IDS, mesh=2)
    assert_traced_faithfully(client, frozen, (IDS,))
    assert_traced_faithfully(client, _embedding(_aside, **{option: True}), (IDS,))


def test_a_call_does_not_merge_with_an_equal_one_that_needed_no_gradient():
    model = _embedding(lambda m, ids: (m.table(ids), _looked_up(m, ids)), scale_grad_by_freq=True)
    with pytest.raises(shardplan.torch.UnsupportedOpsError, match="scale_grad_by_freq"):
        trace(model, (IDS,), {}, training=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, ids: f.embedding(ids, x, sparse=True),
        lambda x, ids: f.embedding_bag(ids, x, sparse=True),
        lambda x, ids: x.gather(0, ids, sparse_grad=True),
    ],
)
def test_a_sparse_gradient_is_refused_even_replicated(call):
    options = ImportOptions(replicate_unsupported=True)
    with pytest.raises(InvalidArgumentError, match=r"=True, in calls.a_, .* gradients are dense"):
        trace(Calls({"a": call}), (), {}, options, training=True)


def test_a_sparse_table_that_is_tied_to_a_head_has_a_dense_gradient(client):
    model = _embedding(sparse=True)
    model.linear.weight = model.table.weight
    assert_traced_faithfully(client, model, (IDS,))


def test_a_result_that_a_decomposition_makes_up_is_not_read():
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    model = Calls({"a": lambda cube: attend(*[cube[None]] * 3)[1] + cube.sum()})
    with pytest.raises(shardplan.torch.UnsupportedOpsError, match="results that it saves"):
        trace(model, (), {}, training=False)


def _saved_statistics(x, row):
    return sum(torch.native_batch_norm(x, row, None, None, None, True, 0.1, 1e-5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda half, ids: f.embedding_bag(ids, half, mode="sum"), "embedding_bag"),
        (_saved_statistics, "results that it saves"),
        (lambda x: x + torch.histogramdd(x.detach()[:, :2], [5, 6])[1][1][1:], "histogramdd"),
    ],
)
def test_what_no_lowering_gives_is_refused_and_runs_replicated(client, call, message):
    model = Calls({"a": call})
    with pytest.raises(shardplan.torch.UnsupportedOpsError, match=message):
        trace(model, (), {}, training=True)
    assert_traced_faithfully(client, model, options=ImportOptions(replicate_unsupported=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.to_sparse().to_dense(), "with a sparse tensor"),
        (lambda x: torch.as_strided_copy(x.T, (2, 2), (1, 2)), "memory layout"),
        (lambda x, y: x * x.equal(y), "value decide.*test_refusals.py"),
        (lambda x, y: torch.linalg.lstsq(x, y).solution, "value decide"),
        (lambda x, mask, row: x[mask] * row, "value decide|cannot be planned"),
        (lambda x, picks: x.narrow(0, picks[1], 2), "value decide|cannot be planned"),
    ],
)
def test_what_cannot_run_replicated_either_names_its_cause(call, message):
    options = ImportOptions(replicate_unsupported=True)
    with pytest.raises(InvalidArgumentError, match=message):
        trace(Calls({"a": call}), (), {}, options, training=True)


def test_a_sparse_argument_is_not_taken_for_a_dense_one():
    with pytest.raises(InvalidArgumentError, match="sparse_coo tensor"):
        trace(nn.Linear(4, 4), (torch.eye(4).to_sparse(),), {}, training=True)
