"""The schema may grow, but keeps every RPC, field and enum value of the release."""

import shutil
from pathlib import Path

import pytest

from tests.server.schema import promises
from tests.support.server_process import REPOSITORY_ROOT

RELEASE = Path(__file__).with_name("release_schema.txt").read_text().splitlines()


def broken(proto_dir):
    return sorted(set(RELEASE) - set(promises(proto_dir)))


def test_schema_keeps_what_the_release_had():
    assert broken(REPOSITORY_ROOT / "proto") == []


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("bool frozen = 4;", "", "Input.frozen"),
        ("bool frozen = 4;", "bool frozen = 40;", "Input.frozen"),
        ("bool frozen = 4;", "int32 frozen = 4;", "Input.frozen"),
        ("bool frozen = 4;", "bool fixed = 4;", "Input.frozen"),
        ("optional double relative_gap", "double relative_gap", "relative_gap"),
        ("repeated Pin pins", "Pin pins", "Graph.pins"),
        ("PERMUTE = 5", "PERMUTE = 50", "Kind.PERMUTE"),
        ("rpc PlanGraph(", "rpc PlanModel(", "/PlanGraph"),
    ],
)
def test_a_break_is_caught(tmp_path, old, new, named):
    for path in shutil.copytree(REPOSITORY_ROOT / "proto", tmp_path / "proto").rglob("*.proto"):
        path.write_text(path.read_text().replace(old, new))
    [promise] = broken(tmp_path / "proto")
    assert named in promise
