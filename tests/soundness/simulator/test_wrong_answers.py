"""The simulator rejects wrong answers. Each has a right twin, so the fault is what it rejects."""

import numpy as np
import pytest

from shardplan.v1 import inference_pb2
from tests.soundness.simulator import notation
from tests.soundness.simulator.calls import trial_for_request
from tests.soundness.simulator.execution import check_sound
from tests.soundness.simulator.layout import WrongAnswerError

MESH = (2, 2)
VALUES = "values differ"


def execute(server, op, attrs, answer, custom_rules=()):
    request = notation.request(op, MESH, answer.inputs, attrs)
    request.custom_rules.extend(custom_rules)
    trial = trial_for_request(request, server.rules, seed=1)
    with np.errstate(all="ignore"):
        check_sound(trial, MESH, answer, np.random.default_rng(1))


# Why: op, attributes, the wrong answer, a right one, and the fault reported.
WRONG_PLACEMENTS = {
    "cut softmax axis": ("softmax", {}, "4x6 [-,0] -> 4x6 [-,0]", "4x6 [0,-] -> 4x6 [0,-]", VALUES),
    "partial through relu": ("relu", {}, "8 SUM(0) -> 8 SUM(0)", "8 MAX(0) -> 8 MAX(0)", VALUES),
    "bias added twice": (
        "linear_v2",
        {},
        "3x4 [-,0]; 4x5 [0,-]; 5 -> 3x5 SUM(0)",
        "3x4 [-,0]; 4x5 [0,-]; 5 SUM(0) -> 3x5 SUM(0)",
        VALUES,
    ),
    "mean over unequal shards": ("mean", {}, "5 [0] -> () AVG(0)", "6 [0] -> () AVG(0)", VALUES),
    "partial called a copy": ("sum", {}, "6 [0] -> ()", "6 [0] -> () SUM(0)", "copies along"),
    "copy called a partial": ("sum", {}, "6 -> () SUM(1)", "6 -> () AVG(1)", VALUES),
    "partial of the wrong kind": ("max", {}, "6 [0] -> () MIN(0)", "6 [0] -> () MAX(0)", VALUES),
    "product of two partials": (
        "multiply",
        {},
        "6 SUM(0); 6 SUM(0) -> 6 SUM(0)",
        "6 PROD(0); 6 PROD(0) -> 6 PROD(0)",
        VALUES,
    ),
    "SUM and AVG swapped": (
        "add",
        {},
        "6 SUM(0); 6 AVG(0) -> 6 SUM(0)",
        "6 SUM(0) AVG(1); 6 SUM(0) AVG(1) -> 6 SUM(0) AVG(1)",
        VALUES,
    ),
    "pending or through not": (
        "logical_not",
        {},
        "40 ANY(0) bool -> 40 ANY(0) bool",
        "40 ANY(0) bool -> 40 ALL(0) bool",
        VALUES,
    ),
    "cuts nested in another order": ("exp", {}, "8 [01] -> 8 [10]", "8 [10] -> 8 [10]", VALUES),
    "cut lost on the way": ("exp", {}, "8 [0] -> 8", "3 [01] -> 3 [01]", "local shape"),
    "wrong global shape": ("sum", {"axis": [0]}, "4x6 -> 4", "4x6 -> -1", "has shape"),
    "wrong rank": ("sum", {"axis": [0]}, "4x6 -> -1x-1", "4x6 -> 6", "has shape"),
    "wrong dtype": ("equal", {}, "4; 4 -> 4", "4; 4 -> 4 bool", "has dtype"),
    "output that is not produced": (
        "swiglu_grad",
        {},
        "4; absent; 2 -> 4; 4",
        "4; absent; 2 -> 4; absent",
        "should be absent",
    ),
    "broadcast gradient not summed": (
        "add_grad",
        {},
        "4x6 [0,-]; 6; 4x6 [0,-] -> 4x6 [0,-]; 6",
        "4x6 [0,-]; 6; 4x6 [0,-] -> 4x6 [0,-]; 6 SUM(0)",
        "copies along",
    ),
    "saved result placed unlike its gradient": (
        "tanh_grad",
        {},
        "8 [1]; 8 [0] -> 8 [0]",
        "8 [0]; 8 [0] -> 8 [0]",
        "shard of out",
    ),
    "gradient of a maximum that is still pending": (
        "max_grad",
        {"axis": [1]},
        "8x4 [-,0]; 8 MAX(0); 8 -> 8x4 [-,0]",
        "8x4 [-,0]; 8; 8 -> 8x4 [-,0]",
        VALUES,
    ),
    "query heads apart from their key heads": (
        "flash_attn",
        {},
        "1x3x4x2 [-,-,0,-]; 1x3x2x2; 1x3x2x2 -> 1x3x4x2 [-,-,0,-]; absent; 1x4x3 [-,0,-]; 2 int64",
        "1x3x4x2 [-,-,0,-]; 1x3x2x2 [-,-,0,-]; 1x3x2x2 [-,-,0,-] -> "
        "1x3x4x2 [-,-,0,-]; absent; 1x4x3 [-,0,-]; 2 int64",
        VALUES,
    ),
}


