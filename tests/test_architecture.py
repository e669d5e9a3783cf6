"""The architecture page's table is the tree, and the compiler sees only what the table allows."""

import json
import re
from pathlib import Path

import pytest

from tests.support.server_process import REPOSITORY_ROOT as ROOT

PAGE = (ROOT / "docs/internals/architecture.md").read_text()
# By folder, the last column.
ROWS = dict(re.findall(r"^\| `([a-z_/]+)/` \|.*?([^|]*)\|$", PAGE, re.MULTILINE))
LIBRARIES = [folder for folder in ROWS if folder.startswith(("core/", "server/"))]


def folders_in(parent):
    files = (file for file in (ROOT / parent).glob("*/**/*") if file.is_file())
    return {"/".join(file.relative_to(ROOT).parts[:2]) for file in files if file.suffix != ".pyc"}


def allowed(folder):
    """It, and the folders above it that it uses, directly or not."""
    above = {Path(other).name: other for other in LIBRARIES[: LIBRARIES.index(folder)]}
    used = set(re.findall(r"`(\w+)`", ROWS[folder])) - {"proto", "tls"}
    return {folder}.union(*(allowed(above[name]) for name in used))


@pytest.mark.parametrize("parent", ["core", "server", "client", "tests"])
def test_table_lists_the_tree(parent):
    assert {folder for folder in ROWS if Path(folder).parent == Path(parent)} == folders_in(parent)


@pytest.mark.parametrize("folder", LIBRARIES)
def test_a_folder_can_include_only_what_the_table_allows(folder):
    entries = json.loads((ROOT / "build/compile_commands.json").read_text())
    command = next(e["command"] for e in entries if ROOT / folder in Path(e["file"]).parents)
    paths = [Path(path) for path in re.findall(r" -I(\S+)", command)]
    visible = {other for other in LIBRARIES if any((path / other).is_dir() for path in paths)}
    assert visible == allowed(folder)
