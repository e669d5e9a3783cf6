"""The best layouts for a training job."""

import dataclasses
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from shardplan import _decode, _job_text, _report
from shardplan.cost import Cost, Sustained
from shardplan.job import Layout, Trainer
from shardplan.pipeline import Chunk
from shardplan.v1.graph_pb2 import PlanGraphRequest
from shardplan.v1.job_pb2 import PlanJobRequest, PlanJobResponse
from shardplan.v1.summary_pb2 import PlanSummary


@dataclass(frozen=True)
class CandidateStage:
    """What the processes of one rank of the pipeline do.

    Attributes:
        memory: Their peak, by kind.
        memory_curve: Memory through a microbatch's passes. Only the first candidate has it.
        warmup: How many forward passes run before they start to alternate with backward passes.
    """

    peak_memory_bytes: int
    memory: PlanSummary.Memory = field(hash=False)
    memory_curve: tuple[PlanSummary.Memory, ...] = field(repr=False, hash=False)
    warmup: int


@dataclass(frozen=True)
class Candidate:
    """One layout, priced.

    Attributes:
        layout: Every field is set.
        mfu: The model's flops a second, as a share of the data sheet's.
        peak_memory_bytes: The most that any device allocates.
        fits: Whether that is within the budget.
        runnable: Whether the trainer can run it.
        config: The trainer's flags or file, or else a comment on why it cannot run the layout.
        parallelism: A sentence for each kind of parallelism that it has.
        microbatches: How many each device runs in a step.
        time: Of the busiest stage, by kind.
        stages: One for each rank of the pipeline, or one without a pipeline.
        chunks: One for each of `layout.stage_layers`. Empty without a pipeline.
        request: What `Client.plan_graph` takes. None without `with_requests`.
    """

    layout: Layout
    step_seconds: float
    tokens_per_second: float
    mfu: float
    peak_memory_bytes: int
    fits: bool
    runnable: bool
    config: str = field(repr=False)
    parallelism: tuple[str, ...] = field(repr=False)
    microbatches: int = field(repr=False)
    cost: Cost = field(repr=False)
    time: PlanSummary.Time = field(repr=False, hash=False)
    stages: tuple[CandidateStage, ...] = field(repr=False)
    chunks: tuple[Chunk, ...] = field(repr=False)
    request: PlanGraphRequest | None = field(repr=False, hash=False)


@dataclass(frozen=True)
class FreePlan:
    """What a search over every tensor's placement makes of the best layouts.

    Attributes:
        gain: The share of the first candidate's time that it saves.
        candidate: The index of the candidate whose mesh and microbatches it has.
        parallelism: A sentence for each mesh dim.
        request: What `Client.plan_graph` answers with this plan. None without `with_requests`.
    """

    step_seconds: float
    peak_memory_bytes: int
    gain: float
    candidate: int
    parallelism: tuple[str, ...]
    request: PlanGraphRequest | None = field(repr=False, hash=False)


@dataclass(frozen=True)
class ModelCounts:
    """The model that a config describes. The flops are those of the forward pass."""

    description: str
    parameters: int
    matmul_flops_per_token: float
    attention_flops_per_token: float


@dataclass(frozen=True, repr=False)
class JobPlan:
    """The server's response to a request, which must both be left as they are. Print it."""

    request: PlanJobRequest
    response: PlanJobResponse

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        """The layouts that fit, quickest first. If there are none, those with the least memory."""
        return tuple(map(_candidate, self.response.candidates))

    @property
    def best(self) -> Candidate:
        """The first candidate. It may not fit."""
        return _candidate(self.response.candidates[0])

    @property
    def devices_needed(self) -> int | None:
        """If nothing fits, a number of devices on which a layout does, provided one was found."""
        return self.response.devices_needed or None

    @property
    def free_plan(self) -> FreePlan | None:
        """Only for the trainer "shardplan", if a layout fits and something is left to search."""
        if not self.response.HasField("free_plan"):
            return None
        free = self.response.free_plan
        request = _decode.optional(free, "request")
        return FreePlan(
            **_same_fields(FreePlan, free, parallelism=tuple(free.parallelism), request=request)
        )

    @property
    def model(self) -> ModelCounts:
        """What was priced."""
        return ModelCounts(**_same_fields(ModelCounts, self.response.model))

    @property
    def hardware(self) -> str:
        """The devices, in words."""
        return self.response.hardware

    @property
    def trainer(self) -> Trainer:
        """The request's, with every field set."""
        return Trainer(**_same_fields(Trainer, self.response.trainer))

    @property
    def sustained(self) -> Sustained:
        """What the kernels and links were priced with."""
        return Sustained(**_same_fields(Sustained, self.response.sustained))

    @property
    def memory_budget_bytes(self) -> int:
        """What a device may allocate: its memory less a reserve."""
        return self.response.memory_budget_bytes

    @property
    def assumptions(self) -> tuple[str, ...]:
        """Sentences on what was assumed, and what was left out."""
        return tuple(self.response.assumptions)

    @property
    def median_error(self) -> float:
        """The median error of step times on published runs, as a share."""
        return self.response.median_error

    @property
    def high_error(self) -> float:
        """The error that 9 in 10 of those runs stay within."""
        return self.response.high_error

    @property
    def calibration(self) -> float:
        """What the times were multiplied by, to agree with a measured step. Otherwise 1."""
        return self.response.calibration

    def to_html(self) -> str:
        """A report on the job, as one page that needs no other file and no network."""
        return _report.render_job(self.request, self.response)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_html()` to a file, replacing any that is there. Raises OSError."""
        Path(path).write_bytes(self.to_html().encode())

    def __hash__(self) -> int:
        return hash(self.candidates)

    def __str__(self) -> str:
        return _job_text.format_job(self.request, self.response)

    def __repr__(self) -> str:
        return f"<JobPlan of {self.model.description} on {self.hardware}>"


def _same_fields(value_type: Any, message: Message, **decoded: object) -> dict[str, Any]:
    """The message's fields that the dataclass has too, except for those given."""
    return {f.name: getattr(message, f.name) for f in dataclasses.fields(value_type)} | decoded


def _candidate(message: PlanJobResponse.Candidate) -> Candidate:
    recompute = _decode.enum_name(message.layout, "recompute")
    fields = _same_fields(
        Candidate,
        message,
        layout=Layout(**_same_fields(Layout, message.layout, recompute=recompute)),
        parallelism=tuple(message.parallelism),
        cost=_decode.cost(message.cost),
        stages=tuple(
            CandidateStage(s.peak_memory_bytes, s.memory, tuple(s.memory_curve), s.warmup)
            for s in message.stages
        ),
        chunks=tuple(map(_decode.chunk, message.chunks)),
        request=_decode.optional(message, "request"),
    )
    return Candidate(**fields)
