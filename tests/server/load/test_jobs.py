"""Jobs share searches, the cache and the memory budget, as graphs do."""

import itertools

import grpc
from google.protobuf.struct_pb2 import Struct

from shardplan.v1.job_pb2 import PlanJobRequest, PlanJobResponse
from tests.server.load.requests import field, slow_plan
from tests.server.load.rig import capped_server

SEARCHES = "plan_searches_total"
KEYS = [("model_type", "nemotron"), ("num_hidden_layers", 2), ("hidden_size", 768)]
ROPE = [("partial_rotary_factor", 0.25), ("rope_theta", 1e4)]


def entries(pairs):
    """A Struct that has `pairs` in this order on the wire."""
    structs = [Struct() for _ in pairs]
    for struct, (name, value) in zip(structs, pairs, strict=True):
        struct[name] = value
    return b"".join(struct.SerializeToString() for struct in structs)


def job(keys=KEYS, rope=ROPE, limit=2):
    nested = field(1, field(1, b"rope_parameters") + field(2, field(5, entries(rope))))
    rest = PlanJobRequest(
        hardware={"device": "h100", "devices": 4},
        sequence_length=512,
        global_batch=8,
        with_requests=True,
        limit=limit,
    )
    model = field(PlanJobRequest.MODEL_FIELD_NUMBER, entries(keys) + nested)
    return model + rest.SerializeToString()


def every_order():
    return itertools.product(itertools.permutations(KEYS), itertools.permutations(ROPE))


def test_equal_jobs_share_a_search_that_outlives_its_first_caller():
    with capped_server("--plan_workers=1", "--plan_cache_bytes=0") as rig:
        blocker = rig.send("PlanGraph", slow_plan())
        rig.wait_for(SEARCHES, 1)
        first = rig.send("PlanJob", job())
        rig.wait_for('queued_tasks{pool="plans"}', 1)
        others = [rig.send("PlanJob", job(*order)) for order in every_order()]
        rig.wait_for('plan_requests_total{outcome="shared"}', len(others))
        first.cancel()
        rig.wait_for('calls_total{code="CANCELLED",method="PlanJob"}', 1)
        blocker.cancel()
        [reply] = {call.result() for call in others}
        assert PlanJobResponse.FromString(reply).candidates
        assert rig.metric(SEARCHES) == 2


def test_the_cache_answers_only_an_equal_job():
    with capped_server() as rig:
        assert len({rig.send("PlanJob", job(*order)).result() for order in every_order()}) == 1
        assert rig.metric(SEARCHES) == rig.metric("plan_duration_seconds_count") == 1
        rig.send("PlanJob", job(limit=1)).result()
        assert rig.metric(SEARCHES) == 2
        # The last of two entries for a key wins.
        deeper = ("num_hidden_layers", 3)
        last, first = (rig.send("PlanJob", job(x)) for x in ([*KEYS, deeper], [deeper, *KEYS]))
        assert first.result() == rig.send("PlanJob", job()).result() != last.result()


def test_the_cache_keeps_methods_apart():
    with capped_server() as rig:
        # Its one key is in order for either method, so that both hash the same bytes.
        request = PlanJobRequest(
            model={"model_type": "gpt2"},
            hardware={"device": "h100", "devices": 1},
            sequence_length=8,
            global_batch=1,
        ).SerializeToString()
        rig.send("PlanJob", request).result()
        assert rig.send("PlanGraph", request).code() == grpc.StatusCode.INVALID_ARGUMENT


def test_replicas_give_the_same_bytes():
    replies = set()
    for workers, order in zip((1, 2, 7), every_order(), strict=False):
        with capped_server(f"--plan_workers={workers}") as rig:
            replies.add(rig.send("PlanJob", job(*order)).result())
    assert len(replies) == 1


def test_a_jobs_memory_is_counted_until_it_is_cancelled():
    with capped_server() as rig:
        call = rig.send("PlanJob", job([*KEYS, ("num_hidden_layers", 512)], limit=100))
        rig.wait_until("work_memory_bytes", lambda held: held > 8 << 20)
        call.cancel()
        rig.wait_for("work_memory_bytes", 0)
        assert rig.metric("plan_duration_seconds_count") == 0
