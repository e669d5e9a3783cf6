"""What a training job states besides its model and hardware: its trainer, and its layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

from shardplan import _checks

Recompute = Literal["none", "selective", "full"]
"""What the backward pass of each layer computes again."""

_int32 = partial(_checks.integer, bits=32)
_switch = partial(_checks.instance, expected=bool)


def _check_given(value: object, check: Callable[[str, Any], object], *fields: str) -> None:
    for field in fields:
        if vars(value)[field] is not None:
            vars(value)[field] = check(field, vars(value)[field])


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A way to spread a job over its devices. In a request, what is left at None is searched.

    Args:
        data: How many devices divide the batch.
        tensor: How many divide the heads and the hidden units of each layer.
        context: How many divide each sequence.
        pipeline: How many divide the layers. The product of these four is the number of devices.
        virtual_stages: How many stages each device of the pipeline runs, interleaved.
        stage_layers: How many layers each of the `pipeline * virtual_stages` stages has.
        expert: How many of a stage's devices divide the experts.
        expert_tensor: How many more divide each expert's hidden units.
        micro_batch: How many sequences a device takes at a time.
        zero: The ZeRO level, from 0 to 3.
        sequence_parallel: Whether the tensor devices divide the sequence between the matmuls.
        recompute: "none", "selective" or "full".
    """

    data: int | None = None
    tensor: int | None = None
    context: int | None = None
    pipeline: int | None = None
    virtual_stages: int | None = None
    stage_layers: Sequence[int] | None = None
    expert: int | None = None
    expert_tensor: int | None = None
    micro_batch: int | None = None
    zero: int | None = None
    sequence_parallel: bool | None = None
    recompute: Recompute | None = None

    def __post_init__(self) -> None:
        _check_given(self, _int32, "data", "tensor", "context", "pipeline", "virtual_stages")
        _check_given(self, _int32, "expert", "expert_tensor", "micro_batch", "zero")
        _check_given(self, partial(_checks.each, convert=_int32), "stage_layers")
        _check_given(self, _switch, "sequence_parallel")
        _check_given(self, partial(_checks.one_of, names=get_args(Recompute)), "recompute")


@dataclass(frozen=True)
class Trainer:
    """The program that trains. What is left at None is what that program does by default.

    Args:
        name: "megatron", "torchtitan", "paddleformers" or "shardplan".
        overlap_data_parallel: Whether weights are gathered and gradients reduced while kernels run.
        overlap_tensor_parallel: Whether tensor parallelism's collectives run beside their matmuls.
        gradient_dtype: "float32" or "bfloat16": how gradients are accumulated and reduced.
        fused: Whether pointwise ops are fused, be it by hand or by a compiler.
    """

    name: str = "megatron"
    overlap_data_parallel: bool | None = None
    overlap_tensor_parallel: bool | None = None
    gradient_dtype: str | None = None
    fused: bool | None = None

    def __post_init__(self) -> None:
        _check_given(self, _checks.text, "name", "gradient_dtype")
        _check_given(self, _switch, "overlap_data_parallel", "overlap_tensor_parallel", "fused")


@dataclass(frozen=True)
class Measurement:
    """A step of the job that was timed.

    Args:
        step_seconds: How long one optimizer step took.
        layout: What it ran with. A field that is None is taken from the request's layout, and
            failing that has its plainest value.
    """

    step_seconds: float
    layout: Layout | None = None

    def __post_init__(self) -> None:
        vars(self)["step_seconds"] = _checks.real("step_seconds", self.step_seconds)
        _check_given(self, partial(_checks.instance, expected=Layout), "layout")
