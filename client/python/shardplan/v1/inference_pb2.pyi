from google.protobuf import struct_pb2 as _struct_pb2
from shardplan.v1 import cost_pb2 as _cost_pb2
from shardplan.v1 import placement_pb2 as _placement_pb2
from shardplan.v1 import reshard_pb2 as _reshard_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

CHEAPEST: Policy
DESCRIPTOR: _descriptor.FileDescriptor
POLICY_UNSPECIFIED: Policy
PROPAGATE: Policy

class BatchInferSpmdRequest(_message.Message):
    __slots__ = ["requests"]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[InferSpmdRequest]
    def __init__(self, requests: _Optional[_Iterable[_Union[InferSpmdRequest, _Mapping]]] = ...) -> None: ...

class BatchInferSpmdResponse(_message.Message):
    __slots__ = ["results"]
    class Error(_message.Message):
        __slots__ = ["code", "message"]
        CODE_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        code: int
        message: str
        def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...
    class Result(_message.Message):
        __slots__ = ["error", "response"]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        RESPONSE_FIELD_NUMBER: _ClassVar[int]
        error: BatchInferSpmdResponse.Error
        response: InferSpmdResponse
        def __init__(self, response: _Optional[_Union[InferSpmdResponse, _Mapping]] = ..., error: _Optional[_Union[BatchInferSpmdResponse.Error, _Mapping]] = ...) -> None: ...
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[BatchInferSpmdResponse.Result]
    def __init__(self, results: _Optional[_Iterable[_Union[BatchInferSpmdResponse.Result, _Mapping]]] = ...) -> None: ...

class CustomRule(_message.Message):
    __slots__ = ["op", "signature", "sizes", "summed", "whole"]
    class SizesEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    OP_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    SUMMED_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    op: str
    signature: str
    sizes: _containers.ScalarMap[str, int]
    summed: _containers.RepeatedScalarFieldContainer[str]
    whole: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, op: _Optional[str] = ..., signature: _Optional[str] = ..., sizes: _Optional[_Mapping[str, int]] = ..., whole: _Optional[_Iterable[str]] = ..., summed: _Optional[_Iterable[str]] = ...) -> None: ...

