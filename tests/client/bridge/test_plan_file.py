"""Plans as files."""

import collections
import dataclasses
import json
import math
import re
from decimal import Decimal
from pathlib import Path

import pytest
import torch

from shardplan import CustomRule, InvalidArgumentError
from shardplan.torch import load_plan
from tests.client.bridge import zoo
from tests.client.bridge.training import plan_of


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
    plan.complete()
    nested = {"z": [1, True, None, "é"], "a": ({3: -math.inf}, plan.args[0].bfloat16())}
    plan = dataclasses.replace(plan, kwargs=nested)
    assert plan.variants and dataclasses.fields(plan)[-1].name == "origin"
    plan.save(path)
    loaded = load_plan(str(path))
    for field in dataclasses.fields(plan)[:-1]:  # The last is what it has of this process.
        saved, read = getattr(plan, field.name), getattr(loaded, field.name)
        assert repr(read) == repr(saved) if field.name in ("args", "kwargs") else read == saved
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_editor_may_save_it_again(plan, path, encoding):
    text = json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True)
    path.write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    assert load_plan(path) == plan


def like_jq(number):
    """As jq 1.6 spells a double: 1, -0, 1e+18, 1152921504606847000."""
    digits = Decimal(repr(number)).normalize()
    return f"{digits:f}" if 0 <= digits.as_tuple().exponent <= 15 else repr(number)


def like_javascript(number):
    """1, 0.00001, 1e-7, 1000000000000000000."""
    digits = Decimal(repr(number)).normalize()
    return f"{digits:f}" if -7 < digits.adjusted() < 21 else f"{digits:e}"


def respelled(text, spell):
    def token(found):
        return found[0] if found[0].startswith('"') else spell(float(found[0]))

    return re.sub(r'"(?:[^"\\]|\\.)*"|-?\d[\d.e+-]*', token, text)


@pytest.mark.parametrize("spell", [like_jq, like_javascript])
def test_a_tool_may_spell_its_numbers_anew(plan, path, spell):
    numbers = {"limit": 2**63 - 1, "seed": -(2**53) - 1, "count": 10**15, "rate": 1.0}
    dataclasses.replace(plan, kwargs=numbers, memory_budget_bytes=2**63 - 1).save(path)
    path.write_text(respelled(path.read_text(), spell))
    loaded = load_plan(path)
    assert loaded == plan
    assert repr((loaded.kwargs, loaded.memory_budget_bytes)) == repr((numbers, 2**63 - 1))


@pytest.mark.parametrize("spell", [None, like_jq, like_javascript])
def test_a_file_of_shardplan_0_1_loads(tmp_path, spell):
    text = Path(__file__).with_name("plan_version_1.json").read_text()
    text = text if spell is None else respelled(text, spell)
    path = tmp_path / "plan.json"
    path.write_text(text)
    loaded = load_plan(path)
    assert repr((loaded.args[1], loaded.memory_budget_bytes)) == repr((2**60, 10**18))
    assert (loaded.cost.bytes_sent, loaded.nodes[2].attrs["axis"]) == (4, (0,))
    for before, after in [
        ('"bytes_sent": 4', '"bytes_sent": 5'),
        ('"collectives": 1', '"collectives": 1.5'),
        ('"collectives": 1', '"collectives": true'),
        ('"training": false', '"training": 0'),
        ("2.4e-11", "2.4000000000000004e-11"),
        ("11529215046068", "11529215046069"),
    ]:
        path.write_text(text.replace(before, after, 1))
        with pytest.raises(InvalidArgumentError, match="edited or damaged"):
            load_plan(path)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda data: b"", "is not JSON, or is cut short"),
        (lambda data: data[: len(data) // 2], "is not JSON, or is cut short"),
        (lambda data: b"\x80\x04" + data, "is not JSON"),
        (lambda data: b"[" * 100_000, "is not JSON"),
        (lambda data: b'{"nodes": []}', "not a file that ModelPlan.save wrote"),
        (lambda data: b"[]", "not a file that ModelPlan.save wrote"),
        (lambda data: data.replace(b'"version": 2', b'"version": 3'), "got 3, expected 1 to 2"),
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
