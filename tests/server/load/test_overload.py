"""The excess is refused, with a status that says whether to retry, and others are served."""

import contextlib
import resource
import socket
import subprocess
import threading
from collections import Counter

import grpc
import pytest
from grpc import StatusCode

from shardplan.v1.inference_pb2 import InferSpmdRequest, ListStrategiesRequest
from tests.server.load.requests import (
    MIB,
    RELU,
    lean_plan,
    llama,
    many_shards,
    padded,
    perceptron,
    slow_plan,
    swelling_inference,
    variant,
)
from tests.server.load.rig import HEALTH_CHECK, capped_server, path_of
from tests.support.server_process import server_command, started_server

LEAST_MEMORY = f"--work_memory_bytes={256 * MIB}"


def codes(calls):
    return Counter(call.code() for call in calls)


def assert_serves(rig):
    for method, request in (HEALTH_CHECK, b""), ("InferSpmd", RELU), ("ListRules", b""):
        assert rig.send(method, request).code() == StatusCode.OK, method


def test_of_ten_times_the_plans_that_fit_the_excess_is_refused_at_once():
    with capped_server("--plan_workers=1", "--max_queued_plans=4") as rig:
        blocker = rig.send("PlanGraph", slow_plan())
        rig.wait_for("plan_searches_total", 1)
        calls = [rig.send("PlanGraph", variant(llama(2), n)) for n in range(40)]
        rig.wait_for('refusals_total{reason="queue"}', 36)
        assert_serves(rig)
        blocker.cancel()
        assert codes(calls) == {StatusCode.OK: 4, StatusCode.UNAVAILABLE: 36}
        refused = next(call for call in calls if call.code() != StatusCode.OK)
        assert "the queue for plans is full, with 4 waiting" in refused.details()
        assert rig.metric('calls_total{code="UNAVAILABLE",method="PlanGraph"}') == 36


def test_a_queued_plan_whose_caller_has_gone_leaves_at_once():
    with capped_server("--plan_workers=1") as rig:
        blocker = rig.send("PlanGraph", slow_plan())
        rig.wait_for("plan_searches_total", 1)
        queued = rig.send("PlanGraph", llama(2))
        rig.wait_for('queued_tasks{pool="plans"}', 1)
        queued.cancel()
        rig.wait_for('queued_tasks{pool="plans"}', 0)
        assert not blocker.done()
        assert rig.metric("plan_searches_total") == 1


def test_the_queue_for_searches_is_bounded_and_its_callers_can_leave():
    tensor = {"shape": [101, 103, 107, 109, 113, 127]}
    links = [{"bytes_per_second": 1e10 + 1e9 * dim} for dim in range(12)]
    op = InferSpmdRequest(
        op="add", process_mesh={"shape": [2] * 12}, inputs=[tensor] * 2, cluster={"links": links}
    )
    slow = ListStrategiesRequest(request=op).SerializeToString()
    with capped_server("--workers=1", "--max_queued_calls=2") as rig:
        calls = [rig.send("ListStrategies", slow) for _ in range(30)]
        rig.wait_until('refusals_total{reason="queue"}', lambda refused: refused >= 20)
        assert rig.metric('queued_tasks{pool="searches"}') <= 2
        assert_serves(rig)
        for call in calls:
            call.cancel()
        rig.wait_for("work_memory_bytes", 0)


def test_long_requests_in_the_queue_leave_room_for_other_calls():
    request = padded(llama(2), 20)
    with capped_server("--plan_workers=1", LEAST_MEMORY) as rig:
        blocker = rig.send("PlanGraph", slow_plan())
        rig.wait_for("plan_searches_total", 1)
        calls = [rig.send("PlanGraph", variant(request, n), read=len) for n in range(8)]
        rig.wait_for('refusals_total{reason="memory"}', 5)
        assert_serves(rig)
        blocker.cancel()
        assert codes(calls) == {StatusCode.OK: 3, StatusCode.UNAVAILABLE: 5}


