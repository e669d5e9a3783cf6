"""That the tables of docs/guides/server.md list what the real server has, no more and no less."""

import re

from tests.deploy.deployed import read_yaml
from tests.deploy.processes import run
from tests.deploy.prometheus import http_get
from tests.support.server_process import REPOSITORY_ROOT, server_path, started_server

PAGE = (REPOSITORY_ROOT / "docs/guides/server.md").read_text()


def table(heading):
    """The rows under a heading. A cell is the list of what it sets as code."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return [[re.findall(r"`(.*?)`", cell) for cell in row] for row in rows]


def test_flags_and_their_defaults():
    usage = run(server_path(), "--help").stdout
    actual = dict(re.findall(r"^ {4}(--\w+) \(.*?default:\s+(\S*);", usage, re.M | re.S))
    assert {flag: "".join(default) for [flag], default, _ in table("Flags")} == actual
    assert set(re.findall(r"`(--\w+)", PAGE)) == actual.keys()


def test_metrics_and_their_labels():
    with started_server() as server:
        page = http_get(server.metrics_address, "/metrics")
    actual = {
        name: set(re.findall(r'(\w+)="', first_sample))
        for name, first_sample in re.findall(r"^# TYPE (\w+) \w+\n(.*)", page, re.M)
    }
    assert {name: set(labels) for names, labels, _ in table("Metrics") for name in names} == actual
    assert set(re.findall(r"shardplan_\w+", PAGE)) == actual.keys()


def test_alerts():
    [group] = read_yaml("prometheus/alerts.yml")["groups"]
    assert [name for [name], *_ in table("Alerts")] == [rule["alert"] for rule in group["rules"]]
