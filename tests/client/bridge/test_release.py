"""What users stored with release 0.1.0 still opens and trains. Few tests here have a server."""

import base64
import gzip
import json
import re
import tarfile
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from google.protobuf import json_format
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import shardplan.torch
from shardplan.torch import _migration, load_plan, parallelize
from shardplan.torch._matching import Mismatch, match
from shardplan.torch._tracing import trace
from shardplan.v1.graph_pb2 import PlanGraphResponse
from tests.client.bridge import traces, zoo
from tests.client.bridge.meshes import device_mesh
from tests.client.bridge.release import models
from tests.client.bridge.training import (
    adamw,
    assert_close,
    assert_same_training,
    loss_of,
    parallel_model,
    plan_of,
    state_of,
    train,
)

FOLDER = Path(__file__).with_name("release")
TRANSFORMER = models.CASES["transformer"]
SEEDS = json.loads((FOLDER / "dropout_seeds.json").read_text())
LATER_STEPS = range(models.SAVED_STEPS, models.SAVED_STEPS + 2)


def stored(name):
    return gzip.decompress((FOLDER / f"{name}.json.gz").read_bytes())


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    for name in models.CASES:
        (folder / name).write_bytes(stored(name))
    return {name: load_plan(folder / name) for name in models.CASES}


@pytest.mark.parametrize("name", models.CASES)
def test_a_plan_opens_whole_and_can_be_saved_again(plans, name, tmp_path):
    plan, content = plans[name], json.loads(stored(name))["plan"]
    assert (plan.evaluation is not None) == (name == "transformer")
    for key, loaded in (("response", plan), ("evaluation", plan.evaluation)):
        if loaded is not None:
            assert without_new_fields(loaded.response) == content[key]
    plan.save(tmp_path / "plan.json")
    again = load_plan(tmp_path / "plan.json")
    assert (again, again.evaluation, again.options) == (plan, plan.evaluation, plan.options)


def without_new_fields(response):
    old = json_format.MessageToDict(response, preserving_proto_field_name=True)
    del old["summary"]
    for entry in (*old["nodes"], *old["outputs"]):
        for field in ("role", "input_ties", "output_ties", "after_node"):
            entry.pop(field, None)
        for field in ("segment", "scratch_bytes", "optimizer_seconds"):
            entry.pop(field, None)
        entry.get("node", {}).pop("scope", None)
    return old


def test_a_plan_is_drawn_with_its_layers(plans):
    for plan in (plans["transformer"], plans["transformer"].evaluation):
        data = max(re.findall(r"H4sI[\w+/=]+", plan.to_html()), key=len)
        drawn = json.loads(gzip.decompress(base64.b64decode(data)))["plan"]
        assert json_format.ParseDict(drawn, PlanGraphResponse()).summary == plan.summary
        groups = plan.summary.section_groups
        layers = [(group.name, group.family) for group in groups if group.HasField("family")]
        assert layers == [("layers.0", "layers."), ("layers.1", "layers.")]
        sections = [section for group in groups for section in group.sections]
        nodes = [i for x in sections for i in range(x.first_node, x.first_node + x.node_count)]
        assert nodes == [i for i, node in enumerate(plan.nodes) if node.role == "forward"]
        assert sorted(i for x in sections for i in x.inputs) == list(range(len(plan.inputs)))
        for parts in (groups, sections):
            assert sum(x.cost.seconds for x in parts) == pytest.approx(plan.cost.seconds)


def finish(model, optimizer):
    losses = models.train_steps(model, "transformer", LATER_STEPS, optimizer)
    return [*losses, loss_of(model.eval(), TRANSFORMER).item()], state_of(model)


def resume(plan, checkpoint):
    with torch.device("meta"):
        model = models.Transformer()
    parallelize(model, plan, device_mesh((2, 2)), checkpoint=checkpoint, checkpoint_key="model")
    optimizer = adamw(model)
    state = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.load(state, checkpoint_id=checkpoint)
    set_optimizer_state_dict(model, optimizer, state["optimizer"])
    return models.dropout_seeds(model), *finish(model, optimizer)


