"""Equal requests for a plan share one search."""

import itertools

import grpc
import pytest

from shardplan.v1.graph_pb2 import Graph, PlanGraphRequest
from tests.server.load.requests import field, fingerprint, llama, padded, slow_plan, variant
from tests.server.load.rig import capped_server

SEARCHES = "plan_searches_total"
SHARED = 'plan_requests_total{outcome="shared"}'
HITS = 'plan_requests_total{outcome="hit"}'
QUEUED = 'queued_tasks{pool="plans"}'


@pytest.fixture
def blocked():
    """A server without a cache, and a call that holds its only plan worker until cancelled."""
    with capped_server("--plan_workers=1", "--plan_cache_bytes=0") as rig:
        blocker = rig.send("PlanGraph", slow_plan())
        rig.wait_for(SEARCHES, 1)
        yield rig, blocker


@pytest.mark.parametrize("connections", [1, 1000])
def test_a_thousand_requests_for_llama_cause_one_search(connections):
    with capped_server() as rig:
        channels = itertools.cycle([rig.connect() for _ in range(connections)])
        calls = [
            rig.send("PlanGraph", llama(), channel=next(channels), read=fingerprint)
            for _ in range(1000)
        ]
        assert len({call.result() for call in calls}) == 1
        assert rig.metric(SEARCHES) == 1
        assert rig.metric(SHARED) + rig.metric(HITS) == 999
        rig.wait_for("work_memory_bytes", 0)


def test_those_who_wait_hold_no_copy_of_the_request_and_no_place_in_the_queue(blocked):
    rig, blocker = blocked
    request = padded(llama(2), 8)
    calls = [rig.send("PlanGraph", request, read=fingerprint) for _ in range(50)]
    rig.wait_for(SHARED, 49)
    assert rig.metric(QUEUED) == 1
    assert rig.peak_bytes() < len(calls) * len(request)
    blocker.cancel()
    assert len({call.result() for call in calls}) == 1
    assert rig.metric(SEARCHES) == 2


def test_a_cancellation_or_a_short_deadline_fails_nobody_else(blocked):
    rig, blocker = blocked
    first = rig.send("PlanGraph", llama(2))
    rig.wait_for(QUEUED, 1)
    patient = rig.send("PlanGraph", llama(2))
    rig.wait_for(SHARED, 1)
    hasty = rig.send("PlanGraph", llama(2), timeout=0.2)
    first.cancel()
    assert hasty.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    rig.wait_for('calls_in_flight{method="PlanGraph"}', 2)
    blocker.cancel()
    assert fingerprint(patient.result())
    assert rig.metric(SEARCHES) == 2


def test_a_running_search_ends_with_its_last_caller():
    with capped_server() as rig:
        first, second = rig.send("PlanGraph", slow_plan()), rig.send("PlanGraph", slow_plan())
        rig.wait_for(SHARED, 1)
        rig.wait_for(SEARCHES, 1)
        first.cancel()
        rig.wait_for('calls_total{code="CANCELLED",method="PlanGraph"}', 1)
        assert rig.metric('busy_workers{pool="plans"}') == 1
        second.cancel()
        rig.wait_for('busy_workers{pool="plans"}', 0)
        assert rig.metric("plan_duration_seconds_count") == 0
        rig.wait_for("work_memory_bytes", 0)


@pytest.mark.parametrize(("flags", "searches"), [((), 2), (("--plan_cache_bytes=0",), 3)])
def test_the_cache_answers_an_equal_request_unless_it_is_off(flags, searches):
    with capped_server(*flags) as rig:
        replies = [rig.send("PlanGraph", variant(llama(2), n)).result() for n in (0, 1, 0)]
        assert replies[0] == replies[2]
        assert rig.metric(SEARCHES) == searches
        assert (rig.metric("plan_cache_bytes") > 0) == (not flags)


def test_the_cache_keeps_to_its_size():
    limit = 500_000
    with capped_server(f"--plan_cache_bytes={limit}") as rig:
        sizes = [rig.send("PlanGraph", variant(llama(2), n), read=len).result() for n in range(30)]
        assert limit / 2 < rig.metric("plan_cache_bytes") <= limit < sum(sizes)


def sum_with(attrs):
    """A request whose one node has `attrs` in this order on the wire."""
    node = Graph.Node(op="sum", inputs=["x"], outputs=["y"]).SerializeToString()
    entries = b""
    for name, value in attrs:
        one = Graph.Node()
        one.attrs[name] = value
        entries += one.attrs.SerializeToString()
    rest = PlanGraphRequest(
        process_mesh={"shape": [2]},
        graph={"inputs": [{"name": "x", "tensor": {"shape": [4, 4]}}], "outputs": [{"name": "y"}]},
    )
    node += field(Graph.Node.ATTRS_FIELD_NUMBER, entries)
    graph = field(Graph.NODES_FIELD_NUMBER, node)
    return rest.SerializeToString() + field(PlanGraphRequest.GRAPH_FIELD_NUMBER, graph)


def test_the_order_of_attrs_matters_only_where_it_changes_their_meaning():
    rows, columns, keep = ("axis", [0]), ("axis", [1]), ("keepdim", True)
    with capped_server() as rig:

        def plan(*attrs):
            return rig.send("PlanGraph", sum_with(attrs)).result()

        orders = itertools.permutations([rows, keep, ("dtype", "float64")])
        assert len({plan(*order) for order in orders}) == 1
        assert rig.metric(SEARCHES) == 1
        # The last of two entries for a name wins.
        assert plan(keep, rows, columns) == plan(columns, keep) != plan(keep, columns, rows)
