"""The quick run of the property test. `python -m tests.soundness.simulator` is the long one."""

import json

import pytest

from shardplan.v1 import inference_pb2
from tests.soundness.simulator import long_run
from tests.soundness.simulator.calls import CUSTOM_OPS, NoKernelError, resolve
from tests.soundness.simulator.features import ALL_FEATURES
from tests.soundness.simulator.ops import OPS
from tests.soundness.simulator.properties import Tally, check_random_call
from tests.soundness.simulator.rules import Rule

SEED = 1
CALLS_PER_OP = 10
REQUESTS_PER_CALL = 12


@pytest.fixture(scope="module")
def tally(server):
    total = Tally()
    for op in (*server.rules, *CUSTOM_OPS):
        # One name stands for all custom rules, so it gets more calls.
        for number in range(CALLS_PER_OP * (10 if op in CUSTOM_OPS else 1)):
            total.add(check_random_call(server, op, SEED, number, REQUESTS_PER_CALL))
    return total


def test_kernels_and_registered_ops_match(server):
    checked = {resolve(op, server.rules).kernel_rule.op for op in server.rules}
    assert checked == set(OPS)


def test_an_op_without_a_kernel_is_an_error():
    with pytest.raises(NoKernelError, match="new_op"):
        resolve("new_op", {"new_op": Rule("new_op", (), ())})


def test_every_answer_is_sound_and_stable(tally):
    first_per_op = {failure["request"]["op"]: failure for failure in reversed(tally.failures)}
    assert not first_per_op, "\n".join(map(json.dumps, first_per_op.values()))


def test_every_op_that_can_be_cut_is(server, tally):
    whole = {op for op in server.rules if not resolve(op, server.rules).op.can_be_cut}
    # All its dims are averaged over, and propagation avoids cutting those in a gradient.
    whole.add("mean_all_grad")
    assert {op for op in (*server.rules, *CUSTOM_OPS) if not tally.cut_answers[op]} == whole


@pytest.mark.parametrize("feature", ALL_FEATURES)
def test_executed_answers_include(tally, feature):
    assert tally.features[feature] > 0


class TamperingStub:
    """Passes calls on to the server, and lets `tamper` change each result."""

    def __init__(self, stub, tamper):
        self._stub, self._tamper = stub, tamper

    def BatchInferSpmd(self, batch, timeout):
        response = self._stub.BatchInferSpmd(batch, timeout=timeout)
        for request, result in zip(batch.requests, response.results, strict=True):
            self._tamper(request, result)
        return response


def cut_first_dim(result, mesh_dim):
    """Sound for a pointwise op, whatever was asked."""
    for spec in (*result.response.inputs, *result.response.outputs):
        spec.dist_attr.Clear()
        spec.dist_attr.dims_mapping.extend([mesh_dim, *[-1] * len(spec.shape)][: len(spec.shape)])


def refuse(request, result):
    result.error.CopyFrom(inference_pb2.BatchInferSpmdResponse.Error(code=3, message="no"))


def always_cut(request, result):
    cut_first_dim(result, 0)


def flip_the_cut(request, result):
    cut_first_dim(result, -1 if 0 in request.inputs[0].dist_attr.dims_mapping[:1] else 0)


def forget_output_cuts(request, result):
    out = result.response.outputs[0]
    out.dist_attr.Clear()
    out.dist_attr.dims_mapping.extend([-1] * len(out.shape))


@pytest.mark.parametrize(
    ("tamper", "fault"),
    [
        (refuse, "refused"),
        (always_cut, "nothing given is cut"),
        (flip_the_cut, "were an answer"),
        (forget_output_cuts, "local shape"),
    ],
)
def test_a_faulty_server_is_caught(server, tamper, fault):
    faulty = server._replace(stub=TamperingStub(server.stub, tamper))
    tallies = [check_random_call(faulty, "tanh", SEED, number, 20) for number in range(10)]
    assert any(fault in failure["fault"] for tally in tallies for failure in tally.failures)


def test_long_run_reports_what_it_did(capsys):
    assert long_run.main(["--requests=130", "--ops=matmul,custom"]) == 0
    printed = capsys.readouterr()
    assert "130 requests over 2 ops" in printed.err
    assert not printed.out
