"""A share of the comparison with Paddle's rules, and whether it would notice a fault."""

import re
from pathlib import Path

import paddle
import pytest
from paddle.base import core

from shardplan import Tensor
from tests.soundness.paddle_rules.comparison import Batch, compare
from tests.soundness.paddle_rules.page import page
from tests.soundness.paddle_rules.questions import Question, exposed_methods
from tests.soundness.paddle_rules.verdicts import Verdict, judge
from tests.soundness.simulator.calls import Call, resolve
from tests.soundness.simulator.notation import placed
from tests.soundness.simulator.server import connect
from tests.soundness.simulator.trial import TensorType


@pytest.fixture(scope="module")
def rules(server_address):
    with connect(server_address) as server:
        return server.rules


@pytest.fixture(scope="module")
def findings(server_address, rules):
    batches = [Batch(*method, "/".join(method), 12) for method in exposed_methods(rules)]
    return compare(server_address, batches)


def test_ours_are_sound_and_communicate_no_more(findings):
    assert findings.faults() == []


def test_every_rule_is_compared_and_most_answers_are_equal(findings):
    # Paddle cannot list its rules, but its library has their names.
    library = (Path(paddle.__file__).parent / "libs/libphi_core.so").read_bytes()
    words = {word.decode() for word in re.findall(rb"(?<=\0)[a-z][a-z0-9_]{1,60}(?=\0)", library)}
    names = set(filter(core.contains_spmd_rule, words))
    assert "matmul_v2" in names
    assert names <= {rule for rule, _ in findings.counts}
    assert findings.count([Verdict.EQUAL]) > 0.6 * findings.counts.total()


def test_page_shows_an_unsound_answer_of_paddles(findings):
    unsound, others = page(findings, "compare").split("## The other rules")
    assert findings.examples["amax", Verdict.PADDLE_UNSOUND].question in unsound
    assert "`relu`" in others
    assert "`amax`" not in others


WHOLE, CUT = Tensor([4, 6]), Tensor([4, 6], ["d0", None])
GATHERED = [[WHOLE], [Tensor([6])]]
AS_MAX = [[CUT], [Tensor([6], partial={"d0": "max"})]]
AS_SUM = [[CUT], [Tensor([6], partial={"d0": "sum"})]]


@pytest.mark.parametrize(
    ("ours", "paddles", "verdict"),
    [
        (AS_MAX, AS_MAX, Verdict.EQUAL),
        (AS_MAX, GATHERED, Verdict.OURS_DIFFERS),
        (AS_MAX, AS_SUM, Verdict.PADDLE_UNSOUND),
        (GATHERED, AS_SUM, Verdict.PADDLE_UNSOUND),
        (AS_MAX, "it crashes", Verdict.PADDLE_RAISES),
        (AS_SUM, AS_SUM, Verdict.OURS_UNSOUND),
        ([[[CUT]], AS_MAX[1]], AS_MAX, Verdict.OURS_MISSHAPEN),
        ("it refuses", AS_MAX, Verdict.OURS_RAISES),
    ],
)
def test_verdict_on_the_maximum_of_cut_rows(rules, ours, paddles, verdict):
    assert judge(about_cut_rows("max", rules), ours, paddles).verdict == verdict


def test_other_rules_may_differ_unless_only_ours_communicates(rules):
    question = about_cut_rows("sum", rules)
    assert judge(question, AS_SUM, GATHERED).verdict == Verdict.BOTH_SOUND
    assert judge(question, GATHERED, AS_SUM).verdict == Verdict.OURS_COMMUNICATES


def about_cut_rows(op, rules):
    target, inputs, attrs = resolve(op, rules), [TensorType((4, 6), "float32")], {"axis": [0]}
    call = Call(target, inputs, attrs, [], target.trial(inputs, attrs, seed=0))
    return Question(op, "infer_forward", call, (2,), [placed("4x6 [0,-]")], [], attrs)
