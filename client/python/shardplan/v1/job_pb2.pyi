from google.protobuf import struct_pb2 as _struct_pb2
from shardplan.v1 import cost_pb2 as _cost_pb2
from shardplan.v1 import graph_pb2 as _graph_pb2
from shardplan.v1 import summary_pb2 as _summary_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Layout(_message.Message):
    __slots__ = ["context", "data", "expert", "expert_tensor", "micro_batch", "pipeline", "recompute", "sequence_parallel", "stage_layers", "tensor", "virtual_stages", "zero"]
    class Recompute(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    EXPERT_FIELD_NUMBER: _ClassVar[int]
    EXPERT_TENSOR_FIELD_NUMBER: _ClassVar[int]
    FULL: Layout.Recompute
    MICRO_BATCH_FIELD_NUMBER: _ClassVar[int]
    NONE: Layout.Recompute
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_UNSPECIFIED: Layout.Recompute
    SELECTIVE: Layout.Recompute
    SEQUENCE_PARALLEL_FIELD_NUMBER: _ClassVar[int]
    STAGE_LAYERS_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    VIRTUAL_STAGES_FIELD_NUMBER: _ClassVar[int]
    ZERO_FIELD_NUMBER: _ClassVar[int]
    context: int
    data: int
    expert: int
    expert_tensor: int
    micro_batch: int
    pipeline: int
    recompute: Layout.Recompute
    sequence_parallel: bool
    stage_layers: _containers.RepeatedScalarFieldContainer[int]
    tensor: int
    virtual_stages: int
    zero: int
    def __init__(self, data: _Optional[int] = ..., tensor: _Optional[int] = ..., context: _Optional[int] = ..., pipeline: _Optional[int] = ..., virtual_stages: _Optional[int] = ..., stage_layers: _Optional[_Iterable[int]] = ..., expert: _Optional[int] = ..., expert_tensor: _Optional[int] = ..., micro_batch: _Optional[int] = ..., zero: _Optional[int] = ..., sequence_parallel: bool = ..., recompute: _Optional[_Union[Layout.Recompute, str]] = ...) -> None: ...

class PlanJobRequest(_message.Message):
    __slots__ = ["global_batch", "hardware", "layout", "limit", "measured", "model", "sequence_length", "sustained", "trainer", "with_requests"]
    class Measurement(_message.Message):
        __slots__ = ["layout", "step_seconds"]
        LAYOUT_FIELD_NUMBER: _ClassVar[int]
        STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
        layout: Layout
        step_seconds: float
        def __init__(self, layout: _Optional[_Union[Layout, _Mapping]] = ..., step_seconds: _Optional[float] = ...) -> None: ...
    GLOBAL_BATCH_FIELD_NUMBER: _ClassVar[int]
    HARDWARE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    MEASURED_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    SUSTAINED_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    WITH_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    global_batch: int
    hardware: _cost_pb2.Hardware
    layout: Layout
    limit: int
    measured: PlanJobRequest.Measurement
    model: _struct_pb2.Struct
    sequence_length: int
    sustained: _cost_pb2.Sustained
    trainer: Trainer
    with_requests: bool
    def __init__(self, model: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., hardware: _Optional[_Union[_cost_pb2.Hardware, _Mapping]] = ..., sequence_length: _Optional[int] = ..., global_batch: _Optional[int] = ..., trainer: _Optional[_Union[Trainer, _Mapping]] = ..., layout: _Optional[_Union[Layout, _Mapping]] = ..., limit: _Optional[int] = ..., measured: _Optional[_Union[PlanJobRequest.Measurement, _Mapping]] = ..., with_requests: bool = ..., sustained: _Optional[_Union[_cost_pb2.Sustained, _Mapping]] = ...) -> None: ...

class PlanJobResponse(_message.Message):
    __slots__ = ["assumptions", "calibration", "candidates", "devices_needed", "free_plan", "hardware", "high_error", "median_error", "memory_budget_bytes", "model", "sustained", "trainer"]
    class Candidate(_message.Message):
        __slots__ = ["chunks", "config", "cost", "fits", "layout", "mfu", "microbatches", "parallelism", "peak_memory_bytes", "request", "runnable", "stages", "step_seconds", "time", "tokens_per_second"]
        CHUNKS_FIELD_NUMBER: _ClassVar[int]
        CONFIG_FIELD_NUMBER: _ClassVar[int]
        COST_FIELD_NUMBER: _ClassVar[int]
        FITS_FIELD_NUMBER: _ClassVar[int]
        LAYOUT_FIELD_NUMBER: _ClassVar[int]
        MFU_FIELD_NUMBER: _ClassVar[int]
        MICROBATCHES_FIELD_NUMBER: _ClassVar[int]
        PARALLELISM_FIELD_NUMBER: _ClassVar[int]
        PEAK_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
        REQUEST_FIELD_NUMBER: _ClassVar[int]
        RUNNABLE_FIELD_NUMBER: _ClassVar[int]
        STAGES_FIELD_NUMBER: _ClassVar[int]
        STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
        TIME_FIELD_NUMBER: _ClassVar[int]
        TOKENS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
        chunks: _containers.RepeatedCompositeFieldContainer[_graph_pb2.PlanGraphResponse.Pipeline.Chunk]
        config: str
        cost: _cost_pb2.Cost
        fits: bool
        layout: Layout
        mfu: float
        microbatches: int
        parallelism: _containers.RepeatedScalarFieldContainer[str]
        peak_memory_bytes: int
        request: _graph_pb2.PlanGraphRequest
        runnable: bool
        stages: _containers.RepeatedCompositeFieldContainer[PlanJobResponse.Stage]
        step_seconds: float
        time: _summary_pb2.PlanSummary.Time
        tokens_per_second: float
        def __init__(self, layout: _Optional[_Union[Layout, _Mapping]] = ..., step_seconds: _Optional[float] = ..., peak_memory_bytes: _Optional[int] = ..., fits: bool = ..., config: _Optional[str] = ..., runnable: bool = ..., tokens_per_second: _Optional[float] = ..., mfu: _Optional[float] = ..., microbatches: _Optional[int] = ..., cost: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ..., time: _Optional[_Union[_summary_pb2.PlanSummary.Time, _Mapping]] = ..., stages: _Optional[_Iterable[_Union[PlanJobResponse.Stage, _Mapping]]] = ..., chunks: _Optional[_Iterable[_Union[_graph_pb2.PlanGraphResponse.Pipeline.Chunk, _Mapping]]] = ..., parallelism: _Optional[_Iterable[str]] = ..., request: _Optional[_Union[_graph_pb2.PlanGraphRequest, _Mapping]] = ...) -> None: ...
    class FreePlan(_message.Message):
        __slots__ = ["candidate", "gain", "parallelism", "peak_memory_bytes", "request", "step_seconds"]
        CANDIDATE_FIELD_NUMBER: _ClassVar[int]
        GAIN_FIELD_NUMBER: _ClassVar[int]
        PARALLELISM_FIELD_NUMBER: _ClassVar[int]
        PEAK_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
        REQUEST_FIELD_NUMBER: _ClassVar[int]
        STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
        candidate: int
        gain: float
        parallelism: _containers.RepeatedScalarFieldContainer[str]
        peak_memory_bytes: int
        request: _graph_pb2.PlanGraphRequest
        step_seconds: float
        def __init__(self, step_seconds: _Optional[float] = ..., peak_memory_bytes: _Optional[int] = ..., gain: _Optional[float] = ..., candidate: _Optional[int] = ..., parallelism: _Optional[_Iterable[str]] = ..., request: _Optional[_Union[_graph_pb2.PlanGraphRequest, _Mapping]] = ...) -> None: ...
    class Model(_message.Message):
        __slots__ = ["attention_flops_per_token", "description", "matmul_flops_per_token", "parameters"]
        ATTENTION_FLOPS_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
        DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
        MATMUL_FLOPS_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
        PARAMETERS_FIELD_NUMBER: _ClassVar[int]
        attention_flops_per_token: float
        description: str
        matmul_flops_per_token: float
        parameters: int
        def __init__(self, description: _Optional[str] = ..., parameters: _Optional[int] = ..., matmul_flops_per_token: _Optional[float] = ..., attention_flops_per_token: _Optional[float] = ...) -> None: ...
    class Stage(_message.Message):
        __slots__ = ["memory", "memory_curve", "peak_memory_bytes", "warmup"]
        MEMORY_CURVE_FIELD_NUMBER: _ClassVar[int]
        MEMORY_FIELD_NUMBER: _ClassVar[int]
        PEAK_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
        WARMUP_FIELD_NUMBER: _ClassVar[int]
        memory: _summary_pb2.PlanSummary.Memory
        memory_curve: _containers.RepeatedCompositeFieldContainer[_summary_pb2.PlanSummary.Memory]
        peak_memory_bytes: int
        warmup: int
        def __init__(self, peak_memory_bytes: _Optional[int] = ..., memory: _Optional[_Union[_summary_pb2.PlanSummary.Memory, _Mapping]] = ..., memory_curve: _Optional[_Iterable[_Union[_summary_pb2.PlanSummary.Memory, _Mapping]]] = ..., warmup: _Optional[int] = ...) -> None: ...
    ASSUMPTIONS_FIELD_NUMBER: _ClassVar[int]
    CALIBRATION_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    DEVICES_NEEDED_FIELD_NUMBER: _ClassVar[int]
    FREE_PLAN_FIELD_NUMBER: _ClassVar[int]
    HARDWARE_FIELD_NUMBER: _ClassVar[int]
    HIGH_ERROR_FIELD_NUMBER: _ClassVar[int]
    MEDIAN_ERROR_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BUDGET_BYTES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SUSTAINED_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    assumptions: _containers.RepeatedScalarFieldContainer[str]
    calibration: float
    candidates: _containers.RepeatedCompositeFieldContainer[PlanJobResponse.Candidate]
    devices_needed: int
    free_plan: PlanJobResponse.FreePlan
    hardware: str
    high_error: float
    median_error: float
    memory_budget_bytes: int
    model: PlanJobResponse.Model
    sustained: _cost_pb2.Sustained
    trainer: Trainer
    def __init__(self, candidates: _Optional[_Iterable[_Union[PlanJobResponse.Candidate, _Mapping]]] = ..., model: _Optional[_Union[PlanJobResponse.Model, _Mapping]] = ..., hardware: _Optional[str] = ..., trainer: _Optional[_Union[Trainer, _Mapping]] = ..., memory_budget_bytes: _Optional[int] = ..., assumptions: _Optional[_Iterable[str]] = ..., median_error: _Optional[float] = ..., high_error: _Optional[float] = ..., calibration: _Optional[float] = ..., devices_needed: _Optional[int] = ..., free_plan: _Optional[_Union[PlanJobResponse.FreePlan, _Mapping]] = ..., sustained: _Optional[_Union[_cost_pb2.Sustained, _Mapping]] = ...) -> None: ...

class Trainer(_message.Message):
    __slots__ = ["fused", "gradient_dtype", "name", "overlap_data_parallel", "overlap_tensor_parallel"]
    FUSED_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OVERLAP_DATA_PARALLEL_FIELD_NUMBER: _ClassVar[int]
    OVERLAP_TENSOR_PARALLEL_FIELD_NUMBER: _ClassVar[int]
    fused: bool
    gradient_dtype: str
    name: str
    overlap_data_parallel: bool
    overlap_tensor_parallel: bool
    def __init__(self, name: _Optional[str] = ..., overlap_data_parallel: bool = ..., overlap_tensor_parallel: bool = ..., gradient_dtype: _Optional[str] = ..., fused: bool = ...) -> None: ...