class InferSpmdRequest(_message.Message):
    __slots__ = ["attrs", "cluster", "custom_rules", "direction", "explain", "inputs", "op", "outputs", "policy", "process_mesh"]
    class Direction(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_RULES_FIELD_NUMBER: _ClassVar[int]
    DIRECTION_FIELD_NUMBER: _ClassVar[int]
    DIRECTION_UNSPECIFIED: InferSpmdRequest.Direction
    EXPLAIN_FIELD_NUMBER: _ClassVar[int]
    FORWARD: InferSpmdRequest.Direction
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    PROCESS_MESH_FIELD_NUMBER: _ClassVar[int]
    REVERSE: InferSpmdRequest.Direction
    attrs: _struct_pb2.Struct
    cluster: _cost_pb2.Cluster
    custom_rules: _containers.RepeatedCompositeFieldContainer[CustomRule]
    direction: InferSpmdRequest.Direction
    explain: bool
    inputs: _containers.RepeatedCompositeFieldContainer[_placement_pb2.TensorSpec]
    op: str
    outputs: _containers.RepeatedCompositeFieldContainer[_placement_pb2.TensorSpec]
    policy: Policy
    process_mesh: _placement_pb2.ProcessMesh
    def __init__(self, op: _Optional[str] = ..., process_mesh: _Optional[_Union[_placement_pb2.ProcessMesh, _Mapping]] = ..., inputs: _Optional[_Iterable[_Union[_placement_pb2.TensorSpec, _Mapping]]] = ..., attrs: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., outputs: _Optional[_Iterable[_Union[_placement_pb2.TensorSpec, _Mapping]]] = ..., direction: _Optional[_Union[InferSpmdRequest.Direction, str]] = ..., policy: _Optional[_Union[Policy, str]] = ..., cluster: _Optional[_Union[_cost_pb2.Cluster, _Mapping]] = ..., explain: bool = ..., custom_rules: _Optional[_Iterable[_Union[CustomRule, _Mapping]]] = ...) -> None: ...

class InferSpmdResponse(_message.Message):
    __slots__ = ["cost", "explanation", "inputs", "obligations", "outputs", "reshards"]
    COST_FIELD_NUMBER: _ClassVar[int]
    EXPLANATION_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OBLIGATIONS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    RESHARDS_FIELD_NUMBER: _ClassVar[int]
    cost: _cost_pb2.Cost
    explanation: str
    inputs: _containers.RepeatedCompositeFieldContainer[_placement_pb2.TensorSpec]
    obligations: _containers.RepeatedCompositeFieldContainer[Obligation]
    outputs: _containers.RepeatedCompositeFieldContainer[_placement_pb2.TensorSpec]
    reshards: _containers.RepeatedCompositeFieldContainer[_reshard_pb2.Reshard]
    def __init__(self, inputs: _Optional[_Iterable[_Union[_placement_pb2.TensorSpec, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[_placement_pb2.TensorSpec, _Mapping]]] = ..., obligations: _Optional[_Iterable[_Union[Obligation, _Mapping]]] = ..., reshards: _Optional[_Iterable[_Union[_reshard_pb2.Reshard, _Mapping]]] = ..., cost: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ..., explanation: _Optional[str] = ...) -> None: ...

class ListStrategiesRequest(_message.Message):
    __slots__ = ["limit", "request"]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    limit: int
    request: InferSpmdRequest
    def __init__(self, request: _Optional[_Union[InferSpmdRequest, _Mapping]] = ..., limit: _Optional[int] = ...) -> None: ...

class ListStrategiesResponse(_message.Message):
    __slots__ = ["chosen", "strategies", "truncated"]
    CHOSEN_FIELD_NUMBER: _ClassVar[int]
    STRATEGIES_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    chosen: InferSpmdResponse
    strategies: _containers.RepeatedCompositeFieldContainer[Strategy]
    truncated: bool
    def __init__(self, strategies: _Optional[_Iterable[_Union[Strategy, _Mapping]]] = ..., truncated: bool = ..., chosen: _Optional[_Union[InferSpmdResponse, _Mapping]] = ...) -> None: ...

class Obligation(_message.Message):
    __slots__ = ["cost", "exchanges", "kind", "mesh_dims"]
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    class Exchange(_message.Message):
        __slots__ = ["bytes", "kind", "what"]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        KIND_FIELD_NUMBER: _ClassVar[int]
        WHAT_FIELD_NUMBER: _ClassVar[int]
        bytes: float
        kind: _reshard_pb2.Reshard.Step.Kind
        what: str
        def __init__(self, kind: _Optional[_Union[_reshard_pb2.Reshard.Step.Kind, str]] = ..., what: _Optional[str] = ..., bytes: _Optional[float] = ...) -> None: ...
    BALANCE_QUERIES: Obligation.Kind
    COST_FIELD_NUMBER: _ClassVar[int]
    DISTINCT_SEEDS: Obligation.Kind
    EXCHANGES_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_COUNT: Obligation.Kind
    KERNEL_COMMUNICATES: Obligation.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    KIND_UNSPECIFIED: Obligation.Kind
    LOCAL_SHAPE: Obligation.Kind
    MASK_LOOKUP: Obligation.Kind
    MESH_DIMS_FIELD_NUMBER: _ClassVar[int]
    ROUTE_TOKENS: Obligation.Kind
    cost: _cost_pb2.Cost
    exchanges: _containers.RepeatedCompositeFieldContainer[Obligation.Exchange]
    kind: Obligation.Kind
    mesh_dims: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, kind: _Optional[_Union[Obligation.Kind, str]] = ..., mesh_dims: _Optional[_Iterable[int]] = ..., cost: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ..., exchanges: _Optional[_Iterable[_Union[Obligation.Exchange, _Mapping]]] = ...) -> None: ...

class Strategy(_message.Message):
    __slots__ = ["cost", "inputs", "obligations", "outputs", "reshards"]
    COST_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OBLIGATIONS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    RESHARDS_FIELD_NUMBER: _ClassVar[int]
    cost: _cost_pb2.Cost
    inputs: _containers.RepeatedCompositeFieldContainer[_placement_pb2.TensorSpec]
    obligations: _containers.RepeatedCompositeFieldContainer[Obligation]
    outputs: _containers.RepeatedCompositeFieldContainer[_placement_pb2.TensorSpec]
    reshards: _containers.RepeatedCompositeFieldContainer[_reshard_pb2.Reshard]
    def __init__(self, inputs: _Optional[_Iterable[_Union[_placement_pb2.TensorSpec, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[_placement_pb2.TensorSpec, _Mapping]]] = ..., obligations: _Optional[_Iterable[_Union[Obligation, _Mapping]]] = ..., reshards: _Optional[_Iterable[_Union[_reshard_pb2.Reshard, _Mapping]]] = ..., cost: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ...) -> None: ...

class Policy(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
