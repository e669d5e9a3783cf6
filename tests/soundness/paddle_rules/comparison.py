"""Runs the comparison over many questions, and keeps the counts and the simplest examples."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import shardplan.paddle as sp
from shardplan import Client
from tests.soundness.paddle_rules.calling import call_rule, paddles_rules
from tests.soundness.paddle_rules.questions import Question, random_questions
from tests.soundness.paddle_rules.verdicts import FAULTS, Judgement, Verdict, judge
from tests.soundness.simulator.answer import Answer, Placed
from tests.soundness.simulator.server import connect


class Batch(NamedTuple):
    """So many questions about one random call, which the seed settles."""

    rule: str
    method: str
    seed: str
    count: int


class Example(NamedTuple):
    """Examples sort from the simplest up."""

    complexity: int
    question: str
    paddles: str
    ours: str
    why: str


@dataclasses.dataclass
class Findings:
    """By rule and verdict."""

    counts: collections.Counter[tuple[str, Verdict]] = dataclasses.field(
        default_factory=collections.Counter
    )
    examples: dict[tuple[str, Verdict], Example] = dataclasses.field(default_factory=dict)

    def note(self, key: tuple[str, Verdict], example: Example, count: int = 1) -> None:
        self.counts[key] += count
        self.examples[key] = min(example, self.examples.get(key, example))

    def add(self, other: "Findings") -> None:
        for key, example in other.examples.items():
            self.note(key, example, other.counts[key])

    def count(self, verdicts: Iterable[Verdict], rules: Sequence[str] | None = None) -> int:
        return sum(
            count
            for (rule, verdict), count in self.counts.items()
            if verdict in verdicts and (rules is None or rule in rules)
        )

    def faults(self) -> list[str]:
        return [
            f"{rule}, {self.counts[rule, verdict]} times: {verdict.value}. {example.question}. "
            f"Ours: {example.ours}. Paddle's: {example.paddles}. {example.why}"
            for (rule, verdict), example in self.examples.items()
            if verdict in FAULTS
        ]


def compare(address: str, batches: Iterable[Batch]) -> Findings:
    findings = Findings()
    with connect(address) as server, Client(address) as client, paddles_rules() as ask_paddle:
        get_rule = functools.partial(sp.get_spmd_rule, client)
        for rule, method, seed, count in batches:
            questions = list(random_questions(rule, method, server.rules, seed, count))
            calls = [question.rule_call() for question in questions]
            for question, call, theirs in zip(questions, calls, ask_paddle(calls), strict=True):
                judgement = judge(question, call_rule(get_rule, call), theirs)
                findings.note((rule, judgement.verdict), _example(question, judgement))
    return findings


def _example(question: Question, judgement: Judgement) -> Example:
    mesh = "x".join(map(str, question.mesh))
    operands = _tensors(question.inputs + question.outputs)
    defaults = question.call.target.rule.with_defaults({})
    attrs = "".join(f", {k}={v}" for k, v in question.attrs.items() if v != defaults.get(k))
    text = f"{question.method.removeprefix('infer_')} on {mesh}: {operands}{attrs}"
    # Scalars, empty tensors and unknown sizes are short to write, but they are not the usual case.
    sizes = [size for x in question.inputs if x for size in x.shape or [0]]
    oddness = sum(size < 2 for size in sizes) + question.mesh.count(1) + question.is_reverse
    complexity = len(operands) + 10 * len(question.mesh) + 20 * oddness
    return Example(
        complexity, text, _answer(judgement.paddles), _answer(judgement.ours), judgement.why
    )


def _answer(answer: Answer | None) -> str:
    return f"{_tensors(answer.inputs)} → {_tensors(answer.outputs)}" if answer else ""


def _tensors(tensors: Iterable[Placed | None]) -> str:
    def text(tensor: Placed) -> str:
        cuts, partial = tensor.placement
        shape = "x".join(map(str, tensor.shape)) or "scalar"
        mapping = f"[{','.join('+'.join(map(str, dims)) or '-' for dims in cuts)}]" * any(cuts)
        return shape + mapping + "".join(f" {kind.lower()}({dim})" for dim, kind in partial)

    return ", ".join(text(tensor) for tensor in tensors if tensor)
