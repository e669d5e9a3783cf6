"""The options of shardplan.torch.plan."""

import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

import shardplan
import shardplan.torch
from shardplan import CustomRule, InvalidArgumentError, Mesh
from tests.client.bridge import zoo
from tests.client.bridge.meshes import device_mesh
from tests.client.bridge.operators import Around
from tests.client.bridge.training import check_training, plan_of

MESH = Mesh.named(dp=2, tp=2)
X = torch.ones(8, 4)


@torch.library.custom_op("shardplan_test::weigh", mutates_args=())
def _weigh(counts: torch.Tensor, weight: torch.Tensor, power: int) -> torch.Tensor:
    return counts.to(weight.dtype) ** power @ weight


_weigh.register_fake(lambda counts, weight, _: weight.new_empty(len(counts), weight.shape[1]))
_weigh.register_autograd(
    lambda ctx, gradient: (None, ctx.factors.T @ gradient, None),
    setup_context=lambda ctx, inputs, output: setattr(
        ctx, "factors", inputs[0].float() ** inputs[2]
    ),
)
_WEIGH_RULE = CustomRule("shardplan_test.weigh", "b k, k n -> b n", summed=["k"])


class _Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 4) / 8)
        self.median = Around(lambda self, x: self.linear(x).median(0).values)
        self.solve = Around(lambda self, x: torch.linalg.det(self.linear.weight) * x.median(0)[0])

    def forward(self, counts):
        x = _weigh(counts, self.weight, 2)
        return (self.median(x) * self.solve(x)).sum() + x.square().mean()


def _counts():
    return (torch.randint(3, (9, 8)),), {}


_UNUSUAL = zoo.Case(_Unusual, _counts, divides=False)


def small():
    model = Around(lambda self, x: self.tied(self.linear(x)).sum())
    model.tied = nn.Linear(4, 4)
    model.tied.weight = model.linear.weight
    return model


def planned(client, model=None, **options):
    return shardplan.torch.plan(client, model or small(), (X,), **{"mesh": MESH} | options)


def test_the_client_alone_does_not_import_torch():
    code = f"import sys; sys.path[:] = {sys.path}; import shardplan; exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("mesh", "expected"),
    [(4, Mesh([4])), (torch.Size([2, 4]), Mesh([2, 4])), ({"dp": 2, "tp": 2}, MESH)],
)
def test_a_mesh_may_be_a_plain_shape(client, mesh, expected):
    plan = planned(client, mesh=mesh)
    assert (plan.mesh.shape, plan.mesh.dim_names) == (expected.shape, expected.dim_names)


def test_the_budget_and_the_optimizer_state_reach_the_server(client):
    options = {"training": True, "optimizer_bytes_per_element": 1000}
    assert planned(client, **options).peak_memory_bytes > 24_000
    assert planned(client, **options, cluster={"memory_bytes": 9000}).peak_memory_bytes <= 9000


