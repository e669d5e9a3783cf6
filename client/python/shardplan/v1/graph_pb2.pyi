from google.protobuf import struct_pb2 as _struct_pb2
from shardplan.v1 import cost_pb2 as _cost_pb2
from shardplan.v1 import inference_pb2 as _inference_pb2
from shardplan.v1 import placement_pb2 as _placement_pb2
from shardplan.v1 import reshard_pb2 as _reshard_pb2
from shardplan.v1 import summary_pb2 as _summary_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Graph(_message.Message):
    __slots__ = ["inputs", "name", "nodes", "outputs", "pins"]
    class Input(_message.Message):
        __slots__ = ["frozen", "name", "needs_gradient", "parameter", "tensor"]
        FROZEN_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        NEEDS_GRADIENT_FIELD_NUMBER: _ClassVar[int]
        PARAMETER_FIELD_NUMBER: _ClassVar[int]
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        frozen: bool
        name: str
        needs_gradient: bool
        parameter: bool
        tensor: _placement_pb2.TensorSpec
        def __init__(self, name: _Optional[str] = ..., tensor: _Optional[_Union[_placement_pb2.TensorSpec, _Mapping]] = ..., parameter: bool = ..., frozen: bool = ..., needs_gradient: bool = ...) -> None: ...
    class Node(_message.Message):
        __slots__ = ["attrs", "inputs", "op", "output_specs", "outputs", "recompute", "scope"]
        class Recompute(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = []
        ALWAYS: Graph.Node.Recompute
        ATTRS_FIELD_NUMBER: _ClassVar[int]
        INPUTS_FIELD_NUMBER: _ClassVar[int]
        NEVER: Graph.Node.Recompute
        OP_FIELD_NUMBER: _ClassVar[int]
        OUTPUTS_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_SPECS_FIELD_NUMBER: _ClassVar[int]
        RECOMPUTE_FIELD_NUMBER: _ClassVar[int]
        RECOMPUTE_UNSPECIFIED: Graph.Node.Recompute
        SCOPE_FIELD_NUMBER: _ClassVar[int]
        attrs: _struct_pb2.Struct
        inputs: _containers.RepeatedScalarFieldContainer[str]
        op: str
        output_specs: _containers.RepeatedCompositeFieldContainer[_placement_pb2.TensorSpec]
        outputs: _containers.RepeatedScalarFieldContainer[str]
        recompute: Graph.Node.Recompute
        scope: str
        def __init__(self, op: _Optional[str] = ..., inputs: _Optional[_Iterable[str]] = ..., outputs: _Optional[_Iterable[str]] = ..., attrs: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., output_specs: _Optional[_Iterable[_Union[_placement_pb2.TensorSpec, _Mapping]]] = ..., scope: _Optional[str] = ..., recompute: _Optional[_Union[Graph.Node.Recompute, str]] = ...) -> None: ...
    class Output(_message.Message):
        __slots__ = ["dist_attr", "name"]
        DIST_ATTR_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        dist_attr: _placement_pb2.TensorDistAttr
        name: str
        def __init__(self, name: _Optional[str] = ..., dist_attr: _Optional[_Union[_placement_pb2.TensorDistAttr, _Mapping]] = ...) -> None: ...
    class Pin(_message.Message):
        __slots__ = ["dist_attr", "open_mesh_dims", "tensor"]
        DIST_ATTR_FIELD_NUMBER: _ClassVar[int]
        OPEN_MESH_DIMS_FIELD_NUMBER: _ClassVar[int]
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        dist_attr: _placement_pb2.TensorDistAttr
        open_mesh_dims: _containers.RepeatedScalarFieldContainer[int]
        tensor: str
        def __init__(self, tensor: _Optional[str] = ..., dist_attr: _Optional[_Union[_placement_pb2.TensorDistAttr, _Mapping]] = ..., open_mesh_dims: _Optional[_Iterable[int]] = ...) -> None: ...
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PINS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Graph.Input]
    name: str
    nodes: _containers.RepeatedCompositeFieldContainer[Graph.Node]
    outputs: _containers.RepeatedCompositeFieldContainer[Graph.Output]
    pins: _containers.RepeatedCompositeFieldContainer[Graph.Pin]
    def __init__(self, inputs: _Optional[_Iterable[_Union[Graph.Input, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[Graph.Node, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Graph.Output, _Mapping]]] = ..., pins: _Optional[_Iterable[_Union[Graph.Pin, _Mapping]]] = ..., name: _Optional[str] = ...) -> None: ...

class PlanGraphRequest(_message.Message):
    __slots__ = ["autograd_compatible", "cluster", "context_parallel", "custom_rules", "dtensor_compatible", "expert_parallel", "fused", "graph", "policy", "process_mesh", "relative_gap", "training"]
    class Conventions(_message.Message):
        __slots__ = ["flat_buffers", "overlap_activations", "regather_activations", "zero"]
        FLAT_BUFFERS_FIELD_NUMBER: _ClassVar[int]
        OVERLAP_ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
        REGATHER_ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
        ZERO_FIELD_NUMBER: _ClassVar[int]
        flat_buffers: bool
        overlap_activations: bool
        regather_activations: bool
        zero: int
        def __init__(self, zero: _Optional[int] = ..., flat_buffers: bool = ..., regather_activations: bool = ..., overlap_activations: bool = ...) -> None: ...
    class Pipeline(_message.Message):
        __slots__ = ["chunk_segments", "mesh_dim", "virtual_stages"]
        CHUNK_SEGMENTS_FIELD_NUMBER: _ClassVar[int]
        MESH_DIM_FIELD_NUMBER: _ClassVar[int]
        VIRTUAL_STAGES_FIELD_NUMBER: _ClassVar[int]
        chunk_segments: _containers.RepeatedScalarFieldContainer[int]
        mesh_dim: int
        virtual_stages: int
        def __init__(self, mesh_dim: _Optional[int] = ..., virtual_stages: _Optional[int] = ..., chunk_segments: _Optional[_Iterable[int]] = ...) -> None: ...
    class Training(_message.Message):
        __slots__ = ["compute_dtype", "conventions", "loss", "master_dtype", "microbatches", "optimizer_bytes_per_element", "output_gradients", "overlap", "pipeline", "recompute", "reduce_dtype"]
        COMPUTE_DTYPE_FIELD_NUMBER: _ClassVar[int]
        CONVENTIONS_FIELD_NUMBER: _ClassVar[int]
        LOSS_FIELD_NUMBER: _ClassVar[int]
        MASTER_DTYPE_FIELD_NUMBER: _ClassVar[int]
        MICROBATCHES_FIELD_NUMBER: _ClassVar[int]
        OPTIMIZER_BYTES_PER_ELEMENT_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_GRADIENTS_FIELD_NUMBER: _ClassVar[int]
        OVERLAP_FIELD_NUMBER: _ClassVar[int]
        PIPELINE_FIELD_NUMBER: _ClassVar[int]
        RECOMPUTE_FIELD_NUMBER: _ClassVar[int]
        REDUCE_DTYPE_FIELD_NUMBER: _ClassVar[int]
        compute_dtype: str
        conventions: PlanGraphRequest.Conventions
        loss: str
        master_dtype: str
        microbatches: int
        optimizer_bytes_per_element: float
        output_gradients: _containers.RepeatedScalarFieldContainer[str]
        overlap: bool
        pipeline: PlanGraphRequest.Pipeline
        recompute: bool
        reduce_dtype: str
        def __init__(self, loss: _Optional[str] = ..., optimizer_bytes_per_element: _Optional[float] = ..., output_gradients: _Optional[_Iterable[str]] = ..., master_dtype: _Optional[str] = ..., compute_dtype: _Optional[str] = ..., reduce_dtype: _Optional[str] = ..., microbatches: _Optional[int] = ..., recompute: bool = ..., overlap: bool = ..., pipeline: _Optional[_Union[PlanGraphRequest.Pipeline, _Mapping]] = ..., conventions: _Optional[_Union[PlanGraphRequest.Conventions, _Mapping]] = ...) -> None: ...
    AUTOGRAD_COMPATIBLE_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_PARALLEL_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_RULES_FIELD_NUMBER: _ClassVar[int]
    DTENSOR_COMPATIBLE_FIELD_NUMBER: _ClassVar[int]
    EXPERT_PARALLEL_FIELD_NUMBER: _ClassVar[int]
    FUSED_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    PROCESS_MESH_FIELD_NUMBER: _ClassVar[int]
    RELATIVE_GAP_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    autograd_compatible: bool
    cluster: _cost_pb2.Cluster
    context_parallel: bool
    custom_rules: _containers.RepeatedCompositeFieldContainer[_inference_pb2.CustomRule]
    dtensor_compatible: bool
    expert_parallel: bool
    fused: bool
    graph: Graph
    policy: _inference_pb2.Policy
    process_mesh: _placement_pb2.ProcessMesh
    relative_gap: float
    training: PlanGraphRequest.Training
    def __init__(self, process_mesh: _Optional[_Union[_placement_pb2.ProcessMesh, _Mapping]] = ..., graph: _Optional[_Union[Graph, _Mapping]] = ..., cluster: _Optional[_Union[_cost_pb2.Cluster, _Mapping]] = ..., policy: _Optional[_Union[_inference_pb2.Policy, str]] = ..., training: _Optional[_Union[PlanGraphRequest.Training, _Mapping]] = ..., custom_rules: _Optional[_Iterable[_Union[_inference_pb2.CustomRule, _Mapping]]] = ..., relative_gap: _Optional[float] = ..., dtensor_compatible: bool = ..., fused: bool = ..., context_parallel: bool = ..., expert_parallel: bool = ..., autograd_compatible: bool = ...) -> None: ...

class PlanGraphResponse(_message.Message):
    __slots__ = ["cost", "description", "fingerprint", "gap_missed", "inputs", "lower_bound_seconds", "memory_budget_bytes", "microbatches", "nodes", "outputs", "peak_memory_bytes", "pipeline", "summary"]
    class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    class Description(_message.Message):
        __slots__ = ["hardware", "model", "parallelism"]
        HARDWARE_FIELD_NUMBER: _ClassVar[int]
        MODEL_FIELD_NUMBER: _ClassVar[int]
        PARALLELISM_FIELD_NUMBER: _ClassVar[int]
        hardware: str
        model: str
        parallelism: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, model: _Optional[str] = ..., hardware: _Optional[str] = ..., parallelism: _Optional[_Iterable[str]] = ...) -> None: ...
    class Node(_message.Message):
        __slots__ = ["backward_of", "given_for", "input_ties", "node", "output_ties", "role", "scratch_bytes", "segment", "strategy"]
        BACKWARD_OF_FIELD_NUMBER: _ClassVar[int]
        GIVEN_FOR_FIELD_NUMBER: _ClassVar[int]
        INPUT_TIES_FIELD_NUMBER: _ClassVar[int]
        NODE_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_TIES_FIELD_NUMBER: _ClassVar[int]
        ROLE_FIELD_NUMBER: _ClassVar[int]
        SCRATCH_BYTES_FIELD_NUMBER: _ClassVar[int]
        SEGMENT_FIELD_NUMBER: _ClassVar[int]
        STRATEGY_FIELD_NUMBER: _ClassVar[int]
        backward_of: int
        given_for: int
        input_ties: _containers.RepeatedCompositeFieldContainer[PlanGraphResponse.Tie]
        node: Graph.Node
        output_ties: _containers.RepeatedCompositeFieldContainer[PlanGraphResponse.Tie]
        role: PlanGraphResponse.Role
        scratch_bytes: int
        segment: int
        strategy: _inference_pb2.Strategy
        def __init__(self, node: _Optional[_Union[Graph.Node, _Mapping]] = ..., strategy: _Optional[_Union[_inference_pb2.Strategy, _Mapping]] = ..., backward_of: _Optional[int] = ..., role: _Optional[_Union[PlanGraphResponse.Role, str]] = ..., input_ties: _Optional[_Iterable[_Union[PlanGraphResponse.Tie, _Mapping]]] = ..., output_ties: _Optional[_Iterable[_Union[PlanGraphResponse.Tie, _Mapping]]] = ..., segment: _Optional[int] = ..., scratch_bytes: _Optional[int] = ..., given_for: _Optional[int] = ...) -> None: ...
    class Output(_message.Message):
        __slots__ = ["after_node", "gradient_of", "name", "optimizer_seconds", "reshard", "send", "tensor"]
        AFTER_NODE_FIELD_NUMBER: _ClassVar[int]
        GRADIENT_OF_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        OPTIMIZER_SECONDS_FIELD_NUMBER: _ClassVar[int]
        RESHARD_FIELD_NUMBER: _ClassVar[int]
        SEND_FIELD_NUMBER: _ClassVar[int]
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        after_node: int
        gradient_of: str
        name: str
        optimizer_seconds: float
        reshard: _reshard_pb2.Reshard
        send: _cost_pb2.Cost
        tensor: _placement_pb2.TensorSpec
        def __init__(self, name: _Optional[str] = ..., tensor: _Optional[_Union[_placement_pb2.TensorSpec, _Mapping]] = ..., reshard: _Optional[_Union[_reshard_pb2.Reshard, _Mapping]] = ..., gradient_of: _Optional[str] = ..., after_node: _Optional[int] = ..., optimizer_seconds: _Optional[float] = ..., send: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ...) -> None: ...
    class Pipeline(_message.Message):
        __slots__ = ["bubble", "chunks", "mesh_dim", "stages", "tied_parameters", "transfers"]
        class Chunk(_message.Message):
            __slots__ = ["backward_seconds", "first_segment", "forward_seconds", "segment_count", "stage"]
            BACKWARD_SECONDS_FIELD_NUMBER: _ClassVar[int]
            FIRST_SEGMENT_FIELD_NUMBER: _ClassVar[int]
            FORWARD_SECONDS_FIELD_NUMBER: _ClassVar[int]
            SEGMENT_COUNT_FIELD_NUMBER: _ClassVar[int]
            STAGE_FIELD_NUMBER: _ClassVar[int]
            backward_seconds: float
            first_segment: int
            forward_seconds: float
            segment_count: int
            stage: int
            def __init__(self, stage: _Optional[int] = ..., first_segment: _Optional[int] = ..., segment_count: _Optional[int] = ..., forward_seconds: _Optional[float] = ..., backward_seconds: _Optional[float] = ...) -> None: ...
        class Stage(_message.Message):
            __slots__ = ["aliases", "plan", "warmup"]
            class Alias(_message.Message):
                __slots__ = ["name", "of"]
                NAME_FIELD_NUMBER: _ClassVar[int]
                OF_FIELD_NUMBER: _ClassVar[int]
                name: str
                of: str
                def __init__(self, name: _Optional[str] = ..., of: _Optional[str] = ...) -> None: ...
            ALIASES_FIELD_NUMBER: _ClassVar[int]
            PLAN_FIELD_NUMBER: _ClassVar[int]
            WARMUP_FIELD_NUMBER: _ClassVar[int]
            aliases: _containers.RepeatedCompositeFieldContainer[PlanGraphResponse.Pipeline.Stage.Alias]
            plan: PlanGraphResponse
            warmup: int
            def __init__(self, plan: _Optional[_Union[PlanGraphResponse, _Mapping]] = ..., warmup: _Optional[int] = ..., aliases: _Optional[_Iterable[_Union[PlanGraphResponse.Pipeline.Stage.Alias, _Mapping]]] = ...) -> None: ...
        class TiedParameter(_message.Message):
            __slots__ = ["chunks", "name"]
            CHUNKS_FIELD_NUMBER: _ClassVar[int]
            NAME_FIELD_NUMBER: _ClassVar[int]
            chunks: _containers.RepeatedScalarFieldContainer[int]
            name: str
            def __init__(self, name: _Optional[str] = ..., chunks: _Optional[_Iterable[int]] = ...) -> None: ...
        class Transfer(_message.Message):
            __slots__ = ["from_chunk", "name", "output", "to_chunk"]
            FROM_CHUNK_FIELD_NUMBER: _ClassVar[int]
            NAME_FIELD_NUMBER: _ClassVar[int]
            OUTPUT_FIELD_NUMBER: _ClassVar[int]
            TO_CHUNK_FIELD_NUMBER: _ClassVar[int]
            from_chunk: int
            name: str
            output: int
            to_chunk: int
            def __init__(self, from_chunk: _Optional[int] = ..., to_chunk: _Optional[int] = ..., output: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...
        BUBBLE_FIELD_NUMBER: _ClassVar[int]
        CHUNKS_FIELD_NUMBER: _ClassVar[int]
        MESH_DIM_FIELD_NUMBER: _ClassVar[int]
        STAGES_FIELD_NUMBER: _ClassVar[int]
        TIED_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
        TRANSFERS_FIELD_NUMBER: _ClassVar[int]
        bubble: float
        chunks: _containers.RepeatedCompositeFieldContainer[PlanGraphResponse.Pipeline.Chunk]
        mesh_dim: int
        stages: _containers.RepeatedCompositeFieldContainer[PlanGraphResponse.Pipeline.Stage]
        tied_parameters: _containers.RepeatedCompositeFieldContainer[PlanGraphResponse.Pipeline.TiedParameter]
        transfers: _containers.RepeatedCompositeFieldContainer[PlanGraphResponse.Pipeline.Transfer]
        def __init__(self, mesh_dim: _Optional[int] = ..., stages: _Optional[_Iterable[_Union[PlanGraphResponse.Pipeline.Stage, _Mapping]]] = ..., chunks: _Optional[_Iterable[_Union[PlanGraphResponse.Pipeline.Chunk, _Mapping]]] = ..., transfers: _Optional[_Iterable[_Union[PlanGraphResponse.Pipeline.Transfer, _Mapping]]] = ..., tied_parameters: _Optional[_Iterable[_Union[PlanGraphResponse.Pipeline.TiedParameter, _Mapping]]] = ..., bubble: _Optional[float] = ...) -> None: ...
    class Tie(_message.Message):
        __slots__ = ["index", "kind"]
        class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = []
        INDEX_FIELD_NUMBER: _ClassVar[int]
        INPUT: PlanGraphResponse.Tie.Kind
        INPUT_GRADIENT: PlanGraphResponse.Tie.Kind
        KIND_FIELD_NUMBER: _ClassVar[int]
        KIND_UNSPECIFIED: PlanGraphResponse.Tie.Kind
        OUTPUT: PlanGraphResponse.Tie.Kind
        OUTPUT_GRADIENT: PlanGraphResponse.Tie.Kind
        index: int
        kind: PlanGraphResponse.Tie.Kind
        def __init__(self, kind: _Optional[_Union[PlanGraphResponse.Tie.Kind, str]] = ..., index: _Optional[int] = ...) -> None: ...
    ACCUMULATE: PlanGraphResponse.Role
    COST_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    FORWARD: PlanGraphResponse.Role
    GAP_MISSED_FIELD_NUMBER: _ClassVar[int]
    GIVEN: PlanGraphResponse.Role
    GRADIENT: PlanGraphResponse.Role
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    LOWER_BOUND_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BUDGET_BYTES_FIELD_NUMBER: _ClassVar[int]
    MICROBATCHES_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PEAK_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    REPLAY: PlanGraphResponse.Role
    ROLE_UNSPECIFIED: PlanGraphResponse.Role
    SEED: PlanGraphResponse.Role
    SUM: PlanGraphResponse.Role
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    ZEROS: PlanGraphResponse.Role
    cost: _cost_pb2.Cost
    description: PlanGraphResponse.Description
    fingerprint: str
    gap_missed: bool
    inputs: _containers.RepeatedCompositeFieldContainer[Graph.Input]
    lower_bound_seconds: float
    memory_budget_bytes: int
    microbatches: int
    nodes: _containers.RepeatedCompositeFieldContainer[PlanGraphResponse.Node]
    outputs: _containers.RepeatedCompositeFieldContainer[PlanGraphResponse.Output]
    peak_memory_bytes: int
    pipeline: PlanGraphResponse.Pipeline
    summary: _summary_pb2.PlanSummary
    def __init__(self, inputs: _Optional[_Iterable[_Union[Graph.Input, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[PlanGraphResponse.Node, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[PlanGraphResponse.Output, _Mapping]]] = ..., cost: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ..., peak_memory_bytes: _Optional[int] = ..., lower_bound_seconds: _Optional[float] = ..., fingerprint: _Optional[str] = ..., summary: _Optional[_Union[_summary_pb2.PlanSummary, _Mapping]] = ..., gap_missed: bool = ..., memory_budget_bytes: _Optional[int] = ..., microbatches: _Optional[int] = ..., pipeline: _Optional[_Union[PlanGraphResponse.Pipeline, _Mapping]] = ..., description: _Optional[_Union[PlanGraphResponse.Description, _Mapping]] = ...) -> None: ...
