"""The examples of docs/python-client.md, against the real server."""

import doctest

from tests.support.server_process import REPOSITORY_ROOT


def test_examples_print_what_the_page_shows(server_address):
    page = REPOSITORY_ROOT / "docs/python-client.md"
    text = page.read_text().replace("localhost:50051", server_address)
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    results = doctest.DocTestRunner(verbose=False).run(examples)
    assert results.attempted > 0
    assert results.failed == 0
