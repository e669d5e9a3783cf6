"""A job's answer for people: what `shardplan job` prints, without its tables of time and memory."""

from collections.abc import Sequence

from shardplan import _text
from shardplan.v1.job_pb2 import Layout, PlanJobRequest, PlanJobResponse

_DEGREES = {
    "data": "DP",
    "tensor": "TP",
    "context": "CP",
    "pipeline": "PP",
    "virtual_stages": "VP",
    "expert": "EP",
    "expert_tensor": "ETP",
    "micro_batch": "MB",
}
_ALWAYS_SHOWN = ("data", "tensor", "pipeline", "micro_batch")


def format_job(request: PlanJobRequest, answer: PlanJobResponse) -> str:
    best = answer.candidates[0]
    question = [
        ("model", answer.model.description),
        ("hardware", answer.hardware),
        ("budget", f"{_text.size(answer.memory_budget_bytes)} on each device"),
        ("batch", f"{request.global_batch:,} x {request.sequence_length:,} tokens"),
        ("trainer", answer.trainer.name),
    ]
    order = "quickest first" if best.fits else "least memory first"
    config = best.config.splitlines() if best.fits or not best.runnable else []
    sections = {
        "Job": _text.table(question),
        f"Layouts, {order}": _layouts(answer.candidates),
        "Layout 1": _text.paragraphs(best.parallelism),
        "Free plan": _text.paragraphs(_free_plan(answer)),
        "What to expect": _text.paragraphs(_expectations(request, answer)),
        "Assumptions": _text.paragraphs(answer.assumptions),
        f"Config of layout 1 for {answer.trainer.name}": config,
    }
    return "\n\n".join("\n".join([title, *lines]) for title, lines in sections.items() if lines)


def _layouts(candidates: Sequence[PlanJobResponse.Candidate]) -> list[str]:
    shown = [
        name
        for name in _DEGREES
        if name in _ALWAYS_SHOWN or any(getattr(c.layout, name) > 1 for c in candidates)
    ]
    switches, figures = ["SP", "ZeRO", "recompute"], ["tokens/s", "MFU", "step", "memory", "fits"]
    rows = [["#", *(_DEGREES[name] for name in shown), *switches, *figures]]
    for rank, candidate in enumerate(candidates, 1):
        layout = candidate.layout
        rows.append(
            [
                str(rank),
                *(str(getattr(layout, name)) for name in shown),
                "yes" if layout.sequence_parallel else "no",
                str(layout.zero),
                Layout.Recompute.Name(layout.recompute).lower(),
                f"{candidate.tokens_per_second:,.0f}",
                f"{candidate.mfu:.1%}",
                _text.seconds(candidate.step_seconds),
                _text.size(candidate.peak_memory_bytes),
                "yes" if candidate.fits else "no",
            ]
        )
    legend = ", ".join(f"{_DEGREES[name]}={name}" for name in shown)
    return _text.table(rows) + _text.paragraphs([f"{legend}, SP=sequence_parallel"])


def _free_plan(answer: PlanJobResponse) -> list[str]:
    if not answer.HasField("free_plan"):
        return []
    free = answer.free_plan
    figures = (
        f"With every tensor placed freely on the devices of layout {free.candidate + 1}, a step "
        f"takes {_text.seconds(free.step_seconds)} and {_text.size(free.peak_memory_bytes)}. "
        f"That saves {free.gain:.1%} of layout 1's time."
    )
    return [figures, *free.parallelism]


def _expectations(request: PlanJobRequest, answer: PlanJobResponse) -> list[str]:
    sentences = [
        f"On published runs, half of the step times are within {answer.median_error:.0%} of what "
        f"was measured, and 9 in 10 are within {answer.high_error:.0%}."
    ]
    if not answer.candidates[0].fits:
        fixed = request.layout.ByteSize() > 0
        sentences.append("No layout with the fixed fields fits." if fixed else "No layout fits.")
        if answer.devices_needed:
            sentences[-1] += f" One would on {answer.devices_needed} devices."
        elif not fixed:
            sentences[-1] += " None was found that would on more devices."
    return sentences
