"""Judges two answers to one question by executing them."""

import enum
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardplan import Tensor
from tests.soundness.paddle_rules.calling import Malformed, Result
from tests.soundness.paddle_rules.questions import Question
from tests.soundness.simulator.answer import Answer, Placed, decode_tensor, encode_tensor
from tests.soundness.simulator.execution import check_sound
from tests.soundness.simulator.layout import Placement, WrongAnswerError
from tests.soundness.simulator.rules import flatten
from tests.soundness.simulator.trial import TensorType, Value

# On tiny tensors, a wrong answer may give the right values a few times.
_TRIALS = 3
_TRIALS_BEFORE_BLAME = 40
# Paddle gives these kernels their shards' shapes.
_LOCALLY_SHAPED = ("expand_as", "expand_as_grad", "reshape")


class Verdict(enum.Enum):
    EQUAL = "equal"
    BOTH_SOUND = "both sound"
    PADDLE_UNSOUND = "Paddle's unsound"
    PADDLE_RAISES = "Paddle raises"
    # Both are sound in these four too, but only ours communicates.
    GATHERS_ONE_ROW = "ours gathers a cut dim of size 1"
    PLAYS_SAFE = "ours allows for what the arguments leave out"
    KEEPS_GROUPS = "ours keeps query heads with their key head"
    OURS_COMMUNICATES = "ours communicates for no such reason"
    OURS_DIFFERS = "ours is not Paddle's sound answer, though it should be"
    OURS_UNSOUND = "ours unsound"
    OURS_RAISES = "ours raises"
    OURS_MISSHAPEN = "ours is nested otherwise"


FAULTS = tuple(verdict for verdict in Verdict if verdict.name.startswith("OURS"))


class Judgement(NamedTuple):
    verdict: Verdict
    why: str = ""
    ours: Answer | None = None
    paddles: Answer | None = None


def judge(question: Question, our_result: Result, their_result: Result) -> Judgement:
    if isinstance(our_result, str):
        return Judgement(Verdict.OURS_RAISES, our_result)
    ours = paddles = None
    try:
        ours = _answer(question, our_result)
        _execute(question, ours, _TRIALS)
    except WrongAnswerError as error:
        return Judgement(Verdict.OURS_UNSOUND, str(error), ours)
    if isinstance(their_result, str):
        return Judgement(Verdict.PADDLE_RAISES, their_result, ours)
    try:
        paddles = _answer(question, their_result)
        if _nesting(our_result) != _nesting(their_result):
            why = f"{_nesting(our_result)}, where Paddle has {_nesting(their_result)}"
            return Judgement(Verdict.OURS_MISSHAPEN, why, ours, paddles)
        if _placements(question, ours) == _placements(question, paddles):
            return Judgement(Verdict.EQUAL, "", ours, paddles)
        is_dearer = _communicates(question, ours) and not _communicates(question, paddles)
        is_blamed = is_dearer or question.expects_paddles_answer
        _execute(question, paddles, _TRIALS_BEFORE_BLAME if is_blamed else _TRIALS)
    except WrongAnswerError as error:
        return Judgement(Verdict.PADDLE_UNSOUND, str(error), ours, paddles)
    if question.expects_paddles_answer:
        return Judgement(Verdict.OURS_DIFFERS, "", ours, paddles)
    return Judgement(_excuse(question) if is_dearer else Verdict.BOTH_SOUND, "", ours, paddles)


def _excuse(question: Question) -> Verdict:
    for tensor in filter(None, question.leaders):
        cuts = tensor.placement.without_unit_dims(question.mesh).cuts
        if any(size == 1 and dims for size, dims in zip(tensor.shape, cuts, strict=True)):
            return Verdict.GATHERS_ONE_ROW
    if question.rule == "fused_rotary_position_embedding":
        heads = {x.shape[2] for x in question.call.trial.inputs[:3] if x}
        if len(heads) > 1:
            return Verdict.KEEPS_GROUPS
    return Verdict.PLAYS_SAFE if question.hides_something else Verdict.OURS_COMMUNICATES


def _nesting(result: Any) -> list[list[int | None]]:
    return [[len(x) if isinstance(x, list) else None for x in side] for side in result]


