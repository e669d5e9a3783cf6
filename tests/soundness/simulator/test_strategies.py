"""The quick run over every op's listed strategies."""

import json

import pytest

from shardplan.v1 import inference_pb2
from tests.soundness.simulator import notation
from tests.soundness.simulator.answer import decode_answer
from tests.soundness.simulator.calls import CUSTOM_OPS, resolve
from tests.soundness.simulator.features import ALL_FEATURES
from tests.soundness.simulator.properties import Tally
from tests.soundness.simulator.server import DEADLINE_SECONDS
from tests.soundness.simulator.strategies import check_listed_strategies
from tests.soundness.simulator.test_wrong_answers import execute

SEED = 1
# Lists grow quickly with the mesh's rank, so most ops meet three dims only in the long run.
SMALL_MESHES = ((2,), (3,), (4,), (2, 2), (2, 2), (2, 3), (1, 2))
OPS_ON_THREE_DIMS = ("matmul", "matmul_grad", "linear_v2", "embedding", "reshape", "custom")
MOST_CALLS = 20


@pytest.fixture(scope="module")
def tally(server):
    total = Tally()
    for op in (*server.rules, *CUSTOM_OPS):
        can_be_cut = op in CUSTOM_OPS or resolve(op, server.rules).op.can_be_cut
        for number in range(MOST_CALLS):
            total.add(check_listed_strategies(server, op, SEED, number, SMALL_MESHES))
            # One name stands for all custom rules, so it gets every call.
            if op not in CUSTOM_OPS and (total.cut_answers[op] or not can_be_cut):
                break
    for op in OPS_ON_THREE_DIMS:
        total.add(check_listed_strategies(server, op, SEED, MOST_CALLS, [(2, 2, 2)]))
    return total


def test_every_strategy_is_sound_and_priced_right(tally):
    assert not tally.failures, "\n".join(map(json.dumps, tally.failures))


def test_every_op_that_can_be_cut_is(server, tally):
    whole = {op for op in server.rules if not resolve(op, server.rules).op.can_be_cut}
    assert {op for op in (*server.rules, *CUSTOM_OPS) if not tally.cut_answers[op]} == whole


def test_the_run_is_not_vacuous(tally):
    missing = {feature for feature in ALL_FEATURES if not tally.features[feature]}
    assert missing == {"cut in reverse", "unknown size cut"}
    assert tally.counts["outputs out of reach"]


@pytest.mark.parametrize(
    ("op", "attrs", "text", "obligations"),
    [
        (
            "cross_entropy_with_softmax",
            {},
            "3x5 [-,0]; 3x1 int64 -> 3x5 [-,0]; 3x1",
            {"KERNEL_COMMUNICATES": (0,)},
        ),
        ("linear_v2", {}, "3x4 [-,0]; 4x5 [0,-]; 5 SUM(0) -> 3x5 SUM(0)", {}),
        (
            "flash_attn",
            {"causal": False},
            "1x5x1x2 [-,0,-,-]; 1x4x1x2; 1x4x1x2 -> "
            "1x5x1x2 [-,0,-,-]; absent; 1x1x5 [-,-,0]; 2 int64",
            {},
        ),
    ],
    ids=["vocabulary", "row-parallel", "query positions"],
)
def test_lists_what_propagation_avoids(server, op, attrs, text, obligations):
    mesh, answer = (2, 2), notation.answer(text, **obligations)
    request = notation.request(op, mesh, answer.inputs, attrs)
    propagated = server.stub.InferSpmd(request, timeout=DEADLINE_SECONDS)
    assert decode_answer(propagated, mesh) != answer
    wrapped = inference_pb2.ListStrategiesRequest(request=request)
    listed = server.stub.ListStrategies(wrapped, timeout=DEADLINE_SECONDS)
    assert answer in [decode_answer(s, mesh)._replace(exchanges=()) for s in listed.strategies]
    execute(server, op, attrs, answer)


class TamperingStub:
    """Passes calls on to the server, and lets `tamper` change each list."""

    def __init__(self, stub, tamper):
        self._stub, self._tamper = stub, tamper
        self.InferSpmd, self.PlanReshard = stub.InferSpmd, stub.PlanReshard

    def ListStrategies(self, wrapped, timeout):
        response = self._stub.ListStrategies(wrapped, timeout=timeout)
        self._tamper(wrapped.request, response.strategies)
        return response


def forget_partials(request, strategies):
    for strategy in strategies:
        strategy.outputs[0].dist_attr.ClearField("partial")


def understate_kernels(request, strategies):
    strategies[-1].cost.compute_seconds /= 2


def keep_the_first(request, strategies):
    del strategies[1:]


def drop_the_first(request, strategies):
    del strategies[: len(strategies) > 1]


def drop_one_in_reverse(request, strategies):
    if request.direction == request.REVERSE and len(strategies) > 1:
        del strategies[-1]


@pytest.mark.parametrize(
    ("tamper", "fault"),
    [
        (forget_partials, "copies along"),
        (understate_kernels, "has cost.compute_seconds"),
        (lambda _, strategies: strategies.reverse(), "not cheapest first"),
        (keep_the_first, "PROPAGATE's answer is not listed"),
        (drop_the_first, "CHEAPEST is not the first"),
        (drop_one_in_reverse, "REVERSE does not list"),
    ],
)
def test_a_faulty_server_is_caught(server, tamper, fault):
    faulty = server._replace(stub=TamperingStub(server.stub, tamper))
    tallies = (check_listed_strategies(faulty, "bmm", SEED, n, [(2,)]) for n in range(MOST_CALLS))
    assert any(fault in failure["fault"] for tally in tallies for failure in tally.failures)