def test_a_checkpoint_resumes_under_its_plan(plans, pool, tmp_path):
    (tmp_path / "checkpoint").mkdir()
    with tarfile.open(FOLDER / "checkpoint.tar.gz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    optimizer = adamw(model := TRANSFORMER.model())
    models.train_steps(model, "transformer", range(models.SAVED_STEPS), optimizer)
    expected_losses, expected_state = finish(model, optimizer)
    runs = pool.run(resume, plans["transformer"], tmp_path / "checkpoint")
    assert [seeds for seeds, _, _ in runs] == SEEDS
    for _, losses, state in runs:
        assert_close(losses, expected_losses)
        torch.testing.assert_close(state, expected_state, rtol=1e-3, atol=1e-4)


def lower_otherwise(*args, lower=trace.lower):
    """With other names, origins and scopes, and each node as late as its readers allow."""
    lowered, nodes = lower(*args), {}

    def add(value):
        if value is not None and value.node is not None and value.node not in nodes:
            for operand in reversed(value.node.inputs):
                add(operand)
            nodes[value.node] = None

    for value in lowered.outputs.values():
        add(value)
    assert list(nodes) != lowered.nodes and set(nodes) == set(lowered.nodes)
    made = [*lowered.constants, *(x for node in nodes for x in node.outputs if x is not None)]
    for value, name in zip(made, reversed([x.name for x in made]), strict=True):
        value.name, value.origin = name, "elsewhere"  # Even a name that the plan has misleads.
    for node in nodes:
        node.scope = "other"
    constants, outputs = (dict(reversed(x.items())) for x in (lowered.constants, lowered.outputs))
    return trace.Lowered(lowered.inputs[::-1], constants, list(nodes), outputs)


def train_with_tracer(name, plan, lower):
    with mock.patch.object(trace, "lower", lower):
        model = parallel_model(models.CASES[name], plan)
        seeds, run = (
            models.dropout_seeds(model) if plan.evaluation else None,
            train(model, models.CASES[name]),
        )
        return seeds, run, loss_of(model.eval(), models.CASES[name]).item()


@pytest.mark.parametrize("lower", [trace.lower, lower_otherwise])
@pytest.mark.parametrize("name", models.CASES)
def test_a_plan_trains_however_the_tracer_names_and_orders(plans, pool, name, lower):
    case, model = models.CASES[name], models.CASES[name].model()
    seeds, runs, losses = zip(*pool.run(train_with_tracer, name, plans[name], lower), strict=True)
    assert_same_training(runs, train(model, case))
    assert_close(losses, [loss_of(model.eval(), case).item()] * 4)
    assert list(seeds) == (SEEDS if name == "transformer" else [None] * 4)


def warnings_of(name, plan):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        parallelize(models.CASES[name].model(), plan, device_mesh((2, 2)))
    return [str(x.message) for x in caught if "0.1.0" in str(x.message)]


def test_only_custom_calls_that_cannot_be_checked_are_warned_of(plans, pool):
    assert pool.run(warnings_of, "transformer", plans["transformer"]) == [[]] * 4
    for messages in pool.run(warnings_of, "custom", plans["custom"]):
        assert "plan again" in messages[0]


def figures(costs):
    return {(key, field.name): x for key, cost in costs for field, x in cost.ListFields()}


def facts(response):
    def ties(names, tied):  # Nothing tells which tensor an absent one would have been.
        return [(x.kind, x.index) if name else None for name, x in zip(names, tied, strict=False)]

    return (
        [x.role for x in response.nodes],
        [ties(x.node.inputs, x.input_ties) for x in response.nodes],
        [ties(x.node.outputs, x.output_ties) for x in response.nodes],
        [x.after_node if x.HasField("after_node") else None for x in response.outputs],
    )


def sums(summary):
    traffic = [((x.kind, x.op, *x.mesh_dims), x.cost) for x in summary.traffic]
    return figures([*traffic, *((field.name, cost) for field, cost in summary.time.ListFields())])


@pytest.mark.parametrize("name", [*models.CASES, "llama", "gpt2", "mixtral", "convnet"])
def test_the_migration_works_out_what_the_server_says(client, name):
    plan = plan_of(
        client, models.CASES.get(name) or zoo.CASES[name], (2, 2), **models.OPTIONS.get(name, {})
    )
    for said in [x.response for x in (plan, plan.evaluation) if x is not None]:
        content = _migration.upgraded({"response": without_new_fields(said), "evaluation": None})
        migrated = json_format.ParseDict(content["response"], PlanGraphResponse())
        assert facts(migrated) == facts(said)
        said.summary.time.ClearField("optimizer")  # The release did not price it.
        assert sums(migrated.summary) == pytest.approx(sums(said.summary), rel=1e-9, abs=0)
        seconds = [x.cost.seconds for x in migrated.summary.traffic]
        assert seconds == sorted(seconds, reverse=True)


class ExpertsUnderAutocast(torch.nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32}
        self.m = zoo.mixtral(**sizes, num_attention_heads=2)

    def forward(self, x, y):
        with torch.autocast(x.device.type):
            return self.m(x, labels=y).loss


def test_a_plan_whose_experts_ignored_autocast_still_fits_its_model(tmp_path):
    """The release's package wrote this one too, but with a later server."""
    (tmp_path / "plan").write_bytes(stored("experts_under_autocast"))
    plan = load_plan(tmp_path / "plan")
    traced = traces.trace(ExpertsUnderAutocast(), plan.args, {}, plan.options, training=True)
    assert len(match(plan, traced).nodes) == len(traced.kernels)


def test_a_pool_that_the_release_counted_as_pytorch_does_is_restated(client):
    """Paddle would count a fourth window, which starts in the padding."""
    model, image = torch.nn.MaxPool2d(2, padding=1, ceil_mode=True), torch.ones(2, 3, 5, 5)
    plan = shardplan.torch.plan(client, model, (image,), mesh=(2,))
    (pool,) = plan.response.nodes
    pool.node.attrs.update({"kernel_size": [2, 2], "ceil_mode": True})
    del pool.node.attrs["adaptive"]
    traced = traces.trace(model, (image,), {}, training=False)
    with pytest.raises(Mismatch):
        match(plan, traced)
    _migration._restate_pools(plan.response)
    assert match(plan, traced).nodes == {0: 0}
