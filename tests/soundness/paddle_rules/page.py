"""Writes the page on how our answers differ from those of Paddle's rules."""

import textwrap

import paddle

from tests.soundness.paddle_rules.comparison import Example, Findings
from tests.soundness.paddle_rules.verdicts import Verdict

_DEARER = {
    Verdict.GATHERS_ONE_ROW: """A dim of size 1 is cut. shardplan always gathers such a dim, since
        one process would do all the work of each later op. Paddle's rules keep it for some ops.""",
    Verdict.PLAYS_SAFE: """The arguments leave out a size, the activation of `fused_gemm_epilogue`
        or the rate of `fused_dropout_add`. Paddle's answer suits the values that were drawn, and
        ours does not count on them.""",
    Verdict.KEEPS_GROUPS: """Rotary embedding has fewer key heads than query heads. Ours takes only
        the cuts that keep each query head with its key head, as attention will need them.""",
    Verdict.OURS_COMMUNICATES: "None of these holds. The next table has an example for each rule.",
}
_COLUMNS = {
    "Equal": [Verdict.EQUAL],
    "Both sound": [Verdict.BOTH_SOUND, *_DEARER],
    "Paddle's unsound": [Verdict.PADDLE_UNSOUND],
    "Paddle raises or crashes": [Verdict.PADDLE_RAISES],
}


def page(findings: Findings, command: str) -> str:
    rules = sorted({rule for rule, _ in findings.counts})
    unsound = [rule for rule in rules if (rule, Verdict.PADDLE_UNSOUND) in findings.counts]
    answered = {rule for rule, verdict in findings.counts if verdict != Verdict.PADDLE_RAISES}
    totals = _COLUMNS | {"Ours unsound": [Verdict.OURS_UNSOUND]}
    blocks = [
        "# Differences from Paddle's rules",
        _paragraph(f"""
            `{command}` writes this page. It put {findings.counts.total():,} random questions to
            the {len(rules)} rules that Paddle {paddle.__version__} exposes and to
            [ours](../guides/paddle.md#rules), and executed the answers with PyTorch's kernels. An
            answer is unsound if its results differ from those of one process.
            [Testing](../internals/testing.md#paddles-rules) has the method.
        """),
        _table(list(totals), [[f"{findings.count(x):,}" for x in totals.values()]]),
        _paragraph("""
            The questions are harsher than a real model's. Many have uneven or nested cuts, partial
            inputs, unknown sizes, or operands that disagree. So the counts say where the rules
            differ, and not how often a real program goes wrong.
        """),
        _paragraph("""
            A rule's row below has its counts, and the simplest question of the run that shows the
            difference. `4x6[0,-] sum(1)` is a tensor whose rows are cut by mesh dim 0, and which
            is a partial sum along mesh dim 1. An answer lists the inputs and then the outputs.
        """),
        "## Where both are sound",
        _paragraph("""
            [Many rules](../guides/paddle.md#where-both-answers-are-sound) never differ in this way.
            The others often keep an uneven cut, a nested cut or a partial that Paddle's give up.
            Where operands disagree, the two may also move different ones. In these cases ours
            communicates and Paddle's does not:
        """),
        _table(
            ["Questions", "Why"],
            [[f"{findings.count([x]):,}", " ".join(why.split())] for x, why in _DEARER.items()],
        ),
        _examples(findings, Verdict.OURS_COMMUNICATES),
        "## Where Paddle's is unsound",
        _examples(findings, Verdict.PADDLE_UNSOUND),
        "## The other rules",
        _paragraph(
            "No answer of these was unsound: "
            + ", ".join(f"`{rule}`" for rule in sorted(answered.difference(unsound)))
            + "."
        ),
        _paragraph(
            "These raised an error for every question, so only our answers were checked: "
            + (", ".join(f"`{rule}`" for rule in rules if rule not in answered) or "none")
            + "."
        ),
    ]
    return "\n\n".join(blocks) + "\n"


def _examples(findings: Findings, verdict: Verdict) -> str:
    rules = sorted(rule for rule, found in findings.examples if found == verdict)
    rows = [_row(findings, rule, findings.examples[rule, verdict]) for rule in rules]
    return _table(["Rule", *_COLUMNS, "Question", "Paddle's answer", "Ours"], rows)


def _row(findings: Findings, rule: str, example: Example) -> list[str]:
    counts = [str(findings.count(verdicts, [rule])) for verdicts in _COLUMNS.values()]
    paddles = f"`{example.paddles}`" if example.paddles else "It does not fit the operands."
    return [f"`{rule}`", *counts, f"`{example.question}`", paddles, f"`{example.ours}`"]


def _paragraph(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 100, break_on_hyphens=False)


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in [header, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