@pytest.mark.parametrize("why", WRONG_PLACEMENTS)
def test_rejects_wrong_placement(server, why):
    op, attrs, wrong, right, fault = WRONG_PLACEMENTS[why]
    execute(server, op, attrs, notation.answer(right))
    with pytest.raises(WrongAnswerError, match=fault):
        execute(server, op, attrs, notation.answer(wrong))


# Answers that are sound with this obligation over both mesh dims: kind, op, attributes, answer.
OWING_ANSWERS = [
    ("MASK_LOOKUP", "embedding", {}, "20 int64; 7x3 [01,-] -> 20x3 SUM(0) SUM(1)"),
    ("MASK_LOOKUP", "c_embedding_grad", {}, "7x3 [01,-]; 20 int64; 20x3 -> 7x3 [01,-]"),
    ("DISTINCT_SEEDS", "dropout", {}, "8x8 [0,1] -> 8x8 [0,1]; 8x8 [0,1] uint8"),
    (
        "KERNEL_COMMUNICATES",
        "cross_entropy_with_softmax",
        {},
        "9x7 [-,10]; 9x1 int64 -> 9x7 [-,10]; 9x1",
    ),
    (
        "KERNEL_COMMUNICATES",
        "c_softmax_with_cross_entropy_grad",
        {},
        "20x7 [-,01]; 20x1 int64; 20x1 -> 20x7 [-,01]",
    ),
    ("GLOBAL_COUNT", "mean_grad", {}, "5x4 [0,1]; () -> 5x4 [0,1]"),
    ("GLOBAL_COUNT", "label_smooth", {"epsilon": 0.1}, "3x8 [-,01] -> 3x8 [-,01]"),
    ("LOCAL_SHAPE", "reshape", {"shape": [4, 2, 3]}, "4x6 [0,1] -> 4x2x3 [0,1,-]"),
    ("LOCAL_SHAPE", "squeeze", {}, "4x1x3 [01,-,-] -> 4x3 [01,-]"),
    (
        "LOCAL_SHAPE",
        "group_norm",
        {"groups": 4},
        "2x16x3 [-,01,-] -> 2x16x3 [-,01,-]; 2x4 [-,01]; 2x4 [-,01]",
    ),
]


@pytest.mark.parametrize(
    ("kind", "op", "attrs", "text"), OWING_ANSWERS, ids=[row[1] for row in OWING_ANSWERS]
)
def test_needs_the_obligation_on_every_mesh_dim(server, kind, op, attrs, text):
    execute(server, op, attrs, notation.answer(text, **{kind: (0, 1)}))
    for too_little in ({}, {kind: (0,)}, {kind: (1,)}):
        with pytest.raises(WrongAnswerError):
            execute(server, op, attrs, notation.answer(text, **too_little))


def test_copies_must_share_a_seed(server):
    text = "8x8 -> 8x8"
    execute(server, "bernoulli", {}, notation.answer(text, DISTINCT_SEEDS=()))
    with pytest.raises(WrongAnswerError, match="copies along mesh dim 1"):
        execute(server, "bernoulli", {}, notation.answer(text, DISTINCT_SEEDS=(1,)))
    with pytest.raises(WrongAnswerError, match="owes no DISTINCT_SEEDS"):
        execute(server, "bernoulli", {}, notation.answer(text))


@pytest.mark.parametrize(
    ("text", "allows", "forbids"),
    [
        ("3x4 [-,0]; 4x6 [0,-] -> 3x2x3 SUM(0)", {"summed": ["k"]}, {}),
        ("3x4; 4x6 [-,0] -> 3x2x3 [-,0,-]", {}, {"whole": ["h"]}),
    ],
)
def test_custom_stand_in_allows_only_what_its_rule_does(server, text, allows, forbids):
    def run(fields):
        rule = inference_pb2.CustomRule(
            op="project", signature="... k, k (h d) -> ... h d", sizes={"d": 3}, **fields
        )
        execute(server, "project", {}, notation.answer(text), [rule])

    run(allows)
    with pytest.raises(WrongAnswerError, match=VALUES):
        run(forbids)