def test_pins_go_by_glob_and_by_any_name_of_a_tied_weight(client):
    pins = {
        "*.bias": [("dp", "tp")],
        "tied.bias": None,
        "tied.weight": [Shard(1), Replicate()],
        "x": ["tp", None],
    }
    assert {x.name: x.tensor.cuts for x in planned(client, pins=pins).inputs} == {
        "x": (("tp",), ()),
        "linear.weight": ((), ("dp",)),
        "linear.bias": (("dp", "tp"),),
        "tied.bias": ((),),
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pins": {"*.wieght": [0, 1]}}, "matches no parameter; the nearest are .*weight"),
        ({"pins": {"linear.*": [0, 1]}}, r"expected 1 entries, one per dim of linear.bias"),
        ({"pins": {"*.bias": ["pp"]}}, r"pins\['\*.bias'\]\[0\]: got 'pp', expected a mesh dim"),
        ({"pins": {"*.bias": [0], "tied.b*": [1]}}, "place tied.bias differently"),
        ({"pins": {"*.bias": [Partial(), Shard(0)]}}, r"expected Replicate\(\), or Shard"),
        ({"pins": {"*.bias": [Shard(0)]}}, "expected 2 placements, one per mesh dim"),
        ({"mesh": "2x2"}, "mesh: got '2x2', expected a sequence"),
        ({"kwargs": [X]}, "kwargs: got .*expected a mapping"),
        ({"kwargs": {"y": X}}, "args and kwargs: do not fit .*'y'"),
        ({"optimizer_bytes_per_element": 8}, "needs training=True"),
        ({"custom_rules": [CustomRule("aten.linaer", "a -> a")]}, r"custom_rules\[0\].op: got"),
    ],
)
def test_a_bad_option_is_named(client, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        planned(client, **options)


def test_training_needs_a_result_with_a_gradient(client):
    assert planned(client, nn.Linear(4, 4), training=True).seeds == (0,)
    with pytest.raises(InvalidArgumentError, match="returned no loss"):
        planned(client, nn.Linear(4, 4).requires_grad_(False), training=True)


def test_only_what_a_dtensor_can_hold_is_planned(client):
    model = Around(lambda self, x: self.rows * 2)
    model.rows = nn.Parameter(torch.ones(9))
    with pytest.raises(InvalidArgumentError, match="no DTensor can cut rows"):
        planned(client, model, mesh=(4, 2), pins={"rows": [(1, 0)]})

    # The server is asked once, and told not to choose such cuts itself.
    with mock.patch.object(client, "plan_graph", wraps=client.plan_graph) as asked:
        planned(client, model, mesh=(4, 2))
    assert [call.args[0].dtensor_compatible for call in asked.call_args_list] == [True]


def test_a_server_that_states_no_roles_is_refused(client):
    old = planned(client)
    old.response.ClearField("summary")
    with (
        mock.patch.object(client, "plan_graph", return_value=old),
        pytest.raises(shardplan.FailedPreconditionError, match="server is older"),
    ):
        planned(client)


def test_evaluation_gets_its_own_plan_only_if_its_graph_differs(client):
    assert planned(client, training=True).evaluation is None
    plan = plan_of(client, "convnet", (2, 2))
    stored = [x for x in plan.inputs if x.name.startswith("layers.")]
    assert any(any(x.tensor.cuts) for x in stored)
    assert all(plan.evaluation.tensor(x.name) == x.tensor for x in stored)
    assert all(node.backward_of is None for node in plan.evaluation.nodes)


@pytest.mark.parametrize(("given", "bytes_each"), [(None, 8), (4, 4)])
def test_evaluation_leaves_room_for_the_optimizer(client, given, bytes_each):
    plan = planned(
        client,
        nn.Sequential(nn.Dropout(), Around(lambda self, x: self.linear(x).sum())),
        training=True,
        cluster={"memory_bytes": 10_000},
        pins={"*.weight": ["tp", None], "*.bias": None},
        optimizer_bytes_per_element=given,
    )
    rows, columns = plan.tensor("1.linear.weight").shape
    elements = rows // 2 * columns + rows
    assert plan.evaluation.memory_budget_bytes == 10_000 - bytes_each * elements


def test_evaluation_leaves_room_within_a_presets_budget(client):
    model = nn.Sequential(nn.Dropout(), Around(lambda self, x: self.linear(x).sum()))
    plan = planned(client, model, training=True, cluster={"hardware": {"device": "h100"}})
    state_bytes = plan.summary.memory.optimizer_state_bytes
    assert plan.memory_budget_bytes > state_bytes > 0
    assert plan.evaluation.memory_budget_bytes == plan.memory_budget_bytes - state_bytes


def test_a_model_trains_even_if_its_evaluation_cannot_be_planned(client):
    model = Around(lambda self, x: self.linear(x).sum() if self.training else x.nonzero())
    with pytest.warns(UserWarning, match=r"(?s)eval\(\) mode is not planned.*aten.nonzero"):
        assert planned(client, model, training=True).evaluation is None


def test_tensors_hidden_in_an_argument_are_refused(client):
    model = Around(lambda self, batch: self.linear(batch.x))
    with pytest.raises(InvalidArgumentError, match="got a SimpleNamespace, expected tensors"):
        shardplan.torch.plan(client, model, (types.SimpleNamespace(x=X),), mesh=2)


def test_a_module_that_was_put_in_evaluation_mode_stays_so(client):
    model = nn.Sequential(nn.Dropout(), nn.Dropout().eval(), small())
    drops = lambda plan: [x.outputs[0] for x in plan.nodes if x.op == "dropout"]  # noqa: E731
    assert drops(planned(client, model, training=True)) == ["0.native_dropout"]
    assert drops(planned(client, model)) == []
    assert len(drops(planned(client, model.eval(), training=True))) == 2


def test_logits_are_returned_without_being_gathered(client):
    plan = plan_of(client, "gpt2", (4,), pins={"input_ids": [0, None]})
    (logits,) = (x for x in plan.outputs if x.name == "lm_head.linear")
    assert any(logits.tensor.cuts) and not logits.reshard.steps


def test_unsupported_ops_are_all_listed_with_their_modules(client):
    with pytest.raises(shardplan.torch.UnsupportedOpsError) as refusal:
        plan_of(client, _UNUSUAL, (4,))
    assert refusal.value.ops == {
        "shardplan_test.weigh.default": [""],
        "aten.median.dim": ["median", "solve"],
        "aten.linalg_det.default": ["solve"],
    }
    for part in ("aten.median.dim, in median, solve", "CustomRule(", "replicate_unsupported=True"):
        assert part in str(refusal.value)


def test_custom_and_replicated_ops_train(client, pool):
    rules = [_WEIGH_RULE]
    pins = {"weight": [0, 1]}
    plan = plan_of(
        client, _UNUSUAL, (2, 2), custom_rules=rules, replicate_unsupported=True, pins=pins
    )
    (custom,) = (node for node in plan.nodes if node.op == _WEIGH_RULE.op)
    assert any(custom.strategy.inputs[1].cuts)
    check_training(pool, _UNUSUAL, plan)


def _shuffled():
    return Around(lambda self, x: self.linear(x)[torch.randperm(8)].cumsum(0).square().sum())


def _shuffled_loss(plan):
    model = shardplan.torch.parallelize(_shuffled(), plan, device_mesh((4,)))
    torch.manual_seed(torch.distributed.get_rank())
    return model(torch.arange(32.0).view(8, 4)).item()


def test_a_replicated_op_draws_the_same_numbers_everywhere(client, pool):
    plan = planned(client, _shuffled(), mesh=4, replicate_unsupported=True)
    assert len(set(pool.run(_shuffled_loss, plan))) == 1


def test_a_custom_rule_takes_the_place_of_a_lowering(client):
    rule = CustomRule("aten::linear", "b k, n k, n -> b n", whole=["b", "n"])
    plan = planned(client, custom_rules=[rule], cluster=zoo.slow_cluster((2, 2)))
    assert [any(x.strategy.outputs[0].cuts) for x in plan.nodes if x.op == rule.op] == [False] * 2