def _answer(question: Question, result: Any) -> Answer:
    """With the obligations that Paddle's runtime meets, for which its rules have no words."""
    trial, name = question.call.trial, question.call.target.name
    given, results = result
    given, results = flatten(given), flatten(results)
    if name == "pad_grad":
        given = [
            replace(results[0], partial=()),
            *given,
        ]  # It does not list x, which is like x's gradient.
    if name in ("dropout", "fused_gemm_epilogue"):
        # Paddle's rule places no mask, and nothing that an activation saves. Both are like out.
        is_placed = len(results) > 1 and results[1].cuts
        results = results if is_placed else results[:1] * 2
    given += [Tensor([])] * (len(trial.inputs) - len(given))
    if len(results) < len(trial.outputs):
        raise WrongAnswerError(f"it places {len(results)} of {len(trial.outputs)} outputs")
    inputs, outputs = (
        tuple(v and _placed(question, v, attr) for v, attr in zip(values, attrs, strict=False))
        for values, attrs in ((trial.inputs, given), (trial.outputs, results))
    )
    cutting = {d for x in inputs + outputs if x for d in x.placement.cutting_dims()}
    kinds = ["DISTINCT_SEEDS"] + ["MASK_LOOKUP"] * ("embedding" in name)
    kinds += ["LOCAL_SHAPE"] * (name in _LOCALLY_SHAPED)
    owed = dict.fromkeys(kinds, tuple(sorted(cutting)))
    if "entropy" in name:
        axis = question.attrs.get("axis", -1)
        cuts = inputs[0].placement.cuts[axis]
        # Paddle's kernel for cut classes wants them last and cut evenly, and takes hard labels.
        can_cut = (
            axis in (-1, len(inputs[0].shape) - 1)
            and inputs[0].shape[axis] % math.prod(question.mesh[d] for d in cuts) == 0
            and not question.attrs.get("soft_label")
            and question.attrs.get("use_softmax", True)
        )
        owed["KERNEL_COMMUNICATES"] = tuple(sorted(cuts)) * can_cut
    return Answer(inputs, outputs, owed)


def _placed(question: Question, value: Value, tensor: Tensor | Malformed) -> Placed:
    if isinstance(tensor, Malformed):
        raise WrongAnswerError(tensor.why)
    placement = Placement(
        tuple(tuple(int(name[1:]) for name in cuts) for cuts in tensor.cuts),
        tuple(sorted((int(name[1:]), kind.upper()) for name, kind in tensor.partial)),
    )
    # Paddle is careless about the rank of a tensor that it does not cut.
    if not placement.cutting_dims():
        placement = placement._replace(cuts=((),) * len(value.shape))
    return decode_tensor(encode_tensor(Placed(value.shape, value.dtype, placement)), question.mesh)


def _execute(question: Question, answer: Answer, trials: int) -> None:
    call = question.call
    types = [value and TensorType(value.shape, value.dtype) for value in call.trial.inputs]
    attrs = call.attrs | {"output_shapes": [x.shape for x in call.trial.outputs if x]}
    for number in range(trials):
        seed = call.trial.seed + number
        trial = call.target.trial(types, attrs, seed) if number else call.trial
        if number and [x and x.shape for x in trial.outputs] != [
            x and x.shape for x in call.trial.outputs
        ]:
            continue  # The sizes of the results depend on the data.
        with np.errstate(all="ignore"):
            check_sound(trial, question.mesh, answer, np.random.default_rng(seed))


def _placements(question: Question, answer: Answer) -> list[Placement]:
    return [tensor.placement.without_unit_dims(question.mesh) for tensor in answer.tensors()]


def _communicates(question: Question, answer: Answer) -> bool:
    """Whether a tensor that leads needs more than slicing, or than being made partial."""
    placed = answer.outputs if question.is_reverse else answer.inputs
    for given, needed in zip(question.leaders, placed, strict=True):
        if given and needed and 0 not in needed.shape:
            have = given.placement.without_unit_dims(question.mesh)
            need = needed.placement.without_unit_dims(question.mesh)
            keeps_cuts = all(b[: len(a)] == a for a, b in zip(have.cuts, need.cuts, strict=True))
            if not keeps_cuts or not set(have.partial) <= set(need.partial):
                return True
    return False