def test_plans_that_outgrow_the_memory_together_succeed_in_turn():
    requests = [variant(perceptron(10_000), n) for n in range(8)]
    with capped_server("--plan_workers=8", "--plan_cache_bytes=0", LEAST_MEMORY) as rig:
        calls = [rig.send("PlanGraph", request, read=hash) for request in requests]
        assert set(codes(calls)) == {StatusCode.OK, StatusCode.UNAVAILABLE}
        assert rig.peak_bytes() < 450 * MIB
        rig.wait_for("work_memory_bytes", 0)
        refused = next(i for i, call in enumerate(calls) if call.code() != StatusCode.OK)
        assert "the memory for plans is taken" in calls[refused].details()
        alone = rig.send("PlanGraph", requests[refused], read=hash).result()
        assert {call.result() for call in calls if call.code() == StatusCode.OK} == {alone}


def test_a_plan_that_can_never_fit_is_not_worth_retrying():
    with capped_server(LEAST_MEMORY) as rig:
        call = rig.send("PlanGraph", perceptron(50_000))
        assert call.code() == StatusCode.RESOURCE_EXHAUSTED
        assert "--work_memory_bytes" in call.details()
        assert rig.peak_bytes() < 450 * MIB


def test_requests_that_swell_when_parsed_stay_under_the_cap_on_many_cores():
    request = swelling_inference()
    with capped_server("--workers=16") as rig:
        answered = codes([rig.send("InferSpmd", request) for _ in range(16)])
        assert set(answered) - {StatusCode.UNAVAILABLE} == {StatusCode.INVALID_ARGUMENT}
        rig.wait_until("process_resident_memory_bytes", lambda resident: resident < 200 * MIB)


UNBIND = InferSpmdRequest(
    op="unbind", process_mesh={"shape": [2]}, inputs=[{"shape": [4096] + [1] * 31}]
).SerializeToString()


@pytest.mark.parametrize("method", ["LocateShards", "InferSpmd"])
def test_replies_count_until_they_are_read(method):
    request = UNBIND if method == "InferSpmd" else many_shards(50_000)
    with capped_server() as rig:
        reply_bytes = rig.send(method, request, read=len).result()
        narrow = rig.connect(("grpc.http2.bdp_probe", 0))
        unread = narrow.unary_stream(path_of(method))(request)
        rig.wait_for(f'calls_total{{code="OK",method="{method}"}}', 2)
        assert rig.metric("work_memory_bytes") >= reply_bytes
        assert len(next(unread)) == reply_bytes
        rig.wait_for("work_memory_bytes", 0)


def test_callers_who_give_up_at_any_stage_of_a_full_server_leave_nothing_behind():
    mix = [("PlanGraph", llama(2)), ("PlanGraph", llama(1)), ("LocateShards", many_shards(5000))]
    with capped_server(LEAST_MEMORY, "--plan_cache_bytes=0") as rig:
        narrow = rig.connect(("grpc.http2.bdp_probe", 0))
        locate = narrow.unary_stream(path_of("LocateShards"))
        unread = [locate(many_shards(25_000)) for _ in range(30)]
        rig.wait_until('refusals_total{reason="memory"}', lambda refused: refused > 0)
        codes([rig.send(*mix[n % 3], timeout=n * 1e-3, read=len) for n in range(300)])
        for call in unread:
            call.cancel()
        rig.wait_for("work_memory_bytes", 0)
        assert_serves(rig)


def test_stalled_uploads_hold_up_nobody_and_may_still_finish():
    resumed = threading.Event()

    def stall():
        resumed.wait()
        yield llama(2)

    with capped_server() as rig:
        upload = rig.channel.stream_unary(path_of("PlanGraph"))
        stalled = [upload.future(stall()) for _ in range(12)]
        try:
            rig.wait_for('calls_in_flight{method="PlanGraph"}', len(stalled))
            reply = rig.send("PlanGraph", llama(2)).result()
        finally:
            resumed.set()
        assert {call.result() for call in stalled} == {reply}


@pytest.mark.parametrize("method", ["PlanGraph", "InferSpmd"])
def test_a_giant_upload_is_cut_short_at_grpcs_quota(method):
    giant = bytes(600 * MIB)
    with capped_server() as rig:
        busy = rig.send("PlanGraph", lean_plan())
        rig.wait_for("plan_searches_total", 1)
        assert (
            rig.send(method, giant, channel=rig.connect()).code() == StatusCode.RESOURCE_EXHAUSTED
        )
        assert rig.peak_bytes() < 700 * MIB
        assert_serves(rig)
        busy.cancel()
        rig.wait_for("work_memory_bytes", 0)


