"""The examples on the clients' pages, against the real server."""

import doctest
import re
import subprocess

import pytest

from tests.support.server_process import REPOSITORY_ROOT, server_path


@pytest.mark.parametrize("name", ["reference/python-client.md", "guides/paddle.md"])
def test_examples_print_what_the_page_shows(server_address, name):
    page = REPOSITORY_ROOT / "docs" / name
    text = page.read_text().replace("localhost:50051", server_address)
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    results = doctest.DocTestRunner(verbose=False).run(examples)
    assert results.attempted > 0
    assert results.failed == 0


def test_cli_prints_what_its_page_shows(server_address, tmp_path):
    (tmp_path / "examples").symlink_to(REPOSITORY_ROOT / "examples")
    page = (REPOSITORY_ROOT / "docs/reference/cli.md").read_text()
    examples = re.findall(r"^\$ (.*?)\n(.*?)(?=^\$ |^```)", page, re.MULTILINE | re.DOTALL)
    assert examples
    cli = f"'{server_path().with_name('shardplan')}' --server={server_address} "
    for command, shown in examples:
        if command.startswith("cat "):
            (tmp_path / command.removeprefix("cat ")).write_text(shown)
            continue
        line = cli + command.removeprefix("shardplan ")
        result = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, text=True)
        assert result.stdout == shown, command
