"""The runner accepts and rejects the right cases."""

import json

import pytest
from google.protobuf import json_format

from tests.soundness.conformance import traps
from tests.soundness.conformance.__main__ import main
from tests.soundness.conformance.cases import CaseFailedError, ask, run_case
from tests.soundness.simulator import notation
from tests.soundness.simulator.server import connect


@pytest.fixture(scope="module")
def server(server_address):
    with connect(server_address) as connection:
        yield connection


def request_for(op, inputs, attrs=None):
    return notation.request(op, (2, 2), [notation.placed(text) for text in inputs], attrs or {})


def case(op="softmax", inputs=("4x6 [0,1]",), **fields):
    return {"name": "case", "request": json_format.MessageToDict(request_for(op, inputs)), **fields}


ROWS_CUT = {"dims": [[0], []]}
WHOLE = {"dims": [[], []]}
AS_GIVEN = {"dims": [[0], [1]]}
HUGE = ["40000x60000 [0,1]"]


@pytest.mark.parametrize(
    ("given", "outcome"),
    [
        (case(want={"inputs": [None], "outputs": [ROWS_CUT | {"partial": {}}]}), "executed"),
        (case(want={"inputs": [WHOLE], "outputs": [WHOLE]}, loose=True), "executed (loose)"),
        (case(inputs=HUGE, want={"outputs": [ROWS_CUT]}), "too large to execute"),
        (case(op="sofmax", want={"error": "NOT_FOUND"}), "refused as wanted"),
        (case(right="A kind of trap that has no check of its own."), "executed"),
    ],
)
def test_passes(server, given, outcome):
    assert run_case(server, given) == outcome


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        (case(want={"outputs": [WHOLE]}), r"outputs\[0\].dims"),
        (case(want={"outputs": [{"partial": {"1": "SUM"}}]}), r"outputs\[0\].partial"),
        (case(want={"outputs": [{"shape": [6, 4]}]}), r"outputs\[0\].shape"),
        (case(want={"outputs": [{"absent": True}]}), r"outputs\[0\].absent"),
        (case(want={"outputs": [None, None]}), "got 1 outputs, want 2"),
        (case(want={"inputs": [AS_GIVEN]}, loose=True), "leaves alone"),
        (case(inputs=HUGE, right="Nothing to compare with."), "too large"),
        (case(want={"error": "INVALID_ARGUMENT"}), "answered"),
        (case(op="sofmax", want={"error": "INVALID_ARGUMENT"}), "refused with NOT_FOUND"),
    ],
)
def test_fails(server, given, fault):
    with pytest.raises(CaseFailedError, match=fault):
        run_case(server, given)


ATTENTION_RESULTS = "1x3x8x2; absent; 1x8x3; 2 int64"

# Kind, op, attributes, and an answer that falls into the trap. Its inputs make the request.
TRAPS = [
    ("attribute-misread", "stack", {"axis": -1}, "6x4 [-,1]; 6x4 [-,1] -> 6x4x2 [-,-,1]"),
    ("constant-added-to-partial", "scale", {"bias": 1}, "6 SUM(1) -> 6 SUM(1)"),
    ("constant-added-to-partial", "subtract", {}, "6; 6 SUM(1) -> 6 SUM(1)"),
    ("degenerate-shape", "multiply", {}, "1x3 [1,-]; 6x3 [0,-] -> 6x3 [0,-]"),
    ("degenerate-shape", "squeeze", {}, "1x2x5 [-,1,-] -> 2x5 [1,-]"),
    ("global-index-on-local-shard", "argmin", {"axis": 0}, "8 [1] -> () MIN(1) int64"),
    ("global-index-on-local-shard", "embedding", {}, "5 int64; 9x2 [1,-] -> 5x2 SUM(1)"),
    (
        "grouped-heads-misaligned",
        "flash_attn",
        {},
        f"1x3x8x2 [-,-,1,-]; 1x3x4x2; 1x3x4x2 -> {ATTENTION_RESULTS}",
    ),
    ("mean-of-unequal-shards", "mean", {}, "7 [1] -> () AVG(1)"),
    ("mixed-partial-kinds", "minimum", {}, "6 SUM(1); 6 MIN(1) -> 6 MIN(1)"),
    ("needless-communication", "multiply", {}, "6 SUM(1); 6 -> 6"),
    ("partial-through-nonlinear", "relu", {}, "6 SUM(1) -> 6 SUM(1)"),
    ("random-on-replicas", "bernoulli", {}, "6 [1] -> 6 [1]"),
    ("reduction-lost-or-repeated", "concat", {}, "4 [1]; 2 [1] -> 6 [1]"),
    ("reshape-moves-elements", "reshape", {"shape": [12]}, "3x4 [1,-] -> 12 [1]"),
    ("whole-axis-op-on-shard", "log_softmax", {}, "8 [10] -> 8 [10]"),
]


@pytest.mark.parametrize(("kind", "op", "attrs", "text"), TRAPS)
def test_server_avoids_a_trap_that_its_check_can_tell(server, kind, op, attrs, text):
    trapped = notation.answer(text)
    request = notation.request(op, (2, 2), trapped.inputs, attrs)
    assert not traps.is_right(kind, request, trapped, lambda related: ask(server, related))

    trap = {"name": f"{kind}/1", "request": json_format.MessageToDict(request), "right": kind}
    assert run_case(server, trap) == "executed"


def test_ends_with_totals_and_a_status(tmp_path, capsys):
    (tmp_path / "good.jsonl").write_text(json.dumps(case(want={"outputs": [ROWS_CUT]})) + "\n")
    assert main([str(tmp_path)]) == 0
    assert capsys.readouterr().out.endswith("\n1 passed, 0 failed\n")

    (tmp_path / "bad.jsonl").write_text(json.dumps(case(want={"outputs": [WHOLE]})) + "\n")
    assert main([str(tmp_path)]) == 1
    assert capsys.readouterr().out.endswith("\n1 passed, 1 failed\n")