def test_twice_the_quota_in_legal_plans_fails_no_call():
    request = padded(llama(2), 60)
    with capped_server() as rig:
        calls = [rig.send("PlanGraph", request, channel=rig.connect(), read=len) for _ in range(16)]
        assert codes(calls) == {StatusCode.OK: 16}


def test_health_checks_and_refusals_pass_on_a_connection_that_is_full_of_plans():
    """A client would hold them back if its calls had reached the limit on streams."""
    request = perceptron(20)
    with capped_server(LEAST_MEMORY) as rig:
        rig.send("PlanGraph", request).result()
        # A call stays open while its reply is unread and longer than the window.
        narrow = rig.connect(("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024))
        plan = narrow.unary_stream(path_of("PlanGraph"))
        answered = 'calls_total{code="OK",method="PlanGraph"}'
        refused = 'refusals_total{reason="memory"}'
        unread = []

        def code(method, request):
            return rig.send(method, request, channel=narrow, timeout=5).code()

        while rig.metric(refused) == 0:
            unread.extend(plan(request) for _ in range(1000))
            rig.wait_until(answered, lambda ok: ok + rig.metric(refused) > len(unread))
            # In every round, since the client reads its socket only while it awaits a reply.
            assert code(HEALTH_CHECK, b"") == code("InferSpmd", RELU) == StatusCode.OK
        assert rig.metric("work_memory_bytes") > 240 * MIB
        assert code("PlanGraph", request) == StatusCode.UNAVAILABLE
        for call in unread:
            call.cancel()
        rig.wait_for("work_memory_bytes", 0)


def test_a_caller_who_waits_to_upload_can_leave():
    resumed = threading.Event()

    def stall():
        resumed.wait()
        yield b""

    with capped_server() as rig:
        upload = rig.channel.stream_unary(path_of("PlanGraph"))
        calls = [upload.future(stall()) for _ in range(30)]
        try:
            rig.wait_for('calls_in_flight{method="PlanGraph"}', len(calls))
            for call in reversed(calls):
                call.cancel()
            rig.wait_for('calls_total{code="CANCELLED",method="PlanGraph"}', len(calls))
            rig.wait_for("work_memory_bytes", 0)
        finally:
            resumed.set()


@pytest.mark.parametrize(
    "method", [HEALTH_CHECK, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]
)
def test_grpcs_own_services_make_no_copies_of_a_long_request(method):
    with capped_server() as rig:
        assert rig.send(method, bytes(100 * MIB)).code() == StatusCode.RESOURCE_EXHAUSTED
        assert rig.peak_bytes() < 200 * MIB


def test_a_request_far_past_its_limit_is_not_worth_retrying():
    with capped_server() as rig:
        for method in "PlanGraph", "InferSpmd":
            assert rig.send(method, bytes(100 * MIB)).code() == StatusCode.RESOURCE_EXHAUSTED


def test_the_server_lifts_its_soft_limit_on_files():
    with capped_server() as rig:
        soft, hard = resource.prlimit(rig.server.process.pid, resource.RLIMIT_NOFILE)
        assert soft == hard


def test_a_server_that_runs_out_of_files_stops_so_as_to_be_restarted():
    with started_server(stderr=subprocess.DEVNULL) as server, contextlib.ExitStack() as sockets:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (40, 40))
        host, port = server.address.split(":")
        with contextlib.suppress(ConnectionError):
            for _ in range(40):
                sockets.enter_context(socket.create_connection((host, int(port))))
        assert server.process.wait(60) == 1


def test_a_compressed_giant_is_never_inflated():
    with capped_server() as rig:
        for method in "PlanGraph", "InferSpmd":
            stub = rig.channel.unary_unary(path_of(method))
            call = stub.future(bytes(100 * MIB), compression=grpc.Compression.Gzip)
            assert call.code() == StatusCode.UNIMPLEMENTED
        assert rig.peak_bytes() < 100 * MIB


@pytest.mark.parametrize(
    "flag",
    [
        "--work_memory_bytes=1000",
        "--plan_cache_bytes=-1",
        "--plan_cache_bytes=64",
        "--max_queued_calls=0",
        "--max_queued_plans=-1",
    ],
)
def test_a_bad_capacity_stops_the_server_at_start(flag):
    server = subprocess.run(server_command(flag), capture_output=True, text=True, timeout=60)
    assert server.returncode == 1
    assert flag.replace("=", ": got ") + ", but needs " in server.stderr
