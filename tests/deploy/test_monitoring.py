"""The dashboard and the alerts, on a real Prometheus that scrapes real servers."""

import json
import math
import re
from pathlib import Path

import pytest

from shardplan import Client, Mesh, NotFoundError, Query, Tensor
from tests.deploy.deployed import read_yaml
from tests.deploy.processes import DOCKER, output, run, tool
from tests.deploy.prometheus import running_prometheus
from tests.support.server_process import REPOSITORY_ROOT, started_server

RULE_TESTS = Path(__file__).with_name("alerts_test.yml")
[ALERTS] = [group["rules"] for group in read_yaml("prometheus/alerts.yml")["groups"]]
DASHBOARD = json.loads((DOCKER / "grafana/dashboards/shardplan.json").read_text())
TARGETS = {
    f"{panel['title']} {target['refId']}": target
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}
[INSTANCE] = [each for each in DASHBOARD["templating"]["list"] if each["name"] == "instance"]


def expanded(expression, instance=INSTANCE["allValue"]):
    """As Grafana sends it."""
    values = {"instance": instance, "__rate_interval": "5m", "__range": "1h"}
    return re.sub(r"\$(\w+)", lambda variable: values[variable[1]], expression)


def send_traffic(address):
    mesh, x = Mesh.named(dp=2), Tensor([8, 8], ["dp", None])
    with Client(address) as client:
        client.infer("softmax", mesh, [x])
        client.infer_batch([Query("relu", mesh, [x]), Query("no_such_op", mesh, [x])])
        with pytest.raises(NotFoundError):
            client.infer("no_such_op", mesh, [x])
        for _ in range(3):
            client.plan_graph((REPOSITORY_ROOT / "examples/mlp.json").read_text())


@pytest.fixture(scope="module")
def replicas():
    with started_server() as first, started_server() as second:
        yield first, second


@pytest.fixture(scope="module")
def prometheus(replicas, tmp_path_factory):
    """It has seen two replicas idle, and then after some calls to each."""
    targets = [replica.metrics_address for replica in replicas]
    with running_prometheus(tmp_path_factory.mktemp("prometheus"), targets) as running:
        running.wait_for("count(shardplan_build_info) == 2")
        for replica in replicas:
            send_traffic(replica.address)
        running.wait_for('sum(shardplan_calls_total{method="PlanGraph", code="OK"}) == 6')
        yield running


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_dashboard_query_returns_numbers_with_the_labels_of_its_legend(prometheus, target):
    found = prometheus.query(expanded(target["expr"]))
    assert any(math.isfinite(value) for _, value in found)
    legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
    assert all(legend <= labels.keys() for labels, _ in found)
    assert len({tuple(labels[name] for name in legend) for labels, _ in found}) == len(found)


@pytest.mark.parametrize(
    ("target", "label", "active"),
    [
        ("Failures by code A", "code", {"NOT_FOUND"}),
        ("Failures by code B", "code", {"NOT_FOUND"}),
        ("Busiest ops A", "op", {"relu", "softmax"}),
        ("Plan requests A", "outcome", {"hit", "miss"}),
        ("Refusals by reason A", "reason", set()),
    ],
)
def test_dashboard_shows_the_calls_that_were_made(prometheus, target, label, active):
    found = prometheus.query(expanded(TARGETS[target]["expr"]))
    assert {labels[label] for labels, value in found if value > 0} == active


def test_dashboard_offers_each_replica_and_narrows_to_it(prometheus, replicas):
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", INSTANCE["query"]).groups()
    offered = prometheus.get(f"label/{label}/values", **{"match[]": metric})
    assert set(offered) == {replica.metrics_address for replica in replicas}
    [(_, count)] = prometheus.query(expanded(TARGETS["Replicas A"]["expr"], offered[0]))
    assert count == 1


def test_every_selector_matches_a_series(prometheus):
    """A misspelt metric or label value would otherwise keep an alert quiet for ever."""
    text = " ".join(each["expr"] for each in [*ALERTS, *TARGETS.values()])
    selectors = set(re.findall(r"shardplan_\w+(?:{.*?})?", expanded(text)))
    assert len(selectors) > len(ALERTS)
    assert [selector for selector in selectors if not prometheus.query(selector)] == []


def test_healthy_replicas_raise_no_alert(prometheus):
    assert [alert["alert"] for alert in ALERTS if prometheus.query(alert["expr"])] == []


def test_prometheus_notices_that_the_server_has_died(tmp_path):
    with started_server() as server, running_prometheus(tmp_path, [server.metrics_address]) as seen:
        seen.wait_for("shardplan_build_info")
        server.process.kill()
        seen.wait_for('ALERTS{alertname="ShardplanReplicaDown"}')
        seen.wait_for('ALERTS{alertname="ShardplanDown"}')
        [group] = seen.get("rules")["groups"]
    health = {rule["name"]: rule["health"] for rule in group["rules"]}
    assert health == {alert["alert"]: "ok" for alert in ALERTS}


def test_promtool_accepts_the_settings_and_rules():
    config = DOCKER / "prometheus/prometheus.yml"
    checked = output(run(tool("promtool"), "check", "config", "--lint-fatal", config))
    assert f"{len(ALERTS)} rules found" in checked


def test_rule_tests_pass():
    assert "SUCCESS" in output(run(tool("promtool"), "test", "rules", RULE_TESTS))


def test_rule_tests_see_each_alert_both_fire_and_stay_quiet():
    seen = {
        (check["alertname"], "exp_alerts" in check)
        for case in read_yaml(RULE_TESTS)["tests"]
        for check in case["alert_rule_test"]
    }
    assert seen == {(alert["alert"], fires) for alert in ALERTS for fires in (True, False)}
