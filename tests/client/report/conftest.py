"""One browser and one client for all tests of the report."""

import pytest

from shardplan import Client
from tests.client.report.browser import running_browser
from tests.workloads import plan_request


@pytest.fixture(scope="session")
def client(server_address):
    with Client(server_address) as client:
        yield client


@pytest.fixture(scope="package")
def browser():
    with running_browser() as browser:
        yield browser


@pytest.fixture(scope="session")
def llama(client):
    return client.plan_graph(plan_request("llama", layers=6, training=True))


@pytest.fixture
def show(browser, tmp_path):
    """Opens a plan's report. The test fails if the page raises an error or breaks its policy."""

    def show(plan, **window):
        plan.write_html(tmp_path / "plan.html")
        browser.open(tmp_path / "plan.html", **window)
        return browser

    yield show
    assert browser.complaints() == []
