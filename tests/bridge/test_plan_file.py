"""Plans as files."""

import collections
import dataclasses
import json
import math

import pytest
import torch

from shardplan import CustomRule, InvalidArgumentError
from shardplan.torch import load_plan
from tests.bridge import zoo
from tests.bridge.training import plan_of


def dropping_mlp():
    return zoo.Mlp(dropout=0.5)


@pytest.fixture(scope="module")
def plan(client):
    case = dataclasses.replace(zoo.CASES["mlp"], make_model=dropping_mlp)
    rule = CustomRule("aten.histc", "(a b) -> a", sizes={"b": 2}, whole=["a"])
    return plan_of(client, case, (2, 2), memory_bytes=10**9, custom_rules=[rule])


@pytest.fixture
def path(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


def test_every_field_comes_back(plan, path):
    nested = {"z": [1, True, None, "é"], "a": ({3: -math.inf}, plan.args[0].bfloat16())}
    plan = dataclasses.replace(plan, kwargs=nested)
    assert plan.evaluation is not None
    plan.save(path)
    loaded = load_plan(str(path))
    for field in dataclasses.fields(plan):
        saved, read = getattr(plan, field.name), getattr(loaded, field.name)
        assert repr(read) == repr(saved) if field.name in ("args", "kwargs") else read == saved
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_editor_may_save_it_again(plan, path, encoding):
    text = json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True)
    path.write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    assert load_plan(path) == plan


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda data: b"", "is not JSON, or is cut short"),
        (lambda data: data[: len(data) // 2], "is not JSON, or is cut short"),
        (lambda data: b"\x80\x04" + data, "is not JSON"),
        (lambda data: b"[" * 100_000, "is not JSON"),
        (lambda data: b'{"nodes": []}', "not a file that ModelPlan.save wrote"),
        (lambda data: b"[]", "not a file that ModelPlan.save wrote"),
        (lambda data: data.replace(b'"version": 1', b'"version": 2'), "got 2, expected 1"),
        (lambda data: data.replace(b"ALL_GATHER", b"ALL_REDUCE", 1), "edited or damaged"),
    ],
)
def test_a_damaged_file_is_refused(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InvalidArgumentError, match=f"plan.json: .*{message}"):
        load_plan(path)


def test_a_failed_save_leaves_the_old_file(plan, path):
    pair = collections.namedtuple("Pair", "x y")(torch.empty(1), 2)
    with pytest.raises(InvalidArgumentError, match=r"kwargs\['batch'\]: got a Pair"):
        dataclasses.replace(plan, kwargs={"batch": pair}).save(path)
    (path.parent / "folder").mkdir()
    with pytest.raises(IsADirectoryError):
        plan.save(path.parent / "folder")
    assert load_plan(path) == plan
    assert sorted(entry.name for entry in path.parent.iterdir()) == ["folder", "plan.json"]
