"""One browser and one client for all tests of the report."""

import subprocess

import pytest

from shardplan import Client
from tests.client.report.browser import running_browser
from tests.support.server_process import server_path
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


@pytest.fixture(scope="session")
def pipelined(client):
    """GPT's head is tied to its embedding, and every layer reads its mask."""
    request = plan_request("gpt", layers=7, training=True)
    request["cluster"]["memory_bytes"] = 80 * 10**9
    request["process_mesh"]["shape"] = [2, 8]
    request["training"] |= {"microbatches": 4, "pipeline": {"mesh_dim": 0, "virtual_stages": 2}}
    return client.plan_graph(request)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a plan's report. The test fails if the page raises an error or breaks its policy."""

    def show(plan, **window):
        plan.write_html(tmp_path / "plan.html")
        browser.open(tmp_path / "plan.html", **window)
        return browser

    yield show
    assert browser.complaints() == []


@pytest.fixture
def shardplan(server_address, tmp_path):
    def run(*arguments, **options):
        command = [server_path().with_name("shardplan"), f"--server={server_address}", *arguments]
        return subprocess.run(
            command, capture_output=True, encoding="utf-8", cwd=tmp_path, **options
        )

    return run
